// core/screen.h on the CPU, with a product in float32. A block of queries meets the points a
// stretch at a time. The first stretch gives each query a limit, which tightens as its list grows.
#pragma once

#include "core/screen.h"
#include "cpu/examples.h"
#include "cpu/kth.h"
#include "cpu/nearest_lists.h"
#include "cpu/panels.h"
#include "cpu/row_sums.h"

namespace pyg_knn {

template <class T>
class Screen {
  using V = Vector<float>;
  static constexpr int kQueries = 8 * kStripRows, kStretch = 1024;

 public:
  Screen(const Search& search, const Output& output)
      : search_(search), output_(output), margin_(search, 0) {}

  // For one query, in about the cycles of an AVX-512 core.
  static double cost(const Search& search, uint32_t points) {
    return points * (search.dim / 30.0 + 0.2) + search.k * (search.dim / 3.0 + 30) + 500;
  }

  // Needs as many points as witnesses. Returns whether it served every query.
  bool run(const Example& example, int threads) {
    pack(example.points, threads);
    const Span queries = example.queries;
    std::vector<uint8_t> served(queries.size());
    // If it serves few of the first blocks, the rest are not tried.
    const uint32_t blocks = ceil_div(queries.size(), kQueries);
    std::atomic<int64_t> tried{0}, failed{0};
    const auto is_futile = [&] { return tried > queries.size() / 32 && 3 * failed > tried; };
    share_leaves(blocks, threads, spare_, [&](int64_t turn, Block& block) {
      if (is_futile()) return;
      const uint32_t first = shuffled({0, blocks}, turn) * kQueries;
      const Span own{queries.begin + first, lesser(queries.begin + first + kQueries, queries.end)};
      shortlist(own, block);
      int count = 0;
      for (uint32_t n = 0; n < own.size(); ++n)
        count += served[first + n] = block.lists[n].is_served;
      tried += own.size(), failed += own.size() - count;
      rank(own, block);
    });
    was_futile_ = is_futile();
    // The ids of an example ascend.
    unserved_.clear();
    for (uint32_t i = 0; i < queries.size(); ++i) {
      if (!served[i]) unserved_.push_back(search_.y.id(queries.begin + i));
    }
    if (!unserved_.empty()) panels_ = {};
    return unserved_.empty();
  }

  bool was_futile() const { return was_futile_; }

  // A bit for each of these queries that the last run did not serve.
  uint32_t unserved(const uint32_t* ids, int count) const {
    uint32_t bits = 0;
    for (int i = 0; i < count; ++i) {
      bits |= uint32_t{std::binary_search(unserved_.begin(), unserved_.end(), ids[i])} << i;
    }
    return bits;
  }

 private:
  // Rough sums are kept as their bits.
  struct List {
    bool is_served;
    float square;
    uint32_t limit;
    size_t due;  // the size at which to tighten the limit
    std::vector<uint32_t> sums, places;
  };

  struct Block {
    std::vector<float> queries;
    std::vector<uint32_t> sums, groups, hits;
    List lists[kQueries];
    NearestLists<T> nearest;
  };

  // Returns the square. A point that is out of the frame gets zeros, and an infinite one.
  float frame(const T* point, float* __restrict framed) const {
    const int dim = search_.dim;
    const T* centre = centre_.data();
    const float scale = scale_;
    int outside = 0;
    for (int c = 0; c < dim; ++c) {
      framed[c] = (point[c] - centre[c]) * scale;
      outside |= !(std::fabs(framed[c]) < kOutOfFrame);
    }
    if (outside) return std::fill_n(framed, dim, 0), kInfinity<float>;
    V squares{};
    int c = 0;
    for (; c + kLanes<float> <= dim; c += kLanes<float>)
      squares += load<V>(framed + c) * load<V>(framed + c);
    float square = sum_of_lanes(squares)[0];
    for (; c < dim; ++c) square += framed[c] * framed[c];
    return square;
  }

  void pack(Span span, int threads) {
    const int dim = search_.dim;
    Frame<T> sampled(search_, span);
    centre_.resize(dim);
    for (int c = 0; c < dim; ++c) centre_[c] = sampled.centre(c);
    scale_ = sampled.scale();
    panels_.resize(span.size(), dim);
    positions_.resize(span.size());
    biases_.assign(round_up(span.size(), kLanes<float>), -kInfinity<float>);
    constexpr int kStep = 256;
    run_workers(
        span.size(), threads,
        [&](Tasks& tasks) {
          std::vector<float> framed(dim);
          tasks.each([&](int64_t i) {
            positions_[i] = shuffled(span, span.begin + i);
            biases_[i] = -frame(search_.x.row<T>(positions_[i], dim), framed.data()) / 2;
            panels_.set(i, framed.data());
          });
        },
        kStep);
  }

