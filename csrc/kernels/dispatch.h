// The planned protocol's transfer: reads each token once and stores it once per destination rank,
// at its final row. Where a rank has several experts for a token, that rank makes the other copies.
#pragma once

#include <type_traits>

#include "kernels/plan.h"
#include "kernels/results.h"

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
      if (team.warp() == 0) {
        Header header = make_header(context, args, Phase::kDispatchStart);
        if (header.status == Verdict::kGo && !fits(args)) header.status = Verdict::kResize;
        swap_headers(team, context, args, header);
      }
      if (args.fresh_plan) finish_plan(team, context, args);
      team.sync_grid();
    }
    const Verdict verdict = verdict_of(context, args);
    if (is_reporter(team, args)) report(team, context, args, verdict);
    if (verdict != Verdict::kGo) return;
    send_tokens(team, context, args);
    zero_padding(team, context, args);
    team.sync_grid();
    if (team.warp() == 0) {
      signal_done(team, context);
      await_done(team, context, Phase::kDispatchEnd);
    }
    team.sync_grid();
    if (context.state->verdict != Verdict::kGo) return;
    if (!args.along_route) unpack_notes(team, context, args);
    if (kScaled) unpack_scales(team, context, args);
    if (!args.by_rank() || !args.rows.visible()) spread_arrivals(team, context, args);
  }

 private:
  static constexpr bool kScaled = !std::is_void_v<Source>;
  // Stores do not wait, so a few warps fill the memory system, and more only scatter its traffic.
  static constexpr int kRowWarps = ceil_div(platform::kBlockWarps * 3, 8);

  EP_DEVICE static bool fits(const DispatchArgs& args) {
    const Plan& plan = *args.plan;
    return plan.rows >= args.min_rows && plan.rows <= args.room.rows &&
           plan.arrivals <= args.room.arrivals;
  }

  EP_DEVICE static void report(const Team& team, const Context& context, const DispatchArgs& args,
                               Verdict verdict) {
    Mailbox& mailbox = *context.mailbox;
    if (!args.along_route) {
      if (team.lane() == 0) mailbox.plan = *args.plan;
      const int experts = verdict == Verdict::kGo ? context.experts_on(context.rank) : 0;
      for (int expert = team.lane(); expert < experts; expert += kLanes) {
        mailbox.counts()[expert] = args.counts[expert];
      }
    }
    report_verdict(team, context, verdict);
  }

  EP_DEVICE static Note* notes_of(const Context& context, const DispatchArgs& args, char* notes,
                                  int64_t arrival) {
    const int bytes = note_bytes(context.top_k, kScaled ? args.scales.words : 0);
    return reinterpret_cast<Note*>(notes + arrival * bytes);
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
    const bool cast = kScaled && args.scales.cast;
    const int bytes = cast ? context.row_bytes : usual_piece_bytes(team, context, args.tokens);
    const Crew crew{cast ? platform::kBlockWarps : kRowWarps};
    int crossings = 0;
    const auto send = [&](Piece piece) {
      const int token = piece.index;
      const Slot* const slots = args.plan->slots() + token * context.top_k;
      RowList destinations = start_list(team, context);
      over_slots(team, context, [&](int k) {
        char* const row = k >= 0 ? destination(context, slots[k], piece) : nullptr;
        crossings += piece.is_first() && row != nullptr && slots[k].rank != context.rank;
        append(team, destinations, row);
      });
      if (destinations.size == 0) return;
      if (piece.is_first() && !args.along_route) send_notes(team, context, args, token);

      const char* const source = args.x + token * args.x_stride;
      if (!cast) {
        platform::copy_row<kRowBytes>(team, source + piece.offset, destinations.rows,
                                      destinations.size, piece.bytes);
      } else if constexpr (kScaled) {
        platform::cast_row<Source>(team, source, destinations.rows, destinations.size, piece.bytes,
                                   args.scales.scaling,
                                   args.scales.sent + int64_t{token} * args.scales.words);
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
    RowList places = start_list(team, context);  // which also waits for the cast's stores
    over_slots(team, context, [&](int k) {
      const bool carries = k >= 0 && slots[k].arrival >= 0;
      char* const notes = carries ? context.state->peers[slots[k].rank].notes : nullptr;
      append(team, places, carries ? scales_of(context, args, notes, slots[k].arrival) : nullptr);
    });
    const float* const sent = args.scales.sent + int64_t{token} * args.scales.words;
    for (int word = team.lane(); word < args.scales.words; word += kLanes) {
      const float scale = sent[word];
      for (int i = 0; i < places.size; ++i) reinterpret_cast<float*>(places.rows[i])[word] = scale;
    }
  }

  EP_DEVICE static void unpack_notes(const Team& team, const Context& context,
                                     const DispatchArgs& args) {
    char* const notes = context.self().notes;
    const uint32_t width = notes_per_arrival(context.top_k);
    const uint32_t count = args.plan->arrivals * width;
    const uint32_t step = team.threads();
    constexpr int kBatch = 8;  // loads in flight
    for (uint32_t first = team.thread(); first < count; first += kBatch * step) {
      Note batch[kBatch];
      EP_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        const uint32_t index = smaller(first + i * step, count - 1);
        batch[i] = kScaled ? notes_of(context, args, notes, index / width)[index % width]
                           : reinterpret_cast<Note*>(notes)[index];
      }
      EP_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        const uint32_t index = first + i * step;
        if (index < count && int(index % width) < arrival_fields(context.top_k)) {
          store_slot(context, args, index / width, index % width, batch[i]);
        }
      }
    }
  }

  // The table of a new route is still being written, so its notes serve.
  EP_DEVICE static int row_of(const Context& context, const DispatchArgs& args, char* notes,
                              int arrival, int k) {
    return row_of_slot(args, arrival, k, [&](int slot) {
      return args.along_route ? context.fields(args, arrival)[slot]
                              : notes_of(context, args, notes, arrival)[slot].value;
    });
  }

  EP_DEVICE static void unpack_scales(const Team& team, const Context& context,
                                      const DispatchArgs& args) {
    char* const notes = context.self().notes;
    const int groups = ScaleGroup::per_row(args.scales);
    const int arrivals = args.plan->arrivals;
    const int slots = args.by_rank() ? 1 : context.top_k;
    // Neighbouring threads write neighbouring words.
    const int together = args.scales.by_column ? 8 : 1;
    const int64_t count = int64_t{round_up(arrivals, together)} * groups;
    for (int64_t index = team.thread(); index < count; index += team.threads()) {
      const int arrival = int(index / (groups * together)) * together + int(index % together);
      const int group = int(index / together % groups);
      if (arrival >= arrivals) continue;
      const auto scales =
          ScaleGroup::load(args.scales, scales_of(context, args, notes, arrival), group);
      for (int k = 0; k < slots; ++k) {
        const int row = row_of(context, args, notes, arrival, k);
        if (row >= 0) scales.store(args, row, group);
      }
    }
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
      RowList rows = start_list(team, context);
      over_slots(team, context, [&](int k) {
        const int row = row_of(context, args, notes, arrival, k);
        append(team, rows, row >= 0 ? piece.in(context, args.rows.pointer, row) : nullptr);
      });
      const char* const source = args.rows.visible()
                                     ? rows.rows[--rows.size]
                                     : piece.in(context, context.self().staging, arrival);
      if (rows.size == 0) return;
      platform::copy_row<kRowBytes>(team, source, rows.rows, rows.size, piece.bytes);
    };
    for_each_piece(team, context, context.state->taken.spreading, foreign,
                   usual_piece_bytes(team, context, foreign), {}, spread);
  }
};

}  // namespace ep
