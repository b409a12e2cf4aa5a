// The radius search on the CPU: one walk counts the rows, and a second pass writes them into place.
// That one follows the first's trail where there is one, and otherwise walks again.
#include "cpu/direct.h"
#include "cpu/radius_counts.h"
#include "cpu/radius_rows.h"
#include "cpu/walk.h"

namespace pyg_knn {
namespace {

// Smaller examples are cheap to build twice, and their trees would be mostly overhead to keep.
constexpr uint32_t kLeastKept = 256;
// For each query: enough for about 50 neighbours.
constexpr size_t kTrailWords = 11, kLongestTrail = 2048;
// In many dimensions, neighbours lie in many leaves and a second walk is dear.
constexpr int kLeastWideDim = 9;
constexpr uint32_t kLeastWideStop = 32;
constexpr size_t kWideTrailWords = 1 << 25, kLongestWideTrail = 1 << 17;
constexpr uint32_t kFewPoints = 16 * kLeaf;  // against which queries are not worth sorting
constexpr int kRowsAhead = 2;
constexpr uint64_t kEdgesPerReport = 1 << 20;  // threads would fight over a running total
constexpr int64_t kCentresPerTask = 1 << 18;

template <class T, int D>
class CpuRadiusSearch : public RadiusSearch {
  using Node = typename Tree<T, D>::Node;

  struct Trees {
    Tree<T, D> x, y;
    const bool is_kept;                   // from the count to the write
    std::vector<const Node*> leaves;      // of the queries
    std::vector<const uint32_t*> trails;  // of each leaf, or null

    Trees(int dim, bool is_kept) : x(dim), y(dim), is_kept(is_kept) {}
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
    assign_on_huge_pages(row_ptr_, size_t{reach_.rows} + 1, int64_t{0});
    const bool is_wide = search_.dim >= kLeastWideDim;
    const size_t longest = is_wide ? kLongestWideTrail : kLongestTrail;
    const uint32_t enough = greater(search_.k, is_wide ? kLeastWideStop : 0);
    const size_t more =
        is_wide ? lesser(size_t{search_.x.size} * search_.y.size / 8, kWideTrailWords) : 0;
    trails_.emplace(kTrailWords * search_.y.size + kLeaf * kLeaf + more);
    farthest_in_trails_ = reach_.farthest;
    alignas(64) std::atomic<uint64_t> edges{0};
    const auto clear_trails = [](Trees& trees) {
      trees.trails.assign(trees.leaves.size(), nullptr);
    };
    const auto note = [&](RowCounts<T>& counts, uint32_t asking) {
      for_each_bit(asking, [&](int i) {
        counts.unreported += row_ptr_[counts.centre(i).query + 1] = counts.length(i);
      });
      if (counts.unreported >= kEdgesPerReport) edges += std::exchange(counts.unreported, 0);
    };
    const auto count_direct = [&](const Example& example, RowCounts<T>& counts) {
      counts.reset(search_.k, enough, longest);
      note(counts, meet_directly(example, counts));
    };
    each_leaf<RowCounts<T>>(
        count_direct, clear_trails,
        [&](Trees& trees, int64_t example, int64_t index, RowCounts<T>& counts) {
          if (edges.load(std::memory_order_relaxed) > most_edges) return;
          const Node& leaf = *trees.leaves[index];
          const uint32_t asking = counts.find_centres(reach_, queries(trees).ids(leaf), leaf.size);
          if (!asking) return;
          for_each_bit(asking, [&](int i) { prefetch(&row_ptr_[counts.centre(i).query + 1]); });
          counts.aim(search_, reach_, example, leaf.low(), leaf.high(), asking);
          counts.reset(search_.k, enough, longest);
          Walk(search_, trees.x, queries(trees), leaf, counts).run(asking);
          if (trees.is_kept) trees.trails[index] = counts.keep_trail(*trails_);
          note(counts, asking);
        });
    const int64_t widest = *std::max_element(row_ptr_.begin(), row_ptr_.end());
    std::partial_sum(row_ptr_.begin(), row_ptr_.end(), row_ptr_.begin());
    return {uint64_t(row_ptr_.back()), uint32_t(widest)};
  }

