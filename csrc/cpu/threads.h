// Work on torch's own threads, borrowed through its stable C interface. A private pool would ignore
// torch.set_num_threads and hang in forked DataLoader workers.
#pragma once

#include <pthread.h>

#include <atomic>
#include <cfenv>
#include <chrono>
#include <exception>
#include <utility>

#include "core/portable.h"

namespace pyg_knn {

// torch_parallel_for and torch_get_num_threads. While they are null, all work is serial.
struct TorchThreads {
  int32_t (*parallel_for)(int64_t, int64_t, int64_t, void (*)(int64_t, int64_t, void*), void*);
  int32_t (*count)(uint32_t*);
};

inline TorchThreads torch_threads{};

inline int thread_count() {
  uint32_t count = 1;
  if (torch_threads.count) torch_threads.count(&count);
  return count;
}

// torch.set_flush_denormal would change distances, and turn small keys into zero.
class DefaultFloatMode {
 public:
  DefaultFloatMode() {
    volatile float denormal = 1e-40f;
    flushes_ = denormal == 0;
    if (!flushes_) return;
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultFloatMode() {
    if (flushes_) std::fesetenv(&saved_);
  }

 private:
  bool flushes_;
  std::fenv_t saved_;
};

// Only Python's main thread may run its signal handlers. `check` throws what they raise.
struct Signals {
  pthread_t main_thread;
  void (*check)();
};

inline Signals signals{};

// Whether the work that this thread shares in has failed on another.
inline thread_local const std::atomic<bool>* has_failed = nullptr;

// For long loops to call every millisecond or so. It throws after Ctrl-C, or another's exception.
__attribute__((noinline)) inline void stop_if_asked() {
  using Clock = std::chrono::steady_clock;
  if (has_failed && has_failed->load(std::memory_order_relaxed)) throw std::exception();
  if (!signals.check || !pthread_equal(pthread_self(), signals.main_thread)) return;
  // Checking takes the interpreter's lock, which another thread may hold for milliseconds.
  static Clock::time_point due;
  if (Clock::now() < due) return;
  signals.check();
  due = Clock::now() + std::chrono::milliseconds(100);
}

// Hands out [0, count) to whichever thread asks next, `step` at a time.
class Tasks {
 public:
  Tasks(int64_t count, int64_t step) : count_(count), step_(step) {}

  template <class Body>
  void each(Body body) {
    for (int64_t first; (first = next_.fetch_add(step_, std::memory_order_relaxed)) < count_;) {
      for (int64_t i = first, end = lesser(first + step_, count_); i < end; ++i) {
        if (i % kTasksPerCheck == kTasksPerCheck - 1) stop_if_asked();
        body(i);
      }
    }
  }

 private:
  static constexpr uint64_t kTasksPerCheck = 32;

  const int64_t count_, step_;
  std::atomic<int64_t> next_{0};
};

// Runs `worker(tasks)` on up to `threads` threads, and passes on the first exception.
template <class Worker>
void run_workers(int64_t count, int threads, Worker worker, int64_t step = 1) {
  Tasks tasks(count, step);
  std::exception_ptr error;
  std::atomic<bool> failed{false};
  auto guarded = [&] {
    DefaultFloatMode mode;
    const auto* const outer = has_failed;
    if (!outer) has_failed = &failed;
    try {
      worker(tasks);
    } catch (...) {
      if (!failed.exchange(true)) error = std::current_exception();
    }
    has_failed = outer;
  };
  if (threads > 1 && count > step) {
    const auto call = [](int64_t, int64_t, void* context) {
      (*static_cast<decltype(guarded)*>(context))();
    };
    torch_threads.parallel_for(0, lesser<int64_t>(threads, ceil_div(count, step)), 1, call,
                               &guarded);
  } else {
    guarded();
  }
  if (error) std::rethrow_exception(error);
}

template <class Body>
void parallel_for(int64_t count, int threads, Body body, int64_t step = 1) {
  run_workers(count, threads, [&](Tasks& tasks) { tasks.each(body); }, step);
}

}  // namespace pyg_knn
