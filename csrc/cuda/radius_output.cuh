// How the kernels of a radius search hand in their counts, and the slots of their rows.
#pragma once

#include "cuda/radius.cuh"

namespace pyg_knn {

// A query is inside its own ball, so counts take it in and drop it at the end.
__device__ __forceinline__ uint32_t full_count(const Search& search) {
  return search.k + (search.self == Self::kSkipped);
}

__device__ __forceinline__ uint32_t length_from(const Search& search, uint32_t count) {
  return lesser(count - (count > 0 && search.self == Self::kSkipped), search.k);
}

__device__ __forceinline__ bool is_past_limit(const Counting& counting) {
  return counting.tally && any_lane(*static_cast<volatile unsigned long long*>(
                                        &counting.tally->edges) > counting.most_edges);
}

__device__ __forceinline__ void add_to_tally(const Counting& counting, uint64_t edges,
                                             uint32_t widest) {
  if (!counting.tally || lane() > 0 || edges == 0) return;
  atomicAdd(&counting.tally->edges, static_cast<unsigned long long>(edges));
  atomicMax(&counting.tally->widest, widest);
}

// All that a slot needs from memory, so that the loads of several can be under way at once.
template <class Space, bool MayBePeriodic = Space::kMayBePeriodic, bool MayMeasure = true>
struct Slot {
  using T = typename Space::Scalar;

  Image neighbour;
  T sum;

  static __device__ __forceinline__ Slot of(const RadiusTask& task, const RadiusOutput& output,
                                            const Centre& centre, uint32_t position, uint32_t id) {
    Slot slot{centre.neighbour<MayBePeriodic>(task.reach, id)};
    if (!MayMeasure || !output.distances) return slot;
    const int64_t example =
        MayBePeriodic && task.reach.images ? task.search.y.example_at(position) : 0;
    slot.sum =
        centre.sum_with<T, MayBePeriodic, Space::kDim>(task.reach, task.search.dim, example, id);
    return slot;
  }

  __device__ __forceinline__ void write(const RadiusOutput& output, const Centre& centre,
                                        int64_t place) const {
    centre.write<T, MayBePeriodic>(output, place, neighbour);
    if (MayMeasure && output.distances) {
      static_cast<T*>(output.distances)[place] = Centre::distance(output, sum);
    }
  }
};

template <class Space>
__device__ __forceinline__ void write_slot(const RadiusTask& task, const RadiusOutput& output,
                                           const Centre& centre, uint32_t position, int64_t place,
                                           uint32_t id) {
  Slot<Space>::of(task, output, centre, position, id).write(output, centre, place);
}

}  // namespace pyg_knn
