// Reduces groups from a ptr, with a few vectors of columns in registers at a time.
//
// Long groups are cut into pieces of a fixed length, which threads share and which merge in order.
// So the result does not depend on the number of threads.
#pragma once

#include "cpu/columns.h"
#include "cpu/grouping.h"
#include "cpu/pages.h"

#ifndef AHEAD
#define AHEAD 48
#endif

namespace pyg_knn {

// `Count` reducers side by side, for the columns from `column` on.
template <class T, class Reducer, class V, int Count>
struct Tile {
  static constexpr int kColumns = Count * count_of<V>();
  Reducer parts[Count];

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
        threads_(threads_for((int64_t{reduction.groups.rows} + reduction.groups.count) *
                             reduction.outer * (reduction.width / 4 + 1))) {}

  void run() const {
    const bool is_indirect = grouping_.order() || reduction_.input.source;
    is_indirect ? reduce_short_groups<true>() : reduce_short_groups<false>();
    is_indirect ? reduce_long_groups<true>() : reduce_long_groups<false>();
  }

 private:
  using State = Tile<T, Reducer, V, Count>;
  static constexpr uint32_t kPiece = 1024;
  static constexpr int kTasksOfThread = 8;

  template <bool Indirect>
  PYG_KNN_INLINE State fold(int64_t outer, Span span, int64_t column) const {
    constexpr int kLine = 64, kLines = ceil_div(State::kColumns * sizeof(T), kLine);
    constexpr uint32_t kAhead = AHEAD / kLines;
    const uint32_t* order = grouping_.order();
    const int64_t* source = reduction_.input.source;
    const T* weights = static_cast<const T*>(reduction_.input.weights);
    const uint32_t last = reduction_.groups.rows - 1;
    const T *start = values_.at(outer * reduction_.input.height, column), *end = values_.end;
    const int64_t width = values_.width;
    const auto row_at = [&](uint32_t p) { return Indirect && order ? order[p] : p; };
    const auto values_of = [&](uint32_t row) {
      return start + (Indirect && source ? source[row] : row) * width;
    };
    State state;
    for (uint32_t position = span.begin; position < span.end; ++position) {
      if (Indirect || Count > 1) {
        if (Indirect && order && source) prefetch(source + order[lesser(position + 2 * kAhead, last)]);
        const char* ahead =
            reinterpret_cast<const char*>(values_of(row_at(lesser(position + kAhead, last))));
        for (int line = 0; line < kLines; ++line) prefetch(ahead + line * kLine);
        if (Indirect) prefetch(ahead + lesser<int64_t>(width, State::kColumns) * sizeof(T) - 1);
      }
      const uint32_t row = row_at(position);
      const T* own = values_of(row);
      V values[Count];
      load_columns(values, own, end);
      if (Indirect && weights) {
        const V weight = load_scalar<V>(weights + row);
        for (V& value : values) value *= weight;
      }
#pragma GCC unroll 4
      for (int k = 0; k < Count; ++k) state.parts[k].add(values[k], row);
    }
    return state;
  }

  PYG_KNN_INLINE Members members_of(Span span) const {
    if (span.size() == 0) return {0, int32_t(reduction_.groups.rows)};
    return {int32_t(span.size()),
            int32_t(grouping_.order() ? grouping_.order()[span.begin] : span.begin)};
  }

  template <bool Indirect>
  void reduce_short_groups() const {
    const uint32_t groups = reduction_.groups.count;
    const int64_t tasks = threads_ > 1 ? threads_ * kTasksOfThread : 1;
    const int64_t cuts = ceil_div(tasks, reduction_.outer);
    // Equal shares of the rows and the groups together.
    const auto work_before = [&](uint32_t group) { return int64_t{grouping_.ptr()[group]} + group; };
    const auto first_group = [&](int64_t cut) {
      return count_under(work_before, groups, work_before(groups) * cut / cuts);
    };
    const auto reduce_share = [&](int64_t task) {
      const int64_t outer = task / cuts, cut = task % cuts;
      const uint32_t end = cuts > 1 ? first_group(cut + 1) : groups;
      for (uint32_t group = cut ? first_group(cut) : 0; group < end; ++group) {
        const Span span = grouping_.span_of(group);
        if (span.size() > kPiece) continue;
        for (int64_t column = 0; column < reduction_.width; column += State::kColumns) {
          fold<Indirect>(outer, span, column)
              .write(reduction_, outer * groups + group, column, members_of(span));
        }
      }
    };
    parallel_for(reduction_.outer * cuts, threads_, reduce_share,
                 ceil_div(reduction_.outer, tasks));
  }

  template <bool Indirect>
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
      State* row = &states[task * tiles_];
      // Short runs keep the tiles of a wide row close together in time.
      const Span piece = pieces[task % pieces.size()];
      const uint32_t run = tiles_ > 1 ? 32 : kPiece;
      for (uint32_t begin = piece.begin; begin < piece.end; begin += run) {
        for (int64_t tile = 0; tile < tiles_; ++tile) {
          row[tile].merge(fold<Indirect>(task / pieces.size(), {begin, lesser(begin + run, piece.end)},
                                         tile * State::kColumns));
        }
      }
    };
    parallel_for(reduction_.outer * pieces.size(), threads_, fold_piece,
                 ceil_div(64, reduction_.width));
    const auto merge_pieces = [&](int64_t task) {
      const int64_t outer = task / long_groups.size();
      const auto [group, first] = long_groups[task % long_groups.size()];
      const Span span = grouping_.span_of(group);
      State* row = &states[(outer * pieces.size() + first) * tiles_];
      for (int64_t tile = 0; tile < tiles_; ++tile) {
        for (int64_t i = 1; i < ceil_div(span.size(), kPiece); ++i) {
          row[tile].merge(row[i * tiles_ + tile]);
        }
        row[tile].write(reduction_, outer * reduction_.groups.count + group,
                        tile * State::kColumns, members_of(span));
      }
    };
    parallel_for(reduction_.outer * long_groups.size(), threads_for(states.size() * Count),
                 merge_pieces);
  }

  const Reduction& reduction_;
  const Grouping& grouping_;
  const Matrix<T> values_;
  const int64_t tiles_;
  const int threads_;
};

}  // namespace pyg_knn
