// What an exchange that spans nodes keeps on the device.
//
// A rank's calls take its staging buffers in turn, on all its outward links at once. Each such use
// is a "round": one for a handshake, and then one for each run of tokens. Rounds are numbered for
// good, so nothing is reset between calls. A small static call has one round for both: its tokens
// go inline, behind its header.
#pragma once

#include "kernels/context.h"
#include "transport/staging.h"

namespace ep {

inline constexpr int kMostStagingBuffers = 16;  // to a link
inline constexpr int kMostRelayBlocks = 32;

// What comes inline. In a combine the tokens are only their metadata, and the sums are those of the
// receiver's tokens.
enum class Cargo : int32_t { kNone, kTokens, kTokensAndSums };

// Where a slot on another node lies in its round's packet.
struct alignas(8) PacketSlot {
  int16_t link;
  int16_t record;
  int16_t row;
  bool is_last;  // of its token on that node
};

struct alignas(8) PacketSize {
  int32_t records = 0;  // tokens
  int32_t rows = 0;     // more than the tokens only in an exact combine
};

// What a source remembers of the round that has a staging buffer.
struct SendState {
  uint64_t finished;  // the last round whose answers have been added, plus one
  PacketSize loads[kMaxRanks];
  char* first_rows[kMaxRanks];
  PacketSlot packet_slots[kRoundEntries];
};

enum class Task : int32_t { kNone, kSend, kServe, kFinish };

// Private to a block. A gateway checks and uses copies, which no peer can change meanwhile.
struct Workspace {
  Task task;
  int32_t link;  // to serve
  uint64_t round;
  uint64_t route;  // of the tokens that are kept here
  PacketSize load;
  alignas(16) char token_metas[kRoundEntries * (sizeof(Slot) + sizeof(float)) + kRoundJobs * 16];
};

struct LinkState {
  // From a source: the next round to be claimed, and where this call's end.
  uint64_t served;
  uint64_t served_end;
  // What has come with the last header. Sums count only if this rank has sent sums too, and then
  // the link to that gateway has them as well.
  Cargo cargo;
  int32_t inline_end;      // of this rank's own packet
  PacketSize inline_load;  // of a source's dispatch, unchecked
};

struct Network {
  StagingBuffers staging_buffers;
  int staging_buffer_bits;
  int doorbell;
  int node;
  int neighbours;          // the node's ranks, this one included
  SendState* send_states;  // by staging buffer
  Workspace* workspaces;   // by block
  // By outward link, if that gateway is also a source: the metadata of its last inline dispatch.
  Workspace* kept;
  uint64_t patience_nanoseconds;

  // The next rounds to be claimed, and where this call's begin and end.
  uint64_t sent;
  uint64_t answered;
  uint64_t first_round;
  uint64_t end_round;
  uint64_t free_round;  // one whose staging buffers are known to be back
  uint64_t claims;
  uint64_t pollers;    // blocks, at most one
  uint64_t abandoned;  // a Status
  bool has_tasks;      // in this call
  bool has_all_sums;   // they have come with the gateways' headers

  // The last epoch in which this rank's tokens went inline, and the last in which they could not.
  uint64_t inline_epoch;
  uint64_t busy_epoch;
  Cargo cargo;
  int32_t sums_at;  // in a staging buffer

  int16_t neighbour[kMaxRanks];
  int16_t node_of[kMaxRanks];
  int16_t gateway_of[kMaxRanks];  // each rank's, on this node
  int16_t peer[2 * kMaxRanks];    // by link
  LinkState links[2 * kMaxRanks];

  EP_ANYWHERE int staging_buffer_of(uint64_t round) const {
    return int(round) & (staging_buffers.shape.per_link - 1);
  }
  // How often that staging buffer has set out, this round included.
  EP_ANYWHERE uint64_t trip_of(uint64_t round) const { return (round >> staging_buffer_bits) + 1; }

  EP_ANYWHERE int node_at(int outward_link) const { return outward_link + (outward_link >= node); }
  EP_ANYWHERE int link_to(int other_node) const { return other_node - (other_node > node); }
};

// The first round of a call. Counts follow it, if it belongs to a plan.
struct alignas(16) HandshakePacket {
  uint32_t header[offsetof(Header, epoch) / sizeof(uint32_t)];
  int32_t tokens;
  int32_t rounds;  // that follow, if the call goes on
  Cargo cargo;     // behind the counts

