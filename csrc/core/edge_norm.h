// An EdgeConv of one linear layer, a training BatchNorm, a leaky ReLU and a maximum, on a table of
// neighbours. The message from j to i is own[i] + (other[j] - other[i]), and is never stored.
//
// Each direction is two steps for every node and channel. The first adds to the channel's sums, and
// the second needs them whole.
#pragma once

#include "core/portable.h"

namespace pyg_knn {

inline constexpr int kChannelSums = 3;

// For each channel.
struct ChannelSums {
  double at[kChannelSums];
};

// No size is zero, and the arrays of floats have one type.
struct EdgeNorm {
  const void* projected;  // [nodes, 2, channels]: own, then other
  const int64_t* table;   // [nodes, k], padded with -1
  const void *weight, *bias;
  uint32_t nodes, channels, k;
  bool is_double;
  double eps, slope;

  // The forward pass writes these, and the backward one reads them.
  void* chosen;      // [nodes, channels]: the winning message
  int16_t* winners;  // [nodes, channels]: its slot, or -1
  double* moments;   // [kChannelSums, channels]: the number of messages, their sum, their squares'

  template <class T>
  PYG_KNN_INLINE T part(int64_t node, int which, uint32_t c) const {
    return static_cast<const T*>(projected)[(node * 2 + which) * channels + c];
  }
};

// BatchNorm for one channel.
template <class T>
struct Norm {
  double count, mean, variance;
  T centre, inverse, weight, bias, slope;

  PYG_KNN_INLINE Norm(const EdgeNorm& job, uint32_t c)
      : count(greater(job.moments[c], 1.0)),
        mean(job.moments[job.channels + c] / count),
        variance(greater(0.0, job.moments[2 * job.channels + c] / count - mean * mean)),
        centre(mean),
        inverse(1 / std::sqrt(variance + job.eps)),
        weight(static_cast<const T*>(job.weight)[c]),
        bias(static_cast<const T*>(job.bias)[c]),
        slope(job.slope) {}

  PYG_KNN_INLINE T standard(T message) const { return (message - centre) * inverse; }
  PYG_KNN_INLINE T normal(T message) const { return standard(message) * weight + bias; }
  PYG_KNN_INLINE T gain(T message) const { return normal(message) > 0 ? 1 : slope; }
};

struct EdgeNormForward : EdgeNorm {
  void* output;  // [nodes, channels]
  // Or null. Every message is really `shift` more, which only the running mean can tell.
  void *running_mean, *running_variance;
  const void* shift;
  const int64_t* batches;  // if not null, the momentum is one over this
  double momentum;

  template <class T>
  PYG_KNN_INLINE void first(int64_t node, uint32_t c, ChannelSums& sums) const {
    // A negative scale turns the order round, and under zero all tie.
    const T scale = static_cast<const T*>(weight)[c], sign = (scale > 0) - (scale < 0);
    const T own = part<T>(node, 0, c), centre = part<T>(node, 1, c);
    T best = 0, sum = 0, squares = 0;
    int winner = -1, count = 0;
#pragma unroll 4
    for (uint32_t slot = 0; slot < k; ++slot) {
      const int64_t source = table[node * k + slot];
      const T offset = part<T>(source < 0 ? node : source, 1, c) - centre;
      if (source < 0) continue;
      if (winner < 0 || offset * sign > best * sign) best = offset, winner = slot;
      sum += offset, squares += offset * offset, ++count;
    }
    static_cast<T*>(chosen)[node * channels + c] = own + best;
    winners[node * channels + c] = winner;
    if (count == 0) return;
    sums.at[0] += count;
    sums.at[1] += double{own} * count + sum;
    sums.at[2] += (double{own} * count + 2.0 * sum) * own + squares;
  }

  template <class T>
  PYG_KNN_INLINE void second(int64_t node, uint32_t c, const Norm<T>& norm) const {
    const int64_t at = node * channels + c;
    const T message = static_cast<const T*>(chosen)[at];
    static_cast<T*>(output)[at] = winners[at] < 0 ? 0 : norm.normal(message) * norm.gain(message);
    if (node > 0 || !running_mean) return;
    const double share = batches ? 1.0 / *batches : momentum;
    const auto blend = [&](void* running, double value) {
      T& kept = static_cast<T*>(running)[c];
      kept += share * (value - kept);
    };
    blend(running_mean, norm.mean + static_cast<const T*>(shift)[c]);
    blend(running_variance, norm.variance * norm.count / greater(norm.count - 1, 1.0));
  }
};

struct EdgeNormBackward : EdgeNorm {
  const void* gradient;  // [nodes, channels]
  void* for_projected;
  void* for_parameters;  // [3, channels]: BatchNorm's weight and bias, and the linear layer's bias

  template <class T>
  PYG_KNN_INLINE void first(int64_t node, uint32_t c, const Norm<T>& norm,
                            ChannelSums& sums) const {
    const int64_t at = node * channels + c;
    static_cast<T*>(for_projected)[(node * 2 + 1) * channels + c] = 0;
    if (winners[at] < 0) return;
    const T message = static_cast<const T*>(chosen)[at];
    const T inner = static_cast<const T*>(gradient)[at] * norm.gain(message);
    sums.at[0] += inner * norm.standard(message);
    sums.at[1] += inner;
  }

  // `add(address, value)` must be atomic.
  PYG_KNN_EITHER_SIDE
  template <class T, class Add>
  PYG_KNN_INLINE void second(int64_t node, uint32_t c, const Norm<T>& norm, const ChannelSums& sums,
                             Add add) const {
    const int64_t at = node * channels + c;
    T* const results = static_cast<T*>(for_projected) + c;
    // Through the statistics, every message gets `base + tilt * standard(message)`.
    const T scale = norm.weight * norm.inverse, each = -scale / T(norm.count);
    const T base = each * T(sums.at[1]), tilt = each * T(sums.at[0]);
    const T for_winner =
        static_cast<const T*>(gradient)[at] * norm.gain(static_cast<const T*>(chosen)[at]) * scale;
    const T own = part<T>(node, 0, c), centre = part<T>(node, 1, c);
    const int winner = winners[at];
    T total = 0;
#pragma unroll 4
    for (uint32_t slot = 0; slot < k; ++slot) {
      const int64_t source = table[node * k + slot];
      const T message = own + (part<T>(source < 0 ? node : source, 1, c) - centre);
      if (source < 0) continue;
      const T share = base + tilt * norm.standard(message) + (int(slot) == winner ? for_winner : 0);
      add(results + (source * 2 + 1) * channels, share);
      total += share;
    }
    results[node * 2 * channels] = total;
    add(results + (node * 2 + 1) * channels, -total);
    for (int n = 0; node == 0 && n < kChannelSums; ++n) {
      static_cast<T*>(for_parameters)[n * channels + c] = sums.at[n];
    }
  }
};

// Only CUDA has these. There a step is bound by the host, and they stand in for some 80 operators.
size_t scratch_bytes(const EdgeNorm& job);
void run(const EdgeNormForward& job, void* scratch, void* stream);
void run(const EdgeNormBackward& job, void* scratch, void* stream);

}  // namespace pyg_knn
