// The exact sums between a warp's query and one point for each lane, in any number of dimensions.
// The formula makes a lane add its point's terms in order, so the warp first brings whole cache
// lines of all the points to shared memory, where this lives.
#pragma once

#include "cuda/copies.cuh"
#include "cuda/tree.cuh"

namespace pyg_knn {

template <class T>
class RowSums {
 public:
  // The first `count` lanes have a `position` in x. The others get NaN, as a non-finite point does.
  template <class Order>
  __device__ __forceinline__ T find(const Search& search, const T* query, uint32_t position,
                                    int count, Order order) {
    const int dim = search.dim;
    const T* points = search.x.row<T>(0, 0);
    const bool is_aligned = (uintptr_t(points) | uintptr_t(query) | dim * sizeof(T)) % 16 == 0;
    T sum = 0;
    for (int first = 0; first < dim; first += kSlab) {
      const int size = lesser(kSlab, dim - first);
      __syncwarp();
      if (is_aligned) {
        stage<Chunk<T>>(points + first, query + first, position, count, dim, size);
      } else {
        stage<T>(points + first, query + first, position, count, dim, size);
      }
      finish_copies();
      __syncwarp();
      if (lane() >= count) continue;
      order.template with<T>([&](auto metric) {
#pragma unroll(std::is_same_v<Order, OnlyEuclid> ? kChunks : 1)
        for (int n = 0; n < kChunks; ++n) {
          if (n * kChunkSize<T> >= size) break;
          const Chunk<T> own = rows_[lane()][n], shared = rows_[kWarp][n];
#pragma unroll
          for (int c = 0; c < kChunkSize<T>; ++c) {
            // An infinite coordinate would pass for one that differs.
            const bool counts = std::is_same_v<decltype(metric), Hamming>;
            sum = metric.add(sum, (counts ? poison_infinity(own.at[c]) : own.at[c]) - shared.at[c]);
          }
        }
      });
    }
    if (lane() >= count) return kNaN<T>;
    if (sum == kInfinity<T> && any_non_finite(points + int64_t{position} * dim, dim, {0, 1})) {
      return kNaN<T>;
    }
    return search.cosine ? cosine_sum(sum, query[0]) : sum;
  }

 private:
  static constexpr int kChunks = 8, kSlab = kChunks * kChunkSize<T>;

  // In pieces of type V. Zeros follow the first `size` coordinates.
  template <class V>
  __device__ __forceinline__ void stage(const T* points, const T* query, uint32_t position,
                                        int count, int dim, int size) {
    constexpr int kSize = sizeof(V) / sizeof(T), kPieces = kSlab / kSize;
    constexpr int kLanes = lesser(kPieces, kWarp), kRowsAtOnce = kWarp / kLanes;
    const auto copy = [&](int row, const T* source) {
#pragma unroll
      for (int n = 0; n < kPieces / kLanes; ++n) {
        const int piece = lane() % kLanes + n * kLanes;
        start_copy(reinterpret_cast<V*>(rows_[row]) + piece,
                   reinterpret_cast<const V*>(source) + piece, piece * kSize < size);
      }
    };
#pragma unroll 4
    for (int first = 0; first < count; first += kRowsAtOnce) {
      const int row = first + lane() / kLanes;
      const T* source = points + int64_t{dim} * from_lane(position, row);
      if (row < count) copy(row, source);
    }
    if (lane() < kLanes) copy(kWarp, query);
  }

  Chunk<T> rows_[kWarp + 1][kChunks + 1];  // the query is the last; the spare chunk spreads banks
};

}  // namespace pyg_knn
