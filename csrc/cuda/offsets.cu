#include "cuda/offsets.cuh"

#include <cub/block/block_scan.cuh>
#include <cub/device/device_scan.cuh>

namespace pyg_knn {
namespace {

struct Add {
  __device__ int64_t operator()(int64_t a, int64_t b) const { return a + b; }
  __device__ Tally operator()(Tally a, Tally b) const {
    return {a.edges + b.edges, greater(a.widest, b.widest)};
  }
};

constexpr int kSumThreads = 1024;

// Small searches are bound by the host, and this one launch stands in for four calls. Each block
// adds up all earlier lengths for itself.
__global__ void __launch_bounds__(kSumThreads)
    short_sum_kernel(const uint32_t* lengths, uint32_t rows, int64_t* row_ptr, Tally* mailbox) {
  using Scan = cub::BlockScan<Tally, kSumThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ typename Scan::TempStorage shared[2];
  const uint32_t row = global_thread(), length = row < rows ? lengths[row] : 0;
  Tally earlier{}, all_earlier, sum{length, length};
#pragma unroll 8
  for (uint32_t i = threadIdx.x; i < blockIdx.x * kSumThreads; i += kSumThreads) {
    earlier = Add{}(earlier, {lengths[i], lengths[i]});
  }
  Scan(shared[0]).InclusiveScan(earlier, earlier, Add{}, all_earlier);
  Scan(shared[1]).InclusiveScan(sum, sum, Add{});
  sum = Add{}(sum, all_earlier);
  if (row == 0) row_ptr[0] = 0;
  if (row < rows) row_ptr[row + 1] = sum.edges;
  if (row == rows - 1 && mailbox) post(mailbox, sum);
}

}  // namespace

void sum_offsets(const uint32_t* lengths, uint32_t rows, int64_t* offsets, void* scratch,
                 Tally* mailbox, Stream stream) {
  if (rows <= kMostShortSum) {
    launch(short_sum_kernel, ceil_div(rows, kSumThreads), kSumThreads, stream, lengths, rows,
           offsets, mailbox);
    return;
  }
  size_t bytes = offsets_scratch_bytes(rows);
  check(cub::DeviceScan::ExclusiveScan(scratch, bytes, lengths, offsets, Add{}, int64_t{0},
                                       rows + 1, static_cast<cudaStream_t>(stream)));
}

}  // namespace pyg_knn
