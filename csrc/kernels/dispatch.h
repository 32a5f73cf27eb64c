// Dispatch: reads each token once and stores it once per destination rank, at its final row.
// Where a rank has several experts for a token, that rank makes the other copies.
#pragma once

#include "kernels/plan.h"
#include "kernels/signals.h"
#include "kernels/work.h"

namespace ep {

template <int kRanks, int kRowBytes>
struct DispatchKernel {
  using Params = Launch<DispatchArgs>;

  EP_DEVICE static void run(const Team& team, const Params& launch) {
    const Context context = launch.context.specialized<kRanks, kRowBytes>();
    const DispatchArgs& args = launch.args;
    if (args.plan->verdict != Verdict::kGo) {  // the same on all ranks
      if (is_reporter(team)) report(team, context, args, args.plan->verdict);
      return;
    }
    if (team.warp() == 0) {
      begin_transfer(team, context, args, Phase::kDispatchStart, own_status(args));
    }
    if (args.fresh_plan) finish_plan(team, context, args);
    team.sync_grid();
    const Verdict verdict = context.state->verdict;
    if (is_reporter(team)) report(team, context, args, verdict);
    if (verdict != Verdict::kGo) return;
    send_tokens(team, context, args);
    if (args.align > 1) zero_padding(team, context, args);
    end_transfer(team, context, Phase::kDispatchEnd);
    team.sync_grid();
    if (context.state->verdict != Verdict::kGo) return;
    unpack_notes(team, context, args);
    if (args.layout == Layout::kExpert || args.rows.address == kNoAddress) {
      spread_arrivals(team, context, args);
    }
  }

 private:
  // Stores do not wait, so a few warps fill the memory system, and more only scatter its traffic.
  static constexpr int kRowWarps = ceil_div(platform::kBlockWarps * 3, 8);

  EP_DEVICE static Verdict own_status(const DispatchArgs& args) {
    const Plan& plan = *args.plan;
    const bool fits = plan.rows >= args.min_rows && plan.rows <= args.max_rows &&
                      plan.arrivals <= args.max_arrivals;
    return args.status == Verdict::kGo && !fits ? Verdict::kResize : args.status;
  }

  EP_DEVICE static void report(const Team& team, const Context& context, const DispatchArgs& args,
                               Verdict verdict) {
    Mailbox& mailbox = *context.mailbox;
    if (team.lane() == 0) mailbox.plan = *args.plan;
    const int experts = verdict == Verdict::kGo ? context.experts_on(context.rank) : 0;
    for (int expert = team.lane(); expert < experts; expert += kLanes) {
      mailbox.counts()[expert] = args.counts[expert];
    }
    report_verdict(team, context, verdict);
  }

  // Null when the slot needs no store from the sender.
  EP_DEVICE static char* destination(const Context& context, const Slot& slot, const Piece& piece) {
    if (slot.row < 0 || (slot.arrival < 0 && slot.rank != context.rank)) return nullptr;
    const Peer& peer = context.state->peers[slot.rank];
    return peer.rows != nullptr ? piece.in(context, peer.rows, slot.row)
                                : piece.in(context, peer.staging, slot.arrival);
  }

  EP_DEVICE static void send_tokens(const Team& team, const Context& context,
                                    const DispatchArgs& args) {
    int crossings = 0;
    for_each_piece<kRowWarps>(
        team, context, context.state->taken.crossing, args.tokens, [&](Piece piece) {
          const int token = piece.index;
          const Slot* const slots = args.plan->slots() + token * context.top_k;
          RowList destinations = start_list(team, context);
          for (int first = 0; first < context.top_k; first += kLanes) {
            const int k = first + team.lane();
            char* const row = k < context.top_k ? destination(context, slots[k], piece) : nullptr;
            crossings += piece.is_first() && row != nullptr && slots[k].rank != context.rank;
            append(team, destinations, row);
          }
          if (destinations.size == 0) return;
          if (piece.is_first()) send_notes(team, context, args, token);

          platform::copy_row<kRowBytes>(team, args.x + token * args.x_stride + piece.offset,
                                        destinations.rows, destinations.size, piece.bytes);
        });
    add_traffic(team, context.state->traffic.dispatched, crossings);
  }

