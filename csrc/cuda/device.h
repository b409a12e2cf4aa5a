// What the CUDA build says about itself.
#pragma once

#include <string>
#include <vector>

namespace pyg_knn {

// Why the kernels cannot run on the current GPU, or nothing if they can.
std::string device_problem();

std::string cuda_version();

// As 900 for compute capability 9.0.
std::vector<int> cuda_architectures();

}  // namespace pyg_knn
