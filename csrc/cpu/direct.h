// One or two queries meet the points where they lie, sooner than those could be laid out in leaves.
#pragma once

#include "cpu/examples.h"
#include "cpu/row_sums.h"
#include "cpu/tree.h"

namespace pyg_knn {

class DirectQueries {
 public:
  static constexpr uint32_t kMost = 2;

  static bool suit(const Search& search, const Example& example) {
    return example.queries.size() <= kMost && !search.same && !search.cosine && search.p == 2;
  }

  DirectQueries(const Search& search, const Example& example)
      : size(example.queries.size()),
        ids{search.y.id(example.queries.begin), search.y.id(example.queries.end - 1)},
        search_(search),
        example_(example) {}

  // Feeds the collector as a Walk does, in order of index. The ids that it gets do not last.
  template <class T, int D, class Collector>
  void meet(Collector& collector) const {
    const auto [_, points, queries] = example_;
    const int dim = D ? D : search_.dim;
    for (uint32_t first = points.begin; first < points.end; first += kLeaf) {
      if ((first - points.begin) / kLeaf % 4096 == 4095) stop_if_asked();
      const int count = lesser<uint32_t>(kLeaf, points.end - first);
      for (uint32_t n = 0; n < size; ++n) {
        const T* query = search_.y.row<T>(queries.begin + n, dim);
        const auto worst = broadcast(collector.worst_distances()[n]);
        T sums[kLeaf] = {};
        sum_rows<D>(query, search_.x.row<T>(first, dim), count, dim, sums);
        uint32_t chosen = 0, found[kLeaf];
        for (int i = 0; i < kLeaf; i += kLanes<T>) {
          chosen |= lanes_at_most(load<Vector<T>>(sums + i), worst) << i;
        }
        for_each_bit(chosen &= first_bits(count), [&](int i) {
          found[i] = search_.x.id(first + i);
          if (sums[i] < kInfinity<T>) return;
          chosen ^= uint32_t{any_non_finite(query, dim, {0, 1}) ||
                             any_non_finite(search_.x.row<T>(first + i, dim), dim, {0, 1})}
                    << i;
        });
        collector.add(n, chosen, sums, found);
      }
      collector.merge_due();
    }
  }

  const uint32_t size, ids[kMost];

 private:
  const Search& search_;
  const Example& example_;
};

}  // namespace pyg_knn
