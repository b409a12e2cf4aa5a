// The derivative of all distances for one side, on the CPU. A task takes a tile of `own` through
// `other`. It first lays the weights of a tile of pairs out with a row of `own` to each SIMD lane,
// and then adds up a few coordinates at a time in registers.
#include <vector>

#include "core/backend.h"
#include "cpu/grouping.h"
#include "cpu/maths.h"
#include "cpu/pages.h"

namespace pyg_knn {
namespace {

// One thread's buffers, reused from tile to tile.
template <class T>
class Puller {
  using V = Vector<T>;
  static constexpr int kSize = kLanes<T>, kCoordinates = 4, kVectors = kVectorBytes == 64 ? 2 : 1;
  // A lone vector needs more sums side by side to hide their latency.
  static constexpr int kMostCoordinates = kVectors == 1 ? 6 : kCoordinates;

 public:
  static constexpr int kOwnRows = 512 / sizeof(T), kOtherRows = 128;

  explicit Puller(const Pull& job) : job_(job), width_(job.dim + kCoordinates - 1) {}

  template <class Metric>
  void run(Metric metric, int64_t batch, uint32_t top) {
    const int dim = job_.dim, rows = lesser<uint32_t>(kOwnRows, job_.own_rows - top);
    const int vectors = round_up(ceil_div(rows, kSize), kVectors);
    pitch_ = vectors + (kVectors == 1 && vectors % 8 == 0);  // or lines would share cache sets
    own_.assign(width_ * pitch_, V{});
    totals_.assign(width_ * pitch_, V{});
    weights_.resize(pitch_ * round_up(lesser<uint32_t>(kOtherRows, job_.other_rows), kSize));
    if (Metric::kUsesDistance) scales_.resize(weights_.size());
    const T* own = job_.own_of<T>(batch) + int64_t{top} * dim;
    for (int64_t i = 0; i < rows; ++i) {
      for (int c = 0; c < dim; ++c) at(own_, c, i) = own[i * dim + c];
    }
    for (int64_t first = 0; first < job_.other_rows; first += kOtherRows) {
      const int count = lesser<int64_t>(kOtherRows, job_.other_rows - first);
      read(weights_, job_.gradients, job_.one_gradient, batch, top, rows, first, count);
      if constexpr (Metric::kUsesDistance) {
        read(scales_, job_.distances, false, batch, top, rows, first, count);
        for (int64_t n = 0; n < count * pitch_; ++n) {
          weights_[n] = metric.weight(weights_[n], scales_[n]);
          if constexpr (Metric::kUsesScale) scales_[n] = metric.scale(scales_[n]);
        }
      }
      const T* other = job_.other_of<T>(batch) + first * dim;
      for (int v = 0; v < vectors; v += kVectors) {
        int c = 0;
        for (; c + kMostCoordinates <= dim; c += kMostCoordinates)
          add<kMostCoordinates, true>(metric, other, count, v, c);
        for (; c < dim; c += kCoordinates) add<kCoordinates, false>(metric, other, count, v, c);
      }
    }
    T* output = static_cast<T*>(job_.output) + (batch * job_.own_rows + top) * dim;
    for (int64_t i = 0; i < rows; ++i) {
      for (int c = 0; c < dim; ++c) output[i * dim + c] = at(totals_, c, i);
    }
  }

 private:
  T& at(std::vector<V>& lines, int64_t line, int64_t i) const {
    return reinterpret_cast<T*>(lines.data() + line * pitch_)[i];
  }

  // Square by square. Lanes past the last row are left as they were, and reach no result.
  void read(std::vector<V>& tile, const void* array, bool is_one, int64_t batch, uint32_t top,
            int rows, uint32_t first, int count) const {
    const T* values = static_cast<const T*>(array);
    const bool is_triangle = job_.layout == Layout::kTriangle;
    if (is_one && !is_triangle) return std::fill(tile.begin(), tile.end(), broadcast(*values));
    const bool by_own = job_.own_comes_first(top, first);
    for (int line = 0; line < (by_own ? rows : count); line += kSize) {
      for (int place = 0; place < (by_own ? count : rows); place += kSize) {
        const int i = by_own ? line : place, j = by_own ? place : line;
        const uint32_t own = top + i, other = first + j;
        if (is_one || i + kSize > rows || j + kSize > count || (is_triangle && own == other)) {
          for (int b = j; b < lesser(j + kSize, count); ++b) {
            for (int a = i; a < lesser(i + kSize, rows); ++a) {
              at(tile, b, a) = job_.has(top + a, first + b)
                                   ? values[is_one ? 0 : job_.offset(batch, top + a, first + b)]
                                   : 0;
            }
          }
          continue;
        }
        const bool turns = job_.own_comes_first(own, other);
        V square[kSize];
#pragma GCC unroll 16
        for (int n = 0; n < kSize; ++n) {
          const T* source =
              values + job_.line(batch, (turns ? own : other) + n) + (turns ? other : own);
          square[n] = load<V>(source);
          prefetch_soon(source, 2 * kLine);
        }
        if (turns) transpose(square);
#pragma GCC unroll 16
        for (int n = 0; n < kSize; ++n) tile[(j + n) * pitch_ + i / kSize] = square[n];
      }
    }
  }

  // Unless they are `Whole`, the last coordinate stands in for those past it.
  template <int Coordinates, bool Whole, class Metric>
  __attribute__((noinline)) void add(Metric metric, const T* other, int count, int v, int first) {
    constexpr int kAll = Coordinates * kVectors;
    const int64_t pitch = pitch_, dim = job_.dim;
    const auto place = [&](int n) { return (first + n / kVectors) * pitch + v + n % kVectors; };
    V own[kAll], totals[kAll] = {};
#pragma GCC unroll 16
    for (int n = 0; n < kAll; ++n) own[n] = own_[place(n)];
    for (int j = 0; j < count; ++j, other += dim) {
#pragma GCC unroll 16
      for (int n = 0; n < kAll; ++n) {
        const int64_t pair = j * pitch + v + n % kVectors;
        const int64_t c = int64_t{first} + n / kVectors;
        const V difference = own[n] - other[Whole ? c : lesser(c, dim - 1)];
        totals[n] = metric.pull(totals[n], difference, weights_[pair],
                                Metric::kUsesScale ? scales_[pair] : V{});
      }
    }
#pragma GCC unroll 16
    for (int n = 0; n < kAll; ++n) totals_[place(n)] += totals[n];
  }

  const Pull& job_;
  const int64_t width_;
  int64_t pitch_;                    // the vectors of a line, which has all rows of the tile
  std::vector<V> own_, totals_;      // a line for each coordinate
  std::vector<V> weights_, scales_;  // a line for each row of `other`
};

void pull_side(const Pull& job) {
  with_scalar(job.is_double, [&](auto scalar) {
    using T = decltype(scalar);
    const int64_t tiles = ceil_div(job.own_rows, Puller<T>::kOwnRows), tasks = job.batches * tiles;
    const int threads =
        threads_for(job.batches * job.own_rows * job.other_rows / 16 * (job.dim + 16));
    run_workers(
        tasks, threads,
        [&](Tasks& own) {
          Puller<T> puller(job);
          own.each([&](int64_t task) {
            AnyOrder{job.p}.with<T>([&](auto metric) {
              puller.run(metric, task / tiles, task % tiles * Puller<T>::kOwnRows);
            });
          });
        },
        tasks / (64 * threads) + 1);
  });
}

}  // namespace

size_t scratch_bytes(const Pull&) { return 0; }

void run(const Pull& job, void*, Stream) { job.each_side(pull_side); }

}  // namespace pyg_knn
