// Turns an index into a ptr, with no word to the host.
//
// One cooperative kernel writes the ptr as if the index were sorted, and notes whether it was. If
// not, it goes on to sort it. Narrow sums with no crowded group skip the sort, which would cost
// more than their atomics. Those are in double precision, which keeps the digits of a long sum.
#include "cuda/grid_sort.cuh"
#include "cuda/grouping.cuh"
#include "cuda/start.cuh"

namespace pyg_knn {
namespace {

constexpr int kThreads = GridSort::kThreads;
constexpr int kMostBlocks = kThreads;
constexpr int kWorkOfBlock = 4 * kThreads;
constexpr int kRun = 20;  // keys that a thread loads at once
static_assert(kRun * kWarp % (1 << kOwnerShift) == 0, "lane 0 must meet every owner's position");
constexpr int kLongestGap = 32;  // of empty groups, that one thread fills
constexpr int kMostAtomicColumns = 12;
constexpr int kMostAtomicRows = 1024;  // of the mean group

constexpr uint32_t kDescent = 1, kGap = 2;

__device__ uint32_t grid_threads() { return gridDim.x * kThreads; }

// Keys in the low words of 64: an index, whose high words must be zero, or the sort's items.
struct Keys {
  const uint2* words;
  uint32_t high_mask;
};

// For a warp's run of positions from `first`. The position past the last row starts a last group.
// Once the keys have been `found` to descend, it only checks their range. Few warps share a
// multiprocessor, so the usual run must get by without branches.
__device__ uint32_t write_starts(Keys keys, uint32_t first, const Groups& groups,
                                 const Grouping& grouping, uint32_t found) {
  const int32_t left = groups.rows - first - lane();
  const uint2* words = keys.words + first + lane();
  uint32_t carried = first ? lesser(keys.words[first - 1].x, groups.count) : 0;
  uint2 loaded[kRun];
#pragma unroll
  for (int u = 0; u < kRun; ++u) loaded[u] = u * kWarp < left ? words[u * kWarp] : uint2{};

  uint32_t own[kRun], steps[kRun], high = 0, highest = 0, all_steps = 0;
#pragma unroll
  for (int u = 0; u < kRun; ++u) {
    high |= loaded[u].y;
    highest = greater(highest, loaded[u].x);
    own[u] = u * kWarp < left ? loaded[u].x : groups.count;
    const uint32_t rotated = from_lane(own[u], lane() + kWarp - 1);
    steps[u] = own[u] - (lane() ? rotated : carried);
    carried = rotated;
    all_steps |= steps[u];
  }
  RangeGuard guard;
  const bool is_wrong =
      guard(uint64_t{high & keys.high_mask} << 32 | highest, groups.count) != highest;
  if (any_lane(is_wrong || all_steps > INT32_MAX) || found & kDescent) return kDescent;

  const uint32_t position = first + lane();
#pragma unroll
  for (int u = 0; u < kRun; ++u) {
    if (steps[u]) grouping.ptr[own[u]] = position + u * kWarp;
    if (u * kWarp % (1 << kOwnerShift) == 0 && lane() == 0 && u * kWarp < left) {
      grouping.owners[(position + u * kWarp) >> kOwnerShift] = own[u];
    }
  }
  if (all_steps <= 1) return found;
#pragma unroll
  for (int u = 0; u < kRun; ++u) {
    if (steps[u] > kLongestGap) return kGap;
#pragma unroll 1
    for (uint32_t empty = 1; empty < steps[u]; ++empty) {
      grouping.ptr[own[u] - empty] = position + u * kWarp;
    }
  }
  return found;
}

// Returns what any block found in the way of a whole ptr.
__device__ uint32_t write_ptr(Keys keys, const Groups& groups, const Grouping& grouping) {
  if (global_thread() == 0) grouping.ptr[0] = 0;
  uint32_t found = 0;
  for (uint32_t first = (threadIdx.x / kWarp * gridDim.x + blockIdx.x) * kRun * kWarp;
       first <= groups.rows; first += kRun * grid_threads()) {
    found = write_starts(keys, first, groups, grouping, found);
  }
  let_next_kernel_start();
  const auto in_block = [](uint32_t flags) {
    return (__syncthreads_or(flags & kDescent) ? kDescent : 0) |
           (__syncthreads_or(flags & kGap) ? kGap : 0);
  };
  // These lie past the sort's tallies, which a quick block may write while a slow one reads here.
  uint32_t* flags = grouping.tallies + gridDim.x * kThreads;
  found = in_block(found);
  if (gridDim.x > 1) {
    if (threadIdx.x == 0) flags[blockIdx.x] = found;
    sync_grid();
    found = in_block(threadIdx.x < gridDim.x ? flags[threadIdx.x] : 0);
  }
  if (found == kGap) {
    for (uint32_t group = global_thread(); group <= groups.count; group += grid_threads()) {
      grouping.ptr[group] =
          count_under([&](uint32_t i) { return keys.words[i].x; }, groups.rows, group);
    }
  }
  return found;
}

__device__ void sort_rows(const uint2* items, const Reduction& reduction,
                          const Grouping& grouping) {
  const Groups& groups = reduction.groups;
  const int64_t* labels = grouping.sorts_sources ? reduction.input.source : nullptr;
  const GridSort sort(groups.rows, grouping.tallies);
  const int passes = ceil_div(32 - __clz(groups.count - 1), GridSort::kBits);
  for (int pass = 0; pass < passes; ++pass) {
    uint2* sorted = (passes - pass) % 2 ? grouping.sorted : grouping.spare;
    sort.pass(pass, items, labels, sorted);
    items = sorted;
  }
}

__device__ void add_atomically(const Reduction& reduction, double* sums, uint32_t* counts) {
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
      atomicAdd(&sums[keys[u] * width + column], double{values[u]});
      if (counts_rows && column == 0) atomicAdd(&counts[keys[u]], 1);
    }
  }
}

