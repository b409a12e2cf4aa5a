// Voxel ids, in two passes: one for the points' extent, from which the host lays out the grid, and
// one for the ids. Each takes a few axes at a time, so that its figures fit a kernel's arguments.
#pragma once

#include "core/survey.h"

namespace pyg_knn {

inline constexpr int kVoxelAxes = 4;

// A coordinate that is not finite makes its axis's `high` infinite.
template <class T>
struct Extent {
  T low[kVoxelAxes], high[kVoxelAxes];
  int64_t least, most;  // of the batch vector

  static PYG_KNN_INLINE Extent empty() {
    Extent extent{{}, {}, kLargest<int64_t>, -kLargest<int64_t>};
    for (int c = 0; c < kVoxelAxes; ++c) extent.high[c] = -(extent.low[c] = kInfinity<T>);
    return extent;
  }

  template <class U>
  PYG_KNN_INLINE Extent operator+(const Extent<U>& other) const {
    Extent sum{{}, {}, lesser(least, other.least), greater(most, other.most)};
    for (int c = 0; c < kVoxelAxes; ++c) {
      sum.low[c] = lesser<T>(low[c], other.low[c]);
      sum.high[c] = greater<T>(high[c], other.high[c]);
    }
    return sum;
  }
};

struct Axes {
  Cloud cloud;
  int dim;
  bool is_double;
  int first;

  PYG_KNN_INLINE bool has(int c) const { return first + c < dim; }

  template <class T>
  PYG_KNN_INLINE Extent<T> extent(Stride stride, int64_t end) const {
    auto extent = Extent<T>::empty();
    for (int64_t i = stride.first; i < end; i += stride.step) {
      const int64_t example = cloud.batch ? cloud.batch[i] : 0;
      Extent<T> own{{}, {}, example, example};
      for (int c = 0; c < kVoxelAxes; ++c) {
        own.low[c] = cloud.row<T>(i, dim)[lesser(first + c, dim - 1)];
        own.high[c] = is_finite(own.low[c]) ? own.low[c] : kInfinity<T>;
      }
      extent = extent + own;
    }
    return extent;
  }
};

// The cloud's batch vector holds the ids over all later axes, and may be `ids` itself.
struct VoxelGrid : Axes {
  double origin[kVoxelAxes], size[kVoxelAxes];
  uint64_t counts[kVoxelAxes];
  int64_t least;  // is taken off the batch vector
  int64_t* ids;

  template <class T>
  PYG_KNN_INLINE void write(int64_t i) const {
    uint64_t id = cloud.batch ? cloud.batch[i] - least : 0;
    for (int c = kVoxelAxes - 1; c >= 0; --c) {
      if (!has(c)) continue;
      id = id * counts[c] + int64_t((cloud.row<T>(i, dim)[first + c] - T(origin[c])) / T(size[c]));
    }
    ids[i] = id;
  }
};

}  // namespace pyg_knn
