// Combine's first kernel: readies what the sources will add, and ends with the handshake.
//
// A rank with several rows of a token adds them first. A lone row stays where it lies if peers can
// see it. Within one node a static call stores the other rows on their sources; any other call
// keeps them in its scratch.
#pragma once

#include <type_traits>

#include "kernels/handshake.h"
#include "kernels/results.h"
#include "kernels/rounds.h"

namespace ep {

// As a combine's `T`, it makes the ranks' sums travel as `PackedRow`s.
template <class T>
struct Packed {
  using Element = T;
};
template <class T>
inline constexpr bool kIsPacked = false;
template <class T>
inline constexpr bool kIsPacked<Packed<T>> = true;

// An exact exchange packs the rows that it stages, wherever there is room. Each arrival's first row
// is noted at the end of the metadata, which the staging follows.
EP_DEVICE int32_t& first_staged_row(char* staging, int place) {
  return reinterpret_cast<int32_t*>(staging)[-1 - place];
}

// An arrival's place in this rank's scratch, or -1 if it does not move now.
EP_DEVICE int own_place(const Context& context, const CombineArgs& args, int arrival) {
  if (!context.in_chunk) return arrival;
  const int token = context.fields(args, arrival)[context.top_k];
  const int source = context.fields(args, arrival)[context.top_k + 1];
  const bool is_due = context.is_due(token) && source >= 0 && source < context.ranks;
  return is_due ? context.place(arrival, source, token) : -1;
}

// Whole grid. Puts the weights in the metadata, as [places, K].
EP_DEVICE void stage_values(const Team& team, const Context& context, const CombineArgs& args,
                            const Scratch& scratch) {
  auto* const values = reinterpret_cast<float*>(scratch.metadata.pointer);
  const uint32_t count = args.plan->arrivals * context.top_k;
  constexpr int kBatch = 4;  // loads in flight
  const uint32_t step = team.threads();
  each(uint32_t(team.thread()), count, kBatch * step, [&](uint32_t first) {
    float batch[kBatch];
    int rows[kBatch];
    EP_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      const uint32_t index = smaller(first + i * step, count - 1);
      rows[i] = args.by_rank() ? index
                               : context.fields(args, index / context.top_k)[index % context.top_k];
      batch[i] = rows[i] >= 0 ? args.weights[rows[i]] : 0.0f;
    }
    each(1, args.value_parts, 1, [&](int part) {
      const float* const more = args.weights + int64_t{part} * args.capacity.rows;
      EP_UNROLL
      for (int i = 0; i < kBatch; ++i) batch[i] += rows[i] >= 0 ? more[rows[i]] : 0.0f;
    });
    EP_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      const uint32_t index = first + i * step;
      if (index >= count) continue;
      if (!context.in_chunk) {
        values[index] = batch[i];
      } else if (const int place = own_place(context, args, index / context.top_k); place >= 0) {
        values[place * context.top_k + index % context.top_k] = batch[i];
      }
    }
  });
}

// A job's head is where its rows go, and its terms are those rows, numbered by slot.
// `T` is void in an exact exchange, which copies them one by one.
template <class T, int kRowBytes>
struct Stage {
  static constexpr bool kExact = std::is_void_v<T>;
  static constexpr bool kInHalves = false;
  static constexpr int kUsualRowsOnRank = 4;

  const Team& team;
  const Context& context;
  const CombineArgs& args;
  const Scratch scratch;
  const Address landing;

  EP_DEVICE int pass_bytes() const {
    const int unit = platform::range_unit(context.row_bytes);
    return kExact || args.by_rank() ? platform::piece_bytes(context.row_bytes) : 4 * unit;
  }

  struct Found {
    Term head;
    int arrival;
    int place;
    int source;
  };

  EP_DEVICE Found find(int arrival) const {
    const int32_t* const fields = context.fields(args, arrival);
    const int token = fields[context.top_k];
    const int source = fields[context.top_k + 1];
    char* const staging =
        context.lands(args) ? context.resolve(source, landing) : scratch.staging.pointer;
    const int place = own_place(context, args, arrival);
    const int64_t row = context.lands(args) ? context.landing.row(token, 0, context.rank)
                        : kExact            ? 0
                                            : place;
    return {{context.row(staging, row), 1.0f, token}, arrival, place, source};
  }

  EP_DEVICE Term term(const Found& found, int k) const {
    const int field = context.fields(args, found.arrival)[k];
    if (field < 0 || (context.in_chunk && found.place < 0)) return {};
    const int row = args.by_rank() ? found.arrival : field;
    return {context.row(args.rows.pointer, row),
            !kExact && args.weighted ? args.weights[row] : 1.0f, k};
  }

