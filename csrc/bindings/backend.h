// core/backend.h for Python.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "bindings/fields.h"

namespace pyg_knn {

namespace py = pybind11;

using Unlocked = py::call_guard<py::gil_scoped_release>;
using SurveyFields =
    std::tuple<uint64_t, uint64_t, uint32_t, uint32_t, uint64_t, uint64_t, bool, bool>;

// From a pair of `allocate(bytes, stream)` and `release(address)`. torch's allocator follows the
// stream, so the memory may go once the kernels are launched.
class Scratch {
 public:
  Scratch(size_t bytes, const py::tuple& allocator, Address stream) {
    if (bytes == 0) return;
    address_ = allocator[0](bytes, stream).cast<Address>();
    release_ = allocator[1];
  }
  Scratch(Scratch&&) = default;
  ~Scratch() {
    if (!release_) return;
    // After a device-side assert this fails too, and torch reports that at its next call.
    py::error_scope pending;
    Py_XDECREF(PyObject_CallOneArg(release_.ptr(), py::int_(address_).ptr()));
    PyErr_Clear();
  }

  void* get() const { return at(address_); }

 private:
  py::object release_;
  Address address_ = 0;
};

template <class Subject, class Fields>
void bind_survey(py::module_& module, const char* name, Subject (*convert)(const Fields&)) {
  module.def(
      name,
      [convert](const Fields& subject, int64_t last_example, Address mailbox,
                Address stream) -> std::optional<SurveyFields> {
        const auto s = survey(convert(subject), last_example, at(mailbox), at(stream));
        if (!s) return std::nullopt;
        return SurveyFields{s->edges,    s->pairs, s->widest,    s->largest,
                            s->examples, s->fault, s->irregular, s->non_finite};
      },
      Unlocked());
}

inline void bind_knn(py::module_& module) {
  bind_survey(module, "survey_search", to_search);
  module.def(
      "row_lengths",
      [](const SearchFields& search, Address lengths, Address stream) {
        row_lengths(to_search(search), at<int64_t>(lengths), at(stream));
      },
      Unlocked());
  module.def(
      "unit_vectors",
      [](Address vectors, Address units, int64_t count, int dim, bool is_double, Address stream) {
        unit_vectors(at(vectors), at(units), count, dim, is_double, at(stream));
      },
      Unlocked());
  // `pairs` and `largest` choose the path, unless one is given.
  module.def("knn", [](const SearchFields& fields, uint64_t pairs, uint32_t largest,
                       std::optional<PathFields> given, const OutputFields& output,
                       const py::tuple& allocator, Address stream) {
    const Search search = to_search(fields);
    const Path path = given ? to_path(*given) : choose_knn_path(search, pairs, largest);
    const Scratch scratch(knn_scratch_bytes(search, path, largest), allocator, stream);
    py::gil_scoped_release unlocked;
    knn(search, path, largest, to_output(output), scratch.get(), at(stream));
  });
}

inline void bind_radius(py::module_& module) {
  py::class_<RadiusSearch>(module, "RadiusSearch", py::module_local())
      .def(
          "prepare", [](RadiusSearch& search, Address scratch) { search.prepare(at(scratch)); },
          Unlocked())
      .def("shrink", [](RadiusSearch& search, Address farthest) { search.shrink(at(farthest)); })
      .def(
          "count",
          [](RadiusSearch& search, uint64_t most_edges, Address mailbox) {
            const Tally tally = search.count(most_edges, at(mailbox));
            return std::pair(tally.edges, tally.widest);
          },
          Unlocked())
      .def(
          "write",
          [](RadiusSearch& search, const OutputFields& output, Address shifts, bool reversed,
             std::optional<uint32_t> width) {
            search.write({to_output(output), at(shifts), reversed}, width);
          },
          Unlocked());
  // Returns the search, and the scratch that it needs.
  module.def(
      "radius_search", [](const SearchFields& search, const ReachFields& reach, uint64_t pairs,
                          uint32_t largest, std::optional<PathFields> path, Address stream) {
        auto made = radius_search(to_search(search), to_reach(reach), pairs, largest,
                                  path ? std::optional(to_path(*path)) : std::nullopt, at(stream));
        const size_t bytes = made->scratch_bytes();
        return std::pair(std::move(made), bytes);
      });

  module.attr("MOST_WRAPS") = kMostWraps;
  module.attr("MOST_IMAGES") = kMostImages;
  bind_survey(module, "survey_tiling", to_tiling);
  module.def(
      "write_images",
      [](const TilingFields& tiling, Address points, Address images, Address homes, Address batch,
         uint32_t count, uint32_t widest, Address stream) {
        write_images(to_tiling(tiling),
                     {at(points), at<Image>(images), at<uint32_t>(homes), at<int64_t>(batch)},
                     count, widest, at(stream));
      },
      Unlocked());
}

inline void bind_fps(py::module_& module) {
  bind_survey(module, "survey_sampling", to_sampling);
  module.def(
      "fps_quotas",
      [](const SamplingFields& sampling, Address quotas, uint32_t examples, Address stream) {
        fps_quotas(to_sampling(sampling), at<int64_t>(quotas), examples, at(stream));
      },
      Unlocked());
  module.def(
      "fps", [](const SamplingFields& fields, const PicksFields& output, std::optional<bool> tree,
                const py::tuple& allocator, Address mailbox, Address stream) {
        const Sampling sampling = to_sampling(fields);
        const Picks picks = to_picks(output);
        const Scratch scratch(fps_scratch_bytes(sampling, picks.largest, tree), allocator, stream);
        py::gil_scoped_release unlocked;
        fps(sampling, picks, tree, scratch.get(), at(mailbox), at(stream));
      });
}

inline void bind_batches(py::module_& module) {
  module.def(
      "batch_to_ptr",
      [](Address batch, uint32_t size, Address ptr, uint32_t examples, Address mailbox,
         Address stream) {
        return write_ptr({at<int64_t>(batch), nullptr, size, examples}, at<int64_t>(ptr),
                         at(mailbox), at(stream));
      },
      Unlocked());
  module.def(
      "ptr_to_batch",
      [](Address batch, uint32_t size, Address ptr, uint32_t examples, Address mailbox,
         Address stream) {
        return write_index({nullptr, at<int64_t>(ptr), size, examples}, at<int64_t>(batch),
                           at(mailbox), at(stream));
      },
      Unlocked());
}

inline void bind_voxels(py::module_& module) {
  module.attr("VOXEL_AXES") = kVoxelAxes;
  module.def(
      "extent_of",
      [](const AxesFields& axes, Address mailbox, Address stream) {
        const auto found = extent_of(to_axes(axes), at(mailbox), at(stream));
        const auto list = [](const double* corner) {
          return std::vector(corner, corner + kVoxelAxes);
        };
        return std::tuple(list(found.low), list(found.high), found.least, found.most);
      },
      Unlocked());
  // `lines` has the origin, the size and the number of cells of each axis.
  module.def(
      "voxel_ids",
      [](const AxesFields& axes, const std::vector<std::tuple<double, double, uint64_t>>& lines,
         int64_t least, Address ids, Address stream) {
        VoxelGrid grid{to_axes(axes), {}, {}, {}, least, at<int64_t>(ids)};
        for (int c = 0; c < kVoxelAxes && grid.has(c); ++c) {
          std::tie(grid.origin[c], grid.size[c], grid.counts[c]) = lines.at(c);
        }
        run(grid, at(stream));
      },
      Unlocked());
}

template <class Job>
auto run_with_scratch(const Job& job, const py::tuple& allocator, Address stream) {
  const Scratch scratch(scratch_bytes(job), allocator, stream);
  py::gil_scoped_release unlocked;
  return run(job, scratch.get(), at(stream));
}

struct BegunReduction {
  Reduction reduction;
  Scratch scratch;
  Stream stream;

