// Builds the tree of cuda/tree.cuh: keys along the curve, a radix sort, local splits, boxes.
// Separate queries take the same order, so that the 32 of a warp are close together.
#include <cub/device/device_radix_sort.cuh>

#include "cuda/split.cuh"

namespace pyg_knn {
namespace {

// A radix pass takes 8 bits. Three passes do if they leave this many keys to a position.
constexpr int kLeastSpareBits = 7;

int key_bits(uint32_t size) { return bit_width(size) + kLeastSpareBits <= 24 ? 24 : 32; }

template <class T, int D>
class Builder {
 public:
  Builder(const Search& search, Arena& arena) : dim_(search.dim) {
    const uint32_t most = greater(search.x.size, search.y.size);
    frames_ = arena.take<Frame<T, D>>(ceil_div(most, kRun));
    for (auto& buffer : sort_buffers_) buffer = arena.take<uint32_t>(most);
    for (uint32_t size : {search.x.size, search.same ? 0 : search.y.size}) {
      cub::DoubleBuffer<uint32_t> none;
      size_t bytes = 0;
      if (size > 0) {
        check(cub::DeviceRadixSort::SortPairs(nullptr, bytes, none, none, size, 0, key_bits(size)));
      }
      sort_bytes_ = greater(sort_bytes_, bytes);
    }
    sort_scratch_ = arena.take<char>(sort_bytes_);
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
    const int bits = key_bits(cloud.size);
    cub::DoubleBuffer<uint32_t> keys(sort_buffers_[0], sort_buffers_[1]);
    cub::DoubleBuffer<uint32_t> order(sort_buffers_[2], sort_buffers_[3]);
    launch(frames_kernel<T, D>, run_count, D * kKnots, stream, cloud, dim_, frames_);
    launch(curve_keys_kernel<T, D>, ceil_div(cloud.size, kThreads), kThreads, stream, cloud, dim_,
           frames_, bits - bit_width(cloud.size), keys.Current(), order.Current());
    check(cub::DeviceRadixSort::SortPairs(sort_scratch_, sort_bytes_, keys, order, cloud.size, 0,
                                          bits, static_cast<cudaStream_t>(stream)));
    launch(split_runs_kernel<T, D>, run_count, kSplitThreads, stream, cloud, dim_, order.Current(),
           copy.points, copy.ids, leaves, runs);
    cloud.points = copy.points;
    cloud.ids = copy.ids;
    return cloud;
  }

  int dim_;
  Frame<T, D>* frames_;
  uint32_t* sort_buffers_[4];
  void* sort_scratch_;
  size_t sort_bytes_ = 0;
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
