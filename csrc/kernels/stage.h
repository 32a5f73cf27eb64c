// Combine's first kernel: readies what the sources will add, and ends with the swap of headers.
//
// A rank with several rows of a token adds them first. A lone row stays where it lies if peers can
// see it. Within one node a static call stores the other rows on their sources; any other call
// keeps them in its scratch.
#pragma once

#include <type_traits>

#include "kernels/results.h"
#include "kernels/rounds.h"
#include "kernels/signals.h"

namespace ep {

// The row of a source's scratch where a static call puts what `rank` has for slot k of a token.
EP_DEVICE int64_t landing_row(const Context& context, int64_t token, int k, int rank) {
  return lands_by_slot(context.ranks, context.top_k, context.exact) ? token * context.top_k + k
                                                                    : token * context.ranks + rank;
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

  EP_DEVICE int pass_bytes() const {
    const int unit = platform::range_unit(context.row_bytes);
    return kExact || args.by_rank() ? platform::piece_bytes(context.row_bytes) : 4 * unit;
  }

  struct Found {
    Term head;
    int arrival;
    bool foreign;
  };

  EP_DEVICE Found find(int arrival) const {
    const int32_t* const fields = context.fields(args, arrival);
    const int token = fields[context.top_k];
    const int source = fields[context.top_k + 1];
    char* const staging =
        context.resolve(context.lands(args) ? source : context.rank, scratch.staging.address);
    const int64_t row = context.lands(args) ? landing_row(context, token, 0, context.rank)
                        : !kExact           ? arrival
                        : args.is_static    ? int64_t{arrival} * context.top_k
                                            : 0;
    return {{context.row(staging, row)}, arrival, source != context.rank};
  }

  EP_DEVICE Term term(const Found& found, int k) const {
    const int field = context.fields(args, found.arrival)[k];
    if (field < 0) return {};
    const int row = args.by_rank() ? found.arrival : field;
    return {context.row(args.rows.pointer, row),
            !kExact && args.weighted ? args.weights[row] : 1.0f, k};
  }

  EP_DEVICE bool settle(const Found& found, Job& job) const {
    int16_t& terms = job.summary.terms;
    const bool crosses = found.foreign && context.lands(args);
    if (context.spans_nodes && terms == 0) return false;  // its sender broke its word
    if (kExact) {
      if (crosses) platform::atomic_count(context.state->traffic.combined, terms);
      return found.foreign;
    }
    if (context.lands(args) && lands_by_slot(context.ranks, context.top_k, false)) {
      job.rows[0] = context.row(job.rows[0], job.numbers[terms]);
    }
    if (args.by_rank()) terms = 1;  // each slot has named the same row
    const bool moves = terms > 1 || (found.foreign && !args.rows.visible());
    if (moves && crosses) platform::atomic_count(context.state->traffic.combined, 1);
    if (!moves && args.weighted)
      reinterpret_cast<float*>(scratch.notes.pointer)[found.arrival] = job.weights[1];
    return moves;
  }

  EP_DEVICE void move(Job& job, Range range) const {
    if constexpr (kExact) {
      each(1, job.summary.terms + 1, 1, [&](int i) {
        char* const to = args.is_static ? context.row(job.rows[0], job.numbers[i])
                                        : job.rows[0] + (job.rows[i] - args.rows.pointer);
        platform::copy_row<0>(team, job.rows[i], &to, 1, range);
      });
    } else if (job.summary.terms == 1 && !job.summary.weighted) {
      platform::copy_row<kRowBytes, Passing::kDestinations>(team, job.rows[1], job.rows, 1, range);
    } else {
      platform::sum_rows<T, kUsualRowsOnRank, false>(team, job.rows[0], job.rows + 1,
                                                     job.weights + 1, job.summary.weighted,
                                                     job.summary.terms, range);
    }
  }
};

template <class T, int kRowBytes, int kNodes = 1>
struct StageKernel {
  using Params = Launch<CombineArgs>;
  static constexpr bool kSyncsGrid = false;

  EP_DEVICE static void run(const Team& team, const Params& launch) {
    const Context context = launch.context.specialized<0, kRowBytes>().template across<kNodes>();
    const CombineArgs& args = launch.args;
    const bool moves_rows = args.status == Verdict::kGo && args.stages_rows(context.exact);
    prefetch(team, args.plan, args.plan != nullptr ? sizeof(Plan) : 0);
    prefetch_segments(team, context);
    if (moves_rows) prefetch_route(team, context, args);
    const Rounds rounds(team, context);
    const Meeting meeting(team, context, args, Phase::kCombineStart);
    if (args.has_void_route() || meeting.is_off()) return;
    if (team.warp() == team.warps() - 1) meeting.write_headers(args.status, args.refusal);
    if (args.status == Verdict::kGo && args.stages_values(context.exact)) [[unlikely]] {
      stage_values(team, context, args, meeting.scratch());
    }
    if (moves_rows) {
      const Stage<T, kRowBytes> stage{team, context, args, meeting.scratch()};
      rounds.run(context.state->taken.staging, args.plan->arrivals, launch.shares.round_size,
                 stage);
    }
    if (is_last_warp(team, context)) meeting.hold();
  }

 private:
  // Puts the weights in the notes, as [arrivals, K].
  EP_DEVICE static void stage_values(const Team& team, const Context& context,
                                     const CombineArgs& args, const Scratch& scratch) {
    auto* const values = reinterpret_cast<float*>(scratch.notes.pointer);
    const uint32_t count = args.plan->arrivals * context.top_k;
    constexpr int kBatch = 4;  // loads in flight
    const uint32_t step = team.threads();
    each(uint32_t(team.thread()), count, kBatch * step, [&](uint32_t first) {
      float batch[kBatch];
      EP_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        const uint32_t index = smaller(first + i * step, count - 1);
        const int place = args.by_rank()
                              ? index
                              : context.fields(args, index / context.top_k)[index % context.top_k];
        batch[i] = place >= 0 ? args.weights[place] : 0.0f;
      }
      EP_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        if (first + i * step < count) values[first + i * step] = batch[i];
      }
    });
  }
};

}  // namespace ep
