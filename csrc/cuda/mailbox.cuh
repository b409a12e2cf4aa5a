// Small results that kernels write straight to pinned memory. The host watches for them, and so has
// them before it could learn that the kernel has ended.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstring>

#include "cuda/launch.cuh"

namespace pyg_knn {

// Each word tells by itself that it has come, so the words need no order.
template <class T>
__device__ void post(T* slot, const T& value) {
  uint64_t words[sizeof(T) / sizeof(uint64_t)];
  static_assert(sizeof(words) == sizeof(T));
  memcpy(words, &value, sizeof(T));
#pragma unroll
  for (size_t i = 0; i < sizeof(T) / sizeof(uint64_t); ++i) {
    reinterpret_cast<volatile uint64_t*>(slot)[i] = words[i];
  }
}

// `send(slots)` launches a kernel that posts to each of `count` slots once.
template <class T, class Send>
const T* receive(void* mailbox, int count, Stream stream, Send send) {
  using Clock = std::chrono::steady_clock;
  constexpr uint64_t kEmpty = ~uint64_t{0};
  // After this the runtime waits: it reports errors, and it may let the thread sleep.
  constexpr std::chrono::microseconds kPatience(200);
  auto* word = static_cast<volatile uint64_t*>(mailbox);
  const auto* const end = word + count * sizeof(T) / sizeof(uint64_t);
  std::fill_n(word, end - word, kEmpty);
  send(on_device(static_cast<T*>(mailbox)));
  for (const auto start = Clock::now(); word < end;) {
    if (*word != kEmpty) {
      ++word;
    } else if (Clock::now() - start > kPatience) {
      wait_for(stream);
      break;
    }
  }
  std::atomic_thread_fence(std::memory_order_acquire);
  return static_cast<const T*>(mailbox);
}

}  // namespace pyg_knn
