// Rows that are reduced to their groups, and groups that are spread back over their rows.
//
// Values are dense `[outer, rows, width]` and results `[outer, groups, width]`. All of `outer`
// share one division of the rows into groups.
#pragma once

#include "core/cloud.h"

namespace pyg_knn {

struct Half {
  uint16_t bits;
};
struct BFloat {
  uint16_t bits;
};

// In the order of TYPES in pyg_knn/ops/groups.py.
enum class Type { kFloat, kDouble, kHalf, kBFloat, kInt, kLong };

// What a stored type is computed in.
template <class T>
using Wide = std::conditional_t<std::is_integral_v<T>, int64_t,
                                std::conditional_t<sizeof(T) == 2, float, T>>;

template <class Body>
auto with_float_type(Type type, Body body) {
  if (type == Type::kDouble) return body(double{});
  if (type == Type::kHalf) return body(Half{});
  if (type == Type::kBFloat) return body(BFloat{});
  return body(float{});
}

template <class Body>
auto with_type(Type type, Body body) {
  if (type == Type::kInt) return body(int32_t{});
  if (type == Type::kLong) return body(int64_t{});
  return with_float_type(type, body);
}

// Each row's group in any order, or else `count + 1` offsets, which may leave out rows at each end.
// The kernels check both: a fault makes the CPU's return false, and fails an assert on CUDA.
struct Groups {
  const int64_t* index;
  const int64_t* ptr;
  uint32_t rows, count;

  // Whether the ptr is right at one of its entries.
  PYG_KNN_INLINE bool has_offset_at(uint32_t group) const {
    return ptr[group] >= (group ? ptr[group - 1] : 0) && ptr[group] <= rows;
  }
};

// How many of `values(0) ... values(size - 1)`, which ascend, are under `bound`.
template <class Values>
PYG_KNN_INLINE uint32_t count_under(Values values, uint32_t size, int64_t bound) {
  uint32_t low = 0;
  while (low < size) {
    const uint32_t middle = low + (size - low) / 2;
    values(middle) < bound ? low = middle + 1 : size = middle;
  }
  return low;
}

// Row r is `weights[r] * values[source[r]]`, where `values` has `height` rows. Either may be null.
struct Rows {
  const void* values;
  const int64_t* source;
  const void* weights;
  uint32_t height;
};

// In the order of Statistic in pyg_knn/ops/reduce.py.
enum Statistic {
  kSum,
  kMean,
  kProduct,
  kMin,
  kMax,
  kArgMin,
  kArgMax,
  kVariance,  // the mean squared deviation
  kPeak,      // the shift under which a softmax cannot overflow
  kTotal,     // the sum of exp(value - peak)
  kCount,     // one for each group, whatever the outer size and the width
  kStatistics
};

template <Statistic S, class T>
using Stored = std::conditional_t<S == kArgMin || S == kArgMax || S == kCount, int64_t,
                                  std::conditional_t<S >= kVariance, Wide<T>, T>>;

template <class... Statistics>
PYG_KNN_INLINE constexpr uint32_t mask_of(Statistics... statistics) {
  return ((1u << statistics) | ...);
}

inline constexpr uint32_t kArgs = mask_of(kArgMin, kArgMax);

// No size but `groups.rows` is zero.
struct Reduction {
  Type type;
  int64_t outer, width;
  Groups groups;
  Rows input;
  uint32_t wanted;  // a mask of statistics
  bool any_order;   // an unsorted index need not give the same bits in each run
  void* outputs[kStatistics];

  template <Statistic S, class T>
  PYG_KNN_INLINE Stored<S, T>* output() const {
    return static_cast<Stored<S, T>*>(outputs[S]);
  }

  bool wants_only(uint32_t statistics) const { return !(wanted & ~statistics & ~mask_of(kCount)); }
};

// What a row gets from its group's `first` and `second`, and from its own value in `input`.
// In the order of Rule in pyg_knn/ops/spread.py.
enum class Rule {
  kCopy,        // first
  kToWinner,    // first where `second`, an arg, names this row, and else zero
  kAdd,         // first + own
  kSoftmax,     // exp(own - first) / second, from a peak and a total
  kLogSoftmax,  // own - first - second, from a peak and the logarithm of a total
};

// Rows that a ptr leaves out get zero. No size is zero but `groups.count`, and that only in a ptr.
struct Spread {
  Type type;
  int64_t outer, width;
  Groups groups;
  Rows input;  // without weights
  Rule rule;
  const void *first, *second;
  void* output;
};

// output[r] = the dot product of row r on the two sides, which have sources and no weights.
struct RowProducts {
  Type type;
  int64_t width;
  uint32_t rows;
  Rows left, right;
  void* output;
};

}  // namespace pyg_knn