// Whether a group has over about 1% of the rows, whose atomics would then queue for longer than the
// sort takes. Every block looks at the same sample.
__device__ bool has_crowded_group(const Groups& groups) {
  constexpr int kBucketBits = 10, kCrowd = 7;
  constexpr uint32_t kGolden = 0x9e3779b9;
  if (groups.rows <= kWorkOfBlock) return false;
  __shared__ uint32_t buckets[1 << kBucketBits];
  const uint32_t group = groups.index[__umulhi(threadIdx.x * kGolden, groups.rows)];
  for (int i = threadIdx.x; i < 1 << kBucketBits; i += kThreads) buckets[i] = 0;
  __syncthreads();
  return __syncthreads_or(atomicAdd(&buckets[group * kGolden >> (32 - kBucketBits)], 1) == kCrowd);
}

__global__ void __launch_bounds__(kThreads, 1)
    index_kernel(Reduction reduction, Grouping grouping) {
  const Groups& groups = reduction.groups;
  for (uint32_t i = global_thread(); i < grouping.counter_count; i += grid_threads()) {
    grouping.counters[i] = 0;
  }
  const auto* index = reinterpret_cast<const uint2*>(groups.index);
  const bool is_sorted = !(write_ptr({index, ~0u}, groups, grouping) & kDescent);
  const bool is_atomic = !is_sorted && grouping.may_be_atomic && !has_crowded_group(groups);
  if (global_thread() == 0) {
    *grouping.arrangement = is_sorted   ? Arrangement::kInPlace
                            : is_atomic ? Arrangement::kSummed
                                        : Arrangement::kSorted;
  }
  if (is_sorted) return;
  if (is_atomic) return add_atomically(reduction, grouping.sums, grouping.counts());
  sort_rows(index, reduction, grouping);
  write_ptr({grouping.sorted, 0}, groups, grouping);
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

bool suits_atomics(const Reduction& r) {
  return r.any_order && !r.groups.ptr && r.type == Type::kFloat && r.outer == 1 &&
         r.wants_only(Sum<float>::kGives) && r.width <= kMostAtomicColumns &&
         r.groups.count * r.width <= INT32_MAX && r.groups.rows / r.groups.count <= kMostAtomicRows;
}

}  // namespace

Grouping::Grouping(const Reduction& reduction, uint32_t counter_count, Arena& arena)
    : counter_count(counter_count),
      may_be_atomic(suits_atomics(reduction)),
      sorts_sources(reduction.input.source && !reduction.input.weights &&
                    !(reduction.wanted & kArgs)) {
  const Groups& groups = reduction.groups;
  arrangement = arena.take<Arrangement>(1);
  ptr = arena.take<uint32_t>(groups.count + size_t{1});
  owners = arena.take<uint32_t>((groups.rows >> kOwnerShift) + 1);
  counters = arena.take<uint32_t>(counter_count);
  sorted = arena.take<uint2>(groups.ptr ? 0 : groups.rows);
  spare = arena.take<uint2>(groups.ptr ? 0 : groups.rows);
  tallies = arena.take<uint32_t>(groups.ptr ? 0 : (useful_blocks(groups) + 1) * kThreads);
  sums = arena.take<double>(may_be_atomic ? groups.count * reduction.width : 0);
}

void arrange(const Reduction& reduction, const Grouping& grouping, Stream stream) {
  const Groups& groups = reduction.groups;
  if (groups.ptr) {
    const auto threads = greater<int64_t>(ptr_threads(groups, kOwnerShift), grouping.counter_count);
    return launch(ptr_kernel, ceil_div(threads, kThreads), kThreads, stream, groups, grouping);
  }
  // A cooperative launch needs all its blocks to run at once.
  const int blocks = lesser(useful_blocks(groups), current_device().multiprocessors);
  launch_as(blocks > 1 ? Start::kTogether : Start::kPlain, index_kernel, blocks, kThreads, stream,
            reduction, grouping);
}

void find_owners(const Groups& groups, int shift, uint32_t* owners, Stream stream) {
  launch(owners_kernel, ceil_div(ptr_threads(groups, shift), kThreads), kThreads, stream, groups,
         shift, owners);
}

}  // namespace pyg_knn