  EP_DEVICE static void send_notes(const Team& team, const Context& context,
                                   const DispatchArgs& args, int token) {
    const Slot* const slots = args.plan->slots() + token * context.top_k;
    const int width = notes_per_arrival(context.top_k);
    for (int index = team.lane(); index < context.top_k * width; index += kLanes) {
      const Slot carrier = slots[index / width];
      if (carrier.arrival < 0) continue;
      const int k = index % width;
      Note note{k == context.top_k ? token : -1, 0.0f};
      if (k < context.top_k && slots[k].rank == carrier.rank) {
        note.value = args.layout == Layout::kExpert ? slots[k].row : slots[k].expert;
        if (args.weighted) note.weight = args.weights[token * context.top_k + k];
      }
      auto* const notes = reinterpret_cast<Note*>(context.state->peers[carrier.rank].notes);
      notes[int64_t{carrier.arrival} * width + k] = note;
    }
  }

  EP_DEVICE static void zero_padding(const Team& team, const Context& context,
                                     const DispatchArgs& args) {
    const int experts = context.experts_on(context.rank);
    for (int index = team.warp(); index < experts * args.align; index += team.warps()) {
      const int expert = index / args.align;
      const int row = args.offsets[expert] + args.counts[expert] + index % args.align;
      if (row >= args.offsets[expert + 1]) continue;
      platform::zero_row(team, context.row(args.rows.pointer, row), context.row_bytes);
      if (args.weighted && team.lane() == 0) args.received_weights[row] = 0.0f;
    }
  }

  EP_DEVICE static void unpack_notes(const Team& team, const Context& context,
                                     const DispatchArgs& args) {
    const auto* const notes = reinterpret_cast<const Note*>(args.notes.pointer);
    const uint32_t count = uint32_t(args.plan->arrivals) * notes_per_arrival(context.top_k);
    const uint32_t step = team.threads();
    constexpr int kBatch = 8;  // loads in flight
    for (uint32_t first = team.thread(); first < count; first += kBatch * step) {
      Note batch[kBatch];
      EP_UNROLL
      for (int i = 0; i < kBatch; ++i) batch[i] = notes[smaller(first + i * step, count - 1)];
      EP_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        if (first + i * step < count) unpack_note(context, args, first + i * step, batch[i]);
      }
    }
  }

  EP_DEVICE static void unpack_note(const Context& context, const DispatchArgs& args,
                                    uint32_t index, Note note) {
    const uint32_t arrival = index / notes_per_arrival(context.top_k);
    const int k = index - arrival * notes_per_arrival(context.top_k);
    if (k <= context.top_k) args.arrivals[arrival * (context.top_k + 1) + k] = note.value;
    if (k >= context.top_k) return;
    if (args.layout == Layout::kRank) {
      args.received_ids[arrival * context.top_k + k] = note.value;
      if (args.weighted) args.received_weights[arrival * context.top_k + k] = note.weight;
    } else if (args.weighted && note.value >= 0) {
      args.received_weights[note.value] = note.weight;
    }
  }

  // Copies each token from where its sender put it to the rest of its rows.
  EP_DEVICE static void spread_arrivals(const Team& team, const Context& context,
                                        const DispatchArgs& args) {
    const Plan plan = *args.plan;
    const bool staged = args.rows.address == kNoAddress;
    const int foreign = plan.arrivals - plan.own_arrivals;
    for_each_piece(team, context, context.state->taken.spreading, foreign, [&](Piece piece) {
      const int arrival =
          piece.index + (piece.index < plan.first_own_arrival ? 0 : plan.own_arrivals);
      RowList rows = start_list(team, context);
      if (args.layout == Layout::kRank) {
        append(team, rows,
               team.lane() == 0 ? piece.in(context, args.rows.pointer, arrival) : nullptr);
      } else {
        const Note* const notes = reinterpret_cast<Note*>(args.notes.pointer) +
                                  int64_t{arrival} * notes_per_arrival(context.top_k);
        for (int first = 0; first < context.top_k; first += kLanes) {
          const int k = first + team.lane();
          const int row = k < context.top_k ? notes[k].value : -1;
          append(team, rows, row >= 0 ? piece.in(context, args.rows.pointer, row) : nullptr);
        }
      }
      const char* const source =
          staged ? piece.in(context, args.staging.pointer, arrival) : rows.rows[--rows.size];
      if (rows.size == 0) return;
      platform::copy_row<kRowBytes>(team, source, rows.rows, rows.size, piece.bytes);
    });
  }
};

}  // namespace ep
