// The passes that come before a search, and those of the voxels.
#undef NDEBUG
#include <cassert>
#include <cub/block/block_reduce.cuh>
#include <numeric>

#include "cuda/device.h"
#include "cuda/mailbox.cuh"
#include "cuda/offsets.cuh"
#include "cuda/warp.cuh"

namespace pyg_knn {
namespace {

constexpr int kThreads = 256;
// Cells take many registers.
template <class Subject>
constexpr int kSurveyThreads = std::is_same_v<Subject, Tiling> ? 512 : 1024;

int64_t work_in(const Search& search) {
  if (!search.seeks_non_finite && !search.radii && !search.x.batch && !search.y.batch) {
    return greater(search.x.ptr_size, search.y.ptr_size);
  }
  return int64_t{greater(search.x.size, search.y.size)} * (search.dim / 4 + 1);
}
int64_t work_in(const Tiling& tiling) { return tiling.atoms.size; }
int64_t work_in(const Sampling& sampling) { return sampling.cloud.size; }

// Each block writes its part straight to the host, which saves a memset and a copy.
template <class T, class Subject>
__global__ void __launch_bounds__(kSurveyThreads<Subject>)
    survey_kernel(Subject subject, int64_t last_example, Survey* mailbox) {
  using Reduce = cub::BlockReduce<Survey, kSurveyThreads<Subject>>;
  __shared__ typename Reduce::TempStorage shared;
  const Stride stride{global_thread(), int64_t{gridDim.x} * kSurveyThreads<Subject>};
  const Survey survey = Reduce(shared).Sum(subject.template survey_share<T>(last_example, stride));
  if (threadIdx.x > 0) return;
  if (mailbox) {
    post(mailbox + blockIdx.x, survey);
  } else {
    assert(!survey.irregular && "pyg_knn: a ptr must rise from 0 to the number of points");
    assert(Fault(survey.fault >> 32) != Fault::kOutOfRange &&
           "pyg_knn: the squares of these coordinates overflow or vanish: rescale the points");
    assert(!survey.fault && "pyg_knn: 'r' must not be negative or NaN");
  }
}

__global__ void row_lengths_kernel(Search search, int64_t* lengths) {
  const int64_t position = global_thread();
  if (position >= search.y.size) return;
  lengths[search.y.id(position)] =
      search.row_length(search.x.span_of(search.y.example_at(position)));
}

// The lanes read a long vector together, and add its terms in order.
struct WholeWarp {
  static constexpr int kSize = kWarp;

