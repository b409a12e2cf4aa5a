// Reduces groups from a ptr, with a few vectors of columns in registers at a time.
//
// Long groups are cut into pieces of a fixed length, which threads share and which merge in order.
// So the result does not depend on the number of threads.
#pragma once

#include "cpu/columns.h"
#include "cpu/grouping.h"
#include "cpu/pages.h"

namespace pyg_knn {

inline constexpr uint32_t kPiece = 1024;

// Two vectors at a time, so that most groups take one turn and no branch is mispredicted.
template <class T, class V = Vector<Wide<T>>>
PYG_KNN_INLINE Wide<T> sum_of_column(const T* values, int32_t size, const T* array_end) {
  V sum{};
  for (; size > 0; size -= 2 * count_of<V>(), values += 2 * count_of<V>()) {
    V rows[2];
    for (int line = 0; line < 2; ++line) prefetch_soon(values, kBytesAhead + line * kLine);
    load_columns(rows, values, array_end);
    sum += first_lanes(rows[0], size) + first_lanes(rows[1], size - count_of<V>());
  }
  return sum_of_lanes(sum)[0];
}

// `Count` reducers side by side, for the columns from `column` on.
template <class T, class Reducer, class V, int Count>
struct Tile {
  static constexpr int kColumns = Count * count_of<V>();
  Reducer parts[Count];

  PYG_KNN_INLINE void add(const V (&columns)[Count], uint32_t row) {
#pragma GCC unroll 4
    for (int k = 0; k < Count; ++k) parts[k].add(columns[k], row);
  }

  PYG_KNN_INLINE void merge(const Tile& other) {
    for (int k = 0; k < Count; ++k) parts[k].merge(other.parts[k]);
  }

  PYG_KNN_INLINE void write(const Reduction& reduction, int64_t line, int64_t column,
                            Members members) const {
    const int64_t width = reduction.width;
    for_each_output<Reducer, T>(
        reduction, [&](auto statistic, auto* output) __attribute__((always_inline)) {
#pragma GCC unroll 4
          for (int k = 0; k < Count; ++k) {
            const int64_t first = column + k * count_of<V>();
            if (first >= width) break;
            store_columns(output + line * width + first,
                          parts[k].template get<statistic.value>(members), width - first);
          }
        });
  }
};

template <class T, class Reducer, class V, int Count>
class GroupReduction {
 public:
  GroupReduction(const Reduction& reduction, const Grouping& grouping)
      : reduction_(reduction),
        grouping_(grouping),
        values_(reduction.input.values, reduction.outer * reduction.input.height, reduction.width),
        tiles_(ceil_div(reduction.width, State::kColumns)),
        run_(tiles_ == 1   ? kPiece
             : is_direct() ? 4
                           : 32),
        threads_(threads_for((int64_t{reduction.groups.rows} + reduction.groups.count) *
                             reduction.outer * (reduction.width / 4 + 1))) {}

  void run() const {
    reduce_short_groups();
    reduce_long_groups();
  }

 private:
  using State = Tile<T, Reducer, V, Count>;
  static constexpr int kTasksOfThread = 8;
  static constexpr int kTileBytes = State::kColumns * sizeof(T);
  // With one column, a plain sum takes a vector of rows at a time.
  static constexpr bool kHasColumnSum =
      std::is_same_v<Reducer, Sum<Vector<Wide<T>, 16>>> && Count == 1;

  bool is_direct() const { return !grouping_.order() && !reduction_.input.source; }

  // Rows in place are read tile by tile, but asked for in the order of memory, from `ahead` on.
  PYG_KNN_INLINE State fold_direct(const T* values, Span span, const char*& ahead) const {
    const int64_t width = values_.width;
    const T* end = values_.end;
    const int step = lesser<int64_t>(kTileBytes, width * sizeof(T));
    State state;
    values += span.begin * width;
    if constexpr (kHasColumnSum) {
      if (width == 1) {
        state.parts[0].add(V{} + sum_of_column(values, span.size(), end), 0);
        return state;
      }
    }
    for (uint32_t row = span.begin; row < span.end; ++row, values += width) {
      for (int line = 0; line < kTileBytes; line += kLine) prefetch_soon(ahead, line);
      ahead += step;
      V columns[Count];
      load_columns(columns, values, end);
      state.add(columns, row);
    }
    return state;
  }

  PYG_KNN_INLINE State fold_indirect(const T* values, Span span) const {
    constexpr uint32_t kAhead = kBytesAhead / round_up(kTileBytes, 2 * kLine);
    const uint32_t* order = grouping_.order();
    const int64_t* source = reduction_.input.source;
    const T *weights = static_cast<const T*>(reduction_.input.weights), *end = values_.end;
    const uint32_t last = reduction_.groups.rows - 1;
    const int64_t width = values_.width;
    const auto row_at = [&](uint32_t position) {
      return order ? order[lesser(position, last)] : lesser(position, last);
    };
    const auto values_of = [&](uint32_t row) {
      return values + (source ? source[row] : row) * width;
    };
    State state;
    for (uint32_t position = span.begin; position < span.end; ++position) {
      if (order && source) prefetch(source + row_at(position + 2 * kAhead));
      const char* ahead = reinterpret_cast<const char*>(values_of(row_at(position + kAhead)));
      for (int line = 0; line < kTileBytes; line += kLine) prefetch(ahead + line);
      prefetch(ahead + kTileBytes - 1);
      const uint32_t row = row_at(position);
      V columns[Count];
      load_columns(columns, values_of(row), end);
      if (weights) {
        const V weight = load_scalar<V>(weights + row);
        for (V& column : columns) column *= weight;
      }
      state.add(columns, row);
    }
    return state;
  }