  EP_ANYWHERE static int bytes(int columns) {
    return int(sizeof(HandshakePacket) + columns * sizeof(int32_t));
  }
  EP_ANYWHERE static int inline_at(int columns) { return round_up(bytes(columns), 128); }
};

// A token's slots on one node. Its weights follow them, and then this.
struct TokenMetaEnd {
  int32_t token;
  int32_t first_row;
};

struct TokenMeta {
  Slot* slots;
  int top_k;

  EP_ANYWHERE float* weights() const { return reinterpret_cast<float*>(slots + top_k); }
  EP_ANYWHERE TokenMetaEnd& end() const {
    return *reinterpret_cast<TokenMetaEnd*>(weights() + top_k);
  }
};

// Any other round: its load, metadata for each token, their scales or values, and the rows.
// A dispatch sends it all. A combine sends the metadata, and gets the rest back.
struct PacketLayout {
  static constexpr int kTokenMetaAt = 128;

  int top_k;
  int extra_bytes;
  int row_bytes;
  int rows_each;    // at most, for a token
  int columns = 0;  // of the counts before an inline packet

  EP_ANYWHERE static PacketLayout of(const Context& context, const DispatchArgs& args) {
    const int row_bytes = args.scales.words != 0 ? context.hidden : context.row_bytes;
    return {context.top_k, args.scales.words * 4, row_bytes, 1, context.columns()};
  }
  EP_ANYWHERE static PacketLayout of(const Context& context, const CombineArgs& args) {
    const int row_bytes =
        args.packs_sums ? platform::PackedRow{context.hidden}.bytes() : context.row_bytes;
    return {context.top_k, args.stages_values(context.exact) ? context.top_k * 4 : 0,
            args.sums_rows ? row_bytes : 0, context.exact ? context.top_k : 1};
  }

  // Where an inline packet begins in its staging buffer. The other places count from there.
  EP_ANYWHERE int inline_at() const { return HandshakePacket::inline_at(columns); }

  // The tokens of a rank that can go inline, whatever their routing.
  EP_ANYWHERE int most_inline(int max_tokens, int64_t staging_buffer_bytes) const {
    return smaller(max_tokens, fitting(staging_buffer_bytes - inline_at()));
  }
  // The tokens that a packet of that size holds, whatever their routing.
  EP_ANYWHERE int fitting(int64_t bytes) const {
    const int64_t each = token_meta_bytes() + extra_bytes + int64_t{rows_each} * row_bytes;
    return int(smaller<int64_t>((bytes - 2 * kTokenMetaAt) / each, most_records()));
  }

  EP_ANYWHERE int token_meta_bytes() const {
    return round_up<int>(top_k * (sizeof(Slot) + sizeof(float)) + sizeof(TokenMetaEnd), 16);
  }
  EP_ANYWHERE TokenMeta token_meta(char* token_metas, int record) const {
    return {reinterpret_cast<Slot*>(token_metas + record * token_meta_bytes()), top_k};
  }
  EP_ANYWHERE int64_t extra_at(PacketSize load, int record) const {
    return kTokenMetaAt + load.records * token_meta_bytes() + int64_t{record} * extra_bytes;
  }
  EP_ANYWHERE int64_t row_at(PacketSize load, int row) const {
    return round_up(extra_at(load, load.records), int64_t{128}) + int64_t{row} * row_bytes;
  }
  EP_ANYWHERE int64_t bytes(PacketSize load) const { return row_at(load, load.rows); }
  // Whether a packet of that size can hold what it says.
  EP_ANYWHERE bool holds(PacketSize load, int64_t room) const {
    return load.records >= 0 && load.records <= most_records() && load.rows >= load.records &&
           load.rows <= load.records * rows_each && bytes(load) <= room;
  }

  // That one block can look up at once, whatever their size.
  EP_ANYWHERE int most_records() const { return smaller(kRoundJobs, kRoundEntries / (top_k + 1)); }
};

}  // namespace ep
