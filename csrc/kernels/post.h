// The one-pass protocol's first kernel. It needs nothing from a peer before its header: rows and
// slots go into this rank's own scratch, and counts and token numbers into places of its own on
// each receiver.
#pragma once

#include <type_traits>

#include "kernels/plan.h"
#include "kernels/send.h"

namespace ep {

// The metadata of the one-pass protocol.
struct PostedMetadata {
  const Context& context;
  char* metadata;

  EP_DEVICE PostedSlot* slots_of(int source) const {
    const PostedLayout& layout = context.posted;
    return reinterpret_cast<PostedSlot*>(metadata + layout.slots_at + source * layout.source_bytes);
  }
  EP_DEVICE int32_t* tokens_from(int source) const {
    return reinterpret_cast<int32_t*>(metadata + context.posted.tokens_at) +
           int64_t{source} * context.max_tokens;
  }
};

// Where a token's scales wait, behind all the rows.
EP_DEVICE float* posted_scales(const Context& context, const Scales& scales, char* staging,
                               int64_t token) {
  const int64_t rows_bytes = round_up(int64_t{context.max_tokens} * context.row_bytes, int64_t{16});
  return reinterpret_cast<float*>(staging + rows_bytes) + token * scales.words;
}

// The blocks from `first_block` on copy or cast the rows into the scratch.
template <class T>
EP_DEVICE void post_rows(const Team& team, const Context& context, const DispatchArgs& args,
                         char* staging, int first_block) {
  constexpr bool kScaled = !std::is_void_v<T>;
  const Scales& scales = args.scales;
  const int bytes = kScaled && scales.cast
                        ? platform::cast_piece_elements(context.hidden, scales.scaling)
                        : platform::piece_bytes(context.row_bytes);
  const uint32_t pieces = ceil_div(context.row_bytes, bytes);
  const int blocks = team.blocks() - first_block;
  const uint32_t first = team.warp_in_block() * blocks + team.block() - first_block;
  each(first, args.tokens * pieces, blocks * team.block_warps(), [&](uint32_t item) {
    const int64_t token = item / pieces;
    const int begin = int(item % pieces) * bytes;
    const Range range{begin, smaller(begin + bytes, context.row_bytes)};
    const char* const source = args.x + token * args.x_stride;
    const platform::PackedRow packed{context.hidden};
    const bool packs = kScaled && scales.posts_packed;
    char* const row = packs ? staging + token * packed.bytes() : context.row(staging, token);
    if (!kScaled || !scales.cast)
      platform::copy_row<0, Passing::kSource>(team, source, &row, 1, range);
    if constexpr (kScaled) {
      float* const row_scales =
          packs ? packed.scales(row) : posted_scales(context, scales, staging, token);
      if (scales.cast) {
        platform::cast_row<T>(team, source, &row, 1, range, scales.scaling, row_scales);
      } else if (begin == 0) {
        each_lane(team, scales.words,
                  [&](int word) { row_scales[word] = scales.sent[token * scales.words + word]; });
      }
    }
  });
}

// The first block plans while the others post the rows. `Source` is as in `NodeTransfer`.
template <int kRanks, class Source = void>
struct PostKernel {
  using Params = Launch<DispatchArgs>;
  static constexpr bool kSyncsGrid = false;

