// Builds the tree of cuda/tree.cuh: keys along the curve, a radix sort, local splits, boxes.
// Separate queries take the same order, so that the 32 of a warp are close together.
#include "cuda/curve_sort.cuh"
#include "cuda/split.cuh"

namespace pyg_knn {
namespace {

template <class T, int D>
class Builder {
 public:
  Builder(const Search& search, Arena& arena)
      : dim_(search.dim), sorter_(search.x.size, search.same ? 0 : search.y.size, arena) {
    const uint32_t most = greater(search.x.size, search.y.size);
    frames_ = arena.take<Frame<T, D>>(ceil_div(most, kRun));
    x_ = take_copy(search.x.size, arena);
    y_ = take_copy(search.same ? 0 : search.y.size, arena);

    uint32_t total = 0, nodes = ceil_div(search.x.size, kRun) * kWarp;
    for (int level = 0; level < kMaxLevels; ++level, nodes = ceil_div(nodes, kWarp)) {
      tree_.level_start[level] = total;
      nodes_[level] = nodes;
      total += nodes;
    }
    tree_.boxes = arena.take<Box<T, D>>(total);
  }

  Tree build(Search& search, Stream stream) {
    search.x = reorder(search.x, x_, boxes(0), boxes(1), stream);
    search.y = search.same ? search.x : reorder(search.y, y_, nullptr, nullptr, stream);
    for (int level = 2; level < kMaxLevels && nodes_[level - 1] > kWarp; ++level) {
      launch(parent_boxes_kernel<T, D>, nodes_[level], kWarp, stream, boxes(level - 1),
             nodes_[level - 1], boxes(level));
    }
    return tree_;
  }

 private:
  struct Copy {
    T* points;
    uint32_t* ids;
  };

  Copy take_copy(size_t size, Arena& arena) const {
    return {arena.take<T>(size * dim_), arena.take<uint32_t>(size)};
  }

  Box<T, D>* boxes(int level) const {
    return static_cast<Box<T, D>*>(tree_.boxes) + tree_.level_start[level];
  }

  Cloud reorder(Cloud cloud, Copy copy, Box<T, D>* leaves, Box<T, D>* runs, Stream stream) {
    if (cloud.size == 0) return cloud;
    constexpr int kThreads = 256;
    const int64_t run_count = ceil_div(cloud.size, kRun);
    launch(frames_kernel<T, D>, run_count, D * kKnots, stream, cloud, dim_, frames_);
    launch(curve_keys_kernel<T, D>, ceil_div(cloud.size, kThreads), kThreads, stream, cloud, dim_,
           frames_, key_bits(cloud.size) - bit_width(cloud.size), sorter_.keys(cloud.size),
           sorter_.positions(cloud.size));
    const Column order = sorter_.sort(cloud.size, stream);
    launch(split_runs_kernel<T, D>, run_count, kSplitThreads, stream, cloud, dim_, order,
           copy.points, copy.ids, leaves, runs);
    cloud.points = copy.points;
    cloud.ids = copy.ids;
    return cloud;
  }

  int dim_;
  Sorter sorter_;
  Frame<T, D>* frames_;
  Copy x_, y_;
  uint32_t nodes_[kMaxLevels];
  Tree tree_;
};

}  // namespace

size_t tree_scratch_bytes(const Search& search) {
  Arena arena(nullptr);
  with_space(search, [&](auto scalar, auto width) {
    if constexpr (width() > 0) Builder<decltype(scalar), width()>(search, arena);
  });
  return arena.used();
}

Tree build_tree(Search& search, void* scratch, Stream stream) {
  Arena arena(scratch);
  return with_space(search, [&](auto scalar, auto width) {
    Tree tree{};
    if constexpr (width() > 0) {
      tree = Builder<decltype(scalar), width()>(search, arena).build(search, stream);
    }
    return tree;
  });
}

}  // namespace pyg_knn