  void write(RadiusOutput output, std::optional<uint32_t> width) override {
    output.row_ptr = width ? nullptr : row_ptr_.data();
    search_.k = width.value_or(search_.k);
    const size_t slots = prefer_huge_pages<T>(output, search_, reach_.rows);
    prefer_huge_pages(output.shifts, 3 * slots * sizeof(T));
    if (output.centres && cuts_space_) write_centres(std::exchange(output.centres, nullptr));
    const bool has_trails = trails_ && farthest_in_trails_ == reach_.farthest;
    const auto pad_non_finite = [&](const Trees& trees) {
      for (uint32_t id : queries(trees).non_finite_ids()) {
        write_row(output, 0, Centre::of(reach_, id), nullptr, 0);
      }
    };
    const auto write_direct = [&](const Example& example, LowestRows<T>& rows) {
      rows.reset(search_.k, true);
      const uint32_t asking = meet_directly(example, rows);
      rows.finish(asking);
      for_each_bit(asking, [&](int i) {
        write_row(output, example.number, rows.centre(i), rows.row(i), rows.length(i));
      });
    };
    each_leaf<LowestRows<T>>(
        write_direct, pad_non_finite,
        [&](const Trees& trees, int64_t example, int64_t index, LowestRows<T>& rows) {
          const Node& leaf = *trees.leaves[index];
          const uint32_t asking = rows.find_centres(reach_, queries(trees).ids(leaf), leaf.size);
          if (!asking) return;
          if (!width)
            for_each_bit(asking, [&](int i) { prefetch(&row_ptr_[rows.centre(i).query]); });
          rows.reset(search_.k, !cuts_space_);
          if (has_trails && trees.is_kept && trees.trails[index]) {
            follow_trail(trees.trails[index], rows);
          } else {
            rows.aim(search_, reach_, example, leaf.low(), leaf.high(), asking);
            Walk(search_, trees.x, queries(trees), leaf, rows).run(asking);
          }
          rows.finish(asking);
          // Memory is asked for a few rows ahead, so that it arrives while the others are written.
          uint32_t ahead = cuts_space_ ? asking : 0;
          const auto fetch_next = [&] {
            if (!ahead) return;
            const int i = __builtin_ctz(ahead);
            fetch_row(output, rows.centre(i), rows.row(i), rows.length(i));
            ahead &= ahead - 1;
          };
          for (int n = 0; n < kRowsAhead; ++n) fetch_next();
          for_each_bit(asking, [&](int i) {
            fetch_next();
            write_row(output, example, rows.centre(i), rows.row(i), rows.length(i));
          });
        });
  }

 private:
  const Tree<T, D>& queries(const Trees& trees) const { return search_.same ? trees.x : trees.y; }

  // Returns a bit for each query. A periodic search, which needs their box, never comes here.
  template <class Collector>
  uint32_t meet_directly(const Example& example, Collector& collector) const {
    const DirectQueries direct(search_, example);
    const uint32_t asking = collector.find_centres(reach_, direct.ids, direct.size);
    collector.aim(search_, reach_, example.number, nullptr, nullptr, asking);
    direct.meet<T, D>(collector);
    return asking;
  }

  // The rows are written in the tree's order, which is all over the output. This part need not be.
  void write_centres(int64_t* centres) const {
    const auto fill = [&](int64_t row) {
      std::fill(centres + row_ptr_[row], centres + row_ptr_[row + 1], row);
    };
    const int64_t step = ceil_div(reach_.rows, row_ptr_.back() / kCentresPerTask + 1);
    parallel_for(reach_.rows, schedule_.threads, fill, step);
  }

  void fetch_row(const RadiusOutput& output, const Centre& centre, const uint32_t* ids,
                 uint32_t found) const {
    for (uint32_t i = 0; reach_.images && i < found; ++i) prefetch(reach_.images + ids[i]);
    const Row row = output.row(search_, centre.query);
    prefetch(output.neighbours + row.begin, row.length);
    if (output.shifts) {
      prefetch(static_cast<T*>(output.shifts) + 3 * row.begin, 3 * size_t{row.length});
    }
    if (output.distances) prefetch(static_cast<T*>(output.distances) + row.begin, row.length);
  }

