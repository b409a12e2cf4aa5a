// A k-d tree over the finite points of one example. A node is cut through the middle of its box's
// widest axis, which needs no selection, keeps cells round and sheds outliers at once. Each cut
// moves the points between two buffers without a branch; a leaf ends up one coordinate after
// another, ready for SIMD.
//
// For a scan the cuts ignore coordinates and move nothing, so the leaves are consecutive points.
#pragma once

#include <algorithm>
#include <array>
#include <memory>
#include <numeric>
#include <vector>

#include "core/backend.h"
#include "cpu/pages.h"
#include "cpu/simd.h"
#include "cpu/threads.h"

namespace pyg_knn {

inline constexpr int kLeaf = 32;

// D is the dimension, or 0 if it is known only at run time.
template <class T, int D>
class Tree {
  // Rows are padded to whole chunks while the tree is built.
  static constexpr int kChunk = 4;
  using Chunk = Vector<T, kChunk * sizeof(T)>;
  using Corners = std::conditional_t<D == 0, std::vector<T>, std::array<T, 2 * kChunk>>;
  static_assert(D <= kChunk);

 public:
  struct Node {
    Corners corners;     // the box: its low corner, then its high one
    uint32_t lowest_id;  // with the box it bounds the keys, which prunes among equal distances
    uint32_t begin, size;
    uint16_t depth;
    bool side;  // the buffer that holds its points
    int axis;
    T cut;                             // the first child is the nearer one up to here
    std::unique_ptr<Node[]> children;  // two, or null for a leaf

    const T* low() const { return corners.data(); }
    const T* high() const { return corners.data() + corners.size() / 2; }
  };

  explicit Tree(int dim) : dim_(dim) {}

  int dim() const { return D ? D : dim_; }
  const Node& root() const { return root_; }
  const std::vector<uint32_t>& non_finite_ids() const { return non_finite_ids_; }
  const uint32_t* ids(const Node& leaf) const { return ids_[leaf.side].get() + leaf.begin; }

  // [dim][leaf.size]. A whole leaf's worth may be read from the start of any coordinate.
  const T* coordinates(const Node& leaf) const { return row(!leaf.side, leaf.begin); }

  void build(const Cloud& cloud, Span span, bool cuts_space, int threads) {
    cuts_space_ = cuts_space;
    read(cloud, span);
    if (root_.size == 0) return;
    if (cuts_space) measure(root_);
    if (threads == 1) return finish(root_);
    std::vector<Node*> frontier{&root_}, parents;
    const uint32_t share = greater<uint32_t>(root_.size / (4 * threads), 64 * kLeaf);
    // Level by level while nodes are large, then a whole subtree to a task.
    while (!frontier.empty()) {
      const auto is_large = [&](const Node* node) { return node->size > share; };
      std::vector<Node*> large, next;
      std::copy_if(frontier.begin(), frontier.end(), std::back_inserter(large), is_large);
      if (large.empty()) break;
      parallel_for(large.size(), threads, [&](int64_t i) { split(*large[i]); });
      std::remove_copy_if(frontier.begin(), frontier.end(), std::back_inserter(next), is_large);
      for (Node* node : large) next.insert(next.end(), {&node->children[0], &node->children[1]});
      frontier.swap(next);
      if (!cuts_space) parents.insert(parents.begin(), large.begin(), large.end());
    }
    parallel_for(frontier.size(), threads, [&](int64_t i) { finish(*frontier[i]); });
    for (Node* node : parents) enclose_children(*node);
  }

  static void list_leaves(const Node& node, std::vector<const Node*>& leaves) {
    if (node.children) {
      list_leaves(node.children[0], leaves);
      list_leaves(node.children[1], leaves);
    } else if (node.size > 0) {
      leaves.push_back(&node);
    }
  }

 private:
  // Cuts through the middle can nest as deep as the exponent range. Past this they take the median.
  static constexpr int kDeepestMiddleCut = 48;
  // A short leaf costs as much as a full one. Past a few dimensions that outweighs round cells, so
  // the last cuts fill the leaves.
  static constexpr int kLeastFilledDim = 5;
  static constexpr uint32_t kLargestFilled = 8 * kLeaf;

