// The planned protocol's transfer: reads each token once and stores it once per destination rank,
// at its final row. Where a rank has several experts for a token, that rank makes the other copies.
#pragma once

#include <type_traits>

#include "kernels/plan.h"
#include "kernels/results.h"
#include "kernels/work.h"

namespace ep {

// `Source` is void for rows that travel as they are. Otherwise they travel as FP8 with scales, and
// it is the type that they may be cast from.
template <int kRanks, int kRowBytes, class Source = void>
struct DispatchKernel {
  using Params = Launch<DispatchArgs>;
  static constexpr bool kSyncsGrid = true;

  EP_DEVICE static void run(const Team& team, const Params& launch) {
    const DispatchArgs& args = launch.args;
    const Context context = kScaled ? launch.context.carrying(args.scales)
                                    : launch.context.specialized<kRanks, kRowBytes>();
    // Along an old route the headers have been swapped, by a kernel of one block.
    if (!args.along_route && !args.has_void_route()) {
      if (team.warp() == 0) offer_buffers(team, context, args);
      if (args.fresh_plan) finish_plan(team, context, launch);
      team.sync_grid();
    }
    const Verdict verdict = verdict_of(context, args);
    if (is_reporter(team, args)) report(team, context, args, verdict);
    if (verdict != Verdict::kGo) return;
    send_tokens(team, context, args);
    zero_padding(team, context, args);
    team.sync_grid();
    if (team.warp() == 0) end_transfer(team, context, Phase::kDispatchEnd, true);
    team.sync_grid();
    if (context.state->verdict != Verdict::kGo) return;
    if (!args.along_route) unpack_notes(team, context, args);
    const bool transposes = kScaled && args.scales.by_column;
    if (transposes) {
      mark_arrivals(team, context, args);
    } else if (kScaled && args.result_scales == kNoAddress) {
      unpack_scales(team, context, args);
    }
    if (!args.by_rank() || !args.rows.visible()) spread_arrivals(team, context, args);
    if (!transposes) return;
    team.sync_grid();
    transpose_scales(team, context, args);
  }

 private:
  static constexpr int kScaleLoads = 5;  // groups in flight
  static constexpr bool kScaled = !std::is_void_v<Source>;
  // Stores do not wait, so a few warps fill the memory system, and more only scatter its traffic.
  static constexpr int kRowWarps = ceil_div(platform::kBlockWarps * 3, 8);
  static constexpr int kCastWarps = ceil_div(platform::kBlockWarps * 9, 16);

  EP_DEVICE static void offer_buffers(const Team& team, const Context& context,
                                      const DispatchArgs& args) {
    prefetch_segments(team, context);
    const Plan& plan = *args.plan;
    const bool fits = plan.rows >= args.min_rows && plan.rows <= args.room.rows &&
                      plan.arrivals <= args.room.arrivals;
    const Meeting meeting(team, context, args, Phase::kDispatchStart);
    if (meeting.is_off()) return;
    meeting.write_headers(args.status == Verdict::kGo && !fits ? Verdict::kResize : args.status,
                          args.refusal);
    meeting.hold();
  }

  EP_DEVICE static void finish_plan(const Team& team, const Context& context,
                                    const Params& launch) {
    const DispatchArgs& args = launch.args;
    const Numbering numbering = Numbering::of_grid(context, launch);
    // Each block's first warp is left out where there are others: one of them is swapping headers.
    const int idle = platform::kBlockWarps > 1 ? team.blocks() : 0;
    if (team.warp() < idle) return;
    each((team.warp() - idle) * kLanes + team.lane(), args.tokens * context.top_k,
         (team.warps() - idle) * kLanes,
         [&](int index) { numbering.finish(context, args, index); });
  }

  EP_DEVICE static void report(const Team& team, const Context& context, const DispatchArgs& args,
                               Verdict verdict) {
    Mailbox& mailbox = *context.mailbox;
    if (!args.along_route) {
      if (team.lane() == 0) mailbox.plan = *args.plan;
      each_lane(team, verdict == Verdict::kGo ? context.local_experts : 0,
                [&](int expert) { mailbox.counts()[expert] = args.counts[expert]; });
    }
    report_verdict(team, context, verdict);
  }

  EP_DEVICE static Note* notes_of(const Context& context, const DispatchArgs& args, char* notes,
                                  int64_t arrival) {
    const int bytes = note_bytes(context.top_k, kScaled ? args.scales.words : 0);
    return reinterpret_cast<Note*>(notes + arrival * bytes);
  }

