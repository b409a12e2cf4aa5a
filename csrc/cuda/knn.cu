// The kNN search on CUDA: which traversal, and whether a warp takes 32 queries or one.
#include "cuda/knn.cuh"
#include "cuda/path.cuh"

namespace pyg_knn {

Path choose_knn_path(const Search& search, uint64_t pairs, uint32_t largest) {
  constexpr ScanCost kSharedScan{35, 0.0008}, kOwnScan{13, 0.003};
  const bool fits_lanes = search.k <= most_lane_slots(search.is_double);
  return choose_path(search, search.y.size, pairs, largest, fits_lanes, kSharedScan, kOwnScan);
}

size_t knn_scratch_bytes(const Search& search, Path path) {
  return path.tree ? tree_scratch_bytes(search) : 0;
}

void knn(const Search& given, Path path, const Output& output, void* scratch, Stream stream) {
  Search search = given;
  const Tree tree = path.tree ? build_tree(search, scratch, stream) : Tree{};
  with_space(search, [&](auto scalar, auto width) {
    launch_knn<decltype(scalar), width()>(search, tree, output, path.shared, stream);
  });
}

}  // namespace pyg_knn
