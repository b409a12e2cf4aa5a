#include "cuda/knn_launch.cuh"

namespace pyg_knn {

template void launch_knn<float, kMaxTreeDim>(const Search&, const Tree&, const Output&, bool,
                                             Stream);
template void launch_knn<float, 0>(const Search&, const Tree&, const Output&, bool, Stream);

}  // namespace pyg_knn