  // Null when the slot needs no store from the sender.
  EP_DEVICE static char* destination(const Context& context, const Slot& slot) {
    if (slot.row < 0 || (slot.arrival < 0 && slot.rank != context.rank)) return nullptr;
    const Peer& peer = context.state->peers[slot.rank];
    return peer.rows != nullptr ? context.row(peer.rows, slot.row)
                                : context.row(peer.staging, slot.arrival);
  }

  EP_DEVICE static void send_tokens(const Team& team, const Context& context,
                                    const DispatchArgs& args) {
    const bool cast = kScaled && args.scales.cast;
    const int bytes = cast ? context.row_bytes : usual_piece_bytes(team, context, args.tokens);
    const int crew = cast ? kCastWarps : kRowWarps;
    int crossings = 0;
    const auto send = [&](Piece piece) {
      const int token = piece.index;
      const Slot* const slots = args.plan->slots() + token * context.top_k;
      const RowList destinations(team, context, [&](int k) {
        char* const row = destination(context, slots[k]);
        crossings += piece.is_first() && row != nullptr && slots[k].rank != context.rank;
        return row;
      });
      if (destinations.size == 0) return;
      if (piece.is_first() && !args.along_route) send_notes(team, context, args, token);

      const char* const source = args.x + token * args.x_stride;
      if (!cast) {
        platform::copy_row<kRowBytes>(team, source, destinations.rows, destinations.size,
                                      piece.range);
      } else if constexpr (kScaled) {
        const Scales& scales = args.scales;
        platform::cast_row<Source>(team, source, destinations.rows, destinations.size, piece.range,
                                   scales.scaling, scales.sent + int64_t{token} * scales.words);
      }
      if (kScaled && piece.is_first()) send_scales(team, context, args, token);
    };
    for_each_piece(team, context, context.state->taken.crossing, args.tokens, bytes, crew, send);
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
      Note note{k < context.top_k ? -1 : k == context.top_k ? token : context.rank, 0.0f};
      if (k < context.top_k && slots[k].rank == carrier.rank) {
        note.value = args.by_rank() ? slots[k].expert : slots[k].row;
        if (args.weighted) note.weight = args.weights[token * context.top_k + k];
      }
      notes_of(context, args, context.state->peers[carrier.rank].notes, carrier.arrival)[k] = note;
    }
  }

  EP_DEVICE static char* scales_of(const Context& context, const DispatchArgs& args, char* notes,
                                   int arrival) {
    return reinterpret_cast<char*>(notes_of(context, args, notes, arrival) +
                                   notes_per_arrival(context.top_k));
  }

  EP_DEVICE static void send_scales(const Team& team, const Context& context,
                                    const DispatchArgs& args, int token) {
    const Slot* const slots = args.plan->slots() + token * context.top_k;
    // Making the list also waits for the cast's stores.
    const RowList places(team, context, [&](int k) -> char* {
      if (slots[k].arrival < 0) return nullptr;
      const Peer& peer = context.state->peers[slots[k].rank];
      if (peer.scales == kNoAddress) return scales_of(context, args, peer.notes, slots[k].arrival);
      return context.resolve(slots[k].rank, peer.scales) +
             int64_t{slots[k].row} * args.scales.words * sizeof(float);
    });
    const float* const sent = args.scales.sent + int64_t{token} * args.scales.words;
    each_lane(team, args.scales.words, [&](int word) {
      const float scale = sent[word];
      each(0, places.size, 1,
           [&](int i) { reinterpret_cast<float*>(places.rows[i])[word] = scale; });
    });
  }

  // Each thread keeps one of an arrival's `parts`, and has several arrivals' loads in flight.
  template <int kBatch, class Load, class Store>
  EP_DEVICE static void unpack(const Team& team, int arrivals, int parts, Load load, Store store) {
    const int at_once = larger(team.threads() / parts, 1);
    each(team.thread(), at_once * parts, team.threads(), [&](int task) {
      const int part = task % parts;
      each(task / parts, arrivals, kBatch * at_once, [&](int first) {
        decltype(load(0, 0)) batch[kBatch];
        EP_UNROLL
        for (int i = 0; i < kBatch; ++i)
          batch[i] = load(smaller(first + i * at_once, arrivals - 1), part);
        EP_UNROLL
        for (int i = 0; i < kBatch; ++i) {
          if (first + i * at_once < arrivals) store(first + i * at_once, part, batch[i]);
        }
      });
    });
  }

