// What DeepEP's `get_dispatch_layout` reports. It is for clients: a dispatch counts for itself.
#pragma once

#include "types.h"

namespace ep {

struct DispatchLayoutArgs {
  static constexpr int kBlockExperts = 256;

  const void* ids;  // [tokens, top_k]; one that names no expert is skipped
  bool wide_ids;
  int64_t tokens;
  int top_k;
  int experts;
  Divisor local_experts;
  int ranks;
  int nodes;  // 0 if `per_node` is not wanted
  uint8_t node_of_rank[kMaxRanks];

  int32_t* per_rank;    // tokens
  int32_t* per_node;    // tokens
  int32_t* per_expert;  // slots
  uint8_t* in_rank;     // [tokens, ranks]

  // A block owns a rank's counter, a node's or some experts', so none has to be cleared first.
  EP_ANYWHERE int blocks() const { return ranks + nodes + ceil_div(experts, kBlockExperts); }
};

}  // namespace ep

extern "C" EP_EXPORT void ep_launch_dispatch_layout(const ep::DispatchLayoutArgs&, int device,
                                                    ep::Stream);
