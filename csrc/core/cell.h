// Periodic cells, always in three dimensions. A periodic search is a plain one among images: each
// atom is wrapped into the cell around the origin, and copied to wherever it is within a halo of
// that cell. The images' rounded positions only filter. What decides is `Cell::sum_between`, on the
// caller's own coordinates.
#pragma once

#include "core/search.h"

namespace pyg_knn {

// Shifts then stay exact in float32, and the margins below hold.
inline constexpr int32_t kMostWraps = 1 << 22;
inline constexpr uint32_t kMostImages = 1 << 20;  // of one atom

struct Cells {
  const void* vectors;  // [examples or 1, 3, 3], a lattice vector to a row
  const bool* pbc;      // [examples or 1, 3], or null
  int axes;             // without `pbc`, a bit for each periodic axis
  bool vectors_vary, pbc_varies;
};

// Images are ordered by atom and then by shift, so their indices rank them as the results must.
struct alignas(16) Image {
  static constexpr uint32_t kCopy = 1u << 31;

  int32_t shift[3];  // from the atom as given
  uint32_t tag;      // the atom, with kCopy unless this is the wrapped atom itself

  PYG_KNN_INLINE uint32_t atom() const { return tag & ~kCopy; }
};

struct Vec3 {
  double at[3];

  template <class T>
  static PYG_KNN_INLINE Vec3 load(const void* rows, int64_t row) {
    const T* values = static_cast<const T*>(rows) + 3 * row;
    return {{values[0], values[1], values[2]}};
  }

  PYG_KNN_INLINE Vec3 operator*(double s) const { return {{at[0] * s, at[1] * s, at[2] * s}}; }
  PYG_KNN_INLINE Vec3 abs() const {
    return {{std::fabs(at[0]), std::fabs(at[1]), std::fabs(at[2])}};
  }
  PYG_KNN_INLINE double dot(Vec3 v) const {
    return at[0] * v.at[0] + at[1] * v.at[1] + at[2] * v.at[2];
  }
  PYG_KNN_INLINE double length() const { return std::sqrt(dot(*this)); }
  PYG_KNN_INLINE double taxicab() const { return abs().dot({{1, 1, 1}}); }

  PYG_KNN_INLINE Vec3 cross(Vec3 v) const {
    return {{at[1] * v.at[2] - at[2] * v.at[1], at[2] * v.at[0] - at[0] * v.at[2],
             at[0] * v.at[1] - at[1] * v.at[0]}};
  }
};

struct Cell {
  Vec3 vectors[3];  // zero on the open axes
  bool periodic[3];

  template <class T>
  static PYG_KNN_INLINE Cell of(const Cells& cells, int64_t example) {
    Cell cell;
    for (int a = 0; a < 3; ++a) {
      cell.periodic[a] =
          cells.pbc ? cells.pbc[3 * example * cells.pbc_varies + a] : cells.axes >> a & 1;
      cell.vectors[a] = cell.periodic[a]
                            ? Vec3::load<T>(cells.vectors, 3 * example * cells.vectors_vary + a)
                            : Vec3{};
    }
    return cell;
  }

  // Coordinate c of shift @ cell.
  PYG_KNN_INLINE double offset(const int32_t (&shift)[3], int c) const {
    return shift[0] * vectors[0].at[c] + shift[1] * vectors[1].at[c] + shift[2] * vectors[2].at[c];
  }

  // The distance formula on differences that are rounded once to T. The reverse edge gets the same
  // sum, and with no shift it is that of a plain search.
  template <class T>
  PYG_KNN_INLINE T sum_between(Vec3 point, Vec3 query, const int32_t (&shift)[3]) const {
    T sum = 0;
    for (int c = 0; c < 3; ++c) {
      sum = add_term(sum, T((point.at[c] - query.at[c]) + offset(shift, c)));
    }
    return sum;
  }

  // Up to `distance` from the image at `query`, the root of `sum_between` and that of the sum
  // between images differ by less than this. The terms cover the rounding of the two images and of
  // the two sums; that of offsets of up to 2 kMostWraps cells; and squares that underflow.
  template <class T>
  PYG_KNN_INLINE double margin(Vec3 query, double distance) const {
    constexpr double kEpsilon = sizeof(T) == 4 ? 0x1p-23 : 0x1p-52;
    constexpr double kUnderflow = sizeof(T) == 4 ? 0x1p-63 : 0x1p-511;
    const double size = vectors[0].taxicab() + vectors[1].taxicab() + vectors[2].taxicab();
    return kEpsilon * (2 * query.taxicab() + 8 * distance) + 0x1p-49 * kMostWraps * size +
           kUnderflow;
  }
};

// The images of one atom: a box of shifts.
struct ImageBox {
  int32_t home[3], first[3];
  uint32_t counts[3];
  Fault fault;

