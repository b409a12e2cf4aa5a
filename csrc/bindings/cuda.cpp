#include "bindings/backend.h"
#include "cuda/device.h"

PYBIND11_MODULE(PYG_KNN_MODULE, module) {
  pyg_knn::bind_backend(module);
  module.def("device_problem", pyg_knn::device_problem);
  module.def("cuda_version", pyg_knn::cuda_version);
  module.def("cuda_architectures", pyg_knn::cuda_architectures);
}
