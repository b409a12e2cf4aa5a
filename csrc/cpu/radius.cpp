// The radius search on the CPU: one walk counts the rows, and a second writes them into place.
#include "cpu/examples.h"
#include "cpu/radius_rows.h"
#include "cpu/walk.h"

namespace pyg_knn {
namespace {

// Smaller examples are cheap to build twice, and their trees would be mostly overhead to keep.
constexpr uint32_t kLeastKept = 256;

template <class T, int D>
class CpuRadiusSearch : public RadiusSearch {
  using Node = typename Tree<T, D>::Node;

  struct Trees {
    Tree<T, D> x, y;
    std::vector<const Node*> leaves;  // of the queries
  };

 public:
  CpuRadiusSearch(const Search& search, const Reach& reach, bool cuts_space)
      : RadiusSearch(search, reach),
        cuts_space_(cuts_space),
        schedule_(search),
        kept_(schedule_.small.size() + schedule_.large.size()) {}

  size_t scratch_bytes() const override { return 0; }
  void prepare(void*) override {}

  Tally count(uint64_t most_edges, void*) override {
    row_ptr_.assign(size_t{reach_.rows} + 1, 0);
    std::atomic<uint64_t> edges{0};
    each_leaf<RowCounts<T>>(
        [](const Trees&) {},
        [&](const Trees& trees, int64_t example, const Node& leaf, RowCounts<T>& counts) {
          if (edges.load(std::memory_order_relaxed) > most_edges) return;
          const uint32_t asking = counts.aim(search_, reach_, example, queries(trees), leaf);
          if (!asking) return;
          counts.reset(search_.k);
          Walk(search_, trees.x, queries(trees), leaf, counts).run(asking);
          uint64_t found = 0;
          for_each_bit(asking, [&](int i) {
            found += row_ptr_[counts.centre(i).query + 1] = counts.length(i);
          });
          edges.fetch_add(found, std::memory_order_relaxed);
        });
    const int64_t widest = *std::max_element(row_ptr_.begin(), row_ptr_.end());
    std::partial_sum(row_ptr_.begin(), row_ptr_.end(), row_ptr_.begin());
    return {edges, uint32_t(widest)};
  }

  void write(RadiusOutput output, std::optional<uint32_t> width) override {
    output.row_ptr = width ? nullptr : row_ptr_.data();
    search_.k = width.value_or(search_.k);
    const size_t slots = prefer_huge_pages<T>(output, search_, reach_.rows);
    prefer_huge_pages(output.shifts, 3 * slots * sizeof(T));
    const auto pad_non_finite = [&](const Trees& trees) {
      for (uint32_t id : queries(trees).non_finite_ids())
        write_row(output, 0, Centre::of(reach_, id), nullptr, 0);
    };
    each_leaf<LowestRows<T>>(pad_non_finite, [&](const Trees& trees, int64_t example,
                                                 const Node& leaf, LowestRows<T>& rows) {
      const uint32_t asking = rows.aim(search_, reach_, example, queries(trees), leaf);
      if (!asking) return;
      rows.reset(search_.k, !cuts_space_);
      Walk(search_, trees.x, queries(trees), leaf, rows).run(asking);
      rows.finish(asking);
      for_each_bit(asking, [&](int i) {
        write_row(output, example, rows.centre(i), rows.row(i), rows.length(i));
      });
    });
  }

 private:
  const Tree<T, D>& queries(const Trees& trees) const { return search_.same ? trees.x : trees.y; }

  // Takes copies, or every store to the output would force them to be read again.
  void write_row(const RadiusOutput output, int64_t example, const Centre centre,
                 const uint32_t* ids, uint32_t found) const {
    if (centre.query == kNoIndex) return;
    const Reach reach = reach_;
    const Row row = output.row(search_, centre.query);
    found = lesser(found, row.length);
    for (uint32_t i = 0; i < found; ++i) centre.write<T>(reach, output, row.begin + i, ids[i]);
    for (uint32_t i = found; i < row.length; ++i)
      centre.write<T>(reach, output, row.begin + i, kNoIndex);
    if (!output.distances) return;
    for (uint32_t i = 0; i < row.length; ++i) {
      static_cast<T*>(output.distances)[row.begin + i] =
          centre.distance<T>(reach, search_.dim, example, i < found ? ids[i] : kNoIndex);
    }
  }

  template <class Collector, class Start, class Body>
  void each_leaf(Start start, Body body) {
    const auto new_trees = [&] {
      return Trees{Tree<T, D>(search_.dim), Tree<T, D>(search_.dim), {}};
    };
    const auto run = [&](const Example& example, std::unique_ptr<Trees>& kept, int threads,
                         Trees& spare, Collector& collector) {
      const bool built = kept != nullptr;
      if (!built && (threads > 1 || example.points.size() + example.queries.size() >= kLeastKept ||
                     kept_.size() == 1)) {
        kept = std::make_unique<Trees>(new_trees());
      }
      Trees& trees = kept ? *kept : spare;
      if (!built) build(trees, example, threads);
      start(trees);
      share_leaves(trees.leaves, threads, collector, [&](const Node& leaf, Collector& own) {
        body(trees, example.number, leaf, own);
      });
    };
    run_workers(schedule_.small.size(), schedule_.threads, [&](Tasks& tasks) {
      Trees spare = new_trees();
      Collector collector;
      tasks.each([&](int64_t i) { run(schedule_.small[i], kept_[i], 1, spare, collector); });
    });
    DefaultFloatMode mode;
    Trees spare = new_trees();
    Collector collector;
    for (size_t i = 0; i < schedule_.large.size(); ++i) {
      run(schedule_.large[i], kept_[schedule_.small.size() + i], schedule_.threads, spare,
          collector);
    }
  }

  void build(Trees& trees, const Example& example, int threads) const {
    trees.x.build(search_.x, example.points, cuts_space_, threads);
    if (!search_.same) trees.y.build(search_.y, example.queries, cuts_space_, threads);
    trees.leaves.clear();
    Tree<T, D>::list_leaves(queries(trees).root(), trees.leaves);
  }

  const bool cuts_space_;
  const Schedule schedule_;
  std::vector<std::unique_ptr<Trees>> kept_;  // those of the small examples, then of the large
  std::vector<int64_t> row_ptr_;
};

}  // namespace

std::unique_ptr<RadiusSearch> radius_search(const Search& search, const Reach& reach,
                                            uint64_t pairs, uint32_t, std::optional<Path> path,
                                            Stream) {
  // Cutting space, and the sorting of rows that it brings, cost a point about as much as meeting
  // this many queries does.
  constexpr uint64_t kQueriesPerBuild = 128;
  const bool cuts_space = path ? path->tree : pairs > kQueriesPerBuild * search.x.size;
  return with_space(search.is_double, search.dim,
                    [&](auto scalar, auto width) -> std::unique_ptr<RadiusSearch> {
                      return std::make_unique<CpuRadiusSearch<decltype(scalar), width()>>(
                          search, reach, cuts_space);
                    });
}

}  // namespace pyg_knn
