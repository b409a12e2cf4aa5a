// Tells an example whose squares would overflow or vanish, so that all its points would tie. A few
// of its points vote, and the usual example is cleared by the first coordinates of two. Far
// outliers and far padding get few votes: their own distances tie in any precision.
#pragma once

#include "core/cloud.h"

namespace pyg_knn {

// Within this factor of 1, neither a sum of squares nor the square of a small step is lost.
template <class T>
inline constexpr T kWidestScale = T(sizeof(T) == 4 ? 0x1p56 : 0x1p480);

template <class T>
class ScaleVote {
 public:
  // A bad ptr's span gets no say.
  PYG_KNN_INLINE void poll(const Cloud& cloud, int dim, Span span) {
    if (span.begin >= span.end || span.end > cloud.size) return;
    const uint32_t voters = lesser(span.size(), +kVoters), step = span.size() / voters;
    for (uint32_t i = 0; i < voters && usual_ < 2 && strays_ < kVoters; ++i) {
      const T size = magnitude(cloud.row<T>(span.begin + i * step, dim), dim);
      if (size == 0 || !is_finite(size) || size == last_stray_) continue;
      if (is_usual(size)) {
        ++usual_;
      } else {
        ++strays_, last_stray_ = size;
      }
    }
  }

  PYG_KNN_INLINE bool is_out_of_range() const { return usual_ < 2 && strays_ >= 2; }

 private:
  static constexpr uint32_t kVoters = 8;

  static PYG_KNN_INLINE bool is_usual(T size) {
    return size <= kWidestScale<T> && size >= 1 / kWidestScale<T>;
  }

  // Of the first coordinate of a usual size, or else of the largest.
  static PYG_KNN_INLINE T magnitude(const T* point, int dim) {
    T size = 0;
    for (int c = 0; c < dim && !is_usual(size); ++c) size = greater<T>(std::fabs(point[c]), size);
    return size;
  }

  uint32_t usual_ = 0, strays_ = 0;
  T last_stray_ = 0;
};

}  // namespace pyg_knn
