// Kernels that give each row a result of its own.
#include <algorithm>

#include "core/backend.h"
#include "cpu/columns.h"
#include "cpu/grouping.h"
#include "cpu/pages.h"

namespace pyg_knn {
namespace {

constexpr uint32_t kAhead = 8;  // rows

// Calls `body(outer, rows)` for all rows, in spans that are worth a task.
template <class Body>
void for_each_span(int64_t outer, uint32_t rows, int64_t width, Body body) {
  constexpr int64_t kValuesOfTask = 1 << 19;
  const int64_t cost = width + 3, values = outer * rows * cost;
  const int threads = threads_for(values / 4);
  const int64_t tasks = threads == 1 ? 1 : round_up(ceil_div(values, kValuesOfTask), threads);
  const int64_t cuts = lesser<int64_t>(ceil_div(tasks, outer), rows);
  parallel_for(
      outer * cuts, threads,
      [&](int64_t task) { body(task / cuts, share_of(rows, task % cuts, cuts)); },
      ceil_div(outer, tasks));
}

template <class S, class V, class T = typename S::Value>
bool spread_rows(const Spread spread, int64_t outer, Span span) {
  constexpr bool kCopies = !S::kHasOwn && !S::kHasSecond;
  constexpr uint32_t kLongRun = 128;
  const auto [index, ptr, rows, count] = spread.groups;
  const int64_t width = spread.width, height = spread.input.height;
  const Matrix<typename S::First> firsts(spread.first, spread.outer * count, width);
  const Matrix<typename S::Second> seconds(spread.second, spread.outer * count, width);
  const Matrix<T> owns(spread.input.values, spread.outer * height, width);
  const int64_t* source = spread.input.source;
  T* output = static_cast<T*>(spread.output) + outer * rows * width;

  const auto write = [&, last = span.end * width](uint32_t row, int64_t group) {
    const int64_t line = outer * count + group;
    const int64_t own_line = outer * height + (S::kHasOwn && source ? source[row] : row);
    for (int64_t column = 0; column < width; column += count_of<V>()) {
      typename S::template SecondIn<V> second{};
      if constexpr (S::kHasSecond) second = seconds.template get<decltype(second)>(line, column);
      const V own = S::kHasOwn ? owns.template get<V>(own_line, column) : V{};
      const V result = S::template apply<V>(firsts.template get<V>(line, column), second, own, row);
      // What runs into the next row is written over in its turn.
      const int64_t offset = row * width + column;
      store_columns(output + offset, result, last - offset);
    }
  };

  if (ptr) {
    const auto offset = [ptr = ptr](uint32_t i) { return ptr[i]; };
    uint32_t row = span.begin;
    for (uint32_t next = count_under(offset, count + 1, row + 1); row < span.end; ++next) {
      const uint32_t end = next <= count ? lesser<int64_t>(ptr[next], span.end) : span.end;
      if (next == 0 || next > count) {
        memset(output + row * width, 0, (end - row) * width * sizeof(T));
        row = end;
      }
      if constexpr (kCopies) {
        if (width == 1 && row < end) {
          std::fill(output + std::exchange(row, end), output + end,
                    *firsts.at(outer * count + next - 1, 0));
        } else if (width * sizeof(T) < kLine && end - row >= kLongRun) {
          // Narrow rows are copied from those already written, ever more at a time.
          const uint32_t first = row++;
          write(first, next - 1);
          for (uint32_t step; row < end; row += step) {
            step = lesser(lesser(row - first, end - row), kLongRun);
            memcpy(output + row * width, output + first * width, step * width * sizeof(T));
          }
        }
      }
      for (; row < end; ++row) write(row, next - 1);
    }
    return true;
  }
  if constexpr (kCopies) {
    if (width == 1) {
      for (uint32_t row = span.begin; row < span.end; ++row) {
        if (uint64_t(index[row]) >= count) return false;
        output[row] = firsts.values[outer * count + index[row]];
      }
      return true;
    }
  }
  for (uint32_t row = span.begin; row < span.end; ++row) {
    if (uint64_t(index[row]) >= count) return false;
    if (sizeof(V) > 16 && row + kAhead < rows) {
      const uint64_t ahead = index[row + kAhead];
      if (ahead != uint64_t(index[row + kAhead - 1]) && ahead < count) {
        prefetch(firsts.at(outer * count + ahead, 0), width);
        if (S::kHasSecond) prefetch(seconds.at(outer * count + ahead, 0), width);
      }
      if (S::kHasOwn && source) prefetch(owns.at(outer * height + source[row + kAhead], 0), width);
    }
    write(row, index[row]);
  }
  return true;
}

template <class T, class V>
void multiply_rows(const RowProducts products, Span span) {
  const int64_t width = products.width;
  const Matrix<T> left(products.left.values, products.left.height, width);
  const Matrix<T> right(products.right.values, products.right.height, width);
  for (uint32_t row = span.begin; row < span.end; ++row) {
    const uint32_t ahead = lesser(row + kAhead, span.end - 1);
    prefetch(left.at(products.left.source[ahead], 0), width);
    prefetch(right.at(products.right.source[ahead], 0), width);
    const int64_t a = products.left.source[row], b = products.right.source[row];
    V sum{};
    for (int64_t column = 0; column < width; column += count_of<V>()) {
      const V product = left.template get<V>(a, column) * right.template get<V>(b, column);
      sum += first_lanes(product, width - column);
    }
    store_columns(static_cast<T*>(products.output) + row, sum_of_lanes(sum), span.end - row);
  }
}

bool has_sources_in_range(const Rows& input, uint32_t rows) {
  return !input.source || is_in_range(input.source, rows, input.height);
}

}  // namespace

size_t scratch_bytes(const Spread&) { return 0; }

bool run(const Spread& spread, void*, Stream) {
  const uint32_t rows = spread.groups.rows;
  if (spread.groups.ptr && !has_right_ptr(spread.groups)) return false;
  if (!has_sources_in_range(spread.input, rows)) return false;
  std::atomic<bool> is_right{true};
  const auto run_with = [&](auto spreader, auto vector) {
    for_each_span(spread.outer, rows, spread.width, [&](int64_t outer, Span span) {
      if (!spread_rows<decltype(spreader), decltype(vector)>(spread, outer, span)) is_right = false;
    });
  };
  with_spreader(spread, [&](auto spreader) {
    using T = typename decltype(spreader)::Value;
    prefer_huge_pages(spread.output, spread.outer * rows * spread.width * sizeof(T));
    if constexpr (std::is_same_v<decltype(spreader), Spreader<Rule::kCopy, T>> && sizeof(T) == 2) {
      // The copy of a half type needs no conversion.
      run_with(Spreader<Rule::kCopy, uint16_t>{}, Vector<uint16_t, lesser(kVectorBytes, 32)>{});
    } else {
      with_vector<T>(spread.width, [&](auto vector) { run_with(spreader, vector); });
    }
  });
  return is_right;
}

bool run(const RowProducts& products, Stream) {
  for (const Rows& side : {products.left, products.right}) {
    if (!has_sources_in_range(side, products.rows)) return false;
  }
  with_float_type(products.type, [&](auto stored) {
    using T = decltype(stored);
    with_vector<T>(products.width, [&](auto vector) {
      for_each_span(1, products.rows, products.width, [&](int64_t, Span span) {
        multiply_rows<T, decltype(vector)>(products, span);
      });
    });
  });
  return true;
}

}  // namespace pyg_knn
