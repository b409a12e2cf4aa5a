#include "cuda/knn_launch.cuh"

namespace pyg_knn {

PYG_KNN_INSTANTIATE(float, kMaxTreeDim, AnyOrder);
PYG_KNN_INSTANTIATE(float, 0, AnyOrder);
PYG_KNN_INSTANTIATE(double, kMaxTreeDim, AnyOrder);
PYG_KNN_INSTANTIATE(double, 0, AnyOrder);

}  // namespace pyg_knn
