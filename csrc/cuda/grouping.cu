// Turns an index into a ptr, with no word to the host.
//
// One cooperative kernel writes the ptr as if the index were sorted, and notes whether it was. If
// not, it goes on to sort it. Narrow sums skip the sort, which would cost more than their atomics.
#include "cuda/grid_sort.cuh"
#include "cuda/grouping.cuh"

namespace pyg_knn {
namespace {

constexpr int kThreads = GridSort::kThreads;
constexpr int kMostBlocks = kThreads;
constexpr int kWorkOfBlock = 4 * kThreads;
#ifndef LOAD
#define LOAD *
#endif
#ifndef RUN
#define RUN 20
#endif
constexpr int kRun = RUN;  // keys that a thread loads at once
static_assert(kRun * kWarp % (1 << kOwnerShift) == 0, "lane 0 must meet every owner's position");
constexpr int kLongestGap = 32;  // of empty groups, that one thread fills
constexpr int kMostAtomicColumns = 16;

constexpr uint32_t kDescent = 1, kGap = 2;

__device__ uint32_t grid_threads() { return gridDim.x * kThreads; }

// For a warp's run of positions from `first`. The position past the last row starts a last group.
// Once the keys have been `found` to descend, it only checks their range.
template <class Key>
__device__ uint32_t write_starts(const Key* keys, uint32_t first, const Groups& groups,
                                 const Grouping& grouping, uint32_t found) {
  const auto position = [&](int u) { return first + u * kWarp + lane(); };
  Key loaded[kRun];
  const uint32_t before = first ? keys[first - 1] : -1;
#pragma unroll
  for (int u = 0; u < kRun; ++u) loaded[u] = position(u) < groups.rows ? LOAD(keys + position(u)) : 0;

  RangeGuard guard;
  uint32_t own[kRun], previous[kRun], carried = before;
  bool descends = false;
#pragma unroll
  for (int u = 0; u < kRun; ++u) {
    const uint32_t checked = guard(loaded[u], groups.count);
    own[u] = position(u) < groups.rows ? checked : groups.count;
    const uint32_t rotated = from_lane(own[u], lane() + kWarp - 1);
    previous[u] = lane() ? rotated : carried;
    carried = rotated;
    descends |= previous[u] + 1 > own[u] + 1;
  }
  if (any_lane(descends) || found & kDescent) return kDescent;

#pragma unroll
  for (int u = 0; u < kRun; ++u) {
    if (u * kWarp % (1 << kOwnerShift) == 0 && lane() == 0 && position(u) < groups.rows) {
      grouping.owners[position(u) >> kOwnerShift] = own[u];
    }
    const uint32_t step = own[u] - previous[u];
    if (step) grouping.ptr[own[u]] = position(u);
    if (step > kLongestGap) {
      found |= kGap;
    } else if (step > 1) {
#pragma unroll 1
      for (uint32_t empty = 1; empty < step; ++empty) grouping.ptr[own[u] - empty] = position(u);
    }
  }
  return found;
}

// Returns what any block found in the way of a whole ptr.
template <class Key>
__device__ uint32_t write_ptr(const Key* keys, const Groups& groups, const Grouping& grouping, const void* ahead = nullptr, uint32_t bytes = 0) {
  uint32_t found = 0;
  for (uint32_t first = (threadIdx.x / kWarp * gridDim.x + blockIdx.x) * kRun * kWarp;
       first <= groups.rows; first += kRun * grid_threads()) {
    found = write_starts(keys, first, groups, grouping, found);
  }
  for (uint32_t i = global_thread() * 128; i < bytes; i += grid_threads() * 128) {
#ifdef BULK
    if (i % 4096 == 0 && i + 4096 <= bytes) asm volatile("cp.async.bulk.prefetch.L2.global [%0], 4096;" ::"l"(static_cast<const char*>(ahead) + i));
#else
    asm volatile("prefetch.global.L2 [%0];" ::"l"(static_cast<const char*>(ahead) + i));
#endif
  }
#ifdef PDL
  cudaTriggerProgrammaticLaunchCompletion();
#endif
  const auto in_block = [](uint32_t flags) {
    return (__syncthreads_or(flags & kDescent) ? kDescent : 0) |
           (__syncthreads_or(flags & kGap) ? kGap : 0);
  };
  // These lie past the sort's tallies, which a quick block may write while a slow one reads here.
  uint32_t* flags = grouping.tallies + gridDim.x * kThreads;
  found = in_block(found);
  if (threadIdx.x == 0) flags[blockIdx.x] = found;
  sync_grid();
  found = in_block(threadIdx.x < gridDim.x ? flags[threadIdx.x] : 0);
  if (found == kGap) {
    for (uint32_t group = global_thread(); group <= groups.count; group += grid_threads()) {
      grouping.ptr[group] = count_under([&](uint32_t i) { return keys[i]; }, groups.rows, group);
    }
  }
  return found;
}

__device__ void sort_rows(const Groups& groups, const Grouping& grouping) {
  const GridSort sort(groups.rows, grouping.tallies);
  const int passes = ceil_div(32 - __clz(groups.count - 1), GridSort::kBits);
  // The index is in range, so its low words are the keys.
  const uint32_t *keys = reinterpret_cast<const uint32_t*>(groups.index), *rows = nullptr;
  for (int pass = 0; pass < passes; ++pass) {
    const bool into_first = (passes - pass) % 2;
    uint32_t* sorted_keys = into_first ? grouping.keys[0] : grouping.keys[1];
    uint32_t* sorted_rows = into_first ? grouping.rows[0] : grouping.rows[1];
    sort.pass(keys, pass ? 1 : 2, rows, {pass * GridSort::kBits}, sorted_keys, sorted_rows);
    keys = sorted_keys;
    rows = sorted_rows;
  }
}

__device__ void add_atomically(const Reduction& reduction, float* sums, uint32_t* counts) {
  constexpr int kUnroll = 8;
  const Groups& groups = reduction.groups;
  const Rows& input = reduction.input;
  const bool counts_rows = reduction.wanted != mask_of(kSum);
  const uint32_t width = reduction.width;
  for (uint32_t i = global_thread(); i < groups.count * width; i += grid_threads()) {
    sums[i] = 0;
    if (i < groups.count) counts[i] = 0;
  }
  sync_grid();
  // Each thread stays in one column.
  const uint32_t step = grid_threads() / width, column = uint32_t(global_thread()) % width;
  const uint32_t start = uint32_t(global_thread()) / width;
  RangeGuard guard;
  for (uint32_t first = start; first < groups.rows && start < step; first += kUnroll * step) {
    uint32_t keys[kUnroll];
    float values[kUnroll];
    for (int u = 0; u < kUnroll; ++u) {
      const uint32_t row = lesser(first + u * step, groups.rows - 1);
      const size_t from = input.source ? guard(input.source[row], input.height) : row;
      keys[u] = groups.index[row];
      values[u] = static_cast<const float*>(input.values)[from * width + column];
      if (input.weights) values[u] *= static_cast<const float*>(input.weights)[row];
    }
    for (int u = 0; u < kUnroll; ++u) {
      if (first + u * step >= groups.rows) break;
      atomicAdd(&sums[keys[u] * width + column], values[u]);
      if (counts_rows && column == 0) atomicAdd(&counts[keys[u]], 1);
    }
  }
}

__global__ void __launch_bounds__(kThreads, 1)
    index_kernel(Reduction reduction, Grouping grouping, uint32_t prefetched) {
  const Groups& groups = reduction.groups;
#ifdef STAMPS
  if (global_thread() == 0) stamp_count = 0;
#endif
  STAMP;
  for (uint32_t i = global_thread(); i < grouping.counter_count; i += grid_threads()) {
    grouping.counters[i] = 0;
  }
  const bool is_sorted = !(write_ptr(groups.index, groups, grouping, reduction.input.values, prefetched) & kDescent);
  if (global_thread() == 0) {
    *grouping.arrangement = is_sorted   ? Arrangement::kInPlace
                            : grouping.is_atomic ? Arrangement::kSummed
                                        : Arrangement::kSorted;
  }
  STAMP;
  if (is_sorted) return;
  if (grouping.is_atomic) return add_atomically(reduction, grouping.sums, grouping.counts());
  sort_rows(groups, grouping);
  write_ptr(grouping.keys[0], groups, grouping);
  STAMP;
#ifdef STAMPS
  if (global_thread() == 0) { for (int i = 1; i < stamp_count; ++i) printf("%d ", int(stamps[i] - stamps[i-1]) / 175); printf("\n"); }
#endif
}

__device__ void check_and_find_owner(const Groups& groups, int shift, uint32_t* owners) {
  const int64_t i = global_thread();
  assert((i > groups.count || groups.has_offset_at(i)) &&
         "pyg_knn: a ptr must not decrease, be negative, or pass the number of rows");
  if (i << shift >= groups.rows) return;
  const uint32_t started = count_under([&](uint32_t group) { return groups.ptr[group]; },
                                       groups.count + 1, (i << shift) + 1);
  owners[i] = started <= groups.count ? started - 1 : kNoGroup;
}

__global__ void owners_kernel(Groups groups, int shift, uint32_t* owners) {
  check_and_find_owner(groups, shift, owners);
}

__global__ void ptr_kernel(Groups groups, Grouping grouping) {
  check_and_find_owner(groups, kOwnerShift, grouping.owners);
  const int64_t i = global_thread();
  if (i <= groups.count) grouping.ptr[i] = groups.ptr[i];
  if (i < grouping.counter_count) grouping.counters[i] = 0;
  if (i == 0) *grouping.arrangement = Arrangement::kInPlace;
}

int64_t ptr_threads(const Groups& groups, int shift) {
  return greater(groups.rows >> shift, groups.count) + int64_t{1};
}

int useful_blocks(const Groups& groups) {
  return lesser<int64_t>(ceil_div(greater(groups.rows, groups.count), kWorkOfBlock), kMostBlocks);
}

int multiprocessors() {
  int device, count;
  check(cudaGetDevice(&device));
  check(cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, device));
  return count;
}

bool suits_atomics(const Reduction& r) {
  return r.any_order && !r.groups.ptr && r.type == Type::kFloat && r.outer == 1 &&
         r.wants_only(Sum<float>::kGives) && r.width <= kMostAtomicColumns &&
         r.groups.count * r.width <= INT32_MAX;
}

}  // namespace

