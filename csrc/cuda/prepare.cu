// The passes that come before a search.
#undef NDEBUG
#include <cassert>
#include <cub/block/block_reduce.cuh>
#include <numeric>

#include "cuda/device.h"
#include "cuda/launch.cuh"

namespace pyg_knn {
namespace {

constexpr int kThreads = 256;
constexpr int kSurveyThreads = 1024;

// Each block writes its part straight to the host, which saves a memset and a copy.
template <class T>
__global__ void __launch_bounds__(kSurveyThreads)
    survey_kernel(Search search, int64_t last_example, Survey* mailbox) {
  using Reduce = cub::BlockReduce<Survey, kSurveyThreads>;
  __shared__ typename Reduce::TempStorage shared;
  const Stride stride{global_thread(), int64_t{gridDim.x} * kSurveyThreads};
  const Survey survey = Reduce(shared).Sum(survey_share<T>(search, last_example, stride));
  if (threadIdx.x > 0) return;
  if (mailbox) {
    mailbox[blockIdx.x] = survey;
  } else {
    assert(!survey.irregular &&
           "pyg_knn: a ptr must rise from 0 to the number of points, and the "
           "batch of batch_to_ptr must be sorted and within batch_size");
  }
}

__global__ void row_lengths_kernel(Search search, int64_t* lengths) {
  const int64_t position = global_thread();
  if (position >= search.y.size) return;
  lengths[search.y.id(position)] =
      search.row_length(search.x.span_of(search.y.example_at(position)));
}

template <class T>
__global__ void unit_vectors_kernel(const T* vectors, T* units, int64_t count, int dim) {
  const int64_t i = global_thread();
  if (i < count) to_unit_vector(vectors + i * dim, dim, units + i * dim);
}

}  // namespace

std::string device_problem() {
  cudaFuncAttributes attributes;
  const cudaError_t status = cudaFuncGetAttributes(&attributes, row_lengths_kernel);
  cudaGetLastError();
  return status == cudaSuccess ? "" : cudaGetErrorString(status);
}

std::string cuda_version() {
  return std::to_string(CUDART_VERSION / 1000) + "." + std::to_string(CUDART_VERSION % 1000 / 10);
}

std::vector<int> cuda_architectures() { return {__CUDA_ARCH_LIST__}; }

std::optional<Survey> survey(const Search& search, int64_t last_example, void* mailbox,
                             Stream stream) {
  Search surveyed = search;
  Survey* device_mailbox = nullptr;
  if (mailbox) {
    check(cudaHostGetDevicePointer(&device_mailbox, mailbox, 0));
  } else {
    surveyed.dim = 0;  // nobody would hear of non-finite coordinates
  }
  const int64_t items = int64_t{greater(search.x.size, search.y.size)} * (surveyed.dim / 4 + 1);
  const int blocks = lesser<int64_t>(items / kSurveyThreads + 1, kMailboxSlots);
  with_scalar(search.is_double, [&](auto scalar) {
    launch(survey_kernel<decltype(scalar)>, blocks, kSurveyThreads, stream, surveyed, last_example,
           device_mailbox);
  });
  if (!mailbox) return std::nullopt;
  check(cudaStreamSynchronize(static_cast<cudaStream_t>(stream)));
  const auto* parts = static_cast<const Survey*>(mailbox);
  return std::accumulate(parts, parts + blocks, Survey{});
}

void row_lengths(const Search& search, int64_t* lengths, Stream stream) {
  launch(row_lengths_kernel, ceil_div(search.y.size, kThreads), kThreads, stream, search, lengths);
}

void unit_vectors(const void* vectors, void* units, int64_t count, int dim, bool is_double,
                  Stream stream) {
  with_scalar(is_double, [&](auto scalar) {
    using T = decltype(scalar);
    launch(unit_vectors_kernel<T>, ceil_div(count, kThreads), kThreads, stream,
           static_cast<const T*>(vectors), static_cast<T*>(units), count, dim);
  });
}

}  // namespace pyg_knn
