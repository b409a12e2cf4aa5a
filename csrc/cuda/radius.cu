// The radius search on CUDA: one traversal counts the rows, a prefix sum lays them out, and a
// second traversal writes them into place.
#include "cuda/radius.cuh"

#include "cuda/path.cuh"

namespace pyg_knn {
namespace {

class CudaRadiusSearch : public RadiusSearch {
 public:
  CudaRadiusSearch(const Search& search, const Reach& reach, uint64_t pairs, Path path,
                   Stream stream)
      : RadiusSearch(search, reach),
        pairs_(pairs),
        path_(path),
        stream_(static_cast<cudaStream_t>(stream)),
        ordered_(search) {
    tree_bytes_ = path.tree ? tree_scratch_bytes(search) : 0;
    scratch_bytes_ = lay_out(nullptr);
  }

  size_t scratch_bytes() const override { return scratch_bytes_; }

  void prepare(void* scratch) override {
    lay_out(scratch);
    if (path_.tree) tree_ = build_tree(ordered_, scratch, stream_);
  }

  Tally count(uint64_t most_edges, void* mailbox) override {
    const auto count_rows = [&](const Counting& counting) {
      with_narrow_space([&](auto kernels) {
        kernels.count({ordered_, tree_, reach_}, counting, path_.shared, stream_);
      });
    };
    return counted_ = layout_.count(search_.k, most_edges, mailbox, stream_, count_rows);
  }

  void write(RadiusOutput output, std::optional<uint32_t> table) override {
    output.row_ptr = table ? nullptr : layout_.row_ptr;
    const uint32_t widest = table.value_or(counted_.widest);
    // A tree gives a long row in several passes, each over all of it. A scan meets it in order.
    const double passes = widest / kRowPerPass;
    const bool rescans =
        passes >= kLeastPassesToScan && counted_.edges * passes * kPairsPerEdge > pairs_;
    RadiusTask task =
        rescans ? RadiusTask{search_, {}, reach_} : RadiusTask{ordered_, tree_, reach_};
    task.search.k = widest;
    const LaneShare lanes = path_.shared ? lane_share(widest, table.has_value()) : LaneShare{};
    with_narrow_space([&](auto kernels) { kernels.write(task, output, lanes, stream_); });
  }

 private:
  static constexpr int kLeastPassesToScan = 4;
  static constexpr int kPairsPerEdge = 8;  // that a scan gets through while a pass takes one edge

  template <class Body>
  void with_narrow_space(Body body) const {
    with_space(search_, [&](auto scalar, auto width) {
      if constexpr (width() > 0) body(RadiusKernels<decltype(scalar), width()>{});
    });
  }

  size_t lay_out(void* scratch) {
    Arena arena(scratch);
    arena.take<char>(tree_bytes_);
    layout_ = RowLayout(reach_.rows, arena);
    return arena.used();
  }

  // Every warp takes shared memory for the widest row, and the less it takes, the more warps run.
  LaneShare lane_share(uint32_t widest, bool is_table) const {
    constexpr uint32_t kAlwaysFine = 95, kMost = LaneShare::kWidest, kLeastSpare = 8;
    const uint32_t mean = is_table ? widest : counted_.edges / reach_.rows;
    if (mean > kMost) return {};
    if (const uint32_t most = lesser(greater(kAlwaysFine, 2 * mean), kMost); widest > most) {
      return {most, 0};
    }
    // Only a cap, or a table's width, turns points away.
    if (!is_table && widest < search_.k) return {widest, 0};
    // Cutting rows back is slow, and so is running fewer warps.
    const bool mostly_full = 4 * mean > 3 * widest;
    return {widest, mostly_full ? LaneShare::kMostSpare : kLeastSpare};
  }

  const uint64_t pairs_;
  const Path path_;
  const cudaStream_t stream_;
  Search ordered_;  // as the tree has the clouds
  Tree tree_{};
  Tally counted_{};
  size_t tree_bytes_, scratch_bytes_;
  RowLayout layout_;
};

}  // namespace

std::unique_ptr<RadiusSearch> radius_search(const Search& search, const Reach& reach,
                                            uint64_t pairs, uint32_t largest,
                                            std::optional<Path> path, Stream stream) {
  if (search.dim > kMaxTreeDim) return wide_radius_search(search, reach, pairs, largest, stream);
  constexpr ScanCost kSharedScan{45, 0.0011}, kOwnScan{24, 0.004};  // for both passes
  const Path chosen = choose_path(search, reach.rows, pairs, largest, true, kSharedScan, kOwnScan);
  return std::make_unique<CudaRadiusSearch>(search, reach, pairs, path.value_or(chosen), stream);
}

}  // namespace pyg_knn