  int width() const { return round_up(dim(), kChunk); }
  T* row(bool side, uint32_t i) const { return rows_[side].get() + int64_t{i} * width(); }

  void read(const Cloud& cloud, Span span) {
    const size_t values = size_t{span.size()} * width();
    for (int side = 0; side < 2; ++side) {
      if (span.size() > capacity_ || !rows_[side]) {
        rows_[side].reset(new T[values + kLeaf]);
        prefer_huge_pages(rows_[side].get(), values * sizeof(T));
        ids_[side].reset(new uint32_t[span.size() + kLeaf]);
        prefer_huge_pages(ids_[side].get(), span.size() * sizeof(uint32_t));
      }
      std::fill_n(rows_[side].get() + values, kLeaf, T(0));
    }
    capacity_ = greater(capacity_, span.size());
    non_finite_ids_.clear();
    root_ = {};
    for (uint32_t position = span.begin; position < span.end; ++position) {
      const T* point = cloud.row<T>(position, dim());
      if (any_non_finite(point, dim(), {0, 1})) {
        non_finite_ids_.push_back(cloud.id(position));
        continue;
      }
      T* copy = row(0, root_.size);
      store(copy + width() - kChunk, Chunk{});
      for (int c = 0, end = dim(); c < end; ++c) copy[c] = point[c];
      ids_[0][root_.size++] = cloud.id(position);
    }
  }

  // From both ends at once, for two chains of comparisons.
  template <class V>
  PYG_KNN_INLINE void measure_axes(Node& node, int c) const {
    const T *front = row(node.side, node.begin) + c, *back = front + (node.size - 1L) * width();
    V low[2] = {load<V>(front), load<V>(back)}, high[2] = {low[0], low[1]};
    for (; front <= back; front += width(), back -= width()) {
      const V ends[2] = {load<V>(front), load<V>(back)};
      for (int i = 0; i < 2; ++i) {
        low[i] = lesser(low[i], ends[i]);
        high[i] = greater(high[i], ends[i]);
      }
    }
    store(node.corners.data() + c, lesser(low[0], low[1]));
    store(node.corners.data() + width() + c, greater(high[0], high[1]));
  }

  void measure(Node& node) const {
    if constexpr (D == 0) node.corners.resize(2 * width());
    int c = 0;
    for (; D == 0 && c + kLanes<T> <= width(); c += kLanes<T>) measure_axes<Vector<T>>(node, c);
    for (; c < width(); c += kChunk) measure_axes<Chunk>(node, c);
    const uint32_t* own = ids(node);
    node.lowest_id = std::accumulate(own, own + node.size, kNoIndex, lesser<uint32_t>);
  }

  // Moves the points to the other buffer, those that `go_first` ahead. Returns how many do.
  template <class Test>
  uint32_t partition(const Node& node, Test go_first) const {
    const T* from = row(node.side, node.begin);
    T* const to = row(!node.side, node.begin);
    const uint32_t* from_ids = ids(node);
    uint32_t* const to_ids = ids_[!node.side].get() + node.begin;
    const int64_t size = node.size, step = width();
    int64_t first = 0;
    for (int64_t i = 0; i < size; ++i, from += step) {
      const int64_t is_first = go_first(from, from_ids[i]);
      const int64_t place = first + ((size - 1 - i) & (is_first - 1));
      first += is_first;
      memcpy(to + place * step, from, step * sizeof(T));
      to_ids[place] = from_ids[i];
    }
    return first;
  }

  // The first child gets `count` points.
  uint32_t cut_at_rank(Node& node, uint32_t count) const {
    std::vector<std::pair<T, uint32_t>> keys(node.size);
    for (uint32_t i = 0; i < node.size; ++i) {
      keys[i] = {row(node.side, node.begin + i)[node.axis], ids(node)[i]};
    }
    const auto next = keys.begin() + count;
    std::nth_element(keys.begin(), next, keys.end());
    node.cut = next->first;
    return partition(node, [axis = node.axis, key = *next](const T* point, uint32_t id) {
      return std::pair(point[axis], id) < key;
    });
  }

