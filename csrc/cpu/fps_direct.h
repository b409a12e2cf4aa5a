// A few picks meet the points where they lie, sooner than those could be laid out in leaves.
#pragma once

#include <algorithm>

#include "core/fps.h"
#include "cpu/examples.h"
#include "cpu/row_sums.h"

namespace pyg_knn {

// The points are finite, and `start` is the first pick. `sums` is scratch.
template <class T, int D>
void pick_directly(const Sampling& sampling, Span span, uint32_t start, uint32_t quota,
                   int64_t* picks, std::vector<T>& sums) {
  using V = Vector<T>;
  constexpr int kStep = 256;
  constexpr T kGone = -1;  // the sum of a picked point, and of the padding
  const int dim = D ? D : sampling.dim;
  const int64_t size = span.size();
  picks[0] = start;
  if (quota == 1) return;
  sums.assign(round_up(size, kLanes<T>), kInfinity<T>);
  std::fill(sums.begin() + size, sums.end(), kGone);
  T fresh[kStep] = {};
  for (uint32_t n = 1; n < quota; ++n) {
    const T* pick = sampling.cloud.row<T>(picks[n - 1], dim);
    sums[picks[n - 1] - span.begin] = kGone;
    T best = kGone;
    T* of_best = nullptr;  // the first step that holds it
    for (int64_t first = 0; first < size; first += kStep) {
      if (first / kStep % 256 == 255) stop_if_asked();
      const int count = lesser<int64_t>(kStep, size - first);
      sum_rows<D>(pick, sampling.cloud.row<T>(span.begin + first, dim), count, dim, fresh);
      T* const kept = &sums[first];
      V most = broadcast(kGone);
      for (int i = 0; i < count; i += kLanes<T>) {
        const V least = lesser(load<V>(fresh + i), load<V>(kept + i));
        store(kept + i, least);
        most = greater(most, least);
      }
      if (const T own = greatest_lane(most)[0]; own > best) best = own, of_best = kept;
    }
    picks[n] = span.begin + (std::find(of_best, sums.data() + size, best) - sums.data());
  }
}

}  // namespace pyg_knn
