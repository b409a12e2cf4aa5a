// Runs a kNN search on CUDA along a given path.
#include "cuda/knn.cuh"
#include "cuda/screen.cuh"
#include "cuda/stored_scan.cuh"

namespace pyg_knn {
namespace {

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

}  // namespace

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
    if (path.stored)
      return StoredScan(search, largest, arena).run(search, path.shared, output, stream);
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
