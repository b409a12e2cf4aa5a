// The coarse order of the tree: a 32-bit sort key along a Hilbert curve.
//
// A grid over the bounding box would put a whole cloud in one cell as soon as it has a far outlier.
// So each axis is first mapped through knots sampled from the example: the map keeps lengths near
// a knot and squeezes the empty stretches between them. Each example owns a share of the key range
// in proportion to its size, so no bits go to an example's number.
//
// The order affects speed alone. No value here can make a search wrong.
#pragma once

#include "cuda/tree.cuh"

namespace pyg_knn {

// Positions that cuda/split.cuh reorders as one.
inline constexpr int kRun = kWarp * kWarp;
inline constexpr int kKnots = 64;

template <class T, int D>
struct Frame {
  T knot[D][kKnots];   // ascending
  T image[D][kKnots];  // where each knot maps to
  T slack;             // no stretch beside a knot maps to more than this
  T scale;             // takes images to [0, 1]
};

template <class T>
__device__ __forceinline__ T squeeze(T offset, T slack) {
  return offset / (1 + fabs(offset) / slack);
}

// An example's frame is that of the first run that starts within it. One that has no such run lies
// inside a single run and needs no coarse order.
__device__ __forceinline__ uint32_t frame_of(Span span) { return (span.begin + kRun - 1) / kRun; }

// The place of values[i] in a stable sort of kKnots values.
template <class T>
__device__ __forceinline__ int rank_of(const T* values, int i) {
  int rank = 0;
  for (int j = 0; j < kKnots; ++j) {
    rank += values[j] < values[i] || (values[j] == values[i] && j < i);
  }
  return rank;
}

// One block for each run, one thread for each knot of each axis.
template <class T, int D>
__global__ void __launch_bounds__(D* kKnots)
    frames_kernel(Cloud cloud, int dim, Frame<T, D>* frames) {
  constexpr int kTries = 32, kSlackInGaps = 8;
  __shared__ T values[D][kKnots], knots[D][kKnots], typical_gap[D], length[D];
  const Span span = cloud.span_of(cloud.example_at(blockIdx.x * kRun));
  if (frame_of(span) != blockIdx.x) return;
  const int c = threadIdx.x / kKnots, i = threadIdx.x % kKnots;

  // Multiples of the golden ratio spread evenly, and fall in step with no scan pattern.
  T sample = c < dim ? kNaN<T> : 0;
  for (uint32_t n = 0; n < kTries && !is_finite(sample); ++n) {
    const uint32_t fraction = (1 + i + n * kKnots) * 0x9e3779b9u;
    sample = cloud.row<T>(span.begin + __umulhi(fraction, span.size()), dim)[c];
  }
  values[c][i] = is_finite(sample) ? sample : 0;
  __syncthreads();
  knots[c][rank_of(values[c], i)] = values[c][i];
  __syncthreads();
  const T gap_before = values[c][i] = knots[c][i] - knots[c][greater(i - 1, 0)];
  __syncthreads();

  // The median of the gaps that are not zero: duplicates say nothing about the scale.
  int zeros = 0;
  for (int j = 0; j < kKnots; ++j) zeros += values[c][j] == 0;
  if (rank_of(values[c], i) == (zeros + kKnots - 1) / 2) typical_gap[c] = gap_before;
  __syncthreads();
  T slack = 0;
  for (int axis = 0; axis < D; ++axis) slack = greater(slack, kSlackInGaps * typical_gap[axis]);
  if (slack == 0) slack = 1;
  values[c][i] = 2 * squeeze(gap_before / 2, slack);
  __syncthreads();

  T image = slack;
  for (int j = 0; j <= i; ++j) image += values[c][j];
  Frame<T, D>& frame = frames[blockIdx.x];
  frame.knot[c][i] = knots[c][i];
  frame.image[c][i] = image;
  if (i == kKnots - 1) length[c] = image + slack;
  __syncthreads();
  if (threadIdx.x == 0) {
    T longest = 0;
    for (int axis = 0; axis < D; ++axis) longest = greater(longest, length[axis]);
    frame.slack = slack;
    frame.scale = 1 / longest;
  }
}

// A coordinate's place along its axis, as a fraction of 2^32.
template <class T, int D>
__device__ __forceinline__ uint32_t axis_fraction(const Frame<T, D>& frame, int c, T coordinate) {
  const T* knot = frame.knot[c];
  int i = 0;
#pragma unroll
  for (int step = kKnots / 2; step > 0; step /= 2) i += knot[i + step] <= coordinate ? step : 0;
  if (i + 1 < kKnots && knot[i + 1] - coordinate < coordinate - knot[i]) ++i;
  const T image = frame.image[c][i] + squeeze(coordinate - knot[i], frame.slack);
  return __float2uint_rz(float(image * frame.scale) * 0x1p32f);  // saturates
}

// How far along the Hilbert curve a cell lies, as a fraction of 2^32. From the top bit down, each
// level reflects and swaps the bits below it into its sub-cube's orientation (Skilling, 2004).
template <int D>
__device__ __forceinline__ uint32_t hilbert_fraction(uint32_t (&cell)[D], int dim) {
  uint64_t gray = 0;
  int bits = 0;
#pragma unroll
  for (uint32_t level = 1u << 31; bits < 32; level >>= 1, bits += dim) {
#pragma unroll
    for (int c = 0; c < D; ++c) {
      if (c >= dim) break;
      const bool upper = cell[c] & level;
      const uint32_t swapped = upper ? 0 : (cell[0] ^ cell[c]) & (level - 1);
      cell[0] ^= upper ? level - 1 : swapped;
      cell[c] ^= swapped;
      gray = gray << 1 | upper;
    }
  }
  uint32_t fraction = gray >> (bits - 32);
#pragma unroll
  for (int shift = 1; shift < 32; shift *= 2) fraction ^= fraction >> shift;
  return fraction;
}

// A whole array, or one side of an array of pairs.
struct Column {
  uint32_t* first;
  uint32_t step;

  __device__ __forceinline__ uint32_t& operator[](uint32_t i) const { return first[i * step]; }
};

// Each position gets 2^spare_bits keys. Non-finite points go to the end of their example.
template <class T, int D>
__global__ void curve_keys_kernel(Cloud cloud, int dim, const Frame<T, D>* frames, int spare_bits,
                                  Column keys, Column positions) {
  const int64_t position = global_thread();
  if (position >= cloud.size) return;
  const auto point = Point<T, D>::load(cloud, position, dim);
  const Span span = cloud.span_of(cloud.example_at(position));
  uint32_t fraction = 0xffffffff;
  if (point.finite() && frame_of(span) * kRun < span.end) {
    uint32_t cell[D];
#pragma unroll
    for (int c = 0; c < D; ++c) {
      cell[c] = c < dim ? axis_fraction(frames[frame_of(span)], c, point.at[c]) : 0;
    }
    // A constant dimension unrolls.
    fraction = dim == D ? hilbert_fraction(cell, D) : hilbert_fraction(cell, dim);
  }
  keys[position] = (span.begin << spare_bits) + __umulhi(fraction, span.size() << spare_bits);
  positions[position] = position;
}

}  // namespace pyg_knn
