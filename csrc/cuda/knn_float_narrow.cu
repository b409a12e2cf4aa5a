#include "cuda/knn_launch.cuh"

namespace pyg_knn {

PYG_KNN_INSTANTIATE(float, 3, OnlyEuclid);
PYG_KNN_INSTANTIATE(float, 4, OnlyEuclid);

}  // namespace pyg_knn
