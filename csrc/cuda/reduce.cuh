// Reduces groups from a ptr, in an order that the shapes and the ptr alone decide.
//
// A block is a tile of columns by some lanes. Most blocks split their lanes into teams, one for
// each short group. The first blocks take a stretch of positions each, and put all lanes to the
// pieces of long groups in it. The block that ends a group's last piece merges them all.
#pragma once

#include "cuda/grouping.cuh"
#include "cuda/schedule.cuh"
#include "cuda/start.cuh"

namespace pyg_knn {

// What one thread holds of a group.
template <class Reducer, int Size>
struct Partial {
  Reducer columns[Size];

  template <class ValueAt>
  __device__ __forceinline__ void add(ValueAt value_at, uint32_t row) {
    for (int c = 0; c < Size; ++c) columns[c].add(value_at(c), row);
  }

  __device__ __forceinline__ void merge(const Partial& other) {
    for (int c = 0; c < Size; ++c) columns[c].merge(other.columns[c]);
  }
};

template <class T, class Reducer, int Size>
class BlockReduction {
 public:
  using State = Partial<Reducer, Size>;

  __device__ __forceinline__ BlockReduction(const Reduction& reduction, const Grouping& grouping,
                                            const Schedule& schedule, uint32_t tile)
      : reduction_(reduction),
        grouping_(grouping),
        schedule_(schedule),
        tile_(tile),
        column_((tile * blockDim.x + threadIdx.x) * Size),
        arrangement_(*grouping.arrangement) {}

  __device__ __forceinline__ void reduce_short_groups(uint32_t block) const {
    const uint32_t team = 1u << schedule_.team_shift, lane = threadIdx.y & (team - 1);
    const uint32_t groups = reduction_.groups.count;
    int64_t outer = 0, group = (int64_t{block} * blockDim.y + threadIdx.y) >> schedule_.team_shift;
    if (group >= groups) {
      outer = group / groups;
      group %= groups;
    }
    const Span span = span_of(group);
    if constexpr (std::is_same_v<Reducer, Sum<T>> && std::is_same_v<T, float>) {
      if (arrangement_ == Arrangement::kSummed) {
        if (outer > 0 || lane > 0) return;
        State state;
        const double* sums = grouping_.sums + group * reduction_.width + column_;
        state.add([&](int c) { return float(sums[c]); }, 0);
        return write(state, 0, group, {0, grouping_.counts()[group]});
      }
    }
    const bool is_short = outer < reduction_.outer && span.size() <= schedule_.longest();
    State state = fold(outer, is_short ? span : Span{0, 0}, lane, team);
    merge_lanes(state, lane, team);
    if (is_short && lane == 0) write(state, outer, group, span);
  }

  __device__ __forceinline__ void reduce_long_groups(uint32_t block, State* pieces) const {
    if (arrangement_ == Arrangement::kSummed) return;
    const uint32_t outer = block / schedule_.stretches, own = block % schedule_.stretches;
    const uint32_t longest = schedule_.longest(), begin = own * schedule_.stretch;
    const uint32_t end = begin + lesser(schedule_.stretch, reduction_.groups.rows - begin);
    const auto long_group_at = [&](uint32_t position) {
      const uint32_t group = grouping_.owners[position >> kOwnerShift];
      return group != kNoGroup && span_of(group).size() > longest ? group : kNoGroup;
    };
    bool has_any = false;
    for (uint32_t probe = begin + thread() * longest; probe < end;
         probe += blockDim.x * blockDim.y * longest) {
      has_any |= long_group_at(probe) != kNoGroup;
    }
    if (!__syncthreads_or(has_any)) return;

    for (uint32_t probe = begin; probe < end; probe += longest) {
      const uint32_t group = long_group_at(probe);
      if (group == kNoGroup) continue;
      const Span span = span_of(group);
      // Its rows before its first probe go with that probe.
      const uint32_t first = ((span.begin + longest - 1) & -longest) / schedule_.stretch;
      const uint32_t last = (span.end - 1) / schedule_.stretch;
      const Span piece{own == first ? span.begin : begin, lesser(span.end, end)};
      probe = (piece.end - 1) & -longest;
      State state = fold(outer, piece, threadIdx.y, blockDim.y);
      merge_lanes(state, threadIdx.y, blockDim.y);
      if (first != last && !merge_pieces(state, pieces, block - own, {first, last + 1}, own)) {
        continue;
      }
      if (threadIdx.y == 0) write(state, outer, group, span);
    }
  }

