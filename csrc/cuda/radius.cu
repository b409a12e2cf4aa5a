// The radius search on CUDA: one traversal counts the rows, a prefix sum lays them out, and a
// second traversal writes them into place.
#include "cuda/radius.cuh"

#include <cub/block/block_scan.cuh>
#include <cub/device/device_scan.cuh>

#include "cuda/path.cuh"

namespace pyg_knn {
namespace {

struct Add {
  __device__ int64_t operator()(int64_t a, int64_t b) const { return a + b; }
  __device__ Tally operator()(Tally a, Tally b) const {
    return {a.edges + b.edges, greater(a.widest, b.widest)};
  }
};

constexpr int kSumThreads = 1024;
constexpr uint32_t kMostShortRows = 64 * kSumThreads;

// Small searches are bound by the host, and this one launch stands in for four calls. Each block
// adds up all earlier lengths for itself.
__global__ void __launch_bounds__(kSumThreads)
    short_sum_kernel(const uint32_t* lengths, uint32_t rows, int64_t* row_ptr, Tally* mailbox) {
  using Scan = cub::BlockScan<Tally, kSumThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ typename Scan::TempStorage shared[2];
  const uint32_t row = global_thread(), length = row < rows ? lengths[row] : 0;
  Tally earlier{}, all_earlier, sum{length, length};
#pragma unroll 8
  for (uint32_t i = threadIdx.x; i < blockIdx.x * kSumThreads; i += kSumThreads)
    earlier = Add{}(earlier, {lengths[i], lengths[i]});
  Scan(shared[0]).InclusiveScan(earlier, earlier, Add{}, all_earlier);
  Scan(shared[1]).InclusiveScan(sum, sum, Add{});
  sum = Add{}(sum, all_earlier);
  if (row == 0) row_ptr[0] = 0;
  if (row < rows) row_ptr[row + 1] = sum.edges;
  if (row == rows - 1 && mailbox) *mailbox = sum;
}

class CudaRadiusSearch : public RadiusSearch {
 public:
  CudaRadiusSearch(const Search& search, const Reach& reach, uint64_t pairs, Path path,
                   Stream stream)
      : RadiusSearch(search, reach),
        pairs_(pairs),
        path_(path),
        stream_(static_cast<cudaStream_t>(stream)),
        ordered_(search) {
    if (!is_short()) check(long_sum(nullptr));
    tree_bytes_ = path.tree ? tree_scratch_bytes(search) : 0;
    scratch_bytes_ = lay_out(nullptr);
  }

  size_t scratch_bytes() const override { return scratch_bytes_; }

  void prepare(void* scratch) override {
    lay_out(scratch);
    if (path_.tree) tree_ = build_tree(ordered_, scratch, stream_);
  }

  Tally count(uint64_t most_edges, void* mailbox) override {
    const bool tallies = !is_short() || uint64_t{reach_.rows} * search_.k > most_edges;
    if (tallies) check(cudaMemsetAsync(tally_, 0, sizeof(Tally), stream_));
    with_space(search_, [&](auto scalar, auto width) {
      RadiusKernels<decltype(scalar), width()>::count(
          {ordered_, tree_, reach_}, {lengths_, tallies ? tally_ : nullptr, most_edges},
          path_.shared, stream_);
    });
    if (tallies)
      check(cudaMemcpyAsync(mailbox, tally_, sizeof(Tally), cudaMemcpyDeviceToHost, stream_));
    if (is_short()) {
      launch(short_sum_kernel, ceil_div(reach_.rows, kSumThreads), kSumThreads, stream_, lengths_,
             reach_.rows, row_ptr_, tallies ? nullptr : on_device(static_cast<Tally*>(mailbox)));
    }
    wait_for(stream_);
    if (!is_short()) check(long_sum(sum_scratch_));
    return counted_ = *static_cast<Tally*>(mailbox);
  }

  void write(RadiusOutput output, std::optional<uint32_t> table) override {
    output.row_ptr = table ? nullptr : row_ptr_;
    const uint32_t widest = table.value_or(counted_.widest);
    // A tree gives a long row in several passes, each over all of it. A scan meets it in order.
    const double passes = widest / kRowPerPass;
    const bool rescans =
        passes >= kLeastPassesToScan && counted_.edges * passes * kPairsPerEdge > pairs_;
    RadiusTask task =
        rescans ? RadiusTask{search_, {}, reach_} : RadiusTask{ordered_, tree_, reach_};
    task.search.k = widest;
    const LaneShare lanes = path_.shared ? lane_share(widest, table.has_value()) : LaneShare{};
    with_space(search_, [&](auto scalar, auto width) {
      RadiusKernels<decltype(scalar), width()>::write(task, output, lanes, stream_);
    });
  }

 private:
  static constexpr int kLeastPassesToScan = 4;
  static constexpr int kPairsPerEdge = 8;  // that a scan gets through while a pass takes one edge

  size_t lay_out(void* scratch) {
    Arena arena(scratch);
    arena.take<char>(tree_bytes_);
    tally_ = arena.take<Tally>(1);
    lengths_ = arena.take<uint32_t>(size_t{reach_.rows} + 1);
    row_ptr_ = arena.take<int64_t>(size_t{reach_.rows} + 1);
    sum_scratch_ = arena.take<char>(sum_bytes_);
    return arena.used();
  }

  // Every warp takes shared memory for the widest row, and the less it takes, the more warps run.
  LaneShare lane_share(uint32_t widest, bool is_table) const {
    constexpr uint32_t kAlwaysFine = 95, kMost = LaneShare::kWidest, kLeastSpare = 8;
    const uint32_t mean = is_table ? widest : counted_.edges / reach_.rows;
    if (mean > kMost) return {};
    if (const uint32_t most = lesser(greater(kAlwaysFine, 2 * mean), kMost); widest > most)
      return {most, 0};
    // Only a cap, or a table's width, turns points away.
    if (!is_table && widest < search_.k) return {widest, 0};
    // Cutting rows back is slow, and so is running fewer warps.
    const bool mostly_full = 4 * mean > 3 * widest;
    return {widest, mostly_full ? LaneShare::kMostSpare : kLeastSpare};
  }

  bool is_short() const { return reach_.rows <= kMostShortRows; }

  // The slot after the last length is read, and adds to nothing.
  cudaError_t long_sum(void* scratch) {
    return cub::DeviceScan::ExclusiveScan(scratch, sum_bytes_, lengths_, row_ptr_, Add{},
                                          int64_t{0}, reach_.rows + 1, stream_);
  }

  const uint64_t pairs_;
  const Path path_;
  const cudaStream_t stream_;
  Search ordered_;  // as the tree has the clouds
  Tree tree_{};
  Tally counted_{};
  size_t tree_bytes_, sum_bytes_ = 0, scratch_bytes_;
  Tally* tally_;
  uint32_t* lengths_ = nullptr;
  int64_t* row_ptr_ = nullptr;
  void* sum_scratch_;
};

}  // namespace

std::unique_ptr<RadiusSearch> radius_search(const Search& search, const Reach& reach,
                                            uint64_t pairs, uint32_t largest,
                                            std::optional<Path> path, Stream stream) {
  constexpr ScanCost kSharedScan{45, 0.0011}, kOwnScan{24, 0.004};  // for both passes
  const Path chosen = choose_path(search, reach.rows, pairs, largest, true, kSharedScan, kOwnScan);
  return std::make_unique<CudaRadiusSearch>(search, reach, pairs, path.value_or(chosen), stream);
}

}  // namespace pyg_knn
