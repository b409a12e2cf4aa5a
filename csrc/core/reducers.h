// The arithmetic of reductions, for one column on CUDA and for a SIMD vector of them on the CPU.
//
// A reducer starts empty, takes values in ascending order of rows, and merges with one that saw
// other rows of its group. `get<S>` gives each of its kGives. NaN propagates through all.
#pragma once

#include <utility>

#include "core/reduction.h"

namespace pyg_knn {

// For a scalar. csrc/cpu/columns.h has the same for vectors.
template <class V, class = void>
struct Columns {
  using Scalar = V;
  using Row = int32_t;

  static PYG_KNN_INLINE V exp(V value) { return std::exp(value); }
};

template <class V>
using ScalarOf = typename Columns<V>::Scalar;

struct Members {
  int32_t count;
  int32_t first;  // the lowest row, or the number of all rows if the group is empty

  PYG_KNN_INLINE void merge(Members other) {
    count += other.count;
    first = lesser(first, other.first);
  }
};

template <class V>
struct Sum {
  static constexpr uint32_t kGives = mask_of(kSum, kMean);
  V sum{};

  PYG_KNN_INLINE void add(V value, int32_t) { sum += value; }
  PYG_KNN_INLINE void merge(const Sum& other) { sum += other.sum; }

  template <Statistic S>
  PYG_KNN_INLINE V get(Members members) const {
    if constexpr (S == kSum) return sum;
    const auto count = ScalarOf<V>(greater(members.count, 1));
    const V mean = sum / count;
    if constexpr (std::is_integral_v<ScalarOf<V>>) return mean * count > sum ? mean - 1 : mean;
    return mean;
  }
};

template <class V>
struct Product {
  static constexpr uint32_t kGives = mask_of(kProduct);
  V product = V{} + 1;

  PYG_KNN_INLINE void add(V value, int32_t) { product *= value; }
  PYG_KNN_INLINE void merge(const Product& other) { product *= other.product; }

  template <Statistic>
  PYG_KNN_INLINE V get(Members) const {
    return product;
  }
};

template <class T, bool Largest>
inline constexpr T kWorst =
    std::is_integral_v<T>
        ? (Largest ? std::numeric_limits<T>::lowest() : std::numeric_limits<T>::max())
        : (Largest ? -kInfinity<T> : kInfinity<T>);

// The first row wins a tie, and the first NaN beats everything.
template <class V, bool Largest>
struct Extreme {
  using Row = typename Columns<V>::Row;
  static constexpr uint32_t kGives = Largest ? mask_of(kMax, kArgMax) : mask_of(kMin, kArgMin);
  static constexpr int32_t kNoRow = INT32_MAX;
  V best = V{} + kWorst<ScalarOf<V>, Largest>;
  Row winner = Row{} + kNoRow;  // stays so while all values are the worst

  template <class Choice>
  static PYG_KNN_INLINE Choice if_beats(V a, V b, Choice yes, Choice no) {
    return (Largest ? a <= b : a >= b) ? no : b == b ? yes : no;
  }

  PYG_KNN_INLINE void add(V value, int32_t row) {
    winner = if_beats(value, best, Row{} + row, winner);
    best = if_beats(value, best, value, best);
  }

  PYG_KNN_INLINE void merge(const Extreme& other) {
    const Row earlier = other.winner < winner ? other.winner : winner;
    const Row row =
        if_beats(other.best, best, other.winner, if_beats(best, other.best, winner, earlier));
    best = row == winner ? best : other.best;
    winner = row;
  }

  template <Statistic S>
  PYG_KNN_INLINE auto get(Members members) const {
    if constexpr (S == kMin || S == kMax) {
      return members.count ? best : V{};
    } else {
      return winner == kNoRow ? Row{} + members.first : winner;
    }
  }
};

template <class V>
using Min = Extreme<V, false>;
template <class V>
using Max = Extreme<V, true>;

// Sums exponentials under the largest value so far, and rescales when that rises.
template <class V>
struct Exponentials {
  static constexpr uint32_t kGives = mask_of(kPeak, kTotal);
  V peak = V{} - kInfinity<ScalarOf<V>>;
  V total{};

  PYG_KNN_INLINE void add(V value, int32_t) { merge({value, V{} + 1}); }

  PYG_KNN_INLINE void merge(const Exponentials& other) {
    const V gap = other.peak > peak ? peak - other.peak : other.peak - peak;
    const V scale = Columns<V>::exp(other.peak == peak ? V{} : gap);  // equal infinities too
    total = other.peak > peak ? total * scale + other.total : other.total * scale + total;
    peak = other.peak > peak ? other.peak : peak;
  }

  template <Statistic S>
  PYG_KNN_INLINE V get(Members members) const {
    return S == kTotal ? total : members.count ? peak : V{};
  }
};

// Welford's update and Chan's merge, which do not cancel when the mean is far from zero.
template <class V>
struct Variance {
  static constexpr uint32_t kGives = mask_of(kVariance);
  V mean{}, squares{};
  int32_t count = 0;

