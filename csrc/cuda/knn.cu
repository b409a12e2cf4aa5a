// The kNN search on CUDA: whether to screen, which traversal, and whether a warp takes 32 queries.
#include "cuda/knn.cuh"
#include "cuda/path.cuh"
#include "cuda/screen.cuh"
#include "cuda/stored_scan.cuh"

namespace pyg_knn {
namespace {

bool fits_lanes(const Search& search) {
  return search.k <= most_lane_slots(search.is_double, search.p == 2);
}

void traverse(const Search& search, const Tree& tree, const Output& output, bool shared,
              const bool* chosen, Stream stream) {
  with_space(search, [&](auto scalar, auto width) {
    using T = decltype(scalar);
    if constexpr (width() == 0 || width() == kMaxTreeDim) {
      if (search.p != 2)
        return launch_knn<T, width(), AnyOrder>(search, tree, output, shared, chosen, stream);
    }
    launch_knn<T, width(), OnlyEuclid>(search, tree, output, shared, chosen, stream);
  });
}

// In nanoseconds, as in cuda/path.cuh.
double cost_of_storing(const Search& search, uint64_t pairs, uint32_t largest, double dim,
                       double passes) {
  Arena arena(nullptr);
  const uint32_t queries = StoredScan(search, largest, arena).most_queries;
  const double rounds = ceil_div(search.y.size, queries);
  const double with_idle_lanes =
      greater<double>(pairs + 16.0 * search.x.size, pairs * double{kWarp} / queries);
  return rounds * (8000 + 100 * dim + largest * passes) + pairs * passes * 0.002 +
         with_idle_lanes * (0.0013 + 0.00013 * dim);
}

}  // namespace

Path choose_knn_path(const Search& search, uint64_t pairs, uint32_t largest) {
  const double dim = search.dim * (search.is_double ? 2 : 1), lines = ceil_div(dim, 32);
  const bool is_wide = search.dim > kMaxTreeDim;
  const ScanCost shared_scan =
      is_wide ? ScanCost{40 + 4 * dim, 0.0013 + 0.00013 * dim} : ScanCost{35, 0.0008};
  const double passes = ceil_div(search.k, kMostOfPass);
  const ScanCost own_scan =
      is_wide ? ScanCost{25 * lines * passes, 0.036 * lines * passes} : ScanCost{13, 0.003};
  Choice choice =
      choose_path(search, search.y.size, pairs, largest, fits_lanes(search), shared_scan, own_scan);
  if (is_wide) {
    const double storing = cost_of_storing(search, pairs, largest, dim, passes);
    choice.stored = storing < choice.cost;
    choice.cost = lesser(choice.cost, storing);
  }

  // In fewer dimensions, neighbours are often closer than float16 can tell.
  constexpr int kLeastScreenedDim = 5;
  const double screening = 35'000 + search.y.size * (search.k + 8.0) * (0.1 + dim / 2000) +
                           search.x.size * (0.15 + dim / 200) +
                           pairs * (0.0005 + search.dim * 3e-6);
  // A walk costs several times this where points fill their space, and less on a surface.
  if (choice.tree) choice.cost += search.y.size * std::exp2(search.dim - 4.0);
  choice.screen = can_screen(search) && search.dim >= kLeastScreenedDim && largest > 2 * search.k &&
                  screening < choice.cost;
  if (choice.screen) choice.shared = true;
  return choice;
}

size_t knn_scratch_bytes(const Search& search, Path path, uint32_t largest) {
  Arena arena(nullptr);
  if (path.screen && can_screen(search)) {
    Screen(search, largest, true, arena);
  } else if (path.stored) {
    StoredScan(search, largest, arena);
  } else if (path.tree) {
    return tree_scratch_bytes(search);
  }
  return arena.used();
}

void knn(const Search& given, Path path, uint32_t largest, const Output& output, void* scratch,
         Stream stream) {
  Search search = given;
  Arena arena(scratch);
  if (!path.screen || !can_screen(search)) {
    if (path.stored) return StoredScan(search, largest, arena).run(search, output, stream);
    const Tree tree = path.tree ? build_tree(search, scratch, stream) : Tree{};
    return traverse(search, tree, output, path.shared, nullptr, stream);
  }
  Screen screen(search, largest, path.shared && fits_lanes(search), arena);
  for (uint32_t first = 0; first < search.y.size; first += screen.most_queries) {
    screen.round = {first, lesser(first + screen.most_queries, search.y.size)};
    pack(search, screen, stream);
    shortlist(screen, stream);
    rank(search, screen, output, stream);
  }
  if (screen.left) traverse(search, Tree{}, output, true, screen.left, stream);
}

}  // namespace pyg_knn
