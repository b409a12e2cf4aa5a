// How threads share a search. Small examples go whole to one thread each; a large one is built and
// searched by all of them.
#pragma once

#include <vector>

#include "core/search.h"
#include "cpu/threads.h"

namespace pyg_knn {

struct Example {
  int64_t number;
  Span points, queries;

  int64_t work() const { return int64_t{queries.size()} + points.size() / 8; }
};

// The examples that have queries.
struct Schedule {
  // Waking the threads costs about as much as searching this many coordinates.
  static constexpr int64_t kLeastSharedWork = 1024;

  int threads;
  std::vector<Example> small, large;

  Schedule(const Cloud& points, const Cloud& queries, int dim) {
    const int64_t work = Example{0, {0, points.size}, {0, queries.size}}.work();
    threads = work * dim < kLeastSharedWork ? 1 : thread_count();
    Spans of_points(points), of_queries(queries);
    for (int64_t position = 0, number = -1; position < queries.size;) {
      number = queries.ptr ? number + 1 : queries.example_at(position);
      const Example example{number, of_points.of(number), of_queries.of(number)};
      if (example.queries.size() == 0) continue;
      const bool is_large = threads > 1 && example.work() > work / (2 * threads) &&
                            example.work() * dim >= kLeastSharedWork * threads / 2;
      (is_large || example.work() == work ? large : small).push_back(example);
      position = example.queries.end;
    }
  }

  // Runs `worker(tasks)` on the threads, with a task for each small example.
  template <class Worker>
  void share_small(Worker worker) const {
    // Asking for the next task can cost as much as a tiny example does.
    constexpr int64_t kWorkPerTask = 512;
    int64_t largest = 1;
    for (const Example& example : small) largest = greater(largest, example.work());
    const int64_t count = small.size();
    run_workers(count, threads, worker, lesser(kWorkPerTask / largest, count / (4 * threads)) + 1);
  }

  explicit Schedule(const Search& search) : Schedule(search.x, search.y, search.dim) {}
};

// Calls `body(i, collector)` for each of `count` leaves of queries. A lone thread reuses `spare`.
template <class Collector, class Body>
void share_leaves(int64_t count, int threads, Collector& spare, Body body) {
  constexpr int64_t kLeavesPerTask = 16;
  if (threads == 1) {
    for (int64_t i = 0; i < count; ++i) {
      if (i > 0) stop_if_asked();
      body(i, spare);
    }
    return;
  }
  const auto worker = [&](Tasks& tasks) {
    Collector own{};
    tasks.each([&](int64_t i) {
      stop_if_asked();
      body(i, own);
    });
  };
  run_workers(count, threads, worker, lesser(kLeavesPerTask, count / (4 * threads) + 1));
}

}  // namespace pyg_knn
