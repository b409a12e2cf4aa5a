#include "cuda/radius_launch.cuh"

namespace pyg_knn {

template struct RadiusKernels<float, 3>;
template struct RadiusKernels<float, 4>;
template struct RadiusKernels<float, kMaxTreeDim>;

}  // namespace pyg_knn
