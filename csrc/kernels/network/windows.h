// The windows of a crowded call across nodes. A dispatch's senders store each token of a window at
// its place in the receiver's scratch, with its notes, and the receiver takes it from there.
#pragma once

#include "kernels/network/combine.h"
#include "kernels/network/dispatch.h"
#include "kernels/windows.h"

namespace ep {

template <class T, bool kExact>
struct NetworkWindow {
  static constexpr int kNodes = 0;

  EP_DEVICE static void run(const Team& team, const Context& window,
                            const Launch<CombineArgs>& launch, const Rounds& rounds) {
    const CombineArgs& args = launch.args;
    Duties(team, window, Phase::kCombineEnd)
        .run(window.count_due(args.tokens), CombineDuties<T, kExact>{team, window, args, rounds});
  }
};

// An origin's token is its place in this rank's scratch. An empty place has no arrival.
struct WindowArrivals {
  const Context& context;
  const DispatchArgs& args;

  EP_DEVICE int places() const { return context.ranks * context.window_tokens; }
  EP_DEVICE Note* notes(int place) const {
    return notes_of<true>(context, args, args.scratch.notes.pointer, place);
  }
  EP_DEVICE int32_t& arrival_at(int place) const { return notes(place)[context.top_k].value; }

  EP_DEVICE Origin origin(int place) const {
    const int arrival = arrival_at(place);
    return {arrival < args.plan->arrivals ? arrival : -1, context.rank, place};
  }

  EP_DEVICE int field(const Origin& origin, int k) const {
    if (origin.arrival < 0) return -1;
    Note note = notes(origin.token)[k];
    // The gateway has checked it against the buffer, which can be longer than the result.
    if (!args.by_rank() && note.value >= args.plan->rows) note.value = -1;
    if (!args.along_route) store_slot(context, args, origin.arrival, k, note);
    return note.value;
  }

  EP_DEVICE void record(const Origin& origin) const {
    if (args.along_route) return;
    int32_t* const fields = context.fields(args, origin.arrival);
    fields[context.top_k] = context.first_token + origin.token % context.window_tokens;
    fields[context.top_k + 1] = origin.token / context.window_tokens;
  }
};

// A job is a place.
template <Payload kPayload, class T>
struct WindowFetch : Fetch<WindowArrivals, kPayload, 0, T> {
  using Rows = Fetch<WindowArrivals, kPayload, 0, T>;
  using Found = typename Rows::Found;

  EP_DEVICE Found find(int place) const {
    const char* const row = this->context.row(this->args.scratch.staging.pointer, place);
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
        job, scales_of(this->context, args, args.scratch.notes.pointer, job.summary.index));
  }
};

template <class T>
struct DispatchWindowsKernel {
  using Params = Launch<DispatchArgs>;
  static constexpr bool kSyncsGrid = true;

  const Context& context;
  const DispatchArgs& args;
  const int round_size;

  EP_DEVICE static void run(const Team& team, const Params& launch) {
    const DispatchArgs& args = launch.args;
    const Context context = NetworkTransfer<0, T>::specialize(launch.context, args);
    if (!run_windows(team, context, args, Phase::kDispatchStart, Phase::kDispatchEnd,
                     DispatchWindowsKernel{context, args, launch.shares.round_size})) {
      void_result(team, context, args);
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

  EP_DEVICE void offer(const Team& team, const Context& window) const {
    const WindowArrivals arrivals{window, args};
    team.sync_grid();  // the last window's notes have been read
    each_in_grid(team, arrivals.places(), [&](int place) { arrivals.arrival_at(place) = -1; });
  }

  EP_DEVICE void transfer(const Team& team, const Context& window) const {
    NetworkTransfer<0, T>{team, window, args}.run();
  }

  EP_DEVICE void receive(const Team& team, const Context& window) const {
    const WindowArrivals arrivals{window, args};
    const Rounds rounds(team, window);
    const auto fetch = [&](const auto& work) {
      rounds.run(window.state->taken.spreading, arrivals.places(), round_size, work);
    };
    if (args.weighs_rows()) {
      fetch(WindowFetch<Payload::kWeighted, T>{{team, window, args, arrivals}});
    } else {
      fetch(WindowFetch<Payload::kPlain, void>{{team, window, args, arrivals}});
    }
  }
};

}  // namespace ep
