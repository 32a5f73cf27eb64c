// A kernel's view of the nodes, and of its links to the other ones. Within one node the questions
// here have constant answers, and cost nothing.
#pragma once

#include "kernels/masks.h"
#include "kernels/network/state.h"

namespace ep {

// Whether this rank can reach that one's memory.
EP_DEVICE bool is_near(const Context& context, int rank) {
  return !context.spans_nodes || context.network->node_of[rank] == context.network->node;
}

EP_DEVICE int count_neighbours(const Context& context) {
  return context.spans_nodes ? context.network->neighbours : context.ranks;
}

EP_DEVICE int neighbour(const Context& context, int index) {
  return context.spans_nodes ? context.network->neighbour[index] : index;
}

// One warp. This rank is among them, and those that it avoids are not.
template <class Step>
EP_DEVICE void each_neighbour(const Team& team, const Context& context, Step step) {
  each_lane(team, count_neighbours(context), [&](int index) {
    if (!is_avoided(context, neighbour(context, index))) step(neighbour(context, index));
  });
}

// Brings the tables into L1, which every acquire empties. For `threads` threads.
EP_DEVICE void prefetch_network(const Context& context, int thread, int threads) {
  constexpr int kSectorBytes = 32;
  const int bytes = offsetof(Network, links) + 2 * context.nodes * sizeof(LinkState);
  each(thread * kSectorBytes, kLanes > 1 ? bytes : 0, threads * kSectorBytes,
       [&](int at) { platform::touch(reinterpret_cast<const char*>(context.network) + at); });
}

EP_DEVICE void prefetch_network(const Team& team, const Context& context) {
  prefetch_network(context, team.thread_in_block(), team.block_threads());
}

// The links below `outward()` lead to this rank's gateways, and the others to its sources.
class Links {
 public:
  EP_DEVICE Links(const Team& team, const Context& context)
      : team_(team), context_(context), network_(*context.network) {}

  EP_DEVICE int outward() const { return context_.nodes - 1; }
  EP_DEVICE int all() const { return network_.staging_buffers.links; }

  EP_DEVICE char* buffer(int link, uint64_t round) const {
    return network_.staging_buffers.buffer(link, network_.staging_buffer_of(round));
  }

  EP_DEVICE LinkState& state(int link) const { return network_.links[link]; }

  // Whether this rank's tokens go with its header. A chunk's never do, which spares its kernels the
  // code.
  EP_DEVICE bool is_inline(uint64_t epoch) const {
    return !context_.in_chunk && network_.inline_epoch == epoch;
  }
  // What has come with that peer's last header.
  EP_DEVICE Cargo cargo(int link) const {
    return context_.in_chunk ? Cargo::kNone : state(link).cargo;
  }

  // At a gateway the round's packet, and at its source the answer.
  EP_DEVICE bool has_landed(int link, uint64_t round) const {
    return landings(link, round) >= network_.trip_of(round);
  }
  EP_DEVICE bool is_free_for(int outward_link, uint64_t round) const {
    return round == network_.free_round ||
           landings(outward_link, round) + 1 >= network_.trip_of(round) ||
           leads_to_masked(outward_link);
  }
  // With masks, each rank is a node of its own.
  EP_DEVICE bool leads_to_masked(int link) const {
    return context_.masks && is_masked(await_mask(context_, network_.peer[link]));
  }

  // One thread, after all that have used the buffer.
  EP_DEVICE void post(int link, uint64_t round, int64_t begin, int64_t end) const {
    if (leads_to_masked(link)) return;
    Posting& posting = network_.staging_buffers.posting(link, network_.staging_buffer_of(round));
    posting.offset = uint32_t(begin);
    posting.bytes = uint32_t(end - begin);
    platform::store_release(posting.trips, network_.trip_of(round));
  }

  // One warp, after its postings.
  EP_DEVICE void wake_proxy() const {
    team_.sync_warp();
    platform::ring(network_.doorbell);
  }

  // One warp, once the sources' inline packets with such a cargo are no longer needed.
  template <class Condition>
  EP_DEVICE void return_inline(Condition has_cargo) const {
    each(outward() + team_.lane(), all(), kLanes, [&](int link) {
      if (!has_cargo(cargo(link))) return;
      post(link, state(link).served_end - 1, 0, 0);
      state(link).served = state(link).served_end;
    });
    wake_proxy();
  }

  // One warp, while it has time to spare. Loads of one flag in host memory take turns, so each
  // block that looked for itself would hold up the next call by a microsecond.
  EP_DEVICE void look_ahead_to(uint64_t round) const {
    const bool is_free = on_all_outward([&](int link) { return is_free_for(link, round); });
    team_.sync_warp();
    if (is_free && team_.lane() == 0) network_.free_round = round;
  }

  // The link on which that rank is this one's gateway, or -1.
  EP_DEVICE int link_to_gateway(int rank) const {
    const int node = network_.node_of[rank];
    const int link = network_.link_to(node);
    return node != network_.node && network_.peer[link] == rank ? link : -1;
  }

  // One warp.
  template <class Condition>
  EP_DEVICE bool on_all_outward(Condition condition) const {
    return find_first(team_, outward(), [&](int link) { return !condition(link); }) == outward();
  }

 private:
  EP_DEVICE uint64_t landings(int link, uint64_t round) const {
    return platform::load_acquire(
        network_.staging_buffers.landings(link, network_.staging_buffer_of(round)));
  }

  const Team& team_;
  const Context& context_;
  Network& network_;
};

// 16 bytes, the widest load.
struct alignas(16) FourWords {
  int32_t words[4];
};

// Every load crosses the bus on a GPU, so a thread starts a batch of them before it uses any.
template <class Word, int kBatch>
class BufferLoads {
 public:
  // The words from `first` on, in steps of `threads`.
  EP_DEVICE BufferLoads(const void* from, int words, int first, int threads)
      : from_(static_cast<const Word*>(from)), words_(words), first_(first), threads_(threads) {
    start();
  }

  template <class Use>
  EP_DEVICE void each(Use use) {
    EP_NO_UNROLL
    for (;;) {
      EP_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        if (first_ + i * threads_ < words_) use(first_ + i * threads_, batch_[i]);
      }
      first_ += kBatch * threads_;
      if (first_ >= words_) return;
      start();
    }
  }

 private:
  EP_DEVICE void start() {
    EP_UNROLL
    for (int i = 0; i < kBatch; ++i)
      batch_[i] = first_ + i * threads_ < words_ ? from_[first_ + i * threads_] : Word{};
  }

  const Word* const from_;
  const int words_;
  int first_;
  const int threads_;
  Word batch_[kBatch];
};

}  // namespace ep
