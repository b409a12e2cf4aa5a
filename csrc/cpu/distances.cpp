// All distances on the CPU, by direct differences. A task meets a block of `own` with a stretch of
// `other` that stays in the cache.
#include "core/backend.h"
#include "cpu/grouping.h"
#include "cpu/pages.h"
#include "cpu/panels.h"

namespace pyg_knn {
namespace {

constexpr int64_t kBlockRows = 16 * kStripRows, kStretchBytes = 128 << 10;

// `panels` has the rows of `other` in `columns`.
template <class T, class Metric>
void fill(const Distances& job, Metric metric, const Panels<T>& panels, int64_t batch, Span rows,
          Span columns) {
  using V = Vector<T>;
  const bool is_triangle = job.layout == Layout::kTriangle;
  const int64_t width = columns.size();
  for (int64_t top = rows.begin; top < rows.end; top += kStripRows) {
    const T* strip[kStripRows];
    point_at_strip(strip, job.own_of<T>(batch), top, rows.end, job.dim);
    T* lines[kStripRows];
    int64_t starts[kStripRows];  // the first column that is stored
    for (int i = 0; i < kStripRows; ++i) {
      lines[i] = static_cast<T*>(job.output) +
                 job.line(batch, lesser<int64_t>(top + i, rows.end - 1)) + columns.begin;
      starts[i] = top + i >= rows.end ? width
                  : is_triangle       ? greater<int64_t>(top + i + 1 - columns.begin, 0)
                                      : 0;
    }
    const auto store_some = [&](int i, int64_t j, V sum) __attribute__((noinline)) {
      const V distances = metric.root(sum);
      if (j >= starts[i]) return store_columns(lines[i] + j, distances, width - j);
      for (int64_t n = starts[i]; n < lesser(j + kLanes<T>, width); ++n)
        lines[i][n] = distances[n - j];
    };
    panels.meet(
        strip, starts[0] / kLanes<T> * kLanes<T>, width, [](int64_t) { return V{}; },
        [&](V sum, V own, V other) { return metric.add(sum, own - other); },
        [&](int i, int64_t j, V sum) {
          j >= starts[i] && j + kLanes<T> <= width ? store(lines[i] + j, metric.root(sum))
                                                   : store_some(i, j, sum);
        });
  }
}

template <class T>
void fill_all(const Distances& job) {
  const int64_t stretch =
      round_up(kStretchBytes / (job.dim * sizeof(T)) + 1, Panels<T>::kPanelRows);
  const int64_t down = ceil_div(job.own_rows, kBlockRows),
                across = ceil_div(job.other_rows, stretch);
  const int64_t pairs = job.batches * job.own_rows * job.other_rows,
                tasks = job.batches * across * down;
  const bool is_triangle = job.layout == Layout::kTriangle;
  prefer_huge_pages(
      job.output, sizeof(T) * (is_triangle ? job.line(0, job.own_rows - 1) + job.own_rows : pairs));
  const int threads = threads_for(pairs / 16 * (job.dim + 8));
  run_workers(
      tasks, threads,
      [&](Tasks& own) {
        Panels<T> panels;
        int64_t held = -1;
        own.each([&](int64_t task) {
          const int64_t strip = task / down, batch = strip / across;
          const int64_t top = task % down * kBlockRows, left = strip % across * stretch;
          const Span rows{uint32_t(top), uint32_t(lesser<int64_t>(top + kBlockRows, job.own_rows))};
          const Span columns{uint32_t(left),
                             uint32_t(lesser<int64_t>(left + stretch, job.other_rows))};
          if (is_triangle && rows.begin >= columns.end) return;
          if (std::exchange(held, strip) != strip) {
            panels.resize(columns.size(), job.dim);
            for (uint32_t j = 0; j < columns.size(); ++j)
              panels.set(j, job.other_of<T>(batch) + (left + j) * job.dim);
          }
          AnyOrder{job.p}.with<T>(
              [&](auto metric) { fill(job, metric, panels, batch, rows, columns); });
        });
      },
      tasks / (16 * threads) + 1);
}

}  // namespace

void run(const Distances& job, Stream) {
  with_scalar(job.is_double, [&](auto scalar) { fill_all<decltype(scalar)>(job); });
}

}  // namespace pyg_knn