  // Takes copies, or every store to the output would force them to be read again.
  void write_row(const RadiusOutput output, int64_t example, const Centre centre,
                 const uint32_t* ids, uint32_t found) const {
    if (centre.query == kNoIndex) return;
    const Reach reach = reach_;
    const Row row = output.row(search_, centre.query);
    found = lesser(found, row.length);
    for (uint32_t i = 0; i < found; ++i) {
      if (ids[i] == kNoIndex) __builtin_unreachable();
      centre.write<T>(output, row.begin + i, centre.neighbour(reach, ids[i]));
    }
    for (uint32_t i = found; i < row.length; ++i) {
      centre.write<T>(output, row.begin + i, {{}, kNoIndex});
    }
    if (!output.distances) return;
    uint32_t done = 0;
    if constexpr (D == 0) done = write_wide_distances(output, row, ids, found);
    for (uint32_t i = done; i < row.length; ++i) {
      static_cast<T*>(output.distances)[row.begin + i] = Centre::distance(
          output, centre.sum_with<T>(reach, search_.dim, example, i < found ? ids[i] : kNoIndex));
    }
  }

  // Returns how many it wrote. A few are quicker one by one.
  uint32_t write_wide_distances(const RadiusOutput& output, Row row, const uint32_t* ids,
                                uint32_t found) const {
    const int64_t dim = search_.dim;
    uint32_t first = 0;
    for (; dim >= kLanes<T> && first + 2 < found; first += kLanes<T>) {
      const T* points[kLanes<T>];
      for (uint32_t i = 0; i < kLanes<T>; ++i) {
        points[i] = static_cast<const T*>(reach_.x) + ids[lesser(first + i, found - 1)] * dim;
      }
      const auto sums = exact_sums(static_cast<const T*>(reach_.y) + row.query * dim, points, dim);
      for (uint32_t i = first; i < lesser(first + kLanes<T>, found); ++i) {
        static_cast<T*>(output.distances)[row.begin + i] =
            Centre::distance(output, sums[i - first]);
      }
    }
    return lesser(first, found);
  }

  // Calls `direct(example, collector)` for each example that needs no trees. For any other it calls
  // `start(trees)`, then `body(trees, example, index, collector)` for each of its leaves of
  // queries.
  template <class Collector, class Direct, class Start, class Body>
  void each_leaf(Direct direct, Start start, Body body) {
    const auto run = [&](const Example& example, std::unique_ptr<Trees>& kept, int threads,
                         Trees& spare, Collector& collector) {
      if (DirectQueries::suit(search_, example)) return direct(example, collector);
      const bool built = kept != nullptr;
      if (!built &&
          (threads > 1 ||
           (int64_t{example.points.size()} + example.queries.size()) * ceil_div(search_.dim, 4) >=
               kLeastKept ||
           kept_.size() == 1)) {
        kept = std::make_unique<Trees>(search_.dim, true);
      }
      Trees& trees = kept ? *kept : spare;
      if (!built) build(trees, example, threads);
      start(trees);
      share_leaves(trees.leaves.size(), threads, collector,
                   [&](int64_t index, Collector& own) { body(trees, example.number, index, own); });
    };
    schedule_.share_small([&](Tasks& tasks) {
      Trees spare(search_.dim, false);
      Collector collector;
      tasks.each([&](int64_t i) { run(schedule_.small[i], kept_[i], 1, spare, collector); });
    });
    DefaultFloatMode mode;
    Trees spare(search_.dim, false);
    Collector collector;
    for (size_t i = 0; i < schedule_.large.size(); ++i) {
      run(schedule_.large[i], kept_[schedule_.small.size() + i], schedule_.threads, spare,
          collector);
    }
  }

  void build(Trees& trees, const Example& example, int threads) const {
    trees.x.build(search_.x, example.points, cuts_space_, threads);
    const bool cuts_queries = cuts_space_ && example.points.size() > kFewPoints;
    if (!search_.same) trees.y.build(search_.y, example.queries, cuts_queries, threads);
    trees.leaves.clear();
    Tree<T, D>::list_leaves(queries(trees).root(), trees.leaves);
  }

  const bool cuts_space_;
  const Schedule schedule_;
  std::vector<std::unique_ptr<Trees>> kept_;  // those of the small examples, then of the large
  std::vector<int64_t> row_ptr_;
  std::optional<Trails> trails_;
  const void* farthest_in_trails_ = nullptr;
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
