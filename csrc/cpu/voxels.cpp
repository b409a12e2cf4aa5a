// core/voxels.h on the CPU.
#include <numeric>

#include "core/backend.h"
#include "cpu/grouping.h"
#include "cpu/pages.h"

namespace pyg_knn {

Extent<double> extent_of(const Axes& axes, void*, Stream) {
  const int threads = threads_for(axes.cloud.size);
  std::vector<Extent<double>> parts(threads, Extent<double>::empty());
  parallel_for(threads, threads, [&](int64_t part) {
    const Span span = share_of(axes.cloud.size, part, threads);
    with_scalar(axes.is_double, [&](auto scalar) {
      parts[part] = parts[part] + axes.extent<decltype(scalar)>({span.begin, 1}, span.end);
    });
  });
  return std::accumulate(parts.begin(), parts.end(), Extent<double>::empty());
}

void run(const VoxelGrid& grid, Stream) {
  const int threads = threads_for(grid.cloud.size);
  prefer_huge_pages(grid.ids, grid.cloud.size * sizeof(int64_t));
  parallel_for(threads, threads, [&](int64_t part) {
    const Span span = share_of(grid.cloud.size, part, threads);
    with_scalar(grid.is_double, [own = grid, span](auto scalar) {
      for (int64_t i = span.begin; i < span.end; ++i) own.write<decltype(scalar)>(i);
    });
  });
}

}  // namespace pyg_knn
