// The screen's exact steps: a warp ranks a query's shortlist, or rescans a slice for one without.
#include "cuda/goal.cuh"
#include "cuda/screen.cuh"
#include "cuda/start.cuh"
#include "cuda/stored_sums.cuh"
#include "cuda/warp_list.cuh"

namespace pyg_knn {
namespace {

// A space, as cuda/space.cuh has them, of the listed points that reach a score. Without
// `positions`, their places are their positions.
template <class T>
class Shortlist {
 public:
  struct Shared {
    RowSums<T> rows;
    uint32_t ring[2 * kWarp];
  };

  __device__ __forceinline__ Shortlist(const Search& search, const T* query,
                                       const uint32_t* positions, const Candidate* list,
                                       uint32_t count, float least, Shared& shared)
      : search_(search),
        query_(query),
        positions_(positions),
        list_(list),
        count_(count),
        least_(least),
        shared_(shared),
        scan_({0, 0}) {}

  template <bool QueryPerLane>
  __device__ __forceinline__ void start(Span, bool) {
    scan_ = Scan({0, count_});
    waiting_ = {0, 0};
  }

  // These are places in the ring.
  template <class Wants>
  __device__ __forceinline__ Span next(Wants, T) {
    for (Span tile; waiting_.size() < kWarp && (tile = scan_.next()).size() > 0;) {
      Candidate own{-kInfinity<float>};
      if (lane() < tile.size()) own = list_[tile.begin + lane()];
      const bool kept = lane() < tile.size() && own.score >= least_;
      const uint32_t lanes = ballot(kept);
      if (kept) shared_.ring[(waiting_.end + rank_among(lanes)) % (2 * kWarp)] = own.place;
      waiting_.end += __popc(lanes);
    }
    __syncwarp();
    const Span tile = Scan(waiting_).next();
    waiting_.begin = tile.end;
    return tile;
  }

  __device__ __forceinline__ Pair<T> own_pair(Span tile) const {
    uint32_t position = tile.begin + lane(), id = kNoIndex;
    if (lane() < tile.size()) {
      position = shared_.ring[position % (2 * kWarp)];
      if (positions_) position = positions_[position];
      id = search_.x.id(position);
    }
    return {shared_.rows.find(search_, query_, position, tile.size(), OnlyEuclid{}), id};
  }

