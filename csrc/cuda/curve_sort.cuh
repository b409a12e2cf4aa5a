// The radix sort of the keys of cuda/curve.cuh, for cuda/tree.cu alone.
#pragma once

#include <cub/device/device_radix_sort.cuh>

#include "cuda/curve.cuh"
#include "cuda/grid_sort.cuh"
#include "cuda/start.cuh"

namespace pyg_knn {
namespace {

// Up to here one launch sorts in less time than CUB's many.
constexpr uint32_t kMostShortSort = (1 << 19) - 1;
constexpr int kShortPasses = 3;
constexpr int kLeastItemsOfBlock = 2048;

int key_bits(uint32_t size) { return size <= kMostShortSort ? kShortPasses * GridSort::kBits : 32; }

__global__ void __launch_bounds__(GridSort::kThreads, 1)
    short_sort_kernel(uint2* items, uint2* spare, uint32_t size, uint32_t* tallies) {
  const GridSort sort(size, tallies);
#pragma unroll 1
  for (int pass = 0; pass < kShortPasses; ++pass) {
    sort.pass(pass, pass % 2 ? spare : items, nullptr, pass % 2 ? items : spare);
  }
}

// Puts positions in the order of their keys.
class Sorter {
 public:
  Sorter(uint32_t one_size, uint32_t other_size, Arena& arena) {
    for (auto& buffer : buffers_)
      buffer = arena.take<uint2>(round_up(greater(one_size, other_size), kAlignment));
    for (uint32_t size : {one_size, other_size}) {
      size_t bytes = blocks(size) * GridSort::kThreads * sizeof(uint32_t);
      if (size > kMostShortSort) {
        cub::DoubleBuffer<uint32_t> none;
        check(cub::DeviceRadixSort::SortPairs(nullptr, bytes, none, none, size));
      }
      scratch_bytes_ = greater(scratch_bytes_, bytes);
    }
    scratch_ = arena.take<char>(scratch_bytes_);
  }

  Column keys(uint32_t size, int side = 0) const {
    return {reinterpret_cast<uint32_t*>(buffers_[side]), size <= kMostShortSort ? 2u : 1u};
  }

  Column positions(uint32_t size, int side = 0) const {
    const Column before = keys(size, side);
    return {before.first + (before.step == 2 ? 1 : round_up(size, kAlignment)), before.step};
  }

  Column sort(uint32_t size, Stream stream) {
    if (size <= kMostShortSort) {
      launch_as(Start::kTogether, short_sort_kernel, blocks(size), GridSort::kThreads, stream,
                buffers_[0], buffers_[1], size, static_cast<uint32_t*>(scratch_));
      return positions(size, kShortPasses % 2);
    }
    cub::DoubleBuffer<uint32_t> by(keys(size, 0).first, keys(size, 1).first);
    cub::DoubleBuffer<uint32_t> order(positions(size, 0).first, positions(size, 1).first);
    check(cub::DeviceRadixSort::SortPairs(scratch_, scratch_bytes_, by, order, size, 0,
                                          key_bits(size), static_cast<cudaStream_t>(stream)));
    return {order.Current(), 1};
  }

 private:
  static constexpr int kAlignment = 64;  // of the second column, in entries

  static int blocks(uint32_t size) {
    return lesser<int64_t>(ceil_div(size, kLeastItemsOfBlock), current_device().multiprocessors);
  }

  uint2* buffers_[2];
  void* scratch_;
  size_t scratch_bytes_ = 0;
};

}  // namespace
}  // namespace pyg_knn