  __device__ int member() const { return lane(); }
  __device__ double largest(double own) const {
    return any_lane(own != own) ? kNaN<double> : warp_max_distance(own);
  }
  __device__ double add_terms(double sum, double own) const {
#pragma unroll
    for (int other = 0; other < kWarp; ++other) sum = add_term(sum, from_lane(own, other));
    return sum;
  }
};

template <class T, class Team>
__global__ void unit_vectors_kernel(const T* vectors, T* units, int64_t count, int dim) {
  const int64_t i = global_thread() / Team::kSize;
  if (i < count) to_unit_vector(vectors + i * dim, dim, units + i * dim, Team{});
}

// A `team` of threads for each atom.
template <class T>
__global__ void images_kernel(Tiling tiling, TilingOutput output, uint32_t team) {
  const int64_t position = global_thread() / team;
  uint32_t n = global_thread() % team;
  if (position >= tiling.atoms.size || n >= tiling.counts()[position]) return;
  const int64_t example = tiling.atoms.example_at(position);
  const Cell cell = Cell::of<T>(tiling.cells, example);
  const ImageBox box = Fractions(cell).images_of(Vec3::load<T>(tiling.atoms.points, position),
                                                 tiling.halo_at(position));
  for (; n < box.size(); n += team) output.write<T>(tiling, cell, box, position, example, n);
}

__global__ void quotas_kernel(Sampling sampling, int64_t* quotas, uint32_t examples) {
  const int64_t i = global_thread();
  if (i < examples) quotas[i] = sampling.quota(i, sampling.cloud.span_of(i).size());
}

constexpr int kExtentThreads = 1024;

template <class T>
__global__ void __launch_bounds__(kExtentThreads)
    extent_kernel(Axes axes, Extent<double>* mailbox) {
  using Reduce = cub::BlockReduce<Extent<T>, kExtentThreads>;
  __shared__ typename Reduce::TempStorage shared;
  const Stride stride{global_thread(), int64_t{gridDim.x} * kExtentThreads};
  const Extent<T> extent = Reduce(shared).Sum(axes.extent<T>(stride, axes.cloud.size));
  if (threadIdx.x == 0) mailbox[blockIdx.x] = Extent<double>::empty() + extent;
}

template <class T>
__global__ void voxels_kernel(VoxelGrid grid) {
  if (global_thread() < grid.cloud.size) grid.write<T>(global_thread());
}

}  // namespace

Extent<double> extent_of(const Axes& axes, void* mailbox, Stream stream) {
  const int blocks = lesser<int64_t>(ceil_div(axes.cloud.size, kExtentThreads), kMailboxSlots);
  auto* const parts = static_cast<Extent<double>*>(mailbox);
  launch(axes.is_double ? extent_kernel<double> : extent_kernel<float>, blocks, kExtentThreads,
         stream, axes, on_device(parts));
  wait_for(stream);
  return std::accumulate(parts, parts + blocks, Extent<double>::empty());
}

void run(const VoxelGrid& grid, Stream stream) {
  launch(grid.is_double ? voxels_kernel<double> : voxels_kernel<float>,
         ceil_div(grid.cloud.size, kThreads), kThreads, stream, grid);
}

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

template <class Subject>
std::optional<Survey> survey(const Subject& subject, int64_t last_example, void* mailbox,
                             Stream stream) {
  Subject surveyed = subject;
  if constexpr (std::is_same_v<Subject, Search>) {
    surveyed.seeks_non_finite = mailbox;  // or nobody would hear of them
  }
  const int blocks =
      lesser<int64_t>(work_in(surveyed) / kSurveyThreads<Subject> + 1, kMailboxSlots);
  const auto send = [&](Survey* slots) {
    launch(subject.is_double ? survey_kernel<double, Subject> : survey_kernel<float, Subject>,
           blocks, kSurveyThreads<Subject>, stream, surveyed, last_example, slots);
  };
  if (!mailbox) return send(nullptr), std::nullopt;
  const Survey* parts = receive<Survey>(mailbox, blocks, stream, send);
  return std::accumulate(parts, parts + blocks, Survey{});
}

template std::optional<Survey> survey(const Search&, int64_t, void*, Stream);
template std::optional<Survey> survey(const Tiling&, int64_t, void*, Stream);
template std::optional<Survey> survey(const Sampling&, int64_t, void*, Stream);

void write_images(const Tiling& tiling, const TilingOutput& output, uint32_t images,
                  uint32_t widest, Stream stream) {
  // The sum borrows the images' memory.
  sum_offsets(tiling.counts(), tiling.atoms.size, tiling.offsets, output.images, nullptr, stream);
  constexpr uint32_t kMostEach = 1024;  // images for one thread
  const int64_t atoms = tiling.atoms.size,
                team = greater(images / atoms, ceil_div(widest, kMostEach));
  with_scalar(tiling.is_double, [&](auto scalar) {
    launch(images_kernel<decltype(scalar)>, ceil_div(atoms * team, kThreads), kThreads, stream,
           tiling, output, team);
  });
}

void fps_quotas(const Sampling& sampling, int64_t* quotas, uint32_t examples, Stream stream) {
  launch(quotas_kernel, ceil_div(examples, kThreads), kThreads, stream, sampling, quotas, examples);
}

void row_lengths(const Search& search, int64_t* lengths, Stream stream) {
  launch(row_lengths_kernel, ceil_div(search.y.size, kThreads), kThreads, stream, search, lengths);
}

void unit_vectors(const void* vectors, void* units, int64_t count, int dim, bool is_double,
                  Stream stream) {
  with_scalar(is_double, [&](auto scalar) {
    using T = decltype(scalar);
    const int team = dim < kWarp ? 1 : kWarp;
    launch(team == 1 ? unit_vectors_kernel<T, Solo> : unit_vectors_kernel<T, WholeWarp>,
           ceil_div(count * team, kThreads), kThreads, stream, static_cast<const T*>(vectors),
           static_cast<T*>(units), count, dim);
  });
}

}  // namespace pyg_knn
