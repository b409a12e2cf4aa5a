#include "cuda/knn_launch.cuh"

namespace pyg_knn {

PYG_KNN_INSTANTIATE(float, kMaxTreeDim, OnlyEuclid);
PYG_KNN_INSTANTIATE(float, 0, OnlyEuclid);

}  // namespace pyg_knn