  EP_DEVICE static void unpack_notes(const Team& team, const Context& context,
                                     const DispatchArgs& args) {
    char* const notes = context.self().notes;
    unpack<8>(
        team, args.plan->arrivals, arrival_fields(context.top_k),
        [&](int arrival, int k) { return notes_of(context, args, notes, arrival)[k]; },
        [&](int arrival, int k, Note note) { store_slot(context, args, arrival, k, note); });
  }

  // The table of a new route is still being written, so its notes serve.
  EP_DEVICE static int row_of(const Context& context, const DispatchArgs& args, char* notes,
                              int arrival, int k) {
    return row_of_slot(args, arrival, k, [&](int slot) {
      return args.along_route ? context.fields(args, arrival)[slot]
                              : notes_of(context, args, notes, arrival)[slot].value;
    });
  }

  template <class Step>
  EP_DEVICE static void each_row(const Context& context, const DispatchArgs& args, int arrival,
                                 Step step) {
    each(0, args.by_rank() ? 1 : context.top_k, 1, [&](int k) {
      const int row = row_of(context, args, context.self().notes, arrival, k);
      if (row >= 0) step(row);
    });
  }

  EP_DEVICE static ScaleGroup received_scales(const Context& context, const DispatchArgs& args,
                                              int arrival, int group) {
    return ScaleGroup::load(args.scales, scales_of(context, args, context.self().notes, arrival),
                            group);
  }

  EP_DEVICE static void unpack_scales(const Team& team, const Context& context,
                                      const DispatchArgs& args) {
    unpack<kScaleLoads>(
        team, args.plan->arrivals, ScaleGroup::per_row(args.scales),
        [&](int arrival, int group) { return received_scales(context, args, arrival, group); },
        [&](int arrival, int group, const ScaleGroup& scales) {
          each_row(context, args, arrival, [&](int row) { scales.store(args, row, group); });
        });
  }

  // Columns are slow to write unless neighbouring threads have neighbouring rows. So each row's
  // first word is made to name its arrival, from 1; padding has 0 there.
  EP_DEVICE static void mark_arrivals(const Team& team, const Context& context,
                                      const DispatchArgs& args) {
    each_in_grid(team, args.plan->arrivals, [&](int arrival) {
      each_row(context, args, arrival, [&](int row) { *ScaleRow(args, row).first = arrival + 1; });
    });
  }

  EP_DEVICE static void transpose_scales(const Team& team, const Context& context,
                                         const DispatchArgs& args) {
    each_in_grid(team, args.plan->rows, [&](int row) {
      const ScaleRow place(args, row);
      const int arrival = int(*place.first) - 1;
      const int groups = arrival >= 0 ? ScaleGroup::per_row(args.scales) : 0;
      each(0, groups, kScaleLoads, [&](int first) {
        ScaleGroup batch[kScaleLoads];
        EP_UNROLL
        for (int i = 0; i < kScaleLoads; ++i)
          batch[i] = received_scales(context, args, arrival, smaller(first + i, groups - 1));
        EP_UNROLL
        for (int i = 0; i < kScaleLoads && first + i < groups; ++i)
          batch[i].store(args.scales, place, first + i);
      });
    });
  }

  // Copies each token from where its sender put it to the rest of its rows.
  EP_DEVICE static void spread_arrivals(const Team& team, const Context& context,
                                        const DispatchArgs& args) {
    const int first_own = args.plan->first_own_arrival;
    const int own = args.plan->own_arrivals;
    const int foreign = args.plan->arrivals - own;
    char* const notes = context.self().notes;
    const auto spread = [&](Piece piece) {
      const int arrival = piece.index + (piece.index < first_own ? 0 : own);
      RowList rows(team, context, [&](int k) {
        const int row = row_of(context, args, notes, arrival, k);
        return row >= 0 ? context.row(args.rows.pointer, row) : nullptr;
      });
      const char* const source = args.rows.visible() ? rows.rows[--rows.size]
                                                     : context.row(context.self().staging, arrival);
      if (rows.size == 0) return;
      platform::copy_row<kRowBytes>(team, source, rows.rows, rows.size, piece.range);
    };
    for_each_piece(team, context, context.state->taken.spreading, foreign,
                   usual_piece_bytes(team, context, foreign), platform::kBlockWarps, spread);
  }
};

}  // namespace ep
