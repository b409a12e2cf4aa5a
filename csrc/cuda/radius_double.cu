#include "cuda/radius_launch.cuh"

namespace pyg_knn {

template struct RadiusKernels<double, 3>;
template struct RadiusKernels<double, kMaxTreeDim>;

}  // namespace pyg_knn
