// The two forms of a batch, each from the other. One kernel both converts and checks.
#undef NDEBUG
#include <cassert>

#include "cuda/launch.cuh"
#include "cuda/warp.cuh"

namespace pyg_knn {
namespace {

constexpr int kThreads = 256;

// A thread for each row, and one for the end. It starts the groups past that of the row before.
__global__ void starts_kernel(Groups groups, int64_t* ptr, int* is_wrong) {
  const int64_t row = global_thread();
  const auto group_at = [&](int64_t i) {
    return i < 0 ? -1 : i < groups.rows ? groups.index[i] : groups.count;
  };
  const int64_t before = group_at(row - 1), own = group_at(row);
  const bool is_right = before >= -1 && own >= greater<int64_t>(before, 0) &&
                        own < int64_t{groups.count} + (row >= groups.rows);
  if (!is_right && is_wrong) *is_wrong = 1;
  assert((is_right || is_wrong) &&
         "pyg_knn: the batch of batch_to_ptr must be sorted and within batch_size");
  if (any_lane(!is_right)) return;
  if (own > before) ptr[own] = row;
  for_each_lane(ballot(own > before + 1), [&](int source) {
    const int64_t end = from_lane(own, source);
    for (int64_t empty = from_lane(before, source) + 1 + lane(); empty < end; empty += kWarp) {
      ptr[empty] = row - lane() + source;
    }
  });
}

__global__ void members_kernel(Groups groups, int64_t* index, int* is_wrong) {
  const int64_t i = global_thread();
  if (i <= groups.count && !groups.has_offset_at(i)) *is_wrong = 1;
  if (i == 0 && (groups.ptr[0] != 0 || groups.ptr[groups.count] != groups.rows)) *is_wrong = 1;
  if (i >= groups.rows) return;
  index[i] =
      count_under([&](uint32_t group) { return groups.ptr[group + 1]; }, groups.count, i + 1);
}

template <class Kernel>
bool convert(Kernel kernel, int64_t last_thread, const Groups& groups, int64_t* output,
             void* mailbox, Stream stream) {
  int* const is_wrong = static_cast<int*>(mailbox);
  if (mailbox) *is_wrong = 0;
  launch(kernel, last_thread / kThreads + 1, kThreads, stream, groups, output,
         mailbox ? on_device(is_wrong) : nullptr);
  if (!mailbox) return true;
  wait_for(stream);
  return !*is_wrong;
}

}  // namespace

bool write_ptr(const Groups& groups, int64_t* ptr, void* mailbox, Stream stream) {
  return convert(starts_kernel, groups.rows, groups, ptr, mailbox, stream);
}

bool write_index(const Groups& groups, int64_t* index, void* mailbox, Stream stream) {
  return convert(members_kernel, greater(groups.rows, groups.count), groups, index, mailbox,
                 stream);
}

}  // namespace pyg_knn
