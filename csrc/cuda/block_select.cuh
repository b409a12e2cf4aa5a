// Radix selection and sorting of distinct keys by one block. All its threads make every call.
#pragma once

#include <cub/block/block_scan.cuh>

#include "cuda/warp.cuh"

namespace pyg_knn {

inline constexpr int kSelectThreads = 512;

// It lives in shared memory.
template <class U>
class BlockSelect {
  using Word = typename Key<U>::Word;

 public:
  static constexpr uint32_t kRoom = 32768 / sizeof(Key<U>);

  Key<U> keys[kRoom];

  // A key that from `least` to `most` of the keys `key_at(0 ... count - 1)` do not follow. Each
  // pass cuts the range that holds it into equal buckets, and counts those.
  template <class KeyAt>
  __device__ __forceinline__ Key<U> bound(uint32_t count, uint32_t least, uint32_t most,
                                          KeyAt key_at) {
    if (count <= most) return no_key<U>();
    Key<U> first = no_key<U>(), last = least_key<U>();
    each(count, key_at,
         [&](Key<U> key) { keep_lesser(first, key), last.bits = greater(last.bits, key.bits); });
    Word low = least_of_block(first).bits, high = greatest_of_block(last).bits;
    for (uint32_t below = 0;;) {
      const int shift = greater(width_of(high - low) - kDigitBits, 0);
      for (int n = threadIdx.x; n < kBuckets; n += kSelectThreads) buckets_[n] = 0;
      __syncthreads();
      each(count, key_at, [&](Key<U> key) {
        if (key.bits - low <= high - low)
          atomicAdd(buckets_ + uint32_t((key.bits - low) >> shift), 1);
      });
      __syncthreads();
      constexpr int kOwn = kBuckets / kSelectThreads;
      uint32_t sizes[kOwn], starts[kOwn];
      for (int n = 0; n < kOwn; ++n) sizes[n] = buckets_[threadIdx.x * kOwn + n];
      Scan(scan_).ExclusiveSum(sizes, starts);
      for (int n = 0; n < kOwn; ++n) {
        const uint32_t start = below + starts[n];
        if (start < least && least <= start + sizes[n])
          found_ = {threadIdx.x * kOwn + n, start, start + sizes[n]};
      }
      __syncthreads();
      const Bucket found = found_;
      low += Word{found.number} << shift;
      high = low + lesser(high - low, (Word{1} << shift) - 1);
      if (found.end <= most) return Key<U>(high);
      below = found.begin;
    }
  }

  // The `wanted`-th of all `keys`. A mere bound might lie in a wide gap after it.
  __device__ __forceinline__ Key<U> kth(uint32_t wanted) {
    const auto key_at = [&](uint32_t n) { return keys[n]; };
    const Key<U> last = bound(kRoom, wanted, wanted, key_at);
    Key<U> found = least_key<U>();
    each(kRoom, key_at, [&](Key<U> key) {
      if (!(last < key)) found.bits = greater(found.bits, key.bits);
    });
    return greatest_of_block(found);
  }

  // Calls `put(slot, key)` for the keys up to `last`, and returns their number.
  template <class KeyAt, class Put>
  __device__ __forceinline__ uint32_t gather(uint32_t count, Key<U> last, KeyAt key_at, Put put) {
    if (threadIdx.x == 0) gathered_ = 0;
    __syncthreads();
    each(count, key_at, [&](Key<U> key) {
      if (!(last < key)) put(atomicAdd(&gathered_, 1), key);
    });
    __syncthreads();
    return gathered_;
  }

  // The most keys that `sort` takes in as many steps.
  static __device__ __forceinline__ uint32_t as_quick_to_sort(uint32_t count) {
    return 1u << (32 - __clz(greater(count, 64u) - 1));
  }

  // The first `count` of `keys`, by a bitonic network whose further keys would sort last.
  __device__ __forceinline__ void sort(uint32_t count) {
    for (uint32_t half = 1; half < count; half *= 2) {
      for (uint32_t gap = half; gap > 0; gap /= 2) {
        for (uint32_t pair = threadIdx.x, low; (low = pair + (pair & -gap)) < count;
             pair += kSelectThreads) {
          const uint32_t high = low ^ (gap == half ? 2 * half - 1 : gap);
          if (high < count) order(keys[low], keys[high]);
        }
        __syncthreads();
      }
    }
  }

 private:
  static constexpr int kDigitBits = 11, kBuckets = 1 << kDigitBits;
  using Scan = cub::BlockScan<uint32_t, kSelectThreads, cub::BLOCK_SCAN_WARP_SCANS>;

  struct Bucket {
    uint32_t number, begin, end;
  };

  static __device__ __forceinline__ int width_of(Word word) {
    const uint64_t upper = word >> 32 >> 32;
    return upper ? 128 - __clzll(upper) : 64 - __clzll(uint64_t(word));
  }

  // With several loads under way at once.
  template <class KeyAt, class Body>
  static __device__ __forceinline__ void each(uint32_t count, KeyAt key_at, Body body) {
    constexpr int kLoads = 4;
    for (int64_t first = threadIdx.x; first < count; first += kLoads * kSelectThreads) {
      Key<U> loaded[kLoads];
#pragma unroll
      for (int n = 0; n < kLoads; ++n)
        loaded[n] = key_at(lesser<int64_t>(first + n * kSelectThreads, count - 1));
#pragma unroll
      for (int n = 0; n < kLoads; ++n) {
        if (first + n * kSelectThreads < count) body(loaded[n]);
      }
    }
  }

  __device__ __forceinline__ Key<U> least_of_block(Key<U> key) {
    key = warp_min(key);
    if (lane() == 0) of_warps_[threadIdx.x / kWarp] = key;
    __syncthreads();
    key = warp_min(of_warps_[lane() % kWarps]);
    __syncthreads();
    return key;
  }

  __device__ __forceinline__ Key<U> greatest_of_block(Key<U> key) {
    key = least_of_block({~key.distance(), ~key.index()});
    return {~key.distance(), ~key.index()};
  }

  static constexpr int kWarps = kSelectThreads / kWarp;

  uint32_t buckets_[kBuckets];
  typename Scan::TempStorage scan_;
  Key<U> of_warps_[kWarps];
  Bucket found_;
  uint32_t gathered_;
};

}  // namespace pyg_knn