 private:
  const Search& search_;
  const T* const query_;
  const uint32_t* const positions_;
  const Candidate* const list_;
  const uint32_t count_;
  const float least_;
  Shared& shared_;
  Scan scan_;
  Span waiting_;
};

// A shared scan of 32 queries costs what a few scans of one do, if there are enough to fill a GPU.
__device__ __forceinline__ bool is_left(const Screen& screen, uint32_t query) {
  constexpr uint32_t kLeastOfWarp = 6, kLeastOfAll = 4096;
  if (!screen.left) return false;
  const uint32_t peer = query / kWarp * kWarp + lane();
  if (*screen.unserved < kLeastOfAll) return false;
  // Where they are that common, the shared scan goes through nearly all queries anyway.
  const uint32_t least = *screen.unserved >= screen.round.size() / 8 ? 1 : kLeastOfWarp;
  return __popc(ballot(peer < screen.round.size() && screen.counts[peer] > screen.capacity)) >=
         least;
}

// The search's points have no ids, so that keys hold positions. Those rank alike within an example.
template <class T, int PerLane>
__global__ void __launch_bounds__(kWarp)
    rescan_kernel(const __grid_constant__ Search search, const __grid_constant__ Screen screen) {
  __shared__ typename Space<T, 0>::Shared space_memory;
  __shared__ Key<T> list_memory[WarpList<T, PerLane>::kSharedKeys];
  take_turn();
  const uint32_t tasks = *screen.unserved * screen.slices;
  for (uint32_t task = blockIdx.x; task < tasks; task += gridDim.x) {
    const uint32_t query = screen.unserved[1 + task / screen.slices], slice = task % screen.slices;
    if (is_left(screen, query)) continue;
    const Span span = screen.probes[query].span;
    const auto cut = [&](uint64_t n) -> uint32_t {
      return span.begin + span.size() * n / screen.slices;
    };
    Space<T, 0> space(search, Tree{}, screen.round.begin + query, space_memory);
    Candidate* list = screen.list(query) + slice * screen.witnesses;
    collect_warp<T, PerLane>(
        space, {cut(slice), cut(slice + 1)}, Nearest<T>{}, true, screen.witnesses, 0, kNoIndex,
        list_memory, [&](uint32_t rank, Key<T> key) {
          list[rank] = {key.index() == kNoIndex ? kNaN<float> : 0, key.index()};
        });
  }
}

// The warps that a multiprocessor should hold. Some GPUs hold only 16 blocks.
constexpr int least_rank_warps(bool is_lean) {
#if __CUDA_ARCH__ == 800 || __CUDA_ARCH__ == 900 || __CUDA_ARCH__ == 1000
  if (is_lean) return 32;
#endif
  return 1;
}

// A `Long` row takes several passes, so its exact sums are stored first.
template <class T, int PerLane, bool Long = false>
__global__ void __launch_bounds__(kWarp, least_rank_warps(PerLane < 8 && sizeof(T) == 4))
    rank_kernel(const __grid_constant__ Search search, const __grid_constant__ Screen screen,
                const __grid_constant__ Output output) {
  __shared__ typename Shortlist<T>::Shared space_memory;
  __shared__ Key<T> list_memory[WarpList<T, PerLane>::kSharedKeys];

  wait_for_kernel_before();
  const uint32_t query = blockIdx.x, position = screen.round.begin + query;
  const bool is_served = screen.counts[query] <= screen.capacity;
  const uint32_t count = is_served ? screen.counts[query] : screen.slices * screen.witnesses;
  const Probe probe = screen.probes[query];
  const bool left = is_left(screen, query);
  if (screen.left && position % kWarp == 0 && lane() == 0) screen.left[position / kWarp] = left;
  if (left) return;
  const Row row = output.row(search, search.y.id(position));
  const T* own = search.y.row<T>(position, search.dim);
  Candidate* list = screen.list(query);
  float least = -kInfinity<float>;
  if (is_served && count > screen.witnesses + screen.witnesses / 4 + 2) {
    const auto score = [&](uint32_t n) { return list[n].score; };
    float best[4 * PerLane];
    least = least_score(
        Long ? screen.long_limit(probe, count, score) : screen.limit(probe, count, score, best),
        probe.square);
  }
  const bool finite = probe.span.size() > 0;
  Shortlist<T> space(search, own, is_served ? screen.positions : nullptr, list, count, least,
                     space_memory);
  if constexpr (Long) {
    // The ids replace places that the space has already read.
    T* sums = static_cast<T*>(screen.sums) + size_t{query} * screen.capacity;
    uint32_t kept = 0;
    space.template start<false>({}, true);
    for (Span tile; (tile = space.next(nullptr, 0)).size() > 0; kept += tile.size()) {
      const Pair<T> pair = space.own_pair(tile);
      if (lane() < tile.size())
        sums[kept + lane()] = pair.distance, list[kept + lane()].place = pair.id;
    }
    __syncwarp();
    StoredSums stored(sums, kept, [&](uint32_t n) { return list[n].place; });
    collect_row<T, PerLane>(search, output, row, stored, probe.span, finite, list_memory);
  } else {
    collect_row<T, PerLane>(search, output, row, space, probe.span, finite, list_memory);
  }
}

}  // namespace

void rank(const Search& search, const Screen& screen, const Output& output, Stream stream) {
  with_scalar(search.is_double, [&](auto scalar) {
    using T = decltype(scalar);
    constexpr int kResidentWarps = 16;
    Search without_ids = search;
    without_ids.x.ids = nullptr;
    launch_as(Start::kEarly, screen.witnesses <= 64 ? rescan_kernel<T, 2> : rescan_kernel<T, 8>,
              kResidentWarps * current_device().multiprocessors, kWarp, stream, without_ids,
              screen);
    const auto kernel = search.k <= 32            ? rank_kernel<T, 1>
                        : search.k <= 64          ? rank_kernel<T, 2>
                        : search.k <= kMostOfPass ? rank_kernel<T, 8>
                                                  : rank_kernel<T, 8, true>;
    launch_as(Start::kEarly, kernel, screen.round.size(), kWarp, stream, search, screen, output);
  });
}

}  // namespace pyg_knn
