// A search and where its answer goes, alike for both devices.
#pragma once

#include "core/minkowski.h"
#include "core/survey.h"

namespace pyg_knn {

// What a query does about the point that has its own index.
enum class Self { kOrdinary, kSkipped, kFirst };

struct Search {
  Cloud x;  // the points
  Cloud y;  // the queries
  int dim;
  bool is_double;
  bool cosine;  // the points went through to_unit_vector
  bool same;    // y is x
  Self self;
  uint32_t k;           // counts the query itself under Self::kFirst
  const double* radii;  // of a radius search, one for each row; or null
  double p = 2;         // the Minkowski order; only kNN without cosine has any other
  bool rooted = true;   // or else a table holds the sums that were compared, which a root can tie
  bool seeks_non_finite = true;  // in the survey

  // The distance that users see.
  template <class T>
  PYG_KNN_INLINE T true_distance(T sum) const {
    if (!rooted) return sum;
    if (p == 2) return cosine ? sum / 2 : std::sqrt(sum);
    return AnyOrder{p}.with<T>([&](auto metric) { return metric.root(sum); });
  }

  // How many of `points` a query gets, if all are finite.
  PYG_KNN_INLINE uint32_t row_length(Span points) const {
    return lesser(k, points.size() - (self == Self::kSkipped && points.size() > 0));
  }

  // The index that a query's collector leaves out. Under Self::kFirst its list holds a least_key
  // in that one's place.
  PYG_KNN_INLINE uint32_t excluded(uint32_t query) const {
    return self == Self::kOrdinary ? kNoIndex : query;
  }

  template <class T>
  PYG_KNN_INLINE Survey survey_share(int64_t last_example, Stride stride) const {
    Survey survey{};
    const int64_t sought = seeks_non_finite ? dim : 0;
    bool non_finite = any_non_finite(y.row<T>(0, 0), y.size * sought, stride);
    Spans of_x(x), of_y(y);
    bool sound = check_examples(y, last_example, stride, [&](int64_t example) {
      const Span queries = of_y.of(example), points = same ? queries : of_x.of(example);
      if (p == 2 && points.size() > 0)
        survey.check_scale<T>(dim, x, points, same ? nullptr : &y, queries);
      const uint64_t count = queries.size();
      const uint32_t length = row_length(points);
      survey = survey + Survey{count * length, count * points.size(), length, points.size()};
    });
    if (!same) {
      non_finite |= any_non_finite(x.row<T>(0, 0), x.size * sought, stride);
      sound &= check_examples(x, last_example, stride, [](int64_t) {});
    }
    for (int64_t i = stride.first; radii && i < y.size; i += stride.step) {
      survey.note(radii[i] >= 0 ? Fault::kNone : Fault::kBadValue, i);
    }
    survey.irregular = !sound;
    survey.non_finite = non_finite;
    return survey;
  }
};

struct Row {
  int64_t begin;
  uint32_t length;
  uint32_t query;
};

// One row for each query, in the caller's order. Slots without a neighbour get -1 and infinity.
struct Output {
  int64_t* neighbours;
  int64_t* centres;        // or null
  void* distances;         // or null
  const int64_t* row_ptr;  // [queries + 1], or null where every row has k slots
  void* last_keys;  // or null; if not, each row's k-th key goes here, and nothing else is written

  PYG_KNN_INLINE Row row(const Search& search, uint32_t query) const {
    if (!row_ptr) return {int64_t{query} * search.k, search.k, query};
    return {row_ptr[query], uint32_t(row_ptr[query + 1] - row_ptr[query]), query};
  }

  template <class T>
  PYG_KNN_INLINE void write(const Search& search, Row row, uint32_t rank, Key<T> key) const {
    if (last_keys) {
      if (rank == search.k - 1) static_cast<Key<T>*>(last_keys)[row.query] = key;
      return;
    }
    const int64_t slot = row.begin + rank;
    const bool is_self = rank == 0 && search.self == Self::kFirst && key.index() != kNoIndex;
    neighbours[slot] = int32_t(is_self ? row.query : key.index());
    if (centres) centres[slot] = row.query;
    if (distances) static_cast<T*>(distances)[slot] = search.true_distance(key.distance());
  }
};

// Calls `body` with a value of the coordinates' type.
template <class Body>
auto with_scalar(bool is_double, Body body) {
  return is_double ? body(double{}) : body(float{});
}

}  // namespace pyg_knn
