// The structs of csrc/core from plain tuples, in the order of their fields. Those cost less to pass
// than bound classes. Tensors arrive as addresses, so no binary depends on torch, and the caller
// answers for their types, sizes and lifetimes.
#pragma once

#include <tuple>

#include "core/backend.h"

namespace pyg_knn {

using Address = uintptr_t;

template <class T = void>
T* at(Address address) {
  return reinterpret_cast<T*>(address);
}

using CloudFields = std::tuple<Address, Address, Address, Address, uint32_t, uint32_t>;

inline Cloud to_cloud(const CloudFields& fields) {
  const auto [points, ids, batch, ptr, size, ptr_size] = fields;
  return {at(points), at<uint32_t>(ids), at<int64_t>(batch), at<int64_t>(ptr), size, ptr_size};
}

using SearchFields =
    std::tuple<CloudFields, CloudFields, int, bool, bool, int, uint32_t, Address, double, bool>;

inline Search to_search(const SearchFields& fields) {
  const auto [x, y, dim, is_double, cosine, self, k, radii, p, rooted] = fields;
  return {to_cloud(x), to_cloud(y),       dim, is_double, cosine, x == y, Self(self),
          k,           at<double>(radii), p,   rooted};
}

using PathFields = std::tuple<bool, bool, bool, bool>;

inline Path to_path(PathFields fields) {
  const auto [tree, shared, screen, stored] = fields;
  return {tree, shared, screen, stored};
}

using OutputFields = std::tuple<Address, Address, Address, Address, Address>;

inline Output to_output(const OutputFields& fields) {
  const auto [neighbours, centres, distances, row_ptr, last_keys] = fields;
  return {at<int64_t>(neighbours), at<int64_t>(centres), at(distances), at<int64_t>(row_ptr),
          at(last_keys)};
}

using CellsFields = std::tuple<Address, Address, int, bool, bool>;

inline Cells to_cells(const CellsFields& fields) {
  const auto [vectors, pbc, axes, vectors_vary, pbc_varies] = fields;
  return {at(vectors), at<bool>(pbc), axes, vectors_vary, pbc_varies};
}

// Without `farthest`, which is set later.
using ReachFields = std::tuple<double, Address, Address, uint32_t, Address, Address, CellsFields>;

inline Reach to_reach(const ReachFields& fields) {
  const auto [radius, x, y, rows, images, homes, cells] = fields;
  return {radius,         nullptr, at(x), at(y), rows, at<Image>(images), at<uint32_t>(homes),
          to_cells(cells)};
}

using TilingFields = std::tuple<CloudFields, bool, CellsFields, double, Address, Address>;

inline Tiling to_tiling(const TilingFields& fields) {
  const auto [atoms, is_double, cells, halo, halos, offsets] = fields;
  return {to_cloud(atoms),   is_double,           to_cells(cells), halo,
          at<double>(halos), at<int64_t>(offsets)};
}

using SamplingFields =
    std::tuple<CloudFields, int, bool, Address, Address, int64_t, float, Address>;

inline Sampling to_sampling(const SamplingFields& fields) {
  const auto [cloud, dim, is_double, counts, ratios, count, ratio, seed] = fields;
  Sampling sampling{to_cloud(cloud),   dim,   is_double, at<int64_t>(counts),
                    at<float>(ratios), count, ratio,     at<int64_t>(seed)};
  sampling.cloud.ids = nullptr;
  return sampling;
}

using PicksFields = std::tuple<Address, Address, uint32_t, uint32_t, uint32_t>;

inline Picks to_picks(const PicksFields& fields) {
  const auto [positions, offsets, examples, widest, largest] = fields;
  return {at<int64_t>(positions), at<int64_t>(offsets), examples, widest, largest};
}

using AxesFields = std::tuple<CloudFields, int, bool, int>;

inline Axes to_axes(const AxesFields& fields) {
  const auto [cloud, dim, is_double, first] = fields;
  return {to_cloud(cloud), dim, is_double, first};
}

// The type, the outer size and the width, then the Groups: their array, and whether it is a ptr.
using LayoutFields = std::tuple<int, int64_t, int64_t, Address, bool, uint32_t, uint32_t>;
using RowsFields = std::tuple<Address, Address, Address, uint32_t>;

inline Rows to_rows(const RowsFields& fields) {
  const auto [values, source, weights, height] = fields;
  return {at(values), at<int64_t>(source), at(weights), height};
}

// A Reduction or a Spread, as far as the two are alike.
template <class Job>
Job to_job(const LayoutFields& layout, const RowsFields& input) {
  const auto [type, outer, width, array, is_ptr, rows, count] = layout;
  Groups groups{nullptr, nullptr, rows, count};
  (is_ptr ? groups.ptr : groups.index) = at<int64_t>(array);
  return {Type(type), outer, width, groups, to_rows(input)};
}

// The Selection's fields up to its outputs.
using SelectionFields =
    std::tuple<Address, Address, int64_t, uint32_t, uint32_t, int, int, bool, bool>;

inline Selection to_selection(const SelectionFields& fields, Address best, Address indices) {
  const auto [values, ptr, rows, length, k, bytes, fraction_bits, is_unsigned, largest] = fields;
  return {
      at(values), at<int64_t>(ptr),    rows, length, k, bytes, fraction_bits, is_unsigned, largest,
      at(best),   at<int64_t>(indices)};
}

using PairsFields =
    std::tuple<Address, Address, int64_t, uint32_t, uint32_t, int, bool, double, bool>;

inline Pairs to_pairs(const PairsFields& fields) {
  const auto [own, other, batches, own_rows, other_rows, dim, is_double, p, is_triangle] = fields;
  return {at(own),   at(other),  batches,
          own_rows,  other_rows, dim,
          is_double, p,          is_triangle ? Layout::kTriangle : Layout::kByOwn};
}

}  // namespace pyg_knn
