// The kNN search on CUDA: which traversal, and whether a warp takes 32 queries or one.
#include "cuda/knn.cuh"

namespace pyg_knn {

namespace {

// What a scan costs beyond the work that a walk does too, in nanoseconds. Like the figures below
// they were fitted on an H100, and only steer between exact paths.
struct ScanCost {
  double per_point;  // for one warp on its own
  double per_pair;   // with the GPU full
};
constexpr ScanCost kSharedScan{35, 0.0008}, kOwnScan{13, 0.003};
constexpr double kTreeFixed = 90'000, kTreePerPoint = 0.4;

// With fewer queries than this, a warp for each is faster.
constexpr uint32_t kQueriesToShareScan = 6144, kQueriesToShareWalk = 16384;
// With more points to a query than this, 32 queries have too few leaves in common.
constexpr uint32_t kPointsToShareWalk = 7;

}  // namespace

Path choose_path(const Search& search, uint64_t pairs, uint32_t largest) {
  const uint32_t points = search.x.size, queries = search.y.size;
  const Path scan{false, queries >= kQueriesToShareScan && search.k <= kMostLaneSlots};
  const Path walk{true, queries >= greater(kQueriesToShareWalk, points / kPointsToShareWalk)};
  const ScanCost cost = scan.shared ? kSharedScan : kOwnScan;
  const double scanning = greater(largest * cost.per_point, pairs * cost.per_pair);
  const double building = kTreeFixed * (search.same ? 1 : 1.6) + points * kTreePerPoint;
  return search.dim <= kMaxTreeDim && building < scanning ? walk : scan;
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
