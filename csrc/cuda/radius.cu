// The radius search on CUDA: one traversal counts the rows, a prefix sum lays them out, and a
// second traversal writes them into place.
#include "cuda/radius.cuh"

#include <cub/device/device_scan.cuh>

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
    check(sum_lengths(nullptr));
    tree_bytes_ = path.tree ? tree_scratch_bytes(search) : 0;
    scratch_bytes_ = lay_out(nullptr);
  }

  size_t scratch_bytes() const override { return scratch_bytes_; }

  void prepare(void* scratch) override {
    lay_out(scratch);
    if (path_.tree) tree_ = build_tree(ordered_, scratch, stream_);
  }

  Tally count(uint64_t most_edges, void* mailbox) override {
    const size_t bytes =
        reinterpret_cast<char*>(row_ptr_ + 1 + reach_.rows) - reinterpret_cast<char*>(tally_);
    check(cudaMemsetAsync(tally_, 0, bytes, stream_));
    with_space(search_, [&](auto scalar, auto width) {
      RadiusKernels<decltype(scalar), width()>::count(
          {ordered_, tree_, reach_}, {row_ptr_ + 1, tally_, most_edges}, path_.shared, stream_);
    });
    check(cudaMemcpyAsync(mailbox, tally_, sizeof(Tally), cudaMemcpyDeviceToHost, stream_));
    wait_for(stream_);
    check(sum_lengths(sum_scratch_));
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
    with_space(search_, [&](auto scalar, auto width) {
      RadiusKernels<decltype(scalar), width()>::write(task, output, widest, path_.shared, stream_);
    });
  }

 private:
  static constexpr int kLeastPassesToScan = 4;
  static constexpr int kPairsPerEdge = 8;  // that a scan gets through while a pass takes one edge

  size_t lay_out(void* scratch) {
    Arena arena(scratch);
    arena.take<char>(tree_bytes_);
    tally_ = arena.take<Tally>(1);
    row_ptr_ = arena.take<int64_t>(size_t{reach_.rows} + 1);
    sum_scratch_ = arena.take<char>(sum_bytes_);
    return arena.used();
  }

  cudaError_t sum_lengths(void* scratch) {
    int64_t* const lengths = scratch ? row_ptr_ + 1 : nullptr;
    return cub::DeviceScan::InclusiveSum(scratch, sum_bytes_, lengths, lengths, int(reach_.rows),
                                         stream_);
  }

  const uint64_t pairs_;
  const Path path_;
  const cudaStream_t stream_;
  Search ordered_;  // as the tree has the clouds
  Tree tree_{};
  Tally counted_{};
  size_t tree_bytes_, sum_bytes_ = 0, scratch_bytes_;
  Tally* tally_;
  int64_t* row_ptr_;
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