  PYG_KNN_INLINE void add(V value, int32_t) {
    const V deviation = value - mean;
    mean += deviation * (1 / ScalarOf<V>(++count));
    squares += deviation * (value - mean);
  }

  PYG_KNN_INLINE void merge(const Variance& other) {
    const auto share = other.count / ScalarOf<V>(greater(count + other.count, 1));
    const V gap = other.mean - mean, step = gap * share;
    squares += other.squares + step * ScalarOf<V>(count) * gap;
    mean += step;
    count += other.count;
  }

  template <Statistic>
  PYG_KNN_INLINE V get(Members) const {
    return squares / ScalarOf<V>(greater(count, 1));
  }
};

// Several reducers in one pass.
template <class... Parts>
struct Together : Parts... {
  static constexpr uint32_t kGives = (Parts::kGives | ...);

  template <class V>
  PYG_KNN_INLINE void add(V value, int32_t row) {
    (Parts::add(value, row), ...);
  }
  PYG_KNN_INLINE void merge(const Together& other) { (Parts::merge(other), ...); }

  template <Statistic S>
  PYG_KNN_INLINE auto get(Members members) const {
    return get_from<S, Parts...>(members);
  }

  template <Statistic S, class Part, class... Rest>
  PYG_KNN_INLINE auto get_from(Members members) const {
    if constexpr (Part::kGives >> S & 1) {
      return Part::template get<S>(members);
    } else {
      return get_from<S, Rest...>(members);
    }
  }
};

template <class V>
using Summary = Together<Sum<V>, Product<V>, Min<V>, Max<V>, Variance<V>>;

// Stands for a reducer whose columns are yet to be chosen.
template <template <class> class R>
struct Kind {
  template <class V>
  using Of = R<V>;
};

// Calls `body(T{}, Kind<R>{})` with the cheapest reducer that gives all that is wanted. The caller
// sees to it that there is one.
template <class Body>
auto with_reducer(const Reduction& reduction, Body body) {
  return with_type(reduction.type, [&](auto stored) {
    if (reduction.wants_only(Sum<float>::kGives)) return body(stored, Kind<Sum>{});
    if (reduction.wants_only(Min<float>::kGives)) return body(stored, Kind<Min>{});
    if (reduction.wants_only(Max<float>::kGives)) return body(stored, Kind<Max>{});
    if constexpr (!std::is_integral_v<decltype(stored)>) {
      if (reduction.wanted & Exponentials<float>::kGives) return body(stored, Kind<Exponentials>{});
      if (!reduction.wants_only(Product<float>::kGives)) return body(stored, Kind<Summary>{});
    }
    return body(stored, Kind<Product>{});
  });
}

// Calls `body(statistic, output)`, with a constant, for each wanted one that the reducer gives.
template <class Reducer, class T, int S = 0, class Body>
PYG_KNN_INLINE void for_each_output(const Reduction& reduction, Body body) {
  if constexpr (S < kCount) {
    if constexpr (Reducer::kGives >> S & 1) {
      if (auto* output = reduction.output<Statistic(S), T>()) {
        body(std::integral_constant<Statistic, Statistic(S)>{}, output);
      }
    }
    for_each_output<Reducer, T, S + 1>(reduction, body);
  }
}

// A Rule, with the stored types of its operands.
template <Rule R, class T>
struct Spreader {
  static constexpr bool kIsSoftmax = R == Rule::kSoftmax || R == Rule::kLogSoftmax;
  static constexpr bool kHasOwn = kIsSoftmax || R == Rule::kAdd;
  static constexpr bool kHasSecond = kIsSoftmax || R == Rule::kToWinner;
  using Value = T;
  using First = std::conditional_t<kIsSoftmax, Wide<T>, T>;
  using Second = std::conditional_t<kIsSoftmax, Wide<T>, int64_t>;
  // What `second` is computed in.
  template <class V>
  using SecondIn = std::conditional_t<kIsSoftmax, V, typename Columns<V>::Row>;

  template <class V>
  static PYG_KNN_INLINE V apply(V first, SecondIn<V> second, V own, int32_t row) {
    if constexpr (R == Rule::kToWinner) return second == row ? first : V{};
    if constexpr (R == Rule::kAdd) return first + own;
    if constexpr (R == Rule::kSoftmax) return Columns<V>::exp(own - first) / second;
    if constexpr (R == Rule::kLogSoftmax) return own - first - second;
    return first;
  }
};

// Integers can only be copied.
template <class Body>
auto with_spreader(const Spread& spread, Body body) {
  return with_type(spread.type, [&](auto stored) {
    using T = decltype(stored);
    if constexpr (!std::is_integral_v<T>) {
      if (spread.rule == Rule::kToWinner) return body(Spreader<Rule::kToWinner, T>{});
      if (spread.rule == Rule::kAdd) return body(Spreader<Rule::kAdd, T>{});
      if (spread.rule == Rule::kSoftmax) return body(Spreader<Rule::kSoftmax, T>{});
      if (spread.rule == Rule::kLogSoftmax) return body(Spreader<Rule::kLogSoftmax, T>{});
    }
    return body(Spreader<Rule::kCopy, T>{});
  });
}

}  // namespace pyg_knn
