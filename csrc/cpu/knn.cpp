// The kNN search on the CPU. In many dimensions a tree is still the fastest where the points lie
// near a surface of few, so a trial of it decides between that and the screen.
#include "cpu/direct.h"
#include "cpu/screen.h"
#include "cpu/walk.h"

namespace pyg_knn {
namespace {

// One thread's buffers, reused from example to example.
template <class T, int D>
class Searcher {
  using Node = typename Tree<T, D>::Node;

 public:
  Searcher(const Search& search, Path path, const Output& output)
      : search_(search),
        path_(path),
        output_(output),
        x_(search.dim),
        y_(search.dim),
        screen_(search, output) {}

  void run(const Example& example, int threads) {
    if (DirectQueries::suit(search_, example)) return run_direct(example);
    is_built_ = is_screened_ = false;
    if constexpr (D == 0) {
      is_screened_ = wants_screen(example, threads);
      if (is_screened_ && screen_.run(example, threads)) return;
      if (is_screened_ && screen_.was_futile()) screen_won_ = false;
    }
    build(example, threads);
    for (uint32_t query : queries().non_finite_ids()) {
      NearestLists<T>::pad(search_, output_, output_.row(search_, query), 0);
    }
    share_leaves(leaves_.size(), threads, lists_, [&](int64_t i, NearestLists<T>& lists) {
      const Node& leaf = *leaves_[i];
      const uint32_t* ids = queries().ids(leaf);
      const uint32_t chosen =
          is_screened_ ? screen_.unserved(ids, leaf.size) : first_bits(leaf.size);
      lists.write(search_, output_, chosen, ids, search_leaf(leaf, chosen, lists));
    });
  }

 private:
  // Against so few, queries gain less from sharing a leaf with their neighbours than the cuts cost.
  static constexpr uint32_t kFewPoints = 4 * kLeaf;

  void run_direct(const Example& example) {
    const DirectQueries asking(search_, example);
    const uint32_t length = search_.row_length(example.points);
    lists_.reset(asking.size, length, length);
    asking.meet<T, D>(lists_);
    lists_.merge_all(asking.size);
    lists_.write(search_, output_, first_bits(asking.size), asking.ids, length);
  }

  const Tree<T, D>& queries() const { return search_.same ? x_ : y_; }

  void build(const Example& example, int threads) {
    if (std::exchange(is_built_, true)) return;
    x_.build(search_.x, example.points, path_.tree, threads);
    const bool cuts_queries = path_.tree && example.points.size() > kFewPoints;
    if (!search_.same) y_.build(search_.y, example.queries, cuts_queries, threads);
    leaves_.clear();
    Tree<T, D>::list_leaves(queries().root(), leaves_);
  }

  // Returns the length of the lists.
  uint32_t search_leaf(const Node& leaf, uint32_t chosen, NearestLists<T>& lists) const {
    const uint32_t length = search_.row_length({0, x_.root().size});
    if (length == 0 || chosen == 0) return 0;
    lists.reset(leaf.size, length - (search_.self == Self::kFirst), length);
    std::conditional_t<D == 0, AnyOrder, OnlyEuclid>{search_.p}.template with<T>(
        [&](auto metric) { Walk(search_, x_, queries(), leaf, lists, metric).run(chosen); });
    lists.merge_all(leaf.size);
    return length;
  }

  bool wants_screen(const Example& example, int threads) {
    const uint32_t size = example.points.size();
    if (!path_.screen || size < witnesses(search_)) return false;
    if (!path_.tree) return true;
    if (size <= 2 * kLeaf) return false;
    // Examples of one batch and of like sizes are taken to be alike.
    if (size / 2 < tried_size_ && tried_size_ / 2 < size) return screen_won_;
    tried_size_ = size;
    screen_won_ = walk_costs_more(example, threads, Screen<T>::cost(search_, size));
    if (screen_won_) x_ = Tree<T, D>(search_.dim), y_ = Tree<T, D>(search_.dim), is_built_ = false;
    return screen_won_;
  }

  bool walk_costs_more(const Example& example, int threads, double of_query) {
    constexpr int64_t kLeavesPerTrial = 32, kMostTrials = 16;
    build(example, threads);
    const size_t trials = lesser(ceil_div(leaves_.size(), kLeavesPerTrial), kMostTrials);
    const double of_leaf = 1.2 * (search_.dim * sizeof(T) + 40);
    double lead = 0;
    // No later trial could make up for a lead that large.
    for (size_t i = 0; i < trials && lead < (trials - i) * kLeaf * of_query; ++i) {
      const Node& leaf = *leaves_[leaves_.size() * (2 * i + 1) / (2 * trials)];
      if (search_leaf(leaf, first_bits(leaf.size), lists_)) lead += lists_.leaves_met() * of_leaf;
      lead -= leaf.size * of_query;
    }
    return lead > 0;
  }

  const Search& search_;
  const Path path_;
  const Output& output_;
  Tree<T, D> x_, y_;
  std::vector<const Node*> leaves_;
  NearestLists<T> lists_;
  Screen<T> screen_;
  bool is_built_, is_screened_, screen_won_;
  uint32_t tried_size_ = 0;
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
  constexpr int kLeastScreenedDim = 5, kLeastWideDim = 17;
  // With fewer than this, a tree of wide points seldom pays for its trial.
  constexpr uint64_t kQueriesPerTrial = 512;
  const bool screen = search.dim >= kLeastScreenedDim && can_screen(search);
  // With fewer than these in an example, the screen's layout and its lists cost more than it saves.
  constexpr uint64_t kQueriesToScreen = 96, kPointsToScreen = 384;
  if (screen && search.dim >= kLeastWideDim && !search.same &&
      pairs < kQueriesPerTrial * search.x.size) {
    return {false, true,
            pairs >= greater(kQueriesToScreen * search.x.size, kPointsToScreen * search.y.size)};
  }
  const bool tree = pairs > kQueriesPerBuild * search.x.size;
  return {tree, true, tree && screen};
}

size_t knn_scratch_bytes(const Search&, Path, uint32_t) { return 0; }

void knn(const Search& search, Path path, uint32_t, const Output& output, void*, Stream) {
  path.screen &= can_screen(search);
  const bool is_plain = !search.cosine && search.p == 2 && !path.screen;
  with_space(search.is_double, is_plain ? search.dim : 0, [&](auto scalar, auto width) {
    using T = decltype(scalar);
    prefer_huge_pages<T>(output, search, search.y.size);
    search_examples<T, width()>(search, path, output);
  });
}

}  // namespace pyg_knn
