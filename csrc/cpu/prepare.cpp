// The passes that come before a search.
#include "core/backend.h"
#include "cpu/threads.h"

namespace pyg_knn {

std::optional<Survey> survey(const Search& search, int64_t last_example, void*, Stream) {
  return with_scalar(search.is_double, [&](auto scalar) {
    return survey_share<decltype(scalar)>(search, last_example, {0, 1});
  });
}

void row_lengths(const Search& search, int64_t* lengths, Stream) {
  for (uint32_t position = 0; position < search.y.size;) {
    const int64_t example = search.y.example_at(position);
    const uint32_t length = search.row_length(search.x.span_of(example));
    for (const uint32_t end = search.y.span_of(example).end; position < end; ++position) {
      lengths[search.y.id(position)] = length;
    }
  }
}

void unit_vectors(const void* vectors, void* units, int64_t count, int dim, bool is_double,
                  Stream) {
  const int64_t step = ceil_div(1 << 14, dim);
  with_scalar(is_double, [&](auto scalar) {
    using T = decltype(scalar);
    parallel_for(ceil_div(count, step), thread_count(), [&](int64_t task) {
      for (int64_t i = task * step; i < lesser(count, (task + 1) * step); ++i) {
        to_unit_vector(static_cast<const T*>(vectors) + i * dim, dim,
                       static_cast<T*>(units) + i * dim);
      }
    });
  });
}

}  // namespace pyg_knn
