// One pass over a search's input that tells the host all it needs to check the call, size the
// output and choose an algorithm. It is the only read-back of a call on the GPU.
#pragma once

#include "core/search.h"

namespace pyg_knn {

struct Survey {
  uint64_t edges;    // if all points are finite
  uint64_t pairs;    // of a query and a point in one example
  uint32_t widest;   // the longest row
  uint32_t largest;  // the most points that one query faces
  bool irregular;    // a batch is unsorted or out of range, or a ptr is bad: ignore the counts
  bool non_finite;

  PYG_KNN_INLINE Survey operator+(const Survey& other) const {
    return {edges + other.edges,           pairs + other.pairs,
            greater(widest, other.widest), greater(largest, other.largest),
            irregular || other.irregular,  non_finite || other.non_finite};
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

template <class T>
PYG_KNN_INLINE Survey survey_share(const Search& search, int64_t last_example, Stride stride) {
  const Cloud &x = search.x, &y = search.y;
  Survey survey{};
  bool non_finite = any_non_finite(y.row<T>(0, 0), int64_t{y.size} * search.dim, stride);
  bool sound = check_examples(y, last_example, stride, [&](int64_t example) {
    const Span queries = y.span_of(example), points = search.same ? queries : x.span_of(example);
    const uint64_t count = queries.size();
    const uint32_t length = search.row_length(points);
    survey = survey + Survey{count * length, count * points.size(), length, points.size()};
  });
  if (!search.same) {
    non_finite |= any_non_finite(x.row<T>(0, 0), int64_t{x.size} * search.dim, stride);
    sound &= check_examples(x, last_example, stride, [](int64_t) {});
  }
  survey.irregular = !sound;
  survey.non_finite = non_finite;
  return survey;
}

}  // namespace pyg_knn
