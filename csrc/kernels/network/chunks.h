// The chunks of a call that overflows across nodes. A dispatch's senders store each token of a
// chunk at its place in the receiver's scratch, with its metadata, and the receiver takes it from
// there.
#pragma once

#include "kernels/chunks.h"
#include "kernels/network/combine.h"
#include "kernels/network/dispatch.h"

namespace ep {

template <class T, bool kExact>
struct NetworkChunk {
  static constexpr int kNodes = 0;

  EP_DEVICE static void run(const Team& team, const Context& chunk,
                            const Launch<CombineArgs>& launch, const Rounds& rounds) {
    const CombineArgs& args = launch.args;
    Tasks(team, chunk, Phase::kCombineEnd)
        .run(chunk.count_due(args.tokens), CombineTasks<T, kExact>{team, chunk, args, rounds});
  }
};

// An origin's token is its place in this rank's scratch. An empty place has no arrival.
struct ChunkArrivals {
  const Context& context;
  const DispatchArgs& args;

  EP_DEVICE int places() const { return context.ranks * context.chunk_tokens; }
  EP_DEVICE MetadataField* metadata(int place) const {
    return metadata_of<true>(context, args, context.resolve(args.scratch).metadata.pointer, place);
  }
  EP_DEVICE int32_t& arrival_at(int place) const { return metadata(place)[context.top_k].value; }

  EP_DEVICE Origin origin(int place) const {
    const int arrival = arrival_at(place);
    return {arrival < args.plan->arrivals ? arrival : -1, context.rank, place};
  }

  EP_DEVICE int field(const Origin& origin, int k) const {
    if (origin.arrival < 0) return -1;
    MetadataField entry = metadata(origin.token)[k];
    // The gateway has checked it against the buffer, which can be longer than the result.
    if (!args.by_rank() && entry.value >= args.plan->rows) entry.value = -1;
    if (!args.along_route) store_slot(context, args, origin.arrival, k, entry);
    return entry.value;
  }

  EP_DEVICE void record(const Origin& origin) const {
    if (args.along_route) return;
    int32_t* const fields = context.fields(args, origin.arrival);
    fields[context.top_k] = context.first_token + origin.token % context.chunk_tokens;
    fields[context.top_k + 1] = origin.token / context.chunk_tokens;
  }
};

// A job is a place.
template <Payload kPayload, class T>
struct ChunkFetch : Fetch<ChunkArrivals, kPayload, 0, T> {
  using Rows = Fetch<ChunkArrivals, kPayload, 0, T>;
  using Found = typename Rows::Found;

  EP_DEVICE Found find(int place) const {
    const char* const row = this->context.row(this->context.self().staging, place);
    return {{row}, this->arrivals.origin(place)};
  }

  EP_DEVICE bool settle(const Found& found, Job& job) const {
    return found.origin.arrival >= 0 && Rows::settle(found, job);
  }

  EP_DEVICE void move(Job& job, Range range) const {
    Rows::move(job, range);
    const DispatchArgs& args = this->args;
    if (kPayload == Payload::kWeighted || range.begin != 0) return;
    this->spread_scales(
        job, scales_of(this->context, args, this->context.self().metadata, job.summary.index));
  }
};

template <class T>
struct DispatchChunksKernel {
  using Params = Launch<DispatchArgs>;
  static constexpr bool kSyncsGrid = true;

  const Context& context;
  const DispatchArgs& args;
  const int round_size;

  EP_DEVICE static void run(const Team& team, const Params& launch) {
    const DispatchArgs& args = launch.args;
    const Context context = NetworkTransfer<0, T>::specialize(launch.context, args);
    if (!run_chunks(team, context, args, Phase::kDispatchStart, Phase::kDispatchEnd,
                    DispatchChunksKernel{context, args, launch.shares.round_size})) {
      void_result(team.anew(), context, args);
    }
  }

  // A faulty source may send fewer tokens than it announced, so all begin without a slot.
  EP_DEVICE void begin(const Team& team) const {
    mark_surplus(team, context, args, args.along_route ? args.plan->rows : 0);
    const int fields = args.along_route ? 0 : args.plan->arrivals * arrival_fields(context.top_k);
    each_in_grid(team, fields, [&](int index) { args.arrivals[index] = -1; });
    team.sync_grid();
    zero_padding(team, context, args);
  }

  EP_DEVICE void offer(const Team& team, const Context& chunk) const {
    const ChunkArrivals arrivals{chunk, args};
    team.sync_grid();  // the last chunk's metadata has been read
    each_in_grid(team, arrivals.places(), [&](int place) { arrivals.arrival_at(place) = -1; });
  }

  EP_DEVICE void transfer(const Team& team, const Context& chunk) const {
    NetworkTransfer<0, T>{team, chunk, args}.run();
  }

  EP_DEVICE void receive(const Team& team, const Context& chunk) const {
    const ChunkArrivals arrivals{chunk, args};
    const Rounds rounds(team, chunk);
    const auto fetch = [&](const auto& work) {
      rounds.run(chunk.state->taken.spreading, arrivals.places(), round_size, work);
    };
    if (args.weighs_rows()) {
      fetch(ChunkFetch<Payload::kWeighted, T>{{team, chunk, args, arrivals}});
    } else {
      fetch(ChunkFetch<Payload::kPlain, void>{{team, chunk, args, arrivals}});
    }
  }
};

}  // namespace ep
