// Chooses between reducing group by group, and row by row into a table of the groups.
#include "cpu/reduce.h"

#include "core/backend.h"

namespace pyg_knn {
namespace {

// For an unsorted index and rows that fit one vector, where the sort would cost more than the
// reduction. Each thread has a table of its own. A state is put aside once it has taken about a
// piece of rows, or a long sum would round away what is added to it. A sample of the rows tells
// when.
template <class T, class Reducer, class V>
bool reduce_rows(const Reduction& reduction) {
  using State = Tile<T, Reducer, V, 1>;
  const Groups groups = reduction.groups;
  const Matrix<T> values(reduction.input.values, groups.rows, reduction.width);
  // A sum is all that a sum needs, and the same holds for a product.
  const bool counts_rows = reduction.wanted & ~mask_of(kSum, kProduct);
  const int parts = lesser<int64_t>(threads_for(groups.rows), groups.rows / groups.count / 4 + 1);
  std::vector<std::vector<State>> states(parts);
  std::vector<std::vector<Members>> members(parts);
  std::atomic<bool> is_right{true};
  parallel_for(parts, parts, [&](int64_t part) {
    states[part].resize(groups.count);
    if (counts_rows) members[part].resize(groups.count, {0, int32_t(groups.rows)});
    State* __restrict own_states = states[part].data();
    Members* __restrict own_members = members[part].data();
    const Span span = share_of(groups.rows, part, parts);
    const Matrix<T> own_values = values;
    const auto [index, _, rows, count] = groups;
    std::vector<uint8_t> samples(count);
    std::vector<std::pair<uint32_t, State>> pieces;
    constexpr uint32_t kRun = 64;  // rows to a sample
    for (uint32_t first = span.begin; first < span.end; first += kRun) {
      const uint32_t end = lesser(first + kRun, span.end);
      for (uint32_t row = first; row < end; ++row) {
        const uint64_t group = index[row];
        prefetch_soon(index + row, kBytesAhead);
        prefetch_soon(own_values.at(row, 0), kBytesAhead);
        if constexpr (sizeof(State) > 16) {
          const uint64_t coming = lesser<uint64_t>(index[lesser(row + 16, rows - 1)], count);
          for (size_t line = 0; line < sizeof(State); line += kLine) {
            prefetch_soon(own_states + coming, line);
          }
        }
        if (group >= count) return void(is_right = false);
        own_states[group].parts[0].add(own_values.template get<V>(row, 0), row);
        if (own_members) own_members[group].merge({1, int32_t(row)});
      }
      // Multiples of the golden ratio fall in step with no pattern of the index.
      const uint32_t fraction = first / kRun * 0x9e3779b9;
      const uint32_t sampled = index[first + (uint64_t{fraction} * (end - first) >> 32)];
      if (++samples[sampled] % (kPiece / kRun) == 0) {
        pieces.emplace_back(sampled, std::exchange(own_states[sampled], {}));
      }
    }
    for (const auto& [group, state] : pieces) own_states[group].merge(state);
  });
  int64_t* counts = reduction.output<kCount, T>();
  parallel_for(parts, parts, [&](int64_t part) {
    const Span span = share_of(groups.count, part, parts);
    for (uint32_t group = span.begin; group < span.end; ++group) {
      State state = states[0][group];
      Members all = counts_rows ? members[0][group] : Members{};
      for (int other = 1; other < parts; ++other) {
        state.merge(states[other][group]);
        if (counts_rows) all.merge(members[other][group]);
      }
      state.write(reduction, group, 0, all);
      if (counts) counts[group] = all.count;
    }
  });
  return is_right;
}

template <class T, class Kind, class V>
bool reduce_as(const Reduction& reduction) {
  using Reducer = typename Kind::template Of<V>;
  const Groups& groups = reduction.groups;
  const Rows& input = reduction.input;
  if (input.source && !is_in_range(input.source, groups.rows, input.height)) return false;
  for_each_output<Reducer, T>(reduction, [&](auto, auto* output) {
    prefer_huge_pages(output, reduction.outer * groups.count * reduction.width * sizeof(*output));
  });

  Grouping grouping(groups);
  if (!grouping.try_in_place()) {
    if (groups.ptr) return false;
    const size_t input_bytes = groups.rows * reduction.width * sizeof(T);
    if (reduction.any_order && reduction.outer == 1 && reduction.width <= count_of<V>() &&
        !input.source && (sizeof(V) == 16 || groups.count * sizeof(Reducer) <= input_bytes)) {
      if constexpr (sizeof(V) == 16 && std::is_arithmetic_v<T>) {
        using Scalar = typename Kind::template Of<Wide<T>>;
        if (reduction.width == 1) return reduce_rows<T, Scalar, Wide<T>>(reduction);
      }
      return reduce_rows<T, Reducer, V>(reduction);
    }
    if (!is_in_range(groups.index, groups.rows, groups.count)) return false;
    grouping.sort();
  }
  if (int64_t* counts = reduction.output<kCount, T>()) {
    for (uint32_t i = 0; i < groups.count; ++i) counts[i] = grouping.span_of(i).size();
  }
  // As many as the registers hold.
  constexpr int kCount = sizeof(Reducer) <= 2 * sizeof(V) ? 4 : kVectorBytes / 32;
  if constexpr (sizeof(V) == kVectorBytes && kCount > 1) {
    if (reduction.width > count_of<V>() * kCount / 2) {
      GroupReduction<T, Reducer, V, kCount>(reduction, grouping).run();
      return true;
    }
  }
  GroupReduction<T, Reducer, V, 1>(reduction, grouping).run();
  return true;
}

}  // namespace

size_t scratch_bytes(const Reduction&) { return 0; }

void begin(const Reduction&, void*, Stream) {}

bool run(const Reduction& reduction, void*, Stream) {
  return with_reducer(reduction, [&](auto stored, auto kind) {
    using T = decltype(stored);
    return with_vector<T>(reduction.width, [&](auto vector) {
      return reduce_as<T, decltype(kind), decltype(vector)>(reduction);
    });
  });
}

}  // namespace pyg_knn
