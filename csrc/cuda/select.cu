// Top-k on CUDA. A tiny row gets a thread. A short one streams through a warp's list, as a kNN
// query's points do. A longer one gets a block's radix selection. If rows are very long, a bound
// from a sample first lets the whole GPU cut them down in one read; the block goes back to the row
// in the rare case that the bound kept too few or too many. More keys than a block can sort are
// sorted in runs, and merged.
#undef NDEBUG
#include <cassert>

#include "cuda/merge_sort.cuh"
#include "cuda/rank_tile.cuh"
#include "cuda/warp_list.cuh"

namespace pyg_knn {
namespace {

constexpr int kStreamWarps = 4, kStreamThreads = kStreamWarps * kWarp;
constexpr uint32_t kMostWarpK = 256, kMostThreadWork = 256, kLeastThreadRows = 4096;

template <class Raw>
struct Plan {
  using U = Rank<Raw>;
  static constexpr uint32_t kSamples = BlockSelect<U>::kRoom;

  uint32_t longest_of_warp = 0;  // zero if warps take no rows
  bool samples = false;
  bool merges;
  uint32_t capacity = 0;  // for a row's survivors
  Key<U>* bounds;
  Counter* counts;
  Key<U>*survivors, *spare;

  Plan(const Selection& s, Arena& arena) : merges(s.k > BlockSelect<U>::kRoom) {
    const int64_t typical = s.ptr ? s.length / s.rows : s.length;
    // A warp may have a row that is as long as its share of all of them.
    constexpr int64_t kBusyWarps = 1024, kShortRow = 4096;
    const int64_t longest = greater(kShortRow, typical * s.rows / kBusyWarps);
    if (s.k <= kMostWarpK && typical <= longest) {
      longest_of_warp = s.ptr ? lesser<int64_t>(longest, s.length) + 1 : s.length;
      return;
    }
    // A ragged row may be a few times the typical one.
    const int64_t size = s.ptr ? lesser<int64_t>(4 * typical, s.length) : typical;
    samples = typical >= 8 * kSamples;
    if (samples) {
      const double taken = rank_in_sample(lesser<int64_t>(s.k, size), size);
      const double most = (taken + 6 * std::sqrt(taken) + 8) * size / kSamples;
      capacity = lesser<double>(most + RankTile<Raw>::kSize, size);
    }
    if (merges) capacity = greater(capacity, s.k);
    if (capacity == 0) return;
    bounds = arena.take<Key<U>>(s.rows);
    counts = arena.take<Counter>(s.rows);
    survivors = arena.take<Key<U>>(s.rows * capacity);
    spare = arena.take<Key<U>>(merges * s.rows * capacity);
  }

  // A sample is the best of this many neighbours, which come in the same read.
  static PYG_KNN_INLINE uint32_t run_length(uint32_t k, uint32_t size) {
    return greater(lesser(size / kSamples / k, 8u), 1u);
  }

