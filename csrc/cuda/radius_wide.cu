// The radius search in many dimensions. Register tiles mark each pair that is inside with a bit,
// and a warp then counts or writes each query's row from its bits. Queries go in rounds of bounded
// memory; if one round holds them all, the write uses the count's bits.
//
// Under a cap, marking stops once a row is full, so its bits are valid only as far as it needs
// them.
#include "cuda/radius_output.cuh"
#include "cuda/strips.cuh"

namespace pyg_knn {
namespace {

using tiles::kOwn, tiles::kSide, tiles::kThreads;

// A row's words line up with the points' positions, and start at that of its example's first.
struct Marks {
  uint32_t* words;
  uint32_t pitch;
  Span round;

  __device__ uint32_t& at(uint32_t query, Span points, uint32_t position) const {
    return words[size_t{query - round.begin} * pitch + position / kWarp - points.begin / kWarp];
  }
};

// For a sum on the ball's very surface. An infinite one may be that of a point that is not finite.
template <class T>
__device__ __noinline__ bool settles(const RadiusTask& task, uint32_t query, uint32_t position,
                                     T sum) {
  const Search& s = task.search;
  if (sum == kInfinity<T> && (any_non_finite(s.y.row<T>(query, s.dim), s.dim, {0, 1}) ||
                              any_non_finite(s.x.row<T>(position, s.dim), s.dim, {0, 1}))) {
    return false;
  }
  return Ball<T>::template settle<false>(s, task.reach, {s.y.id(query)}, 0,
                                         {sum, s.x.id(position)});
}

template <class T, int Each>
__global__ void __launch_bounds__(kThreads, 2)
    mark_kernel(const __grid_constant__ RadiusTask task, Marks marks, Strips strips,
                Counting counting) {
  __shared__ Ball<T> balls[kSide<Each>];
  const Search& search = task.search;
  const Strip<T, Each> strip(search, strips);
  const uint32_t top = strip.top, rows = strip.rows, first_row = strip.first_row;
  if (threadIdx.x < rows) {
    balls[threadIdx.x] =
        Ball<T>::template of<false>(search, task.reach, search.y.id(top + threadIdx.x), 0, {});
  }
  if (__syncthreads_or(is_past_limit(counting))) return;

  // Lane i keeps the books of the warp's row i.
  const uint32_t own = first_row + lane(), end = strip.points.end;
  const Span span = strip.span;
  uint32_t found = 0;
  const auto wants_more = [&] { return found < search.k; };
  strip.each_tile(Euclid{}, wants_more, [&](int64_t left, const auto& sums) {
    uint32_t words[Each] = {};
#pragma unroll
    for (int i = 0; i < kOwn<Each>; ++i) {
      const uint32_t row = lesser(first_row + i, rows - 1);
      const Ball<T> ball = balls[row];
#pragma unroll
      for (int j = 0; j < Each; ++j) {
        const uint32_t position = left + j * kWarp + lane();
        const T sum = sums[i][j];
        const bool is_inside =
            sum <= ball.outer &&
            (sum < ball.sure || (position < end && settles(task, top + row, position, sum)));
        const uint32_t word = ballot(is_inside);
        if (lane() == i) words[j] = word;
      }
    }
#pragma unroll
    for (int j = 0; j < Each; ++j) {
      const int64_t first = left + j * kWarp;
      if (span.size() == 0 || first >= span.end || first + kWarp <= span.begin) continue;
      uint32_t word = words[j];
      if (first < span.begin) word &= kAllLanes << (span.begin - first);
      if (first + kWarp > span.end) word &= kAllLanes >> (first + kWarp - span.end);
      if (search.self == Self::kSkipped && (top + own) / kWarp == first / kWarp) {
        word &= ~(1u << (top + own) % kWarp);
      }
      marks.at(top + own, span, first) = word;
      found += __popc(word);
    }
  });
}

// Gives each lane a word of the row, 32 at a time, until `count = take(first position, word,
// count)` reaches `most`. Returns the count, up to that.
template <class Take>
__device__ __forceinline__ uint32_t read_row(const Search& search, const Marks& marks,
                                             uint32_t query, uint32_t most, Take take) {
  const Span span = warp_span_of(search.x, search.y.example_at(query));
  uint32_t count = 0;
  for (int64_t first = span.begin / kWarp * kWarp; first < span.end && span.size() && count < most;
       first += kWarp * kWarp) {
    const int64_t own = first + lane() * kWarp;
    const uint32_t word = own < span.end ? marks.at(query, span, own) : 0;
    count = take(first, word, count);
  }
  return lesser(count, most);
}

__global__ void __launch_bounds__(kThreads)
    count_kernel(const __grid_constant__ Search search, Marks marks, Counting counting) {
  if (is_past_limit(counting)) return;
  uint64_t edges = 0;
  uint32_t widest = 0;
  for (int64_t query = marks.round.begin + global_thread() / kWarp; query < marks.round.end;
       query += gridDim.x * (kThreads / kWarp)) {
    const uint32_t length = read_row(
        search, marks, query, search.k,
        [](int64_t, uint32_t word, uint32_t count) { return count + warp_sum(__popc(word)); });
    if (lane() == 0) counting.lengths[search.y.id(query)] = length;
    edges += length, widest = greater(widest, length);
  }
  add_to_tally(counting, edges, widest);
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    write_kernel(const __grid_constant__ RadiusTask task, Marks marks, RadiusOutput output) {
  const Search& search = task.search;
  const int64_t query = marks.round.begin + global_thread() / kWarp;
  if (query >= marks.round.end) return;
  const Centre centre{search.y.id(query)};
  const Row row = output.row(search, centre.query);
  const uint32_t found =
      read_row(search, marks, query, row.length, [&](int64_t first, uint32_t word, uint32_t count) {
        for_each_lane(ballot(word != 0), [&](int source) {
          const uint32_t bits = from_lane(word, source), rank = count + rank_among(bits);
          if ((bits >> lane() & 1) && rank < row.length) {
            output.neighbours[row.begin + rank] = search.x.id(first + source * kWarp + lane());
          }
          count += __popc(bits);
        });
        return count;
      });
  __syncwarp();
  for (uint32_t rank = lane(); rank < row.length; rank += kWarp) {
    const int64_t slot = row.begin + rank;
    if (rank >= found) output.neighbours[slot] = -1;
    if (output.centres) output.centres[slot] = centre.query;
    if (!output.distances) continue;
    const T sum = centre.sum_with<T, false>(task.reach, search.dim, 0, output.neighbours[slot]);
    static_cast<T*>(output.distances)[slot] = Centre::distance(output, sum);
  }
}

class WideRadiusSearch : public RadiusSearch {
 public:
  WideRadiusSearch(const Search& search, const Reach& reach, uint64_t pairs, uint32_t largest,
                   Stream stream)
      : RadiusSearch(search, reach),
        stream_(static_cast<cudaStream_t>(stream)),
        largest_(largest),
        tile_size_(tile_size(search, pairs)) {
    marks_.pitch = largest / kWarp + 2;
    most_queries_ = lesser<size_t>(search.y.size, greater<size_t>(kMostWords / marks_.pitch, 1));
    scratch_bytes_ = lay_out(nullptr);
  }

  size_t scratch_bytes() const override { return scratch_bytes_; }
  void prepare(void* scratch) override { lay_out(scratch); }

  Tally count(uint64_t most_edges, void* mailbox) override {
    return layout_.count(search_.k, most_edges, mailbox, stream_, [&](const Counting& counting) {
      each_round(counting, [&](int64_t blocks) {
        // More would queue up for the tally.
        launch(count_kernel, lesser<int64_t>(blocks, 1024), kThreads, stream_, search_, marks_,
               counting);
      });
    });
  }

  void write(RadiusOutput output, std::optional<uint32_t> table) override {
    output.row_ptr = table ? nullptr : layout_.row_ptr;
    search_.k = table.value_or(search_.k);
    each_round({}, [&](int64_t blocks) {
      launch(search_.is_double ? write_kernel<double> : write_kernel<float>, blocks, kThreads,
             stream_, RadiusTask{search_, {}, reach_}, marks_, output);
    });
  }

 private:
  static constexpr size_t kMostWords = 1 << 27;

  size_t lay_out(void* scratch) {
    Arena arena(scratch);
    layout_ = RowLayout(reach_.rows, arena);
    marks_.words = arena.take<uint32_t>(size_t{most_queries_} * marks_.pitch);
    return arena.used();
  }

  // Marks each round, unless its bits are at hand, and calls `read(blocks)` with a warp a query.
  template <class Read>
  void each_round(const Counting& counting, Read read) {
    for (int64_t first = 0; first < search_.y.size; first += most_queries_) {
      const Span round{uint32_t(first),
                       uint32_t(lesser<int64_t>(first + most_queries_, search_.y.size))};
      const bool is_at_hand =
          marks_.round.size() == search_.y.size && marked_with_ == reach_.farthest;
      marks_.round = round, marked_with_ = reach_.farthest;
      if (!is_at_hand) {
        const Strips strips(search_, round, largest_, tile_size_);
        with_tile_size(search_, tile_size_, [&](auto scalar, auto each) {
          launch(mark_kernel<decltype(scalar), each>, strips.blocks, kThreads, stream_,
                 RadiusTask{search_, {}, reach_}, marks_, strips, counting);
        });
      }
      read(ceil_div(round.size(), kThreads / kWarp));
    }
  }

  const cudaStream_t stream_;
  const uint32_t largest_;
  const int tile_size_;
  uint32_t most_queries_;
  size_t scratch_bytes_;
  RowLayout layout_;
  Marks marks_{};
  const void* marked_with_ = nullptr;
};

}  // namespace

std::unique_ptr<RadiusSearch> wide_radius_search(const Search& search, const Reach& reach,
                                                 uint64_t pairs, uint32_t largest, Stream stream) {
  return std::make_unique<WideRadiusSearch>(search, reach, pairs, largest, stream);
}

}  // namespace pyg_knn
