#include "cuda/knn_launch.cuh"

namespace pyg_knn {

PYG_KNN_INSTANTIATE(double, 3, OnlyEuclid);
PYG_KNN_INSTANTIATE(double, kMaxTreeDim, OnlyEuclid);
PYG_KNN_INSTANTIATE(double, 0, OnlyEuclid);

}  // namespace pyg_knn
