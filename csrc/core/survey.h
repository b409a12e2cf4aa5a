// One pass over a call's input that tells the host all it needs to check the call, size the
// output and choose an algorithm.
#pragma once

#include "core/cloud.h"
#include "core/key.h"
#include "core/metric.h"
#include "core/scale.h"

namespace pyg_knn {

// What is wrong with an input. pyg_knn/ops/survey.py has the same list.
enum class Fault { kNone, kBadValue, kManyImages, kFarAtom, kFlatCell, kOutOfRange };

struct Survey {
  uint64_t edges;     // if all points are finite
  uint64_t pairs;     // of a query and a point in one example
  uint32_t widest;    // the longest row
  uint32_t largest;   // the most points that one query faces
  uint64_t examples;  // one past the last that has points; only a Sampling tells
  uint64_t fault;     // the gravest, times 2^32, plus the index of an item that has it
  bool irregular;     // a batch is unsorted or out of range, or a ptr is bad: ignore the counts
  bool non_finite;

  PYG_KNN_INLINE Survey operator+(const Survey& other) const {
    return {edges + other.edges,
            pairs + other.pairs,
            greater(widest, other.widest),
            greater(largest, other.largest),
            greater(examples, other.examples),
            greater(fault, other.fault),
            irregular || other.irregular,
            non_finite || other.non_finite};
  }

  PYG_KNN_INLINE void note(Fault found, uint32_t item) {
    if (found != Fault::kNone) fault = greater(fault, uint64_t(found) << 32 | item);
  }

  // The item is a position in `first`.
  template <class T>
  PYG_KNN_INLINE void check_scale(int dim, const Cloud& first, Span span,
                                  const Cloud* second = nullptr, Span second_span = {}) {
    ScaleVote<T> vote;
    vote.poll(first, dim, span);
    if (second && !vote.is_out_of_range()) vote.poll(*second, dim, second_span);
    if (vote.is_out_of_range()) note(Fault::kOutOfRange, span.begin);
  }
};

// The share of a pass that one worker takes: items first, first + step, ...
struct Stride {
  int64_t first, step;
};

// Calls `visit(example)` for this worker's examples. Returns whether their layout is sound.
template <class Visit>
PYG_KNN_INLINE bool check_examples(const Cloud& cloud, int64_t last_example, Stride stride,
                                   Visit visit) {
  bool sound = true;
  if (cloud.batch) {
    for (int64_t i = stride.first; i < cloud.size; i += stride.step) {
      const int64_t example = cloud.batch[i], before = i > 0 ? cloud.batch[i - 1] : -1;
      if (example == before && i > 0) continue;
      sound &= example >= greater<int64_t>(before, 0) && example <= last_example;
      if (sound && example > before) visit(example);
    }
  } else if (cloud.ptr) {
    sound = cloud.ptr[0] == 0 && cloud.ptr[cloud.ptr_size - 1] == cloud.size;
    for (int64_t i = stride.first; i + 1 < cloud.ptr_size; i += stride.step) {
      sound &= cloud.ptr[i] <= cloud.ptr[i + 1];
      if (cloud.ptr[i] < cloud.ptr[i + 1]) visit(i);
    }
  } else if (stride.first == 0 && cloud.size > 0) {
    visit(0);
  }
  return sound;
}

template <class T>
PYG_KNN_INLINE bool any_non_finite(const T* values, int64_t count, Stride stride) {
  int found = 0;
  for (int64_t i = stride.first; i < count; i += stride.step) found |= !is_finite(values[i]);
  return found;
}

}  // namespace pyg_knn