  uint32_t cut_space(Node& node) const {
    const auto extent = [&](int c) { return node.high()[c] - node.low()[c]; };
    for (int c = 1; c < dim(); ++c) node.axis = extent(c) > extent(node.axis) ? c : node.axis;
    const T low = node.low()[node.axis], high = node.high()[node.axis];
    if (low == high) {
      const uint32_t first = cut_at_rank(node, node.size / 2);
      node.cut = kInfinity<T>;  // among equal points, every query wants the low indices first
      return first;
    }
    if (node.depth > kDeepestMiddleCut) return cut_at_rank(node, node.size / 2);
    if (dim() >= kLeastFilledDim && node.size <= kLargestFilled) {
      return cut_at_rank(node, round_up(node.size / 2, kLeaf));
    }
    const T middle = low / 2 + high / 2;
    node.cut = low <= middle && middle < high ? middle : low;
    return partition(node, [axis = node.axis, cut = node.cut](const T* point, uint32_t) {
      return point[axis] <= cut;
    });
  }

  void split(Node& node) const {
    node.cut = kInfinity<T>;
    const uint32_t first = cuts_space_ ? cut_space(node) : round_up(node.size / 2, kLeaf);
    node.children.reset(new Node[2]());
    for (int i = 0; i < 2; ++i) {
      Node& child = node.children[i];
      child.begin = i ? node.begin + first : node.begin;
      child.size = i ? node.size - first : first;
      child.depth = node.depth + 1;
      child.side = node.side != cuts_space_;
      if (cuts_space_) measure(child);
    }
  }

  void finish(Node& node) const {
    if (node.size > kLeaf) {
      if (node.size > kLeaf << 10) stop_if_asked();
      split(node);
      finish(node.children[0]);
      finish(node.children[1]);
      if (!cuts_space_) enclose_children(node);
      return;
    }
    if (!cuts_space_) measure(node);
    const T* from = row(node.side, node.begin);
    T* to = row(!node.side, node.begin);
    int c = 0;
    if constexpr (D == 0) c = transpose_wide(from, to, node.size);
    for (uint32_t i = 0; i < node.size; ++i) {
      for (int64_t n = c; n < width(); ++n) to[n * node.size + i] = from[i * width() + n];
    }
  }

  void enclose_children(Node& node) const {
    const Node &first = node.children[0], &second = node.children[1];
    node.corners = first.corners;
    T *low = node.corners.data(), *high = low + width();
    for (int c = 0; c < width(); ++c) {
      low[c] = lesser(low[c], second.low()[c]), high[c] = greater(high[c], second.high()[c]);
    }
    node.lowest_id = lesser(first.lowest_id, second.lowest_id);
  }

  // Takes whole squares of a vector's side. Returns how many coordinates that covers.
  int transpose_wide(const T* from, T* to, int size) const {
    constexpr int kSide = kLanes<T>;
    const int covered = size < kSide ? 0 : width() / kSide * kSide;
    for (int64_t c = 0; c < covered; c += kSide) {
      for (int step = 0; step < size; step += kSide) {
        const int64_t first = lesser(step, size - kSide);
        Vector<T> square[kSide];
#pragma GCC unroll 16
        for (int i = 0; i < kSide; ++i)
          square[i] = load<Vector<T>>(from + (first + i) * width() + c);
        transpose(square);
#pragma GCC unroll 16
        for (int i = 0; i < kSide; ++i) store(to + (c + i) * size + first, square[i]);
      }
    }
    return covered;
  }

  int dim_;
  bool cuts_space_ = true;
  uint32_t capacity_ = 0;
  std::unique_ptr<T[]> rows_[2];
  std::unique_ptr<uint32_t[]> ids_[2];
  std::vector<uint32_t> non_finite_ids_;
  Node root_{};
};

// Calls `body` with the scalar and the D of the tree that serves these points.
template <class Body>
auto with_space(bool is_double, int dim, Body body) {
  return with_scalar(is_double, [&](auto scalar) {
    if (dim == 2) return body(scalar, std::integral_constant<int, 2>{});
    if (dim == 3) return body(scalar, std::integral_constant<int, 3>{});
    if (dim == 4) return body(scalar, std::integral_constant<int, 4>{});
    return body(scalar, std::integral_constant<int, 0>{});
  });
}

}  // namespace pyg_knn
