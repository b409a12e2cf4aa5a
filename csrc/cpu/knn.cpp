// The kNN search on the CPU.
#include "cpu/examples.h"
#include "cpu/nearest_lists.h"
#include "cpu/walk.h"

namespace pyg_knn {
namespace {

// One thread's buffers, reused from example to example.
template <class T, int D>
class Searcher {
  using Node = typename Tree<T, D>::Node;

 public:
  Searcher(const Search& search, Path path, const Output& output)
      : search_(search), path_(path), output_(output), x_(search.dim), y_(search.dim) {}

  void run(const Example& example, int threads) {
    x_.build(search_.x, example.points, path_.tree, threads);
    if (!search_.same) y_.build(search_.y, example.queries, path_.tree, threads);
    for (uint32_t query : queries().non_finite_ids()) pad(output_.row(search_, query), 0);
    leaves_.clear();
    Tree<T, D>::list_leaves(queries().root(), leaves_);

    share_leaves(leaves_.size(), threads, lists_,
                 [&](int64_t i, NearestLists<T>& lists) { search_leaf(*leaves_[i], lists); });
  }

 private:
  const Tree<T, D>& queries() const { return search_.same ? x_ : y_; }

  void pad(Row row, uint32_t first) const {
    for (uint32_t rank = first; rank < row.length; ++rank) {
      output_.write(search_, row, rank, no_key<T>());
    }
  }

  void search_leaf(const Node& leaf, NearestLists<T>& lists) const {
    const uint32_t length = search_.row_length({0, x_.root().size});
    if (length > 0) {
      lists.reset(leaf.size, length - (search_.self == Self::kFirst), length);
      Walk(search_, x_, queries(), leaf, lists).run(first_bits(leaf.size));
      lists.merge_all(leaf.size);
    }
    // Local copies, or every store to the output would force them to be read again.
    const Search search = search_;
    const Output output = output_;
    for (uint32_t i = 0; i < leaf.size; ++i) {
      const Row row = output.row(search, queries().ids(leaf)[i]);
      for (uint32_t rank = 0; rank < length; ++rank) {
        output.write(search, row, rank, lists.key(i, length - 1 - rank));
      }
      pad(row, length);
    }
  }

  const Search& search_;
  const Path path_;
  const Output& output_;
  Tree<T, D> x_, y_;
  std::vector<const Node*> leaves_;
  NearestLists<T> lists_;
};

template <class T, int D>
void search_examples(const Search& search, Path path, const Output& output) {
  const Schedule schedule(search);
  schedule.share_small([&](Tasks& tasks) {
    Searcher<T, D> searcher(search, path, output);
    tasks.each([&](int64_t i) { searcher.run(schedule.small[i], 1); });
  });
  DefaultFloatMode mode;
  Searcher<T, D> searcher(search, path, output);
  for (const Example& example : schedule.large) searcher.run(example, schedule.threads);
}

}  // namespace

// Cutting space costs a point about as much as meeting this many queries does.
Path choose_knn_path(const Search& search, uint64_t pairs, uint32_t) {
  constexpr uint64_t kQueriesPerBuild = 32;
  return {pairs > kQueriesPerBuild * search.x.size, true};
}

size_t knn_scratch_bytes(const Search&, Path) { return 0; }

void knn(const Search& search, Path path, const Output& output, void*, Stream) {
  with_space(search.is_double, search.cosine ? 0 : search.dim, [&](auto scalar, auto width) {
    using T = decltype(scalar);
    prefer_huge_pages<T>(output, search, search.y.size);
    search_examples<T, width()>(search, path, output);
  });
}

}  // namespace pyg_knn
