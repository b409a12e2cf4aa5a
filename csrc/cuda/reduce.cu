#include "cuda/reduce.cuh"

namespace pyg_knn {
namespace {

template <class T, class Reducer, int Size>
struct Plan {
  const Reduction& reduction;
  Schedule schedule;
  Arena arena;
  Grouping grouping;
  Partial<Reducer, Size>* pieces;

  Plan(const Reduction& reduction, void* scratch)
      : reduction(reduction),
        schedule(reduction, Size),
        arena(scratch),
        grouping(reduction, schedule.counters(), arena),
        pieces(arena.take<Partial<Reducer, Size>>(2 * schedule.counters() * schedule.tiles.packs)) {
  }

  void reduce(Stream stream) const {
    launch_as(Start::kEarly, reduce_kernel<T, Reducer, Size>,
              int64_t{schedule.blocks} * schedule.tiles.count,
              dim3(schedule.tiles.packs, schedule.lanes), stream, reduction, grouping, schedule,
              pieces);
  }
};

template <class Body>
auto with_plan(const Reduction& reduction, void* scratch, Body body) {
  return with_reducer(reduction, [&](auto stored, auto kind) {
    using T = decltype(stored);
    using Reducer = typename decltype(kind)::template Of<Wide<T>>;
    return with_pack_size<T>(reduction.width, {reduction.input.values}, [&](auto size) {
      return body(Plan<T, Reducer, size>(reduction, scratch));
    });
  });
}

}  // namespace

size_t scratch_bytes(const Reduction& reduction) {
  return with_plan(reduction, nullptr, [](const auto& plan) { return plan.arena.used(); });
}

void begin(const Reduction& reduction, void* scratch, Stream stream) {
  with_plan(reduction, scratch,
            [&](const auto& plan) { arrange(reduction, plan.grouping, stream); });
}

bool run(const Reduction& reduction, void* scratch, Stream stream) {
  with_plan(reduction, scratch, [&](const auto& plan) { plan.reduce(stream); });
  return true;
}

}  // namespace pyg_knn