  EP_DEVICE bool settle(const Found& found, Job& job) const {
    int16_t& terms = job.summary.terms;
    const bool foreign = found.source != context.rank;
    const bool crosses = foreign && context.lands(args);
    if (crosses && is_avoided(context, found.source)) return false;
    // It belongs to another chunk, or its sender broke its word.
    if ((context.spans_nodes || context.in_chunk) && terms == 0) return false;
    if (kExact) {
      if (!foreign || !take_rows(found, job)) return false;
      if (crosses) platform::atomic_count(context.state->traffic.combined, terms);
      return true;
    }
    if (context.lands(args) && context.landing.slot_step != 0) {
      job.rows[0] = context.row(job.rows[0], job.numbers[terms]);
    }
    if (args.by_rank()) terms = 1;  // each slot has named the same row
    const bool moves = kIsPacked<T> || terms > 1 || (foreign && !args.rows.visible());
    if (moves && crosses) platform::atomic_count(context.state->traffic.combined, 1);
    if (!moves && args.weighted)
      reinterpret_cast<float*>(scratch.metadata.pointer)[found.place] = job.weights[1];
    return moves;
  }

  EP_DEVICE void move(Job& job, Range range) const {
    if constexpr (kExact) {
      each(1, job.summary.terms + 1, 1, [&](int i) {
        char* const to = context.row(job.rows[0], context.lands(args) ? job.numbers[i] : i - 1);
        platform::copy_row<0>(team, job.rows[i], &to, 1, range);
      });
    } else if constexpr (kIsPacked<T>) {
      platform::sum_packed_rows<typename T::Element, false, true>(
          team, job.rows[0], nullptr, job.rows + 1, job.weights + 1, job.summary.terms,
          {context.hidden}, range);
    } else if (job.summary.terms == 1 && !job.summary.weighted) {
      platform::copy_row<kRowBytes, Passing::kDestinations>(team, job.rows[1], job.rows, 1, range);
    } else {
      platform::sum_rows<T, kUsualRowsOnRank, false>(team, job.rows[0], job.rows + 1,
                                                     job.weights + 1, job.summary.weighted,
                                                     job.summary.terms, range);
    }
  }

  // False if the scratch is too small, which `staged_rows` then shows.
  EP_DEVICE bool take_rows(const Found& found, Job& job) const {
    int32_t& wanted = context.state->taken.staged_rows;
    if (context.lands(args)) {  // all ranks' static scratch is alike
      const int end = (found.head.number + 1) * context.top_k;
      if (end > args.space.rows) platform::atomic_max(wanted, end);
      return end <= args.space.rows;
    }
    const int first = platform::atomic_take(wanted, job.summary.terms);
    if (first + job.summary.terms > args.space.rows) return false;
    first_staged_row(scratch.staging.pointer, found.place) = first;
    job.rows[0] = context.row(job.rows[0], first);
    return true;
  }
};

// Across nodes, `Inline` packs what goes with the header. If that may include sums, the handshake
// is left to `InlineSumsKernel`.
template <class T, int kRowBytes, int kNodes = 1, class Inline = void>
struct StageKernel {
  using Params = Launch<CombineArgs>;
  using Work = Stage<T, kRowBytes>;
  static constexpr bool kSyncsGrid = false;

  EP_DEVICE static void run(const Team& team, const Params& launch) {
    const Context context = launch.context.specialized<0, kRowBytes>().template across<kNodes>();
    const CombineArgs& args = launch.args;
    const bool moves_rows = args.status == Status::kOk && args.stages_rows(context.exact);
    prefetch(team, args.plan, args.plan != nullptr ? sizeof(Plan) : 0);
    prefetch_segments(team, context);
    if (moves_rows) prefetch_route(team, context, args);
    const Rounds rounds(team, context);
    const Handshake handshake(team, context, args, Phase::kCombineStart);
    if (args.has_void_route() || handshake.is_off()) return;
    // Within one node only an exact exchange's scratch can be rationed.
    const Status own_status = status_on_route(args, context.spans_nodes || Work::kExact);
    if (team.warp() == team.warps() - 1) handshake.write_headers(own_status, args.refusal);
    if (own_status == Status::kOk && args.stages_values(context.exact)) [[unlikely]] {
      stage_values(team, context, args, handshake.scratch());
    }
    if (moves_rows && own_status == Status::kOk) {
      const Work stage{team, context, args, handshake.scratch(), handshake.landing()};
      rounds.run(context.state->taken.staging, args.plan->arrivals, launch.shares.round_size,
                 stage);
    }
    if (!team.outlasts_others(context.state->finished_blocks)) return;
    if constexpr (!std::is_void_v<Inline>) {
      if (own_status == Status::kOk) Inline::pack(team.anew(), context, args, handshake);
      if (!Work::kExact) return;
    }
    if (team.warp_in_block() != 0) return;
    if (Work::kExact && context.state->taken.staged_rows > args.space.rows) [[unlikely]] {
      handshake.write_headers(Status::kOverflow, args.refusal);
    }
    handshake.hold();
  }
};

}  // namespace ep
