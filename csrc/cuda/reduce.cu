#include "cuda/reduce.cuh"

namespace pyg_knn {
namespace {

size_t measure_or_reduce(const Reduction& reduction, void* scratch, Stream stream) {
  return with_reducer(reduction, [&](auto stored, auto kind) -> size_t {
#ifdef QUICK
    if constexpr (!std::is_same_v<decltype(stored), float> && !std::is_same_v<decltype(stored), BFloat>) return 0; else
#endif
    return reduce_as<decltype(stored), decltype(kind)>(reduction, scratch, stream);
  });
}

}  // namespace

size_t scratch_bytes(const Reduction& reduction) {
  return measure_or_reduce(reduction, nullptr, nullptr);
}

bool run(const Reduction& reduction, void* scratch, Stream stream) {
  measure_or_reduce(reduction, scratch, stream);
  return true;
}

}  // namespace pyg_knn
