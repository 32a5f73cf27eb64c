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

  // Of this rank's round, and of a source's. A chunk's never is, which spares its kernels the code.
  EP_DEVICE bool is_inline(uint64_t round) const {
    return !context_.in_chunk && network_.sent_inline == round + 1;
  }
  EP_DEVICE bool is_inline(int link, uint64_t round) const {
    return !context_.in_chunk && network_.served_inline[link] == round + 1;
  }

  // At a gateway the round's packet, and at its source the answer.
  EP_DEVICE bool has_landed(int link, uint64_t round) const {
    return landings(link, round) >= network_.trip_of(round);
  }
  EP_DEVICE bool is_free_for(int outward_link, uint64_t round) const {
    return landings(outward_link, round) + 1 >= network_.trip_of(round) ||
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

  // The link on which that rank is this one's gateway, or -1.
  EP_DEVICE int link_to_gateway(int rank) const {
    const int node = network_.node_of[rank];
    const int link = node - (node > network_.node);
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

// Every load crosses the bus on a GPU, so each of the `threads` has many in flight.
template <class Word, int kBatch, class Use>
EP_DEVICE void read_from_buffer(const void* from, int words, int thread, int threads, Use use) {
  each(thread, words, kBatch * threads, [&](int first) {
    Word batch[kBatch];
    EP_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      batch[i] = static_cast<const Word*>(from)[smaller(first + i * threads, words - 1)];
    }
    EP_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      if (first + i * threads < words) use(first + i * threads, batch[i]);
    }
  });
}

}  // namespace ep
