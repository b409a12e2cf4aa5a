#include "cuda/radius_launch.cuh"

namespace pyg_knn {

template struct RadiusKernels<float, 3>;
template struct RadiusKernels<float, 4>;
template struct RadiusKernels<float, kMaxTreeDim>;
template struct RadiusKernels<float, 0>;

}  // namespace pyg_knn
