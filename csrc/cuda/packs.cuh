// Neighbouring columns that one thread moves with one instruction.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#undef NDEBUG
#include <cassert>

#include "core/reducers.h"
#include "cuda/launch.cuh"

namespace pyg_knn {

template <int Count, class Body>
__device__ __forceinline__ void unrolled(Body body) {
#pragma unroll
  for (int n = 0; n < Count; ++n) body(n);
}

template <class T, int Size>
struct alignas(lesser<size_t>(sizeof(T) * Size, 16)) Pack {
  T at[Size];
};

template <int Size, class T>
__device__ __forceinline__ void store_pack(T* address, Pack<T, Size> pack) {
  *reinterpret_cast<Pack<T, Size>*>(address) = pack;
}

template <class T>
__device__ __forceinline__ Wide<T> widen(T value) {
  if constexpr (std::is_same_v<T, Half>) {
    return __half2float(__ushort_as_half(value.bits));
  } else if constexpr (std::is_same_v<T, BFloat>) {
    return __uint_as_float(uint32_t{value.bits} << 16);
  } else {
    return value;
  }
}

// A pack as it waits in registers. Halves stay in pairs, or the compiler would give each its own.
template <class T, int Size>
class Loaded {
 public:
  __device__ __forceinline__ void load(const void* array, int64_t offset) {
    words_ = *reinterpret_cast<const Words*>(static_cast<const T*>(array) + offset);
  }

  __device__ __forceinline__ Wide<T> operator[](int column) const {
    if constexpr (kPaired) {
      return widen(T{uint16_t(words_.at[column / 2] >> column % 2 * 16)});
    } else {
      return widen(words_.at[column]);
    }
  }

 private:
  static constexpr bool kPaired = sizeof(T) == 2 && Size > 1;
  using Words = std::conditional_t<kPaired, Pack<uint32_t, (Size + 1) / 2>, Pack<T, Size>>;
  Words words_;
};

template <class T, class From>
__device__ __forceinline__ T narrow(From value) {
  if constexpr (std::is_same_v<T, Half>) {
    return {__half_as_ushort(__float2half_rn(value))};
  } else if constexpr (std::is_same_v<T, BFloat>) {
    return {__bfloat16_as_ushort(__float2bfloat16_rn(value))};
  } else {
    return T(value);
  }
}

// Calls `body(size)` with the constant size of the packs that suit these arrays of `width` columns.
// Results need no check, because they are fresh allocations.
template <class T, class Body>
auto with_pack_size(int64_t width, std::initializer_list<const void*> arrays, Body body) {
  if constexpr (!std::is_integral_v<T>) {
    constexpr int kSize = 16 / sizeof(Wide<T>);
    bool fits = width % kSize == 0;
    for (const void* array : arrays) fits &= reinterpret_cast<uintptr_t>(array) % 16 == 0;
    if (fits) return body(std::integral_constant<int, kSize>{});
  }
  return body(std::integral_constant<int, 1>{});
}

// Keeps indices in range, and reports at the end: an assert in a loop would stall its loads.
class RangeGuard {
 public:
  __device__ __forceinline__ uint32_t operator()(int64_t index, uint32_t size) {
    const bool is_right = uint64_t(index) < size;
    all_right_ &= is_right;
    return is_right ? index : 0;
  }

  __device__ __forceinline__ ~RangeGuard() {
    assert(all_right_ && "pyg_knn: an index is negative, or past the size that it refers to");
  }

 private:
  bool all_right_ = true;
};

// Cuts rows of `packs` into equal tiles, of which a block takes one.
struct Tiles {
  uint32_t count, packs;

  Tiles(int64_t row_packs, int most)
      : count(ceil_div(row_packs, most)), packs(ceil_div(row_packs, count)) {}
};

}  // namespace pyg_knn