 private:
  static __device__ uint32_t thread() { return threadIdx.y * blockDim.x + threadIdx.x; }

  __device__ __forceinline__ Span span_of(uint32_t group) const {
    return {grouping_.ptr[group], grouping_.ptr[group + 1]};
  }

  __device__ __forceinline__ State fold(int64_t outer, Span span, uint32_t lane,
                                        uint32_t lanes) const {
    if (column_ >= reduction_.width) return {};
    const Rows& input = reduction_.input;
    const T* values =
        static_cast<const T*>(input.values) + outer * input.height * reduction_.width + column_;
    span.begin += lane;
    const bool is_direct = arrangement_ == Arrangement::kInPlace && !input.source;
    return is_direct ? fold_direct(values, span, lanes) : fold_indirect(values, span, lanes);
  }

  __device__ __forceinline__ State fold_direct(const T* values, Span span, uint32_t lanes) const {
    constexpr int kUnroll = loads_in_flight(sizeof(T) * Size, sizeof(State));
    const int64_t step = lanes * reduction_.width;
    values += span.begin * reduction_.width;
    State state;
#pragma unroll 1
    for (uint32_t first = span.begin; first < span.end; first += kUnroll * lanes) {
      const auto exists = [&](int u) { return u * lanes < span.end - first; };
      Loaded<T, Size> packs[kUnroll];
      unrolled<kUnroll>([&](int u) {
        if (exists(u)) packs[u].load(values, 0);
        values += step;
      });
      unrolled<kUnroll>([&](int u) {
        if (exists(u)) state.add([&](int c) { return packs[u][c]; }, first + u * lanes);
      });
    }
    return state;
  }

  // Each stage of loads is issued in full before the next needs it.
  __device__ __forceinline__ State fold_indirect(const T* values, Span span, uint32_t lanes) const {
    constexpr int kUnroll = kIndirectLoads;
    const Rows& input = reduction_.input;
    const T* weights = static_cast<const T*>(input.weights);
    const auto each = [](auto body) { unrolled<kUnroll>(body); };
    State state;
#pragma unroll 1
    for (uint32_t first = span.begin; first < span.end; first += kUnroll * lanes) {
      uint32_t rows[kUnroll], from[kUnroll];
      each([&](int u) { from[u] = rows[u] = lesser(first + u * lanes, span.end - 1); });
      const bool is_sorted = arrangement_ == Arrangement::kSorted;
      if (is_sorted) each([&](int u) { from[u] = grouping_.label_at(rows[u]); });
      if (is_sorted && grouping_.sorts_sources) {
        each([&](int u) { from[u] = guard_(from[u], input.height); });
      } else {
        each([&](int u) { rows[u] = from[u]; });
        if (input.source)
          each([&](int u) { from[u] = guard_(input.source[rows[u]], input.height); });
      }
      Loaded<T, Size> packs[kUnroll];
      each([&](int u) { packs[u].load(values, uint64_t{from[u]} * uint32_t(reduction_.width)); });
      Wide<T> factors[kUnroll];
      each([&](int u) { factors[u] = weights ? widen(weights[rows[u]]) : 1; });
      each([&](int u) {
        if (u * lanes >= span.end - first) return;
        state.add([&](int c) { return packs[u][c] * factors[u]; }, rows[u]);
      });
    }
    return state;
  }

