// The kNN search on the CPU. Small examples go whole to one thread each; a large one is built and
// searched by all of them.
#include <numeric>

#include "cpu/nearest_lists.h"
#include "cpu/walk.h"

namespace pyg_knn {
namespace {

// Waking the threads costs about as much as searching this many coordinates.
constexpr int64_t kLeastSharedWork = 1024;
constexpr int64_t kLeavesPerTask = 16;

struct Example {
  Span points, queries;

  int64_t work() const { return int64_t{queries.size()} + points.size() / 8; }
};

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

    const int64_t count = leaves_.size();
    const int64_t step = lesser(kLeavesPerTask, count / (4 * threads) + 1);
    run_workers(ceil_div(count, step), threads, [&](Tasks& tasks) {
      NearestLists<T> own;
      tasks.each([&](int64_t task) {
        for (int64_t i = task * step; i < lesser(count, (task + 1) * step); ++i) {
          search_leaf(*leaves_[i], threads > 1 ? own : lists_);
        }
      });
    });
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
      Walk(search_, x_, queries(), leaf, lists).run();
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
  const int64_t work = Example{{0, search.x.size}, {0, search.y.size}}.work();
  const int threads = work * search.dim < kLeastSharedWork ? 1 : thread_count();
  std::vector<Example> small, large;
  for (uint32_t position = 0; position < search.y.size;) {
    const int64_t number = search.y.example_at(position);
    const Example example{search.x.span_of(number), search.y.span_of(number)};
    const bool is_large = threads > 1 && example.work() > work / (2 * threads) &&
                          example.work() * search.dim >= kLeastSharedWork * threads / 2;
    (is_large || example.work() == work ? large : small).push_back(example);
    position = example.queries.end;
  }
  run_workers(small.size(), threads, [&](Tasks& tasks) {
    Searcher<T, D> searcher(search, path, output);
    tasks.each([&](int64_t i) { searcher.run(small[i], 1); });
  });
  DefaultFloatMode mode;
  Searcher<T, D> searcher(search, path, output);
  for (const Example& example : large) searcher.run(example, threads);
}

}  // namespace

// Cutting space costs a point about as much as meeting this many queries does.
Path choose_path(const Search& search, uint64_t pairs, uint32_t) {
  constexpr uint64_t kQueriesPerBuild = 32;
  return {pairs > kQueriesPerBuild * search.x.size, true};
}

size_t knn_scratch_bytes(const Search&, Path) { return 0; }

void knn(const Search& search, Path path, const Output& output, void*, Stream) {
  with_scalar(search.is_double, [&](auto scalar) {
    using T = decltype(scalar);
    const size_t slots =
        output.row_ptr ? output.row_ptr[search.y.size] : size_t{search.y.size} * search.k;
    prefer_huge_pages(output.neighbours, slots * sizeof(int64_t));
    prefer_huge_pages(output.centres, slots * sizeof(int64_t));
    prefer_huge_pages(output.distances, slots * sizeof(T));
    switch (search.cosine ? 0 : search.dim) {
      case 2:
        return search_examples<T, 2>(search, path, output);
      case 3:
        return search_examples<T, 3>(search, path, output);
      case 4:
        return search_examples<T, 4>(search, path, output);
      default:
        return search_examples<T, 0>(search, path, output);
    }
  });
}

}  // namespace pyg_knn
