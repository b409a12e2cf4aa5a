#include "bindings/backend.h"
#include "core/edge_norm.h"
#include "cuda/device.h"

namespace pyg_knn {
namespace {

using EdgeNormFields = std::tuple<Address, Address, Address, Address, uint32_t, uint32_t, uint32_t,
                                  bool, double, double, Address, Address, Address>;

EdgeNorm to_edge_norm(const EdgeNormFields& fields) {
  const auto [projected, table, weight, bias, nodes, channels, k, is_double, eps, slope, chosen,
              winners, moments] = fields;
  return {at(projected),
          at<int64_t>(table),
          at(weight),
          at(bias),
          nodes,
          channels,
          k,
          is_double,
          eps,
          slope,
          at(chosen),
          at<int16_t>(winners),
          at<double>(moments)};
}

void bind_edge_norm(py::module_& module) {
  module.def("edge_norm", [](const EdgeNormFields& job, Address output, Address mean,
                             Address variance, Address shift, Address batches, double momentum,
                             const py::tuple& allocator, Address stream) {
    const EdgeNormForward forward{to_edge_norm(job), at(output),           at(mean), at(variance),
                                  at(shift),         at<int64_t>(batches), momentum};
    run_with_scratch(forward, allocator, stream);
  });
  module.def("edge_norm_backward",
             [](const EdgeNormFields& job, Address gradient, Address for_projected,
                Address for_parameters, const py::tuple& allocator, Address stream) {
               const EdgeNormBackward backward{to_edge_norm(job), at(gradient), at(for_projected),
                                               at(for_parameters)};
               run_with_scratch(backward, allocator, stream);
             });
}

}  // namespace
}  // namespace pyg_knn

PYBIND11_MODULE(PYG_KNN_MODULE, module) {
  pyg_knn::bind_backend(module);
  pyg_knn::bind_edge_norm(module);
  module.def("device_problem", pyg_knn::device_problem);
  module.def("cuda_version", pyg_knn::cuda_version);
  module.def("cuda_architectures", pyg_knn::cuda_architectures);
}
