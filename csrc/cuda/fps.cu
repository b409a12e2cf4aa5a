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
    columns[i] = poison_infinity(cloud.row<T>(i % cloud.size, dim)[i / cloud.size]);
  }
}

template <class T, int D>
class Sampler {
 public:
  Sampler(const Sampling& sampling, uint32_t largest, std::optional<bool> tree, Arena& arena)
      : sampling_(sampling) {
    const Cloud& cloud = sampling.cloud;
    rounds_.given = {cloud, sampling.dim};
    rounds_.window = tree.value_or(false) ? kWarp : kHeld<T, D> * kMostPickThreads<T, D>;
    if (D == 0) columns_ = arena.take<T>(size_t{cloud.size} * sampling.dim);
    if (largest <= rounds_.window) return;
    if (D > 0) tree_scratch_ = arena.take<char>(tree_scratch_bytes(search()));
    rounds_.slot_count = ceil_div(cloud.size, rounds_.window);
    rounds_.keys = arena.take<Key<T>>(cloud.size);
    rounds_.leaf_keys = arena.take<Key<T>>(ceil_div(cloud.size, kWarp));
    rounds_.nominees = arena.take<Key<T>>(size_t{rounds_.slot_count} * kShares<D> * kWarp);
    rounds_.slots = arena.take<Slot>(rounds_.slot_count);
  }

  void run(const Picks& picks, int* mailbox, Stream stream) {
    const Cloud& cloud = sampling_.cloud;
    if constexpr (D == 0) {
      launch(transpose_kernel<T>, ceil_div(int64_t{cloud.size} * sampling_.dim, kThreads), kThreads,
             stream, cloud, sampling_.dim, columns_);
      rounds_.given.cloud.points = columns_;
    }
    const uint32_t most = lesser(picks.largest, rounds_.window);
    launch(pick_whole_kernel<T, D>, picks.examples, round_up(ceil_div(most, kHeld<T, D>), kWarp),
           stream, sampling_, rounds_.given, picks, most);
    if (picks.largest > most) run_rounds(picks, mailbox, stream);
  }

 private:
  Search search() const {
    return {sampling_.cloud, sampling_.cloud, sampling_.dim, sampling_.is_double, false, true};
  }

  void run_rounds(const Picks& picks, int* unfinished, Stream stream) {
    // The host cannot know how many rounds it takes, so it asks after each burst of them.
    constexpr int kBurst = 12;
    rounds_.ordered = rounds_.given;
    if constexpr (D > 0) {
      Search ordered = search();
      rounds_.leaves = build_tree(ordered, tree_scratch_, stream).boxes;
      rounds_.ordered.cloud = ordered.x;
    }
    const int64_t slots = rounds_.slot_count;
    launch(open_slots_kernel<T>, ceil_div(slots, kThreads), kThreads, stream, sampling_, picks,
           rounds_);
    int64_t burst = kBurst + picks.widest / (kShares<D> * kWarp);
    for (bool first = true; first || *unfinished; burst = kBurst) {
      for (*unfinished = 0; burst > 0; --burst, first = false) {
        launch(update_kernel<T, D>, ceil_div(sampling_.cloud.size, kThreads), kThreads, stream,
               rounds_, first);
        launch(nominate_kernel<T, D>, slots * kShares<D> / kSharesPerBlock, kSharesPerBlock * kWarp,
               stream, rounds_);
        launch(pick_nominees_kernel<T, D>, slots, kNomineeThreads<T, D>, stream, rounds_,
               burst == 1 ? on_device(unfinished) : nullptr);
      }
      wait_for(stream);
    }
  }

  const Sampling& sampling_;
  Rounds<T> rounds_{};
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
