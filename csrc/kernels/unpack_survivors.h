// Takes the place of `Unpacker` when a rank was masked between a dispatch's counts and the end of
// its rows. The counts stand, so that rank's rows become zeros with the weight 0. Nothing that it
// has sent is read, since it may wake up and go on writing.
#pragma once

#include "kernels/handshake.h"
#include "kernels/results.h"
#include "kernels/send.h"

namespace ep {

class SurvivorUnpacker {
 public:
  EP_DEVICE SurvivorUnpacker(const Team& team, const Context& context, const DispatchArgs& args)
      : team_(team), context_(context), args_(args), peers_(context.state->peers) {}

  // One warp.
  EP_DEVICE void unpack(int arrival) const {
    if (!args_.along_route) fill_table(arrival);
    if (args_.overlaps) return;
    const int32_t* const fields = context_.fields(args_, arrival);
    const int source = fields[context_.top_k + 1];
    each(0, context_.top_k, 1, [&](int k) {
      const int row = row_of_slot(args_, arrival, k, [&](int slot) { return fields[slot]; });
      if (row < 0) return;
      if (peers_[source].is_masked) return fill_result_row(team_, context_, args_, row, 0);
      char* const to = context_.row(args_.rows.pointer, row);
      if (source != context_.rank) {
        platform::copy_row<0>(team_, context_.row(context_.self().staging, arrival), &to, 1,
                              {0, context_.row_bytes});
      }
      const char* const scales = scales_of(context_, args_, context_.self().metadata, arrival);
      each_lane(team_, ScaleGroup::per_row(args_.scales), [&](int group) {
        ScaleGroup::load(args_.scales, scales, group).store(args_, row, group);
      });
    });
  }

 private:
  EP_DEVICE void fill_table(int arrival) const {
    const int source = find_first(team_, context_.ranks, [&](int rank) {
      return arrival < peers_[rank].first_arrival + args_.rank_counts[rank];
    });
    const int top_k = context_.top_k, number = arrival - peers_[source].first_arrival;
    const int end = args_.by_rank() ? context_.local_experts : args_.plan->rows;
    each_lane(team_, arrival_fields(top_k), [&](int k) {
      MetadataField field{k > top_k ? source : 0, 0.0f};
      if (k < top_k && peers_[source].is_masked) {
        field.value = stand_in(source, k * args_.rank_counts[source] + number);
      } else if (k <= top_k && !peers_[source].is_masked) {
        field = metadata_of<true>(context_, args_, context_.self().metadata, arrival)[k];
        if (k < top_k && field.value >= end) field.value = -1;
      }
      store_slot(context_, args_, arrival, k, field);
    });
    team_.sync_warp();
  }

  // A masked rank's slots are dealt out to its arrivals, so that every row has one.
  EP_DEVICE int stand_in(int source, int slot) const {
    const int first = context_.first_expert[context_.rank];
    const Flags flags = context_.own_flags();
    const int32_t* const before = flags.sums(source) + first;
    const int32_t* const through =
        source + 1 < context_.ranks ? flags.sums(source + 1) + first : args_.counts;
    const Plan::Span* const spans = args_.plan->spans(args_.tokens * context_.top_k);
    for (int expert = 0; expert < context_.local_experts; ++expert) {
      if (slot < through[expert] - before[expert])
        return args_.by_rank() ? expert : spans[expert].first + before[expert] + slot;
      slot -= through[expert] - before[expert];
    }
    return -1;
  }

  const Team& team_;
  const Context& context_;
  const DispatchArgs& args_;
  const Peer* const peers_;
};

// A template, so that only the files that list it compile it.
template <class Unpacker = SurvivorUnpacker>
struct UnpackSurvivorsKernel {
  using Params = Launch<DispatchArgs>;
  static constexpr bool kSyncsGrid = false;

  EP_DEVICE static void run(const Team& team, const Params& launch) {
    const DispatchArgs& args = launch.args;
    const Context context = launch.context.carrying(args.scales);
    if (status_of(context, args) != Status::kOk || !context.state->lacks_rows) return;
    const Unpacker unpacker(team, context, args);
    each(team.warp(), args.plan->arrivals, team.warps(),
         [&](int arrival) { unpacker.unpack(arrival); });
  }
};

}  // namespace ep
