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
constexpr int kLongestGap = 32;  // of empty groups, that one thread fills
constexpr int kMostAtomicColumns = 16;

constexpr uint32_t kDescent = 1, kGap = 2;

__device__ uint32_t grid_threads() { return gridDim.x * kThreads; }

// Returns what any block found in the way of a whole ptr.
template <class Key>
__device__ uint32_t write_ptr(const Key* keys, const Groups& groups, const Grouping& grouping) {
  constexpr int kUnroll = 10;
  uint32_t found = 0;
  {
    RangeGuard guard;
    for (uint32_t base = blockIdx.x * kThreads; base <= groups.rows;
         base += kUnroll * grid_threads()) {
      Key own[kUnroll], previous[kUnroll];
      for (int u = 0; u < kUnroll; ++u) {
        const uint32_t i = base + u * grid_threads() + threadIdx.x;
        own[u] = i < groups.rows ? keys[i] : 0;
        previous[u] = i - 1 < groups.rows ? keys[i - 1] : 0;
      }
#pragma unroll
      for (int u = 0; u < kUnroll; ++u) {
        const uint32_t i = base + u * grid_threads() + threadIdx.x;
        const uint32_t checked = guard(own[u], groups.count);
        const uint32_t key = i < groups.rows ? checked : groups.count;
        const uint32_t next = i ? uint32_t(previous[u]) + 1 : 0;  // the first without a start
        if (any_lane(i < groups.rows && next > key + 1)) found |= kDescent;
        if (found & kDescent || i > groups.rows) continue;
        if (i % (1 << kOwnerShift) == 0 && i < groups.rows) grouping.owners[i >> kOwnerShift] = key;
        if (key + 1 - next > kLongestGap) {
          found |= kGap;
        } else {
#pragma unroll 1
          for (uint32_t group = next; group <= key; ++group) grouping.ptr[group] = i;
        }
      }
    }
  }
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

// For one of the sum and the mean of float32, with fewer than 2^31 results.
__device__ void add_atomically(const Reduction& reduction, uint32_t* counts) {
  constexpr int kUnroll = 8;
  const Groups& groups = reduction.groups;
  const Rows& input = reduction.input;
  float* means = reduction.output<kMean, float>();
  float* sums = means ? means : reduction.output<kSum, float>();
  int64_t* wanted_counts = reduction.output<kCount, float>();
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
      if ((means || wanted_counts) && column == 0) atomicAdd(&counts[keys[u]], 1);
    }
  }
  if (!means && !wanted_counts) return;
  sync_grid();
  for (uint32_t i = global_thread(); i < groups.count * width; i += grid_threads()) {
    if (means) means[i] = Sum<float>{sums[i]}.get<kMean>({int32_t(counts[i / width]), 0});
    if (wanted_counts && i < groups.count) wanted_counts[i] = counts[i];
  }
}

__global__ void __launch_bounds__(kThreads, 1)
    index_kernel(Reduction reduction, Grouping grouping, bool is_atomic) {
  const Groups& groups = reduction.groups;
  for (uint32_t i = global_thread(); i < grouping.counter_count; i += grid_threads()) {
    grouping.counters[i] = 0;
  }
  const bool is_sorted = !(write_ptr(groups.index, groups, grouping) & kDescent);
  if (global_thread() == 0) {
    *grouping.arrangement = is_sorted   ? Arrangement::kInPlace
                            : is_atomic ? Arrangement::kReduced
                                        : Arrangement::kSorted;
  }
  if (is_sorted) return;
  if (is_atomic) return add_atomically(reduction, grouping.ptr);
  sort_rows(groups, grouping);
  write_ptr(grouping.keys[0], groups, grouping);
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

// Each multiprocessor can hold one, as a cooperative launch needs.
int index_blocks(const Groups& groups) {
  int device, multiprocessors;
  check(cudaGetDevice(&device));
  check(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, device));
  return lesser<int64_t>(ceil_div(greater(groups.rows, groups.count), kWorkOfBlock),
                         lesser(multiprocessors, kMostBlocks));
}

bool suits_atomics(const Reduction& r) {
  return r.any_order && r.type == Type::kFloat && r.outer == 1 &&
         (r.wanted & ~mask_of(kCount)) != 0 &&
         (r.wants_only(mask_of(kSum)) || r.wants_only(mask_of(kMean))) &&
         r.width <= TUNE("ATOMIC", kMostAtomicColumns) && r.groups.count * r.width <= INT32_MAX;
}

}  // namespace

Grouping::Grouping(const Groups& groups, uint32_t counter_count, Arena& arena)
    : arrangement(arena.take<Arrangement>(1)),
      ptr(arena.take<uint32_t>(groups.count + size_t{1})),
      owners(arena.take<uint32_t>((groups.rows >> kOwnerShift) + 1)),
      counters(arena.take<uint32_t>(counter_count)),
      counter_count(counter_count) {
  for (uint32_t** array : {keys, keys + 1, rows, rows + 1}) {
    *array = arena.take<uint32_t>(groups.ptr ? 0 : groups.rows);
  }
  tallies = arena.take<uint32_t>(groups.ptr ? 0 : (index_blocks(groups) + 1) * kThreads);
}

void arrange(const Reduction& reduction, const Grouping& grouping, Stream stream) {
  const Groups& groups = reduction.groups;
  if (groups.ptr) {
    const auto threads = greater<int64_t>(ptr_threads(groups, kOwnerShift), grouping.counter_count);
    return launch(ptr_kernel, ceil_div(threads, kThreads), kThreads, stream, groups, grouping);
  }
  const int blocks = index_blocks(groups);
  cudaLaunchAttribute together{cudaLaunchAttributeCooperative};
  together.val.cooperative = blocks > 1;
  const cudaLaunchConfig_t config{dim3(blocks), dim3(kThreads), 0, cudaStream_t(stream), &together, 1};
  check(cudaLaunchKernelEx(&config, index_kernel, reduction, grouping, suits_atomics(reduction)));
}

void find_owners(const Groups& groups, int shift, uint32_t* owners, Stream stream) {
  launch(owners_kernel, ceil_div(ptr_threads(groups, shift), kThreads), kThreads, stream, groups,
         shift, owners);
}

}  // namespace pyg_knn
