// What a radius search adds to a Search, whose k is then the cap on a row. A row holds the lowest
// indices within the query's ball. To keep the nearest instead, a kNN search shrinks the balls
// first.
#pragma once

#include "core/cell.h"

namespace pyg_knn {

struct Reach {
  double radius;         // unless the search has radii
  const void* farthest;  // for each row, the last Key<T> that it may take; or null
  const void *x, *y;     // the points and the queries, in the caller's order
  uint32_t rows;
  const Image* images;    // null, or what each point of the search's one cloud is an image of
  const uint32_t* homes;  // with `images`, the position of each atom's own
  Cells cells;
};

struct Tally {
  unsigned long long edges;  // a lower bound, once it is past the most that were allowed
  uint32_t widest;
};

struct RadiusOutput : Output {
  void* shifts;   // [slots, 3], in a periodic search
  bool reversed;  // the shifts lead from the neighbour to the query
};

// A query, as much of it as writing its row needs.
struct Centre {
  uint32_t query;  // its row, or kNoIndex for an image that is only a copy
  int32_t shift[3];

  static PYG_KNN_INLINE Centre of(const Reach& reach, uint32_t id) {
    if (!reach.images) return {id, {}};
    const Image image = reach.images[id];
    return {image.tag & Image::kCopy ? kNoIndex : image.tag,
            {image.shift[0], image.shift[1], image.shift[2]}};
  }

  template <class T>
  PYG_KNN_INLINE T periodic_sum(const Reach& reach, int64_t example, uint32_t id) const {
    const Image image = reach.images[id];
    const int32_t between[3] = {image.shift[0] - shift[0], image.shift[1] - shift[1],
                                image.shift[2] - shift[2]};
    return Cell::of<T>(reach.cells, example)
        .template sum_between<T>(Vec3::load<T>(reach.x, image.atom()),
                                 Vec3::load<T>(reach.y, query), between);
  }

  // With a bound `D` on the coordinates, a plain search takes no branch here, so that a GPU can
  // overlap the loads for several points.
  template <class T, bool MayBePeriodic = true, int D = 0>
  PYG_KNN_INLINE T sum_with(const Reach& reach, int dim, int64_t example, uint32_t id) const {
    const bool pads = id == kNoIndex;
    if (MayBePeriodic && reach.images) {
      return pads ? kInfinity<T> : periodic_sum<T>(reach, example, id);
    }
    if (D == 0 && pads) return kInfinity<T>;
    const T* own = static_cast<const T*>(reach.y) + int64_t{query} * dim;
    const T* point = pads ? own : static_cast<const T*>(reach.x) + int64_t{id} * dim;
    T sum = 0;
    for (int c = 0; c < (D ? D : dim); ++c) sum = add_term(sum, c < dim ? point[c] - own[c] : 0);
    return pads ? kInfinity<T> : sum;
  }

  // A periodic table gets sums, to be ranked; a plain one gets true distances.
  template <class T>
  static PYG_KNN_INLINE T distance(const RadiusOutput& output, T sum) {
    return output.shifts ? sum : std::sqrt(sum);
  }

  // kNoIndex pads a table.
  template <bool MayBePeriodic = true>
  PYG_KNN_INLINE Image neighbour(const Reach& reach, uint32_t id) const {
    if (!MayBePeriodic || !reach.images || id == kNoIndex) return {{}, id};
    const Image image = reach.images[id];
    return {{image.shift[0] - shift[0], image.shift[1] - shift[1], image.shift[2] - shift[2]},
            image.atom()};
  }

  // Writes all of a slot but its distance.
  template <class T, bool MayBePeriodic = true>
  PYG_KNN_INLINE void write(const RadiusOutput& output, int64_t slot, Image neighbour) const {
    for (int a = 0; a < 3 && MayBePeriodic && output.shifts; ++a) {
      static_cast<T*>(output.shifts)[3 * slot + a] =
          output.reversed ? -neighbour.shift[a] : neighbour.shift[a];
    }
    output.neighbours[slot] = int32_t(neighbour.tag);
    if (output.centres) output.centres[slot] = query;
  }
};

// A point whose sum is under `sure` is inside, and one past `outer` is not. Between them lie the
// rare points that `settle` must be asked about: ties with the farthest key, and images too close
// to the surface to tell.
template <class T>
struct Ball {
  T sure, outer;

  static PYG_KNN_INLINE Ball empty() { return {0, -1}; }

  // `point` is the query as the search has it.
  template <bool MayBePeriodic = true>
  static PYG_KNN_INLINE Ball of(const Search& search, const Reach& reach, uint32_t query,
                                int64_t example, Vec3 point) {
    const double radius = radius_of(search, reach, query);
    if (!(radius > 0)) return empty();
    const T last = reach.farthest ? farthest(reach, query).distance() : kInfinity<T>;
    if (!MayBePeriodic || !reach.images) {
      const T end = bound(radius).distance();
      const T below = radius == kInfinity<double> ? end : bit_cast<T>(bit_cast<Bits<T>>(end) - 1);
      return {lesser(end, last), lesser(below, last)};
    }
    // The farthest key is that of rounded images, so all that may rank as early are let in.
    const Cell cell = Cell::of<T>(reach.cells, example);
    const double nearest = std::sqrt(double{last});
    const double margin = cell.margin<T>(point, lesser(radius, nearest));
    const double outer = lesser(radius + margin, nearest + 2 * margin);
    const double sure = margin < radius ? lesser(radius - margin, outer) : 0;
    return {T(sure * sure), T(outer * outer)};
  }

  PYG_KNN_INLINE bool is_empty() const { return outer < 0; }
  PYG_KNN_INLINE bool has_band() const { return sure <= outer; }

  // A sum can be in the band only if its depth is under the band's width. The least of several
  // depths takes fewer instructions than their comparisons do.
  PYG_KNN_INLINE Bits<T> depth(T sum) const {
    return bit_cast<Bits<T>>(sum) - bit_cast<Bits<T>>(sure);
  }
  PYG_KNN_INLINE Bits<T> band_width() const { return has_band() ? depth(outer) + 1 : 0; }

  template <bool MayBePeriodic = true>
  static PYG_KNN_INLINE bool settle(const Search& search, const Reach& reach, const Centre& centre,
                                    int64_t example, Key<T> key) {
    if (MayBePeriodic && reach.images) {
      const T sum = centre.periodic_sum<T>(reach, example, key.index());
      return Key<T>(sum, key.index()) < bound(radius_of(search, reach, centre.query));
    }
    return !reach.farthest || !(farthest(reach, centre.query) < key);
  }

 private:
  static PYG_KNN_INLINE double radius_of(const Search& search, const Reach& reach, uint32_t query) {
    return search.radii ? search.radii[query] : reach.radius;
  }

  static PYG_KNN_INLINE Key<T> farthest(const Reach& reach, uint32_t query) {
    return static_cast<const Key<T>*>(reach.farthest)[query];
  }

  // The first key outside a positive radius. Equal points are within any, however small.
  static PYG_KNN_INLINE Key<T> bound(double radius) {
    if (radius == kInfinity<double>) return no_key<T>();
    return {greater(T(radius * radius), bit_cast<T>(Bits<T>{1})), 0};
  }
};

}  // namespace pyg_knn
