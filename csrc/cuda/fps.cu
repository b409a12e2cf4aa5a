// Farthest point sampling on CUDA: a block for each example that fits in one, and rounds for the
// rest.
#include "cuda/fps_rounds.cuh"

namespace pyg_knn {
namespace {

constexpr int kThreads = 256;

template <class T>
__global__ void transpose_kernel(Cloud cloud, int dim, T* columns) {
  const int64_t i = global_thread();
  if (i < int64_t{cloud.size} * dim) {
    columns[i] = cloud.row<T>(i % cloud.size, dim)[i / cloud.size];
  }
}

template <class T, int D>
class Sampler {
 public:
  Sampler(const Sampling& sampling, uint32_t largest, std::optional<bool> tree, Arena& arena)
      : sampling_(sampling) {
    const Cloud& cloud = sampling.cloud;
    rounds_.given = {cloud, sampling.dim};
    rounds_.window = tree.value_or(false) ? kWarp : kMostWhole;
    if (D == 0) columns_ = arena.take<T>(size_t{cloud.size} * sampling.dim);
    if (largest <= rounds_.window) return;
    if (D > 0) tree_scratch_ = arena.take<char>(tree_scratch_bytes(search()));
    rounds_.window_count = ceil_div(cloud.size, rounds_.window);
    const size_t leaves = ceil_div(cloud.size, kWarp);
    const size_t shares = greater<size_t>(size_t{rounds_.window_count} * kOwnShares, kSpareShares);
    rounds_.places = arena.take<uint32_t>(cloud.size);
    rounds_.keys = arena.take<Key<T>>(cloud.size);
    rounds_.leaf_keys = arena.take<Key<T>>(leaves);
    rounds_.log = arena.take<Key<T>>(cloud.size);
    rounds_.ranges = arena.take<Range<T>>(leaves);
    rounds_.nominees = arena.take<Nominee<T, D>>(shares * kWarp);
    rounds_.elected = arena.take<Nominee<T, D>>(shares * kWarp);
    rounds_.seats = arena.take<Seat<T>>(rounds_.window_count);
    rounds_.owners = arena.take<uint32_t>(rounds_.window_count);
  }

  void run(const Picks& picks, int* mailbox, Stream stream) {
    const Cloud& cloud = sampling_.cloud;
    if constexpr (D == 0) {
      launch(transpose_kernel<T>, ceil_div(int64_t{cloud.size} * sampling_.dim, kThreads), kThreads,
             stream, cloud, sampling_.dim, columns_);
      rounds_.given.columns = columns_;
    }
    const auto pick_whole = [&](auto kernel, uint32_t most) {
      launch(kernel, picks.examples, round_up(ceil_div(most, kHeld<T, D>), kWarp), stream,
             sampling_, rounds_.given, picks, most);
    };
    if constexpr (D == 3 && sizeof(T) == 4) {
      // The largest block is slower at each pick, but rounds cost more still, unless the picks are
      // many and the examples few.
      constexpr int kFullBlock = 1024, kFewPicks = 1024, kManyExamples = 48;
      if (picks.largest > kMostWhole && picks.largest <= kFullBlock * kHeld<T, D> &&
          rounds_.window == kMostWhole &&
          (picks.widest <= kFewPicks || cloud.size >= kManyExamples * picks.largest)) {
        return pick_whole(pick_whole_kernel<T, D, kFullBlock>, picks.largest);
      }
    }
    pick_whole(pick_whole_kernel<T, D, kMostPickThreads<T, D>>,
               lesser(picks.largest, rounds_.window));
    if (picks.largest > rounds_.window) run_rounds(picks, mailbox, stream);
  }

 private:
  static constexpr uint32_t kMostWhole = kHeld<T, D> * kMostPickThreads<T, D>;
  // A seat may always have the first, and all seats together the second.
  static constexpr uint32_t kOwnShares = D > 0 ? 32 : 8, kSpareShares = D > 0 ? 512 : 32;

  // More shares take fewer rounds, but an election grows with their square.
  static uint32_t shares_for(uint32_t seats, uint32_t largest) {
    const uint32_t points_of_share = seats * kOwnShares <= kSpareShares ? 256 : 1024;
    const uint32_t most =
        lesser(greater(kSpareShares / seats, +kOwnShares), largest / points_of_share);
    uint32_t shares = kLeastShares;
    while (2 * shares <= lesser<uint32_t>(most, kMostShares)) shares *= 2;
    return shares;
  }

  Search search() const {
    return {sampling_.cloud, sampling_.cloud, sampling_.dim, sampling_.is_double, false, true};
  }

  void run_rounds(const Picks& picks, int* unfinished, Stream stream) {
    rounds_.ordered = rounds_.given;
    if constexpr (D > 0) {
      Search ordered = search();
      rounds_.leaves = build_tree(ordered, tree_scratch_, stream).boxes;
      rounds_.ordered.cloud = ordered.x;
    }
    rounds_.seat_count = lesser(picks.examples, rounds_.window_count);
    rounds_.shares = shares_for(rounds_.seat_count, picks.largest);
    launch(open_seats_kernel<T, D>, ceil_div(rounds_.window_count, kThreads), kThreads, stream,
           sampling_, picks, rounds_);
    const auto start = [&](Start how, auto kernel, int64_t threads, auto... rest) {
      launch_as(how, kernel, ceil_div(threads, kRoundThreads), kRoundThreads, stream, rounds_,
                rest...);
    };
    const int64_t points = sampling_.cloud.size;
    const int64_t nominees = int64_t{rounds_.seat_count} * rounds_.nominees_of_seat();
    // The host cannot know how many rounds it takes, so it asks after each burst of them.
    constexpr int kBurst = 8;
    int64_t burst = 3 * bit_width(picks.widest) + picks.widest / rounds_.nominees_of_seat();
    for (bool first = true; first || *unfinished; burst = kBurst) {
      for (*unfinished = 0; burst > 0; --burst, first = false) {
        start(Start::kEarly, update_kernel<T, D>, points, first);
        start(Start::kEarly, nominate_kernel<T, D>, nominees);
        start(Start::kEarly, elect_kernel<T, D>, nominees * kWarp,
              burst == 1 ? on_device(unfinished) : nullptr);
      }
      wait_for(stream);
    }
    start(Start::kPlain, order_kernel<T, D>, points);
  }

  const Sampling& sampling_;
  Rounds<T, D> rounds_{};
  T* columns_;
  void* tree_scratch_;
};

}  // namespace

size_t fps_scratch_bytes(const Sampling& sampling, uint32_t largest, std::optional<bool> tree) {
  Arena arena(nullptr);
  with_space(sampling.is_double, sampling.dim, true, [&](auto scalar, auto width) {
    Sampler<decltype(scalar), width()>(sampling, largest, tree, arena);
  });
  return arena.used();
}

void fps(const Sampling& sampling, const Picks& picks, std::optional<bool> tree, void* scratch,
         void* mailbox, Stream stream) {
  Arena arena(scratch);
  with_space(sampling.is_double, sampling.dim, true, [&](auto scalar, auto width) {
    Sampler<decltype(scalar), width()>(sampling, picks.largest, tree, arena)
        .run(picks, static_cast<int*>(mailbox), stream);
  });
}

}  // namespace pyg_knn