  // `outputs` are those of the wanted statistics, in order.
  bool finish(const std::vector<Address>& outputs) {
    for (int statistic = 0, next = 0; statistic < kStatistics; ++statistic) {
      if (reduction.wanted >> statistic & 1) reduction.outputs[statistic] = at(outputs.at(next++));
    }
    return run(reduction, scratch.get(), stream);
  }
};

inline void bind_reductions(py::module_& module) {
  py::class_<BegunReduction>(module, "BegunReduction", py::module_local())
      .def("finish", &BegunReduction::finish, Unlocked());
  module.def("begin_reduction",
             [](const LayoutFields& layout, const RowsFields& input, uint32_t wanted,
                bool any_order, const py::tuple& allocator, Address stream) {
               auto reduction = to_job<Reduction>(layout, input);
               reduction.wanted = wanted;
               reduction.any_order = any_order;
               Scratch scratch(scratch_bytes(reduction), allocator, stream);
               {
                 py::gil_scoped_release unlocked;
                 begin(reduction, scratch.get(), at(stream));
               }
               return BegunReduction{reduction, std::move(scratch), at(stream)};
             });
  module.def("spread",
             [](const LayoutFields& layout, const RowsFields& input, int rule, Address first,
                Address second, Address output, const py::tuple& allocator, Address stream) {
               auto spread = to_job<Spread>(layout, input);
               spread.rule = Rule(rule);
               spread.first = at(first);
               spread.second = at(second);
               spread.output = at(output);
               return run_with_scratch(spread, allocator, stream);
             });
  module.def(
      "row_products",
      [](int type, int64_t width, uint32_t rows, const RowsFields& left, const RowsFields& right,
         Address output, Address stream) {
        return run(RowProducts{Type(type), width, rows, to_rows(left), to_rows(right), at(output)},
                   at(stream));
      },
      Unlocked());
}

inline void bind_selection(py::module_& module) {
  module.def("select", [](const SelectionFields& selection, Address best, Address indices,
                          const py::tuple& allocator, Address stream) {
    return run_with_scratch(to_selection(selection, best, indices), allocator, stream);
  });
}

inline void bind_pairs(py::module_& module) {
  module.def(
      "distances",
      [](const PairsFields& pairs, Address output, Address stream) {
        run(Distances{to_pairs(pairs), at(output)}, at(stream));
      },
      Unlocked());
  module.def("pull",
             [](const PairsFields& pairs, Address gradients, Address distances, bool one_gradient,
                Address output, Address other_output, const py::tuple& allocator, Address stream) {
               const Pull pull{to_pairs(pairs), at(gradients), at(distances),
                               one_gradient,    at(output),    at(other_output)};
               run_with_scratch(pull, allocator, stream);
             });
}

inline void bind_backend(py::module_& module) {
  module.attr("MAILBOX_BYTES") = kMailboxBytes;
  bind_knn(module);
  bind_radius(module);
  bind_fps(module);
  bind_batches(module);
  bind_voxels(module);
  bind_reductions(module);
  bind_selection(module);
  bind_pairs(module);
}

}  // namespace pyg_knn
