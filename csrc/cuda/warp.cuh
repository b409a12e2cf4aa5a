// Warp-wide primitives. All 32 lanes make every call.
#pragma once

#include "core/cloud.h"
#include "core/key.h"

namespace pyg_knn {

inline constexpr int kWarp = 32;
inline constexpr uint32_t kAllLanes = 0xffffffff;

__device__ __forceinline__ int lane() { return threadIdx.x % kWarp; }
__device__ __forceinline__ uint32_t ballot(bool vote) { return __ballot_sync(kAllLanes, vote); }
__device__ __forceinline__ bool any_lane(bool vote) { return __any_sync(kAllLanes, vote); }

// How many of `lanes` precede this one.
__device__ __forceinline__ int rank_among(uint32_t lanes) {
  return __popc(lanes & ((1u << lane()) - 1));
}

template <class V>
__device__ __forceinline__ V from_lane(V value, int source) {
  return __shfl_sync(kAllLanes, value, source);
}

template <class T>
__device__ __forceinline__ Key<T> from_lane(Key<T> key, int source) {
  return {from_lane(key.distance(), source), from_lane(key.index(), source)};
}

__device__ __forceinline__ Key<ByIndex> from_lane(Key<ByIndex> key, int source) {
  return {from_lane(key.index(), source)};
}

// The same value, which the compiler must now keep in a register instead of computing it in a loop.
template <class V>
__device__ __forceinline__ V held(V value) {
  return from_lane(value, lane());
}

// Reduces over each aligned group of `Lanes` lanes.
template <int Lanes = kWarp, class V, class Combine>
__device__ __forceinline__ V reduce_lanes(V value, Combine combine) {
#pragma unroll
  for (int mask = Lanes / 2; mask > 0; mask /= 2) {
    value = combine(value, __shfl_xor_sync(kAllLanes, value, mask));
  }
  return value;
}

__device__ __forceinline__ uint32_t warp_min(uint32_t value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_min_sync(kAllLanes, value);
#else
  return reduce_lanes(value, [](uint32_t a, uint32_t b) { return lesser(a, b); });
#endif
}

__device__ __forceinline__ uint64_t warp_min(uint64_t value) {
  const uint32_t high = warp_min(uint32_t(value >> 32));
  return uint64_t{high} << 32 | warp_min(value >> 32 == high ? uint32_t(value) : ~0u);
}

template <class T>
__device__ __forceinline__ Key<T> warp_min(Key<T> key) {
  const auto own = bit_cast<Bits<T>>(key.distance()), least = warp_min(own);
  return {bit_cast<T>(least), warp_min(own == least ? key.index() : kNoIndex)};
}

template <class Unsigned>
__device__ __forceinline__ Unsigned warp_max(Unsigned value) {
  return ~warp_min(~value);
}

__device__ __forceinline__ uint32_t warp_sum(uint32_t value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_add_sync(kAllLanes, value);
#else
  return reduce_lanes(value, [](uint32_t a, uint32_t b) { return a + b; });
#endif
}

// The `wanted`-th least of the values of each aligned team of `Lanes` lanes. If each is the least
// of a group, that bounds the `wanted`-th least of all, and with three groups to each one wanted,
// closely. `each(take)` calls `take` with each of the lane's values.
template <class Unsigned, int Lanes = kWarp, class Each>
__device__ __forceinline__ Unsigned warp_kth_of(Each each, uint32_t wanted) {
  const auto greatest = [&](Unsigned value) {
    return Lanes == kWarp
               ? warp_max(value)
               : reduce_lanes<Lanes>(value, [](auto a, auto b) { return greater(a, b); });
  };
  Unsigned low = ~Unsigned{}, high = 0, found = 0;
  each([&](Unsigned value) { low = lesser(low, value), high = greater(high, value); });
  const Unsigned bound = bisect(
      Unsigned(~greatest(~low)), greatest(high), wanted,
      [&](Unsigned middle) {
        uint32_t count = 0;
        each([&](Unsigned value) { count += value <= middle; });
        return Lanes == kWarp ? warp_sum(count)
                              : reduce_lanes<Lanes>(count, [](auto a, auto b) { return a + b; });
      },
      [](bool open) { return Lanes == kWarp ? open : any_lane(open); });
  each([&](Unsigned value) { found = value <= bound ? greater(found, value) : found; });
  return greatest(found);
}

template <int Lanes = kWarp, class Unsigned, int Count>
__device__ __forceinline__ Unsigned warp_kth(const Unsigned (&values)[Count], uint32_t wanted) {
  const auto each = [&](auto take) {
#pragma unroll
    for (Unsigned value : values) take(value);
  };
  return warp_kth_of<Unsigned, Lanes>(each, wanted);
}

// Calls `body(lane)` in every lane, for each of `lanes` in turn.
template <class Body>
__device__ __forceinline__ void for_each_lane(uint32_t lanes, Body body) {
  for (; lanes; lanes &= lanes - 1) body(__ffs(lanes) - 1);
}

// Cloud::span_of, for an example that all lanes share. They cut a batch vector in 32 at each step.
__device__ __forceinline__ Span warp_span_of(const Cloud& cloud, int64_t example) {
  if (!cloud.batch) return cloud.span_of(example);
  Span span{0, 0};
  for (int shift = (31 - __clz(cloud.size | 1)) / 5 * 5; shift >= 0; shift -= 5) {
    const auto holds = [&](uint32_t first, auto test) {
      const int64_t last = first + (int64_t{lane() + 1} << shift) - 1;
      return last < cloud.size && test(cloud.batch[last]);
    };
    const bool before = holds(span.begin, [&](int64_t value) { return value < example; });
    const bool up_to = holds(span.end, [&](int64_t value) { return value <= example; });
    span.begin += __popc(ballot(before)) << shift;
    span.end += __popc(ballot(up_to)) << shift;
  }
  return span;
}

// The top of a stack of keys in shared memory, Pitch bytes apart. A push is a store and one
// addition. From C++, the compiler would work the address out afresh each time.
template <class T, int Pitch>
class SharedStack {
 public:
  __device__ __forceinline__ explicit SharedStack(Key<T>* top)
      : address_(__cvta_generic_to_shared(top)) {}

