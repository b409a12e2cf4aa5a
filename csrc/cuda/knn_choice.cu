// Which path a kNN search takes on CUDA. The costs are nanoseconds, fitted on an H100 to Gaussian
// clouds, and only steer between exact paths.
#include <cmath>

#include "cuda/knn.cuh"
#include "cuda/path.cuh"
#include "cuda/screen.cuh"
#include "cuda/stored_scan.cuh"

namespace pyg_knn {
namespace {

struct Costs {
  const Search& search;
  const double pairs, largest;
  const double queries = search.y.size, points = search.x.size, k = search.k;
  const double words = search.is_double ? 2 : 1;  // of a coordinate
  const double dim = search.dim * words;
  const double passes = ceil_div(search.k, kMostOfPass);
  const double insertions = k * std::log2(2 + largest / k) * words;  // into a query's list

  // How many examples a run of queries is in, which a warp takes one after another.
  double examples_in(int run) const {
    return lesser(points / largest, 1 + run * points / greater(pairs, points));
  }

  Choice traversal() const {
    const bool is_wide = search.dim > kMaxTreeDim;
    const double lines = std::ceil(dim / 32) * passes, turns = examples_in(kWarp);
    const ScanCost shared_scan =
        is_wide ? ScanCost{(40 + 4 * dim) * turns, (0.0013 + 0.00013 * dim) * turns}
                : ScanCost{35, 0.0008};
    const ScanCost own_scan =
        is_wide ? ScanCost{23 * lines, 0.017 * lines} : ScanCost{13 * passes, 0.003 * passes};
    Choice choice = choose_path(search, search.y.size, pairs, largest, fits_lanes(search),
                                shared_scan, own_scan);
    if (choice.tree) {
      // A walk costs more than this where points fill their space, and less on a surface.
      choice.cost += 54 * insertions + queries * (0.01 * insertions + 0.006 * k * passes) +
                     (queries + kWarp) * k * std::exp2(search.dim) * 0.0035;
    } else if (!choice.shared) {
      choice.cost += 17 * dim + queries * insertions * 0.022;
    }
    return choice;
  }

  double storing() const {
    Arena arena(nullptr);
    const double rounds = std::ceil(queries / StoredScan(search, largest, arena).most_queries);
    return rounds * (6000 + 22 * dim) + dim * (pairs * 9e-5 + (points + queries) * 0.006);
  }

  double selecting_in_warps() const {
    return pairs * (0.0007 * words + 0.0032 * passes) + 3.3 * largest * passes +
           insertions * (35 + 0.017 * queries);
  }

  double selecting_in_blocks() const {
    if (!StoredScan::fits_block(search)) return kInfinity<double>;
    const double sorted = std::exp2(std::ceil(std::log2(greater(k, 64.0)))) * words;
    return pairs * words * 0.0095 + 1.5 * largest + sorted * (9 + 0.045 * queries) + 21 * queries;
  }

  double screening() const {
    // In fewer dimensions, neighbours are often closer than float16 can tell.
    constexpr int kLeastDim = 5;
    if (!can_screen(search) || search.dim < kLeastDim || largest <= 2 * k) return kInfinity<double>;
    const double cost = 34'000 + dim * (8 + 50 * examples_in(16) + 0.009 * points) +
                        pairs * (0.0006 + search.dim * 1.8e-6) +
                        queries * (k + 8) * (0.07 + 0.0008 * dim) +
                        k * (18 + 0.8 * dim + passes * (39 + 0.02 * queries));
    // A long row is likelier to end in another cluster, where the screen cannot rank.
    return passes > 1 ? 1.3 * cost : cost;
  }
};

}  // namespace

Path choose_knn_path(const Search& search, uint64_t pairs, uint32_t largest) {
  const Costs costs{search, double(pairs), double(largest)};
  const Choice traversal = costs.traversal();
  const double in_warps = costs.selecting_in_warps(), in_blocks = costs.selecting_in_blocks();
  const double storing = costs.storing() + lesser(in_warps, in_blocks);
  if (costs.screening() < lesser(storing, traversal.cost)) return {false, true, true, false};
  if (storing < traversal.cost) return {false, in_blocks < in_warps, false, true};
  return traversal;
}

}  // namespace pyg_knn