Grouping::Grouping(const Reduction& reduction, uint32_t counter_count, Arena& arena)
    : counter_count(counter_count), is_atomic(suits_atomics(reduction)) {
  const Groups& groups = reduction.groups;
  arrangement = arena.take<Arrangement>(1);
  ptr = arena.take<uint32_t>(groups.count + size_t{1});
  owners = arena.take<uint32_t>((groups.rows >> kOwnerShift) + 1);
  counters = arena.take<uint32_t>(counter_count);
  for (uint32_t** array : {keys, keys + 1, rows, rows + 1}) {
    *array = arena.take<uint32_t>(groups.ptr || is_atomic ? 0 : groups.rows);
  }
  tallies = arena.take<uint32_t>(groups.ptr ? 0 : (useful_blocks(groups) + 1) * kThreads);
  sums = arena.take<float>(is_atomic ? groups.count * reduction.width : 0);
}

void arrange(const Reduction& reduction, const Grouping& grouping, Stream stream) {
  const Groups& groups = reduction.groups;
  if (groups.ptr) {
    const auto threads = greater<int64_t>(ptr_threads(groups, kOwnerShift), grouping.counter_count);
    return launch(ptr_kernel, ceil_div(threads, kThreads), kThreads, stream, groups, grouping);
  }
  // A cooperative launch needs all its blocks to run at once.
  const int blocks = lesser(useful_blocks(groups), multiprocessors());
  cudaLaunchAttribute together{cudaLaunchAttributeCooperative};
  together.val.cooperative = blocks > 1;
  const cudaLaunchConfig_t config{dim3(blocks), dim3(kThreads), 0, cudaStream_t(stream), &together, 1};
  check(cudaLaunchKernelEx(&config, index_kernel, reduction, grouping, uint32_t(lesser<int64_t>(int64_t{TUNE("PREFETCH", 0)} << 20, reduction.input.height * reduction.width * 2 * (reduction.type == Type::kFloat ? 2 : 1)))));
}

void find_owners(const Groups& groups, int shift, uint32_t* owners, Stream stream) {
  launch(owners_kernel, ceil_div(ptr_threads(groups, shift), kThreads), kThreads, stream, groups,
         shift, owners);
}

}  // namespace pyg_knn
