// The one-pass protocol's first kernel. It needs nothing from a peer before its header: rows go
// into this rank's own scratch, and counts and slots into places of its own on each receiver.
#pragma once

#include "kernels/layout.h"
#include "kernels/work.h"

namespace ep {

// A receiver's notes: for each source, every slot, and the tokens that have one there.
struct Inbox {
  PostedSlot* slots;
  int32_t* tokens;

  EP_DEVICE Inbox(const Context& context, char* notes, int source) {
    auto* const all = reinterpret_cast<PostedSlot*>(notes);
    const int64_t each = int64_t{context.max_tokens} * context.top_k;
    slots = all + source * each;
    tokens = reinterpret_cast<int32_t*>(all + context.ranks * each) + source * context.max_tokens;
  }
};

// Where a token's scales wait, behind all the rows.
EP_DEVICE float* posted_scales(const Context& context, const Scales& scales, char* staging,
                               int64_t token) {
  const int64_t rows_bytes = round_up(int64_t{context.max_tokens} * context.row_bytes, int64_t{16});
  return reinterpret_cast<float*>(staging + rows_bytes) + token * scales.words;
}

// One warp numbers all of this rank's slots for one receiver, while the others copy rows.
class Announcer {
 public:
  EP_DEVICE Announcer(const Team& team, const Context& context, const DispatchArgs& args,
                      const Scratch& scratch, int receiver)
      : team_(team),
        context_(context),
        args_(args),
        receiver_(receiver),
        experts_(context.experts_on(receiver)),
        first_column_(context.first_expert[receiver]),
        inbox_(context, context.resolve(receiver, scratch.notes.address), context.rank),
        tally_(experts_ <= kWarpTallies
                   ? reinterpret_cast<int32_t*>(team.warp_memory(warp_bytes(context.top_k)))
                   : tallies_of(context).total() + first_column_) {}

  EP_DEVICE void run(uint64_t epoch) {
    constexpr int kBatch = 4;  // loads in flight
    team_.sync_warp();
    for (int expert = team_.lane(); expert < experts_; expert += kLanes) tally_[expert] = 0;
    const int slots = args_.tokens * context_.top_k;
    for (int first = 0; first < slots; first += kBatch * kLanes) {
      int64_t ids[kBatch];
      float weights[kBatch];
      Home homes[kBatch];
      EP_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        const int slot = first + i * kLanes + team_.lane();
        ids[i] = slot < slots ? id_at(args_, slot) : -1;
        weights[i] = slot < slots && args_.weighted ? args_.weights[slot] : 0.0f;
      }
      EP_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        homes[i] = find_home(context_, ids[i], first + i * kLanes + team_.lane());
      }
      EP_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        if (first + i * kLanes < slots) number(first + i * kLanes, homes[i], weights[i]);
      }
    }
    team_.sync_warp();
    send_counts(epoch);
  }

 private:
  // The slots are left relative to this rank, for `finish_slots`.
  EP_DEVICE void number(int first, Home home, float weight) {
    const int slot = first + team_.lane();
    const int token = slot / context_.top_k;
    const bool here = home.rank == receiver_;
    const int number = take_number(team_, tally_, here ? home.expert : -1);
    const LaneMask lanes = team_.ballot(here);
    const LaneMask lower = lanes_before(team_, lanes);
    const int previous = lower != 0 ? first + platform::highest_lane(lower) : last_slot_;
    const bool opens = here && previous < token * context_.top_k;
    const LaneMask opening = team_.ballot(opens);
    const int arrival = arrivals_ + count_before(team_, opening) - !opens;
    arrivals_ += platform::count_lanes(opening);
    if (lanes != 0) last_slot_ = first + platform::highest_lane(lanes);

    if (token >= args_.tokens) return;
    inbox_.slots[slot] = here ? PostedSlot{home.expert, number, weight} : PostedSlot{-1, 0, 0.0f};
    if (opens) inbox_.tokens[arrival] = token;
    if (here || (home.rank < 0 && receiver_ == context_.rank)) {
      args_.plan->slots()[slot] = {home.expert, number, here ? arrival : -1, int16_t(home.rank), 0};
    }
  }

  EP_DEVICE void send_counts(uint64_t epoch) const {
    const int width = experts_ + 1;
    for (int index = team_.lane(); index < context_.ranks * width; index += kLanes) {
      int32_t* const counts = context_.flags_of(index / width).counts(epoch, context_.rank);
      if (const int expert = index % width; expert < experts_) {
        counts[first_column_ + expert] = tally_[expert];
      } else {
        counts[context_.rank_column(receiver_)] = arrivals_;
      }
    }
  }

  const Team& team_;
  const Context& context_;
  const DispatchArgs& args_;
  const int receiver_;
  const int experts_;
  const int first_column_;
  const Inbox inbox_;
  int32_t* const tally_;
  int arrivals_ = 0;
  int last_slot_ = -1;
};

// A redispatch in the planned protocol runs this too, for the swap of headers alone.
template <class T>
struct PostKernel {
  using Params = Launch<DispatchArgs>;
  static constexpr bool kSyncsGrid = false;

  EP_DEVICE static void run(const Team& team, const Params& launch) {
    const DispatchArgs& args = launch.args;
    const Context context = launch.context.carrying(args.scales);
    if (args.along_route && args.has_void_route()) return;
    if (args.status == Verdict::kGo && args.is_posted() && !is_fatal(context.state->verdict)) {
      const uint64_t epoch = context.state->epoch + 1;
      const Scratch scratch = args.scratch.of_epoch(epoch);
      const int announcers = args.along_route ? 0 : context.ranks;
      for (int receiver = team.warp(); receiver < announcers; receiver += team.warps()) {
        Announcer(team, context, args, scratch, receiver).run(epoch);
      }
      const Crew crew{platform::kBlockWarps, 2 * announcers <= team.warps() ? announcers : 0};
      post_rows(team, context, args, scratch.staging.pointer, crew);
    }
    if (!team.outlasts_others(context.state->finished_blocks)) return;
    if (!args.along_route) {
      agree_on_layout(team, context, args, 0);
    } else if (team.warp_in_block() == 0) {
      swap_headers(team, context, args, make_header(context, args, Phase::kRedispatch));
    }
  }

 private:
  EP_DEVICE static void post_rows(const Team& team, const Context& context,
                                  const DispatchArgs& args, char* staging, Crew crew) {
    const Scales& scales = args.scales;
    const bool whole = scales.cast && !platform::casts_in_pieces(context.hidden, scales.scaling);
    const int bytes = whole ? context.row_bytes : usual_piece_bytes(team, context, args.tokens);
    const auto post = [&](Piece piece) {
      RowList place = start_list(team, context);
      append(team, place, team.lane() == 0 ? piece.in(context, staging, piece.index) : nullptr);
      const char* const source = args.x + piece.index * args.x_stride;
      float* const row_scales = posted_scales(context, scales, staging, piece.index);
      if (scales.cast) {
        platform::cast_row<T>(team, source + piece.offset * sizeof(T), place.rows, 1, piece.bytes,
                              scales.scaling, row_scales + piece.offset / scales.scaling.block);
        return;
      }
      platform::copy_row<0>(team, source + piece.offset, place.rows, 1, piece.bytes);
      for (int word = team.lane(); word < scales.words && piece.is_first(); word += kLanes) {
        row_scales[word] = scales.sent[int64_t{piece.index} * scales.words + word];
      }
    };
    for_each_piece(team, context, context.state->taken.staging, args.tokens, bytes, crew, post);
  }
};

}  // namespace ep