  // So far down the sample that about one row in a million has fewer than k values before it.
  static PYG_KNN_INLINE uint32_t rank_in_sample(uint32_t k, uint32_t size) {
    const float expected = float(k) * kSamples * run_length(k, size) / size;
    return expected + 5 * std::sqrt(expected) + 4;
  }
};

template <class Raw>
__device__ __forceinline__ SelectedRow<Raw> checked_row(const Selection& s, int64_t row) {
  assert(s.has_row(row) && "pyg_knn: 'ptr' must not decrease, or lead outside 'src'");
  return {s, row};
}

// This and the next take the rows whose size is in `sizes`.
template <class Raw>
__global__ void thread_select_kernel(const __grid_constant__ Selection s, Span sizes) {
  if (global_thread() >= s.rows) return;
  const auto row = checked_row<Raw>(s, global_thread());
  if (sizes.holds(row.size)) row.select_by_passes(s);
}

template <class Raw, int PerLane>
__global__ void __launch_bounds__(kStreamThreads, PerLane < 8 && sizeof(Raw) < 8 ? 8 : 1)
    warp_select_kernel(const __grid_constant__ Selection s, Span sizes) {
  using U = Rank<Raw>;
  using List = WarpList<U, PerLane>;
  __shared__ Key<U> memory[kStreamWarps][List::kSharedKeys];
  const int64_t number = global_thread() / kWarp;
  if (number >= s.rows) return;
  const auto row = checked_row<Raw>(s, number);
  if (!sizes.holds(row.size)) return;

  List list(row.wanted, memory[threadIdx.x / kWarp]);
  Key<U> worst = no_key<U>();
  for (int64_t first = 0; first < row.size; first += RankTile<Raw>::kSize) {
    RankTile<Raw> tile(row, s.ranking<Raw>(), first);
    tile.keep_up_to(worst);
    tile.template thin_out<greater(2 * PerLane, 4)>(row.wanted);
    tile.each_kept([&](Key<U> key) {
      list.add(key, key < worst);
      if (list.waiting() < List::kSlots) return;
      list.merge();
      worst = list.worst();
    });
    // The first tile's keys give the next ones a bound.
    if (list.waiting() > 0 && (first == 0 || first + RankTile<Raw>::kSize >= row.size)) {
      list.merge();
      worst = list.worst();
    }
  }
  list.drain(row.wanted, [&](uint32_t slot, Key<U> key) { row.write(s, slot, key.index()); });
  for (uint32_t slot = row.wanted + lane(); slot < s.k; slot += kWarp) row.write(s, slot, 0);
}

template <class Raw>
__global__ void __launch_bounds__(kSelectThreads)
    sample_bound_kernel(const __grid_constant__ Selection s,
                        const __grid_constant__ Plan<Raw> plan) {
  using U = Rank<Raw>;
  constexpr uint32_t kSamples = Plan<Raw>::kSamples;
  __shared__ BlockSelect<U> block;
  const SelectedRow<Raw> row(s, blockIdx.x);
  Key<U> bound = no_key<U>();
  const uint32_t least =
      row.size < kSamples ? kSamples : Plan<Raw>::rank_in_sample(row.wanted, row.size);
  if (least < kSamples) {
    // One from each stretch of the row, at a place that follows no pattern.
    const uint32_t run = Plan<Raw>::run_length(s.k, row.size),
                   places = row.size / kSamples - run + 1;
    const auto ranking = s.ranking<Raw>();
    constexpr int kOwn = kSamples / kSelectThreads;
    uint32_t starts[kOwn];
    Key<U> best[kOwn];
#pragma unroll
    for (int n = 0; n < kOwn; ++n) {
      const uint32_t sample = n * kSelectThreads + threadIdx.x, mixed = (sample + 1) * 0x9e3779b1;
      starts[n] = uint64_t{sample} * row.size / kSamples +
                  __umulhi((mixed ^ mixed >> 15) * 0x85ebca6b, places);
      best[n] = no_key<U>();
    }
    for (uint32_t i = 0; i < run; ++i) {
#pragma unroll
      for (int n = 0; n < kOwn; ++n) keep_lesser(best[n], ranking.key(row.values, starts[n] + i));
    }
#pragma unroll
    for (int n = 0; n < kOwn; ++n) block.keys[n * kSelectThreads + threadIdx.x] = best[n];
    __syncthreads();
    bound = block.kth(least);
  }
  if (threadIdx.x > 0) return;
  plan.bounds[blockIdx.x] = bound;
  plan.counts[blockIdx.x].value = 0;
}

// `parts` warps share a row.
template <class Raw>
__global__ void __launch_bounds__(kStreamThreads)
    cut_down_kernel(const __grid_constant__ Selection s, const __grid_constant__ Plan<Raw> plan,
                    uint32_t parts) {
  using U = Rank<Raw>;
  const uint32_t warp = global_thread() / kWarp, number = warp / parts;
  if (number >= s.rows) return;
  const SelectedRow<Raw> row(s, number);
  const Key<U> bound = plan.bounds[number];
  constexpr int64_t kSize = RankTile<Raw>::kSize;
  for (int64_t first = warp % parts * kSize; first < row.size; first += parts * kSize) {
    RankTile<Raw> tile(row, s.ranking<Raw>(), first);
    tile.keep_up_to(bound);
    // Some ties may pass the bound, but what is kept is still all keys up to some key.
    const uint32_t count = tile.kept();
    if (count == 0) continue;
    uint32_t slot = from_lane(lane() == 0 ? atomicAdd(&plan.counts[number].value, count) : 0, 0);
    if (slot > plan.capacity || count > plan.capacity - slot) return;
    tile.each_kept([&](Key<U> key) {
      const bool kept = key.index() != kNoIndex;
      const uint32_t lanes = ballot(kept);
      if (kept) plan.survivors[size_t{number} * plan.capacity + slot + rank_among(lanes)] = key;
      slot += __popc(lanes);
    });
  }
}

// After the warps, block b takes a row that they left if it is the first to find it at a multiple
// of their longest. Otherwise it takes row b.
template <class Raw>
__global__ void __launch_bounds__(kSelectThreads)
    block_select_kernel(const __grid_constant__ Selection s,
                        const __grid_constant__ Plan<Raw> plan) {
  using U = Rank<Raw>;
  __shared__ BlockSelect<U> block;
  int64_t number = blockIdx.x;
  if (plan.longest_of_warp) {
    const int64_t position = number * plan.longest_of_warp;
    number = int64_t{equal_range(s.ptr, s.rows + 1, position).end} - 1;
    if (number < 0 || number >= s.rows || position - s.ptr[number] >= plan.longest_of_warp) return;
  }
  const auto row = checked_row<Raw>(s, number);
  if (plan.longest_of_warp && row.size <= plan.longest_of_warp) return;

  const uint32_t survived = plan.samples ? plan.counts[number].value : 0;
  const bool has_survivors = row.wanted <= survived && survived <= plan.capacity;
  if (plan.merges && plan.samples && has_survivors) return;
  Key<U>* survivors = plan.survivors + number * plan.capacity;
  const auto choose = [&](uint32_t count, auto key_at) {
    const uint32_t most = plan.merges ? row.wanted : block.as_quick_to_sort(row.wanted);
    const Key<U> last = block.bound(count, row.wanted, most, key_at);
    return block.gather(count, last, key_at, [&](uint32_t slot, Key<U> key) {
      plan.merges ? survivors[slot] = key : block.keys[slot] = key;
    });
  };
  const auto ranking = s.ranking<Raw>();
  const uint32_t chosen =
      has_survivors ? choose(survived, [&](uint32_t n) { return survivors[n]; })
                    : choose(row.size, [&](uint32_t n) { return ranking.key(row.values, n); });
  if (plan.merges) {
    if (threadIdx.x == 0) plan.counts[number].value = chosen;
    return;
  }
  block.sort(chosen);
  for (uint32_t slot = threadIdx.x; slot < s.k; slot += kSelectThreads) {
    row.write(s, slot, block.keys[slot].index());
  }
}

template <class Raw>
void select(const Selection& s, void* scratch, Stream stream) {
  Arena arena(scratch);
  const Plan<Raw> plan(s, arena);
  int64_t blocks = s.rows;
  if (plan.longest_of_warp) {
    Span sizes{0, plan.longest_of_warp + 1};
    const uint32_t typical = s.ptr ? s.length / s.rows : s.length, tiny = kMostThreadWork / s.k;
    if (typical <= tiny && s.rows >= kLeastThreadRows) {
      launch(thread_select_kernel<Raw>, ceil_div(s.rows, kStreamThreads), kStreamThreads, stream, s,
             Span{0, tiny + 1});
      if (s.length <= tiny) return;
      sizes.begin = tiny + 1;
    }
    const auto kernel = s.k <= 32    ? warp_select_kernel<Raw, 1>
                        : s.k <= 128 ? warp_select_kernel<Raw, 4>
                                     : warp_select_kernel<Raw, 8>;
    launch(kernel, ceil_div(s.rows, kStreamWarps), kStreamThreads, stream, s, sizes);
    blocks = s.length > plan.longest_of_warp ? ceil_div(s.length, plan.longest_of_warp) : 0;
  } else if (plan.samples) {
    const int64_t parts = ceil_div(s.ptr ? s.length / s.rows : s.length, RankTile<Raw>::kSize);
    launch(sample_bound_kernel<Raw>, s.rows, kSelectThreads, stream, s, plan);
    launch(cut_down_kernel<Raw>, ceil_div(s.rows * parts, kStreamWarps), kStreamThreads, stream, s,
           plan, parts);
  }
  launch(block_select_kernel<Raw>, blocks, kSelectThreads, stream, s, plan);
  if (plan.merges)
    write_in_order<Raw>(s, {plan.survivors, plan.counts, plan.capacity}, plan.spare, stream);
}

}  // namespace

size_t scratch_bytes(const Selection& selection) {
  Arena arena(nullptr);
  with_raw(selection.bytes, [&](auto raw) { Plan<decltype(raw)>(selection, arena); });
  return arena.used();
}

bool run(const Selection& selection, void* scratch, Stream stream) {
  with_raw(selection.bytes, [&](auto raw) { select<decltype(raw)>(selection, scratch, stream); });
  return true;
}

}  // namespace pyg_knn
