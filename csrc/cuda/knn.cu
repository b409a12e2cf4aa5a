// The kNN search on CUDA: which traversal, and whether a warp takes 32 queries or one.
#include "cuda/tree.cuh"

namespace pyg_knn {

// Defined in cuda/knn_launch.cuh.
template <class T, int D>
void launch_knn(const Search&, const Tree&, const Output&, bool share_traversal, Stream);

namespace {

// Fitted on an H100, in nanoseconds. They only steer between exact paths.
constexpr double kScanPerPair = 0.0005;    // with the GPU full
constexpr double kScanPerPoint = 12;       // for one warp on its own
constexpr double kTreeFixed = 70'000;      // mostly launches
constexpr double kTreePerPoint = 0.25;     // beyond what a scan spends on its lists too
constexpr uint32_t kQueriesToFill = 4096;  // with fewer, a warp for each is faster
constexpr uint32_t kPointsPerQuery = 16;   // with more, 32 queries share too few leaves

}  // namespace

Path choose_path(const Search& search, uint64_t pairs, uint32_t largest) {
  const double scan = greater(pairs * kScanPerPair, largest * kScanPerPoint);
  const double build = (kTreeFixed + search.x.size * kTreePerPoint) * (search.same ? 1 : 2);
  const bool tree = search.dim <= kMaxTreeDim && build < scan;
  const uint32_t enough = greater(kQueriesToFill, tree ? search.x.size / kPointsPerQuery : 0);
  return {tree, search.y.size >= enough};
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