  // Into lane 0. All threads of the block call it, with the same number of lanes.
  __device__ __forceinline__ void merge_lanes(State& state, uint32_t lane, uint32_t lanes) const {
    __shared__ Pack<char, sizeof(State) * kReduceThreads> storage;
    State* states = reinterpret_cast<State*>(&storage);
    // A thread stores once, as it drops out, so one barrier a round is enough. With over two lanes,
    // the next call's first stores are also clear of this one's last loads.
    for (uint32_t left = lanes; left > 1;) {
      const uint32_t kept = (left + 1) / 2;
      if (lane >= kept && lane < left) states[thread()] = state;
      __syncthreads();
      if (lane + kept < left) state.merge(states[thread() + kept * blockDim.x]);
      left = kept;
    }
  }

  // Whether this piece was the last to end. `state` is then that of all the group's `stretches`.
  __device__ __forceinline__ bool merge_pieces(State& state, State* pieces, uint32_t first_block,
                                               Span stretches, uint32_t own) const {
    const auto slot = [&](uint32_t stretch) {
      return (first_block + stretch) * schedule_.tiles.count + tile_;
    };
    // A stretch can hold the end of one group and the start of another.
    const auto piece = [&](uint32_t stretch) -> State& {
      return pieces[(2 * slot(stretch) + (stretch == stretches.begin)) * blockDim.x + threadIdx.x];
    };
    if (threadIdx.y == 0) piece(own) = state;
    __threadfence();
    __syncthreads();
    uint32_t* ended = &grouping_.counters[slot(stretches.begin)];
    if (!__syncthreads_or(thread() == 0 && atomicAdd(ended, 1) == stretches.size() - 1)) {
      return false;
    }
    __threadfence();
    state = {};
#pragma unroll 4
    for (uint32_t i = stretches.begin + threadIdx.y; i < stretches.end; i += blockDim.y) {
      state.merge(piece(i));
    }
    merge_lanes(state, threadIdx.y, blockDim.y);
    return true;
  }

  __device__ __forceinline__ void write(const State& state, int64_t outer, uint32_t group,
                                        Span span) const {
    if (column_ >= reduction_.width) return;
    Members members{int32_t(span.size()), int32_t(reduction_.groups.rows)};
    if (Reducer::kGives & reduction_.wanted & kArgs && members.count) {
      members.first =
          arrangement_ == Arrangement::kSorted ? grouping_.label_at(span.begin) : span.begin;
    }
    const int64_t offset = (outer * reduction_.groups.count + group) * reduction_.width + column_;
    for_each_output<Reducer, T>(reduction_, [&](auto statistic, auto* output) {
      using Result = std::remove_pointer_t<decltype(output)>;
      Pack<Result, Size> pack;
      for (int c = 0; c < Size; ++c) {
        pack.at[c] = narrow<Result>(state.columns[c].template get<statistic.value>(members));
      }
      store_pack(output + offset, pack);
    });
    int64_t* counts = reduction_.output<kCount, T>();
    if (counts && outer == 0 && column_ == 0) counts[group] = members.count;
  }

  const Reduction& reduction_;
  const Grouping& grouping_;
  const Schedule& schedule_;
  const uint32_t tile_;
  const uint32_t column_;
  const Arrangement arrangement_;
  mutable RangeGuard guard_;
};

template <class T, class Reducer, int Size>
__global__ void __launch_bounds__(kReduceThreads, resident_blocks(sizeof(Wide<T>), sizeof(Reducer)))
    reduce_kernel(Reduction reduction, Grouping grouping, Schedule schedule,
                  Partial<Reducer, Size>* pieces) {
  wait_for_kernel_before();
  uint32_t tile = 0, block = blockIdx.x;
  if (schedule.tiles.count > 1) {
    tile = schedule.tile_by_tile ? block / schedule.blocks : block % schedule.tiles.count;
    block = schedule.tile_by_tile ? block % schedule.blocks : block / schedule.tiles.count;
  }
  const BlockReduction<T, Reducer, Size> work(reduction, grouping, schedule, tile);
  if (block < schedule.long_blocks) {
    work.reduce_long_groups(block, pieces);
  } else {
    const uint32_t turns = Size == 1 ? schedule.turns : 1;
#pragma unroll 1
    for (uint32_t turn = 0; turn < turns; ++turn) {
      work.reduce_short_groups((block - schedule.long_blocks) * turns + turn);
    }
  }
}

}  // namespace pyg_knn
