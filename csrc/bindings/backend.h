// core/backend.h for Python. Tensors arrive as addresses, so no binary depends on torch, and the
// caller answers for their types, sizes and lifetimes.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <tuple>

#include "core/backend.h"

namespace pyg_knn {

namespace py = pybind11;

using Address = uintptr_t;

// Plain tuples, in the order of the structs' fields, cost less to pass than bound classes.
using CloudFields = std::tuple<Address, Address, Address, Address, uint32_t, uint32_t>;
using SearchFields = std::tuple<CloudFields, CloudFields, int, bool, bool, int, uint32_t>;
using PathFields = std::pair<bool, bool>;
using OutputFields = std::tuple<Address, Address, Address, Address>;
using SurveyFields = std::tuple<uint64_t, uint64_t, uint32_t, uint32_t, bool, bool>;

template <class T = void>
T* at(Address address) {
  return reinterpret_cast<T*>(address);
}

inline Cloud to_cloud(const CloudFields& fields) {
  const auto [points, ids, batch, ptr, size, ptr_size] = fields;
  return {at(points), at<uint32_t>(ids), at<int64_t>(batch), at<int64_t>(ptr), size, ptr_size};
}

inline Search to_search(const SearchFields& fields) {
  const auto [x, y, dim, is_double, cosine, self, k] = fields;
  return {to_cloud(x), to_cloud(y), dim, is_double, cosine, x == y, Self(self), k};
}

inline Path to_path(PathFields fields) { return {fields.first, fields.second}; }

inline void bind_backend(py::module_& module) {
  const py::call_guard<py::gil_scoped_release> unlocked;
  module.attr("MAILBOX_BYTES") = kMailboxBytes;
  module.def(
      "survey",
      [](const SearchFields& search, int64_t last_example, Address mailbox,
         Address stream) -> std::optional<SurveyFields> {
        const auto s = survey(to_search(search), last_example, at(mailbox), at(stream));
        if (!s) return std::nullopt;
        return SurveyFields{s->edges, s->pairs, s->widest, s->largest, s->irregular, s->non_finite};
      },
      unlocked);
  module.def(
      "row_lengths",
      [](const SearchFields& search, Address lengths, Address stream) {
        row_lengths(to_search(search), at<int64_t>(lengths), at(stream));
      },
      unlocked);
  module.def(
      "unit_vectors",
      [](Address vectors, Address units, int64_t count, int dim, bool is_double, Address stream) {
        unit_vectors(at(vectors), at(units), count, dim, is_double, at(stream));
      },
      unlocked);
  module.def("choose_path", [](const SearchFields& search, uint64_t pairs, uint32_t largest) {
    const Path path = choose_path(to_search(search), pairs, largest);
    return PathFields{path.tree, path.shared};
  });
  module.def("knn_scratch_bytes", [](const SearchFields& search, PathFields path) {
    return knn_scratch_bytes(to_search(search), to_path(path));
  });
  module.def(
      "knn",
      [](const SearchFields& search, PathFields path, const OutputFields& fields, Address scratch,
         Address stream) {
        const auto [neighbours, centres, distances, row_ptr] = fields;
        const Output output{at<int64_t>(neighbours), at<int64_t>(centres), at(distances),
                            at<int64_t>(row_ptr)};
        knn(to_search(search), to_path(path), output, at(scratch), at(stream));
      },
      unlocked);
}

}  // namespace pyg_knn
