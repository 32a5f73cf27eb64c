// What a receiver does in the planned protocol once its tokens have come: it reads their metadata
// and scales, and copies each token to the rest of its rows.
#pragma once

#include "kernels/results.h"
#include "kernels/send.h"

namespace ep {

template <int kRowBytes, bool kScaled>
struct Unpacker {
  // Whole grid, before the tokens come. Surplus rows between experts must not pass for marked.
  EP_DEVICE static void prepare(const Team& team, const Context& context,
                                const DispatchArgs& args) {
    if (!context.spans_nodes) return;
    // A faulty source may leave rows out, and a transfer would follow whatever their index holds.
    each_in_grid(team, args.index != nullptr ? args.plan->rows : 0,
                 [&](int row) { args.index[row] = 0; });
    if (!args.is_static) return;
    mark_surplus(team, context, args, args.plan->rows);
    if (!kScaled || !args.scales.by_column || args.layout != Layout::kPadded) return;
    each_in_grid(team, args.plan->rows, [&](int row) { *ScaleRow(args, row).first = 0; });
  }

  // Whole grid.
  EP_DEVICE static void run(const Team& team, const Context& context, const DispatchArgs& args) {
    if (!args.along_route) unpack_metadata(team, context, args);
    const bool transposes = kScaled && args.scales.by_column;
    if (transposes) {
      mark_arrivals(team, context, args);
    } else if (kScaled && args.result_scales == kNoAddress) {
      unpack_scales(team, context, args);
    }
    if (!args.overlaps && (!args.delivers_once() || !args.rows.visible()))
      spread_arrivals(team, context, args);
    if (!transposes) return;
    team.sync_grid();
    transpose_scales(team, context, args);
  }

 private:
  static constexpr int kScaleLoads = 5;  // groups in flight

  // A source on another node may have sent fewer tokens than it announced, and left old metadata.
  EP_DEVICE static int bounded(const Context& context, int value, int end) {
    return context.spans_nodes && value >= end ? -1 : value;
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

  EP_DEVICE static void unpack_metadata(const Team& team, const Context& context,
                                        const DispatchArgs& args) {
    char* const metadata = context.self().metadata;
    unpack<8>(
        team, args.plan->arrivals, arrival_fields(context.top_k),
        [&](int arrival, int k) {
          return metadata_of<kScaled>(context, args, metadata, arrival)[k];
        },
        [&](int arrival, int k, MetadataField field) {
          if (k < context.top_k)
            field.value = bounded(context, field.value,
                                  args.by_rank() ? context.local_experts : args.plan->rows);
          store_slot(context, args, arrival, k, field);
        });
  }

  // The table of a new route is still being written, so its metadata serves.
  EP_DEVICE static int row_of(const Context& context, const DispatchArgs& args, char* metadata,
                              int arrival, int k) {
    return row_of_slot(args, arrival, k, [&](int slot) {
      return args.along_route
                 ? context.fields(args, arrival)[slot]
                 : bounded(context,
                           metadata_of<kScaled>(context, args, metadata, arrival)[slot].value,
                           args.plan->rows);
    });
  }

  template <class Step>
  EP_DEVICE static void each_row(const Context& context, const DispatchArgs& args, int arrival,
                                 Step step) {
    each(0, args.delivers_once() ? 1 : context.top_k, 1, [&](int k) {
      const int row = row_of(context, args, context.self().metadata, arrival, k);
      if (row >= 0) step(row);
    });
  }

  EP_DEVICE static ScaleGroup received_scales(const Context& context, const DispatchArgs& args,
                                              int arrival, int group) {
    return ScaleGroup::load(args.scales, scales_of(context, args, context.self().metadata, arrival),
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
      const int arrival = bounded(context, int(*place.first - 1), args.plan->arrivals);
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
    char* const metadata = context.self().metadata;
    const auto spread = [&](Piece piece) {
      const int arrival = piece.index + (piece.index < first_own ? 0 : own);
      RowList rows(team, context, [&](int k) {
        const int row = row_of(context, args, metadata, arrival, k);
        return row >= 0 ? context.row(args.rows.pointer, row) : nullptr;
      });
      if (context.spans_nodes && rows.size == 0) return;
      const char* const source = args.rows.visible() ? rows.rows[--rows.size]
                                                     : context.row(context.self().staging, arrival);
      if (rows.size == 0) return;
      platform::copy_row<kRowBytes>(team, source, rows.rows, rows.size, piece.range);
    };
    for_each_piece(team, context, context.state->taken.spreading, foreign,
                   usual_piece_bytes(team, context, foreign), team.block_warps(), spread);
  }
};

}  // namespace ep