  // Calls `use(tile, state)` for each tile of the rows.
  template <class Use>
  PYG_KNN_INLINE void fold(int64_t outer, Span span, Use use) const {
    const T* values = values_.at(outer * reduction_.input.height, 0);
    const auto* ahead = reinterpret_cast<const char*>(values + span.begin * values_.width);
    const char* soon = ahead + kBytesAhead;
    if (tiles_ > 1) soon = greater(soon, ahead + span.size() * values_.width * sizeof(T));
    for (int64_t tile = 0; tile < tiles_; ++tile, values += State::kColumns) {
      use(tile, is_direct() ? fold_direct(values, span, soon) : fold_indirect(values, span));
    }
  }

  PYG_KNN_INLINE Members members_of(Span span) const {
    if (span.size() == 0) return {0, int32_t(reduction_.groups.rows)};
    return {int32_t(span.size()),
            int32_t(grouping_.order() ? grouping_.order()[span.begin] : span.begin)};
  }

  __attribute__((noinline)) void fold_in_runs(int64_t outer, Span span, State* row) const {
    for (uint32_t begin = span.begin; begin < span.end; begin += run_) {
      fold(outer, {begin, lesser(begin + run_, span.end)},
           [&](int64_t tile, const State& state) { row[tile].merge(state); });
    }
  }

  __attribute__((noinline)) void write_row(const State* row, int64_t outer, uint32_t group) const {
    for (int64_t tile = 0; tile < tiles_; ++tile) {
      row[tile].write(reduction_, outer * reduction_.groups.count + group, tile * State::kColumns,
                      members_of(grouping_.span_of(group)));
    }
  }

  void reduce_short_groups() const {
    const uint32_t groups = reduction_.groups.count;
    const int64_t tasks = threads_ > 1 ? threads_ * kTasksOfThread : 1;
    const int64_t cuts = ceil_div(tasks, reduction_.outer);
    // Equal shares of the rows and the groups together.
    const auto work_before = [&](uint32_t group) {
      return int64_t{grouping_.ptr()[group]} + group;
    };
    const auto first_group = [&](int64_t cut) {
      return count_under(work_before, groups, work_before(groups) * cut / cuts);
    };
    const auto reduce_share = [&](int64_t task) {
      const int64_t outer = task / cuts, cut = task % cuts;
      std::vector<State> states;
      const uint32_t end = cuts > 1 ? first_group(cut + 1) : groups;
      for (uint32_t group = cut ? first_group(cut) : 0; group < end; ++group) {
        const Span span = grouping_.span_of(group);
        if (span.size() > kPiece) continue;
        const auto write = [&](int64_t tile, const State& state) __attribute__((always_inline)) {
          state.write(reduction_, outer * groups + group, tile * State::kColumns, members_of(span));
        };
        if (span.size() <= run_) {
          fold(outer, span, write);
        } else {
          states.assign(tiles_, {});
          fold_in_runs(outer, span, states.data());
          write_row(states.data(), outer, group);
        }
      }
    };
    parallel_for(reduction_.outer * cuts, threads_, reduce_share,
                 ceil_div(reduction_.outer, tasks));
  }

  void reduce_long_groups() const {
    std::vector<Span> pieces;
    std::vector<std::pair<uint32_t, size_t>> long_groups;  // with their first pieces
    for (uint32_t group = 0; group < reduction_.groups.count; ++group) {
      const Span span = grouping_.span_of(group);
      if (span.size() <= kPiece) continue;
      long_groups.emplace_back(group, pieces.size());
      for (uint32_t begin = span.begin; begin < span.end; begin += kPiece) {
        pieces.push_back({begin, lesser(begin + kPiece, span.end)});
      }
    }
    if (pieces.empty()) return;
    std::vector<State> states(reduction_.outer * pieces.size() * tiles_);
    const auto fold_piece = [&](int64_t task) {
      fold_in_runs(task / pieces.size(), pieces[task % pieces.size()], &states[task * tiles_]);
    };
    parallel_for(reduction_.outer * pieces.size(), threads_, fold_piece,
                 ceil_div(64, reduction_.width));
    const auto merge_pieces = [&](int64_t task) {
      const int64_t outer = task / long_groups.size();
      const auto [group, first] = long_groups[task % long_groups.size()];
      const Span span = grouping_.span_of(group);
      State* row = &states[(outer * pieces.size() + first) * tiles_];
      for (int64_t i = 1; i < ceil_div(span.size(), kPiece); ++i) {
        for (int64_t tile = 0; tile < tiles_; ++tile) row[tile].merge(row[i * tiles_ + tile]);
      }
      write_row(row, outer, group);
    };
    parallel_for(reduction_.outer * long_groups.size(), threads_for(states.size() * Count),
                 merge_pieces);
  }

  const Reduction& reduction_;
  const Grouping& grouping_;
  const Matrix<T> values_;
  const int64_t tiles_;
  const uint32_t run_;  // Short runs keep the tiles of a wide row close together in time.
  const int threads_;
};

}  // namespace pyg_knn