  void shortlist(Span own, Block& block) const {
    const int dim = search_.dim, count = own.size();
    block.queries.resize(size_t{kQueries} * dim);
    block.sums.resize(kQueries * kStretch);
    block.hits.resize(kStretch + kLanes<uint32_t>);
    for (int n = 0; n < count; ++n) {
      List& list = block.lists[n];
      const T* query = search_.y.row<T>(own.begin + n, dim);
      list.square = frame(query, &block.queries[size_t(n) * dim]);
      list.is_served = is_finite(list.square) && !is_zero_vector(search_, query);
      list.due = 2 * witnesses(search_) + kLeaf;
      list.sums.clear(), list.places.clear();
    }
    const auto is_served = [](const List& list) { return list.is_served; };
    const int64_t size = positions_.size();
    for (int64_t first = 0;
         first < size && std::any_of(block.lists, block.lists + count, is_served);
         first += kStretch) {
      const int64_t end = lesser(first + kStretch, size);
      multiply(block, count, first, end);
      for (int n = 0; n < count; ++n) {
        List& list = block.lists[n];
        const uint32_t* sums = &block.sums[n * kStretch];
        if (list.is_served && first == 0) {
          // For a long row, one stretch is too few points to tell.
          list.limit = bit_cast<uint32_t>(std::numeric_limits<float>::max());
          if (end == size || witnesses(search_) < kStretch)
            set_limit(list, bound_from_groups(sums, end, witnesses(search_), block.groups));
        }
        if (!list.is_served) continue;
        const int64_t hits = places_up_to(sums, end - first, list.limit, block.hits.data());
        const size_t before = list.sums.size();
        list.sums.resize(before + hits), list.places.resize(before + hits);
        for (int64_t i = 0; i < hits; ++i) {
          list.sums[before + i] = sums[block.hits[i]],
                             list.places[before + i] = first + block.hits[i];
        }
        if (list.sums.size() > list.due || (end == size && first > 0)) tighten(list);
      }
    }
  }

  void multiply(Block& block, int count, int64_t first, int64_t end) const {
    const float* biases = biases_.data();
    for (int64_t panel = first; panel < end; panel += Panels<float>::kPanelRows) {
      for (int n = 0; n < count; n += kStripRows) {
        const float* strip[kStripRows];
        point_at_strip(strip, block.queries.data(), n, count, search_.dim);
        uint32_t* sums = &block.sums[n * kStretch];
        const List* lists = block.lists + n;
        panels_.meet(
            strip, panel, lesser(panel + Panels<float>::kPanelRows, end),
            [&](int64_t j) { return load<V>(biases + j); },
            [](V sum, V a, V b) { return Maths<V>::multiply_add(a, b, sum); },
            [&](int i, int64_t j, V score) {
              store(sums + i * kStretch + (j - first), rough_sum(score, lists[i].square));
            });
      }
    }
  }

  void set_limit(List& list, uint32_t kth) const {
    const float limit = margin_.limit(bit_cast<float>(kth), list.square, scale_);
    list.is_served = is_finite(limit);
    list.limit = bit_cast<uint32_t>(limit);
  }

  void tighten(List& list) const {
    if (list.sums.size() < witnesses(search_)) return void(list.is_served = false);
    set_limit(list, kth_least(list.sums.data(), list.sums.size(), witnesses(search_)));
    size_t kept = 0;
    for (size_t i = 0; i < list.sums.size(); ++i) {
      list.sums[kept] = list.sums[i], list.places[kept] = list.places[i];
      kept += list.sums[kept] <= list.limit;
    }
    list.sums.resize(kept), list.places.resize(kept);
    list.due = greater(list.due, 2 * kept);
    // Past this, a walk or a scan is quicker than gathering them.
    constexpr size_t kMostSpare = 1024;
    list.is_served &= kept <= 2 * witnesses(search_) + lesser(positions_.size() / 16, kMostSpare);
  }

  void rank(Span own, Block& block) const {
    NearestLists<T>& nearest = block.nearest;
    const uint32_t length = search_.k;
    for (uint32_t first = 0; first < own.size(); first += kLeaf) {
      const int count = lesser<uint32_t>(kLeaf, own.size() - first);
      uint32_t ids[kLeaf], chosen = 0;
      for (int n = 0; n < count; ++n) {
        ids[n] = search_.y.id(own.begin + first + n);
        chosen |= uint32_t{block.lists[first + n].is_served} << n;
      }
      nearest.reset(count, length - (search_.self == Self::kFirst), length);
      // All queries take turns, so that their lists are due together.
      for (uint32_t done = 0, busy = chosen; busy; done += kLeaf) {
        for_each_bit(busy, [&](int n) {
          const std::vector<uint32_t>& places = block.lists[first + n].places;
          add_exact(nearest, n, own.begin + first + n, &places[done],
                    lesser<size_t>(kLeaf, places.size() - done));
          if (places.size() <= done + kLeaf) busy ^= 1u << n;
        });
        nearest.merge_due();
      }
      nearest.merge_all(count);
      nearest.write(search_, output_, chosen, ids, length);
    }
  }

  void add_exact(NearestLists<T>& nearest, int n, uint32_t position, const uint32_t* places,
                 int count) const {
    const uint32_t excluded = search_.excluded(search_.y.id(position));
    const T *query = search_.y.row<T>(position, search_.dim), *points[kLeaf];
    uint32_t ids[kLeaf], chosen = 0;
    for (int i = 0; i < round_up(count, kLanes<T>); ++i) {
      const uint32_t other = positions_[places[lesser(i, count - 1)]];
      points[i] = search_.x.row<T>(other, search_.dim);
      ids[i] = search_.x.id(other);
      chosen |= uint32_t{ids[i] != excluded} << i;
    }
    // No zero vector is within a limit, so these are cosine's sums too.
    T sums[kLeaf];
    for (int i = 0; i < count; i += kLanes<T>)
      store(sums + i, exact_sums(query, points + i, search_.dim));
    nearest.add(n, chosen & first_bits(count), sums, ids);
  }

  const Search& search_;
  const Output& output_;
  const Margin margin_;
  std::vector<T> centre_;
  float scale_;
  bool was_futile_;
  Panels<float> panels_;
  std::vector<float> biases_;
  std::vector<uint32_t> positions_, unserved_;
  Block spare_{};
};

}  // namespace pyg_knn