  PYG_KNN_INLINE uint32_t size() const { return counts[0] * counts[1] * counts[2]; }
};

// Takes positions to fractions of the periodic lattice vectors.
class Fractions {
 public:
  PYG_KNN_INLINE explicit Fractions(const Cell& cell) {
    constexpr double kFlattest = 1e-6;  // the volume, over that of a box with the same sides
    Vec3 units[3];
    double lengths[3];
    int count = 0;
    for (int a = 0; a < 3; ++a) {
      lengths[a] = cell.vectors[a].length();
      units[a] = cell.periodic[a] ? cell.vectors[a] * (1 / lengths[a]) : Vec3{};
      count += cell.periodic[a];
    }
    // With two periodic axes, the normal of their plane stands in for the third.
    for (int a = 0; a < 3; ++a) {
      if (count == 2 && !cell.periodic[a]) units[a] = units[(a + 1) % 3].cross(units[(a + 2) % 3]);
    }
    sound_ = true;
    for (int a = 0; a < 3; ++a) {
      const Vec3 normal = count == 1 ? units[a] : units[(a + 1) % 3].cross(units[(a + 2) % 3]);
      const double volume = normal.dot(units[a]);
      duals_[a] = cell.periodic[a] ? normal * (1 / (volume * lengths[a])) : Vec3{};
      thinness_[a] = duals_[a].length();
      sound_ &=
          !cell.periodic[a] || std::fabs(volume) > (count == 2 ? kFlattest * kFlattest : kFlattest);
    }
  }

  // A non-finite atom is its only image.
  PYG_KNN_INLINE ImageBox images_of(Vec3 atom, double halo) const {
    constexpr double kSlack = 1.0 / 1024;  // of a cell; far more than the rounding of a fraction
    if (!sound_) return {{}, {}, {}, Fault::kFlatCell};
    if (any_non_finite(atom.at, 3, {0, 1})) return {{}, {}, {1, 1, 1}};
    ImageBox box{};
    double total = 1;
    for (int a = 0; a < 3; ++a) {
      box.counts[a] = 1;
      if (thinness_[a] == 0) continue;
      if (!(atom.abs().dot(duals_[a].abs()) <= kMostWraps)) return {{}, {}, {}, Fault::kFarAtom};
      const double fraction = atom.dot(duals_[a]);
      const double extent = 0.5 + halo * thinness_[a] * (1 + kSlack) + kSlack;
      total *= std::floor(2 * extent) + 1;
      if (!(total <= kMostImages)) return {{}, {}, {}, Fault::kManyImages};
      box.home[a] = std::floor(0.5 - fraction);
      box.first[a] = std::ceil(-extent - fraction);
      box.counts[a] = int32_t(std::floor(extent - fraction)) - box.first[a] + 1;
    }
    return box;
  }

 private:
  Vec3 duals_[3];       // zero on the open axes
  double thinness_[3];  // one over the cell's height
  bool sound_;
};

// The making of images, in two passes: the survey counts them, and write_images lays them out.
struct Tiling {
  Cloud atoms;
  bool is_double;
  Cells cells;
  double halo;
  const double* halos;  // one for each position, or null
  int64_t* offsets;     // [atoms + 1], and then room for as many counts

  PYG_KNN_INLINE uint32_t* counts() const {
    return reinterpret_cast<uint32_t*>(offsets + atoms.size + 1);
  }

  PYG_KNN_INLINE double halo_at(uint32_t position) const { return halos ? halos[position] : halo; }

  // Sets the counts. `edges` is the number of images, and `widest` the
  // most that one atom has.
  template <class T>
  PYG_KNN_INLINE Survey survey_share(int64_t last_example, Stride stride) const {
    Survey survey{};
    Spans spans(atoms);
    const bool sound = check_examples(atoms, last_example, stride, [&](int64_t example) {
      const Span span = spans.of(example);
      const uint32_t size = span.size();
      survey.check_scale<T>(3, atoms, span);
      survey = survey + Survey{0, uint64_t{size} * size, 0, size};
    });
    survey.irregular = !sound;
    for (int64_t i = stride.first; i < atoms.size;) {
      const int64_t example = atoms.example_at(i);
      if (example < 0 || example > last_example) break;  // some worker finds the input irregular
      const Fractions fractions(Cell::of<T>(cells, example));
      do {
        const ImageBox box = fractions.images_of(Vec3::load<T>(atoms.points, i), halo_at(i));
        counts()[i] = box.size();
        survey.edges += box.size();
        survey.widest = greater(survey.widest, box.size());
        survey.note(box.fault, atoms.id(i));
        i += stride.step;
      } while (i < atoms.size && atoms.is_in(i, example));
    }
    return survey;
  }
};

struct TilingOutput {
  void* points;  // [images, 3]
  Image* images;
  uint32_t* homes;  // for each atom's position, that of the image that is not a copy
  int64_t* batch;   // or null

  // Writes the n-th image of an atom.
  template <class T>
  PYG_KNN_INLINE void write(const Tiling& tiling, const Cell& cell, const ImageBox& box,
                            uint32_t position, int64_t example, uint32_t n) const {
    const int64_t slot = tiling.offsets[position] + n;
    Image image{{}, tiling.atoms.id(position)};
    for (int a = 2; a >= 0; --a) {
      image.shift[a] = box.first[a] + (n ? n % box.counts[a] : 0);
      if (image.shift[a] != box.home[a]) image.tag |= Image::kCopy;
      if (n) n /= box.counts[a];
    }
    const Vec3 atom = Vec3::load<T>(tiling.atoms.points, position);
    for (int c = 0; c < 3; ++c) {
      static_cast<T*>(points)[3 * slot + c] = T(atom.at[c] + cell.offset(image.shift, c));
    }
    images[slot] = image;
    if (!(image.tag & Image::kCopy)) homes[position] = slot;
    if (batch) batch[slot] = example;
  }
};

}  // namespace pyg_knn