  __device__ __forceinline__ void push(Key<T> key) {
    if constexpr (std::is_same_v<T, ByIndex>) {
      asm volatile("st.shared.u32 [%0], %1;" ::"r"(address_), "r"(key.index()) : "memory");
    } else if constexpr (std::is_same_v<T, float>) {
      asm volatile("st.shared.u64 [%0], %1;" ::"r"(address_), "l"(key.bits) : "memory");
    } else {
      asm volatile("st.shared.f64 [%0], %1; st.shared.u32 [%0 + 8], %2;" ::"r"(address_),
                   "d"(key.distance()), "r"(key.index())
                   : "memory");
    }
    address_ += Pitch;
  }

  __device__ __forceinline__ void pop(int count) { address_ -= count * Pitch; }
  __device__ __forceinline__ bool reaches(SharedStack other) const {
    return address_ >= other.address_;
  }
  __device__ __forceinline__ SharedStack above(int count) const {
    SharedStack other = *this;
    other.address_ = held(address_ + count * Pitch);
    return other;
  }
  __device__ __forceinline__ uint32_t count_from(Key<T>* bottom) const {
    return (address_ - SharedStack(bottom).address_) / Pitch;
  }

 private:
  uint32_t address_;
};

// The largest of values that are negative only where they are to be ignored, and never NaN.
template <class T>
__device__ __forceinline__ T warp_max_distance(T value) {
  if constexpr (sizeof(T) == 4) {
    return bit_cast<float>(~warp_min(~bit_cast<uint32_t>(fmaxf(value, 0.0f)) | 0x80000000));
  } else {
    return reduce_lanes(value, [](T a, T b) { return greater(a, b); });
  }
}

}  // namespace pyg_knn
