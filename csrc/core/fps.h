// Farthest point sampling. Each point keeps the least sum to any pick so far, and the next pick is
// the point with the greatest, the lowest index among equals. Non-finite points come last.
#pragma once

#include "core/survey.h"

namespace pyg_knn {

struct Sampling {
  Cloud cloud;  // its ids are ignored: picks are positions
  int dim;
  bool is_double;
  // How many points an example gives. The first of these that is set counts.
  const int64_t* counts;
  const float* ratios;
  int64_t count;  // or -1
  float ratio;
  const int64_t* seed;  // null for the fixed start

  // The product is in single precision, as PyG's is.
  PYG_KNN_INLINE uint32_t quota(int64_t example, uint32_t size) const {
    if (counts || count >= 0) return lesser<uint64_t>(counts ? counts[example] : count, size);
    const float share = ratios ? ratios[example] : ratio;
    return share < 1 ? lesser<uint32_t>(std::ceil(float(size) * greater(share, 0.0f)), size) : size;
  }

  // A position drawn evenly from the finite ones. kNoIndex stands for the first of them, which is
  // the fixed start, and all that is left if hardly any are finite.
  template <class T>
  PYG_KNN_INLINE uint32_t start(int64_t example, Span span) const {
    constexpr int kTries = 1024;
    for (int n = 0; seed && n < kTries; ++n) {
      const uint32_t position =
          span.begin + mix(*seed + mix(uint64_t(example) * kTries + n)) % span.size();
      if (!any_non_finite(cloud.row<T>(position, dim), dim, {0, 1})) return position;
    }
    return kNoIndex;
  }

  // `edges` is the number of picks, and `widest` the most from one example.
  template <class T>
  PYG_KNN_INLINE Survey survey_share(int64_t last_example, Stride stride) const {
    Survey survey{};
    Spans spans(cloud);
    const bool sound = check_examples(cloud, last_example, stride, [&](int64_t example) {
      const Span span = spans.of(example);
      const uint32_t size = span.size(), picks = quota(example, size);
      survey.check_scale<T>(dim, cloud, span);
      survey = survey + Survey{picks, 0, picks, size, uint64_t(example) + 1};
    });
    survey.irregular = !sound;
    for (int64_t i = stride.first; (counts || ratios) && i <= last_example; i += stride.step) {
      const bool fine = counts ? counts[i] >= 0 : ratios[i] >= 0 && ratios[i] <= 1;
      survey.note(fine ? Fault::kNone : Fault::kBadValue, i);
    }
    return survey;
  }

 private:
  // The finaliser of SplitMix64 (Steele, Lea and Flood, 2014).
  static PYG_KNN_INLINE uint64_t mix(uint64_t bits) {
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return bits ^ bits >> 31;
  }
};

// The survey's figures, and where the picks go.
struct Picks {
  int64_t* positions;
  const int64_t* offsets;  // of each example's first, or null where all have `widest`
  uint32_t examples, widest, largest;

  PYG_KNN_INLINE int64_t* of(int64_t example) const {
    return positions + (offsets ? offsets[example] : example * widest);
  }
};

}  // namespace pyg_knn
