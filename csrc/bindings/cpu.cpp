// Compiled once for each instruction set, as a module of its own, so that the linker cannot hand
// one set's copy of an inline function to another.
#include "bindings/backend.h"
#include "cpu/threads.h"

namespace pyg_knn {
namespace {

// From the slowest to the fastest. The features match the flags in setup.py.
std::vector<std::string> instruction_sets() {
  std::vector<std::string> sets{"baseline"};
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
      __builtin_cpu_supports("bmi") && __builtin_cpu_supports("bmi2") &&
      __builtin_cpu_supports("f16c")) {
    sets.push_back("avx2");
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw")) {
      sets.push_back("avx512");
    }
  }
#endif
  return sets;
}

void use_threads(Address parallel_for, Address count) {
  torch_threads = {reinterpret_cast<decltype(TorchThreads::parallel_for)>(parallel_for),
                   reinterpret_cast<decltype(TorchThreads::count)>(count)};
}

void heed_signals(Address main_thread) {
  signals = {pthread_t(main_thread), [] {
               py::gil_scoped_acquire locked;
               if (PyErr_CheckSignals()) throw py::error_already_set();
             }};
}

}  // namespace
}  // namespace pyg_knn

PYBIND11_MODULE(PYG_KNN_MODULE, module) {
  pyg_knn::bind_backend(module);
  module.def("instruction_sets", pyg_knn::instruction_sets);
  module.def("use_threads", pyg_knn::use_threads);
  module.def("heed_signals", pyg_knn::heed_signals);
}
