// The screen for many dimensions. An example's points are centred, scaled and rounded; a matrix
// product then gives a rough sum for every pair, and only the pairs that may be among a query's
// best get the exact one. docs/screen.md proves the margin, with these names.
#pragma once

#include "core/search.h"

namespace pyg_knn {

// A point with a framed coordinate this large, or not finite, is left out of the product.
inline constexpr float kOutOfFrame = 60000;

inline bool can_screen(const Search& search) {
  constexpr int kMostDim = 16384, kMostK = 2048;
  return search.p == 2 && search.dim <= kMostDim && search.k <= kMostK;
}

// With this many points within some sum, a query has a full row within it.
PYG_KNN_INLINE uint32_t witnesses(const Search& search) {
  return search.k + (search.self == Self::kSkipped);
}

// A fixed bijection of a span's positions that looks random, so that any part of them is a fair
// sample however the points are ordered.
PYG_KNN_INLINE uint32_t shuffled(Span span, uint32_t position) {
  uint32_t mask = span.size() - 1, place = position - span.begin;
  for (int shift = 1; shift < 32; shift *= 2) mask |= mask >> shift;
  const int half = mask >> 20 ? 11 : mask >> 10 ? 6 : 3;
  do {
    place = (place * 0x9e3779b1 + 1) & mask;
    place = (place ^ place >> half) * 0x85ebca6b & mask;
    place ^= place >> half;
  } while (place >= span.size());
  return span.begin + place;
}

// An example's centre and scale, as medians over three samples, which no one outlier can move.
// Any choice gives right results, so long as points and queries share it.
template <class T>
class Frame {
 public:
  static constexpr int kSamples = 3, kEach = 4;

  T spreads[kSamples] = {};  // over the coordinates that `centre` has seen

  // The span is not empty.
  PYG_KNN_INLINE Frame(const Search& search, Span span) : search_(search), span_(span) {}

  PYG_KNN_INLINE T centre(int c) {
    constexpr int kAll = kSamples * kEach;
    T values[kAll], means[kSamples] = {};
    for (int i = 0; i < kAll; ++i) {
      const uint32_t position = span_.begin + uint64_t{span_.size()} * (i * 341 + 170) / 4096;
      values[i] = search_.x.template row<T>(position, search_.dim)[c];
      means[i / kEach] += values[i] / kEach;
    }
    const T middle = median(means), centre = is_finite(middle) ? middle : 0;
    for (int i = 0; i < kAll; ++i) {
      spreads[i / kEach] = greater<T>(std::fabs(values[i] - centre), spreads[i / kEach]);
    }
    return centre;
  }

  // It leaves float16 room for points that are thousands of times further out, or closer in.
  PYG_KNN_INLINE float scale() const {
    const T spread = median(spreads);
    return spread > 0 ? lesser<T>(greater<T>(16 / spread, 0x1p-100f), 0x1p100f) : 1;
  }

 private:
  static PYG_KNN_INLINE T median(const T (&v)[kSamples]) {
    return greater(lesser(v[0], v[1]), lesser(greater(v[0], v[1]), v[2]));
  }

  const Search& search_;
  Span span_;
};

class Margin {
 public:
  // `rounding` is the relative error of the type that the product reads.
  Margin(const Search& search, float rounding)
      : alpha_((search.dim + 16) * 0x1p-23f),
        epsilon_(rounding * 1.01f + 0x1p-22f),
        root_dim_(std::sqrt(float(search.dim))),
        furthest_(search.cosine ? 1.4f : 1e19f) {}

  // A point whose rough sum is past the result comes after every point whose rough sum is at most
  // `rough`. `square` is the query's, in the frame. Infinity means that nothing can be said.
  PYG_KNN_INLINE float limit(float rough, float square, float scale) const {
    const float norm = std::sqrt(square), noise = 7 * alpha_ * square;
    const float near = std::sqrt((greater(rough, 0.0f) + noise) / (1 - 4 * alpha_));
    const float shift = 2 * epsilon_ * norm + root_dim_ * (0x1p-23f + scale * 0x1p-74f);
    const float far = (near + 2 * shift) * (1 + 2.25f * (epsilon_ + alpha_ / 2));
    const bool holds = far + norm < 0.9f * kOutOfFrame && far < furthest_ * scale;
    return holds ? far * far * (1 + 4 * alpha_) + noise : kInfinity<float>;
  }

 private:
  float alpha_, epsilon_, root_dim_;
  float furthest_;  // exact sums overflow past it, or zero vectors come in at a right angle
};

// The product gives a score, query . point - point . point / 2. These convert it.
template <class V>
PYG_KNN_INLINE V rough_sum(V score, float square) {
  return greater(square - 2 * score, V{});
}

PYG_KNN_INLINE float least_score(float limit, float square) { return (square - limit) / 2; }

// Under cosine, its distances are not those of its coordinates.
template <class T>
PYG_KNN_INLINE bool is_zero_vector(const Search& search, const T* query) {
  return search.cosine && query[0] == kZeroVectorMark;
}

}  // namespace pyg_knn