  EP_DEVICE static void run(const Team& team, const Params& launch) {
    const DispatchArgs& args = launch.args;
    const Context context = std::is_void_v<Source> ? launch.context.specialized<kRanks>()
                                                   : launch.context.carrying(args.scales);
    const int64_t slots = team.block() == 0 ? args.tokens * context.top_k : 0;
    prefetch(team, args.ids, slots * (args.wide_ids ? 8 : 4));
    prefetch(team, args.weights, args.weighted ? slots * sizeof(float) : 0);
    Planner::prefetch_tables(team, context, args);
    const Handshake handshake(team, context, args, Phase::kPlan);
    if (handshake.is_off()) [[unlikely]] {
      if (team.thread() == 0) args.plan->status = handshake.previous_status();
      return;
    }
    const Numbering numbering = Numbering::of_block(team, context, launch);
    const Planner planner(team, context, args, handshake, numbering);
    if (team.block() == 0) [[likely]] {
      const bool suspect = planner.number();
      planner.send_counts();
      team.sync_block();
      if (team.warp_in_block() == platform::kBlockWarps - 1) planner.write_headers(suspect);
      if (args.status == Status::kOk) post_slots(team, context, args, handshake, numbering);
    }
    const int first_poster = team.blocks() >= kBlocksToSpareAPlanner ? 1 : 0;
    if (team.block() >= first_poster && args.status == Status::kOk) {
      post_rows<Source>(team, context, args, handshake.scratch().staging.pointer, first_poster);
    }
    if (!team.outlasts_others(context.state->finished_blocks)) return;

    const Status status = planner.agree();
    if (team.warp_in_block() == 0) {
      if (team.lane() == 0) args.plan->status = status;
      handshake.conclude(status);
    }
    if (status == Status::kOk) numbering.finish_in_block(team, context, args);
  }

 private:
  EP_DEVICE static void post_slots(const Team& team, const Context& context,
                                   const DispatchArgs& args, const Handshake& handshake,
                                   const Numbering& numbering) {
    const Buffer metadata = handshake.scratch().metadata;
    each_in_block(team, args.tokens * context.top_k, [&](int index) {
      const Slot slot = numbering.slots[index];
      const int token = context.by_top_k.divide(index);
      PostedSlot posted{slot.rank, slot.expert, 0, args.weighted ? args.weights[index] : 0.0f};
      if (slot.rank >= 0)
        posted.number = slot.row + numbering.before(token, context.expert_column(slot));
      if (!context.masks) PostedMetadata{context, metadata.pointer}.slots_of(0)[index] = posted;
      each(0, context.masks ? context.top_k : 0, 1, [&](int k) {
        const Slot last = numbering.slots[token * context.top_k + k];
        if (last.arrival < 0) return;
        PostedMetadata{context, context.resolve(last.rank, metadata.address)}.slots_of(
            context.rank)[index] = posted;
      });
      if (slot.arrival < 0) return;
      const int number = slot.arrival + numbering.before(token, context.rank_column(slot.rank));
      PostedMetadata{context, context.resolve(slot.rank, metadata.address)}.tokens_from(
          context.rank)[number] = token;
    });
  }
};

// For `DispatchKernel`, in an overlapped call: only the metadata travels, and the rows are posted.
template <class Source = void>
struct MetadataTransfer {
  static constexpr bool kScaled = false;
  static constexpr int kRowBytes = 0;

  const Team& team;
  const Context& context;
  const DispatchArgs& args;

  EP_DEVICE static Context specialize(const Context& context, const DispatchArgs&) {
    return context.specialized<0>();
  }

  EP_DEVICE void run() const {
    each(team.warp(), args.tokens, team.warps(), [&](int token) {
      send_metadata<false>(team, context, args, Token::own(context, args, token));
    });
    const Context posting = std::is_void_v<Source> ? context : context.carrying(args.scales);
    post_rows<Source>(team, posting, args, context.self().staging, 0);
  }
};

// The first kernel of a redispatch. If the rows will be stored by their senders, it only makes
// the handshake.
template <class T, int kNodes = 1>
struct RepostKernel {
  using Params = Launch<DispatchArgs>;
  static constexpr bool kSyncsGrid = false;

  EP_DEVICE static void run(const Team& team, const Params& launch) {
    const DispatchArgs& args = launch.args;
    const Context context = launch.context.carrying(args.scales).template across<kNodes>();
    prefetch_segments(team, context);
    const Handshake handshake(team, context, args, Phase::kRedispatch);
    if (args.has_void_route() || handshake.is_off()) return;
    if (team.warp() == team.warps() - 1)
      handshake.write_headers(status_on_route(args, context.spans_nodes), args.refusal);
    if (kNodes == 1 && args.status == Status::kOk && args.is_posted()) {
      post_rows<T>(team, context, args, handshake.scratch().staging.pointer, 0);
    }
    if (is_last_warp(team, context)) handshake.hold();
  }
};

}  // namespace ep
