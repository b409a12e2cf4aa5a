// The passes that come before a search.
#include <numeric>

#include "core/backend.h"
#include "cpu/examples.h"
#include "cpu/pages.h"

namespace pyg_knn {

template <class Subject>
std::optional<Survey> survey(const Subject& subject, int64_t last_example, void*, Stream) {
  return with_scalar(subject.is_double, [&](auto scalar) {
    return subject.template survey_share<decltype(scalar)>(last_example, {0, 1});
  });
}

template std::optional<Survey> survey(const Search&, int64_t, void*, Stream);
template std::optional<Survey> survey(const Tiling&, int64_t, void*, Stream);
template std::optional<Survey> survey(const Sampling&, int64_t, void*, Stream);

void row_lengths(const Search& search, int64_t* lengths, Stream) {
  const Schedule schedule(search);
  for (const auto* examples : {&schedule.small, &schedule.large}) {
    for (const auto& [_, points, queries] : *examples) {
      for (uint32_t i = queries.begin; i < queries.end; ++i) {
        lengths[search.y.id(i)] = search.row_length(points);
      }
    }
  }
}

void unit_vectors(const void* vectors, void* units, int64_t count, int dim, bool is_double,
                  Stream) {
  const int64_t step = ceil_div(1 << 14, dim);
  with_scalar(is_double, [&](auto scalar) {
    using T = decltype(scalar);
    const auto normalise = [&](int64_t i) {
      to_unit_vector(static_cast<const T*>(vectors) + i * dim, dim,
                     static_cast<T*>(units) + i * dim);
    };
    parallel_for(count, thread_count(), normalise, step);
  });
}

void write_images(const Tiling& tiling, const TilingOutput& output, uint32_t images, uint32_t,
                  Stream) {
  prefer_huge_pages(output.images, size_t{images} * sizeof(Image));
  constexpr int64_t kStep = 1024;
  const Cloud& atoms = tiling.atoms;
  std::exclusive_scan(tiling.counts(), tiling.counts() + atoms.size, tiling.offsets, int64_t{0});
  with_scalar(tiling.is_double, [&](auto scalar) {
    using T = decltype(scalar);
    parallel_for(ceil_div(atoms.size, kStep), thread_count(), [&](int64_t task) {
      const uint32_t end = lesser<int64_t>(atoms.size, (task + 1) * kStep);
      for (uint32_t i = task * kStep; i < end;) {
        const int64_t example = atoms.example_at(i);
        const Cell cell = Cell::of<T>(tiling.cells, example);
        const Fractions fractions(cell);
        for (; i < end && atoms.is_in(i, example); ++i) {
          const ImageBox box =
              fractions.images_of(Vec3::load<T>(atoms.points, i), tiling.halo_at(i));
          for (uint32_t n = 0; n < box.size(); ++n) {
            output.write<T>(tiling, cell, box, i, example, n);
          }
        }
      }
    });
  });
}

void fps_quotas(const Sampling& sampling, int64_t* quotas, uint32_t examples, Stream) {
  Spans spans(sampling.cloud);
  for (uint32_t i = 0; i < examples; ++i) quotas[i] = sampling.quota(i, spans.of(i).size());
}

}  // namespace pyg_knn
