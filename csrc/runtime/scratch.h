// Divides a call's scratch between metadata and rows, and finds how much of the call it holds.
#pragma once

#include <algorithm>
#include <stdexcept>

#include "kernels/context.h"

namespace ep {

// What a call keeps in its scratch.
struct ScratchUse {
  static constexpr int64_t kAlignment = 256;

  int64_t metadata_bytes;  // of an arrival
  int64_t row_bytes;       // likewise
  int rows_each = 1;       // at most, for an arrival

  static ScratchUse of(const Context& context, const DispatchArgs& args) {
    const int words = args.scales.words;
    return {ep::metadata_bytes(context.top_k, words),
            words != 0 ? context.hidden : context.row_bytes};
  }
  static ScratchUse of(const Context& context, const CombineArgs& args) {
    return {ep::metadata_bytes(context.top_k, 0), args.sums_rows ? context.row_bytes : 0,
            context.exact && args.sums_rows ? context.top_k : 1};
  }

  // How many rows fit, each with an arrival's metadata.
  int32_t fitting(int64_t bytes) const {
    const int64_t free = std::max<int64_t>(bytes - 2 * kAlignment, 0);
    return int32_t(std::min<int64_t>(free / (metadata_bytes + row_bytes), INT32_MAX));
  }

  void divide(Scratch& scratch) const {
    const int64_t rows = fitting(scratch.bytes);
    scratch.staging = scratch.metadata.advanced(round_up(rows * metadata_bytes, kAlignment));
  }
};

// Once all ranks have met, neither copy is in use.
inline int64_t chunk_bytes(const Scratch& scratch) { return scratch.copy_bytes + scratch.bytes; }

inline bool surely_overflows(const Context&, const DispatchArgs& args) { return args.in_chunks; }
// Saying so at once spares a staging that would be of no use.
inline bool surely_overflows(const Context& context, const CombineArgs& args) {
  return args.in_chunks || (context.exact && context.lands(args) && args.stages_rows(true) &&
                            int64_t{args.tokens} * context.top_k > args.space.rows);
}

template <class Args>
void fit_to_scratch(const Context& context, Args& args) {
  const ScratchUse use = ScratchUse::of(context, args);
  Scratch& scratch = args.scratch;
  Space& space = args.space;
  space.tokens = args.tokens;
  if (scratch.is_rationed) {
    use.divide(scratch);
    space.arrivals = use.fitting(scratch.bytes);
  }
  const int64_t staging = scratch.bytes - (scratch.staging.pointer - scratch.metadata.pointer);
  space.rows = int32_t(std::clamp<int64_t>(staging / context.row_bytes, 0, INT32_MAX));
  space.chunk = use.fitting(chunk_bytes(scratch)) / (context.ranks * use.rows_each);
  if (surely_overflows(context, args)) args.status = std::max(args.status, Status::kOverflow);
}

// The same on all ranks, whatever their tensors and their `max_tokens` for this call.
template <class Args>
bool may_need_chunks(const Context& context, const Args& args) {
  if (args.status > Status::kOverflow || !(args.is_static || args.in_chunks)) return false;
  const int64_t rows = int64_t{context.max_tokens} * ScratchUse::of(context, args).rows_each;
  const bool fits =
      context.spans_nodes ? context.ranks * rows <= args.space.arrivals : rows <= args.space.rows;
  if (fits && !args.in_chunks) return false;
  if (args.space.chunk == 0) throw std::invalid_argument("the scratch is too small for a chunk");
  return true;
}

template <class Args>
void fit_to_chunks(const Context& context, Args& args) {
  const ScratchUse use = ScratchUse::of(context, args);
  Scratch& scratch = args.scratch;
  scratch.bytes = chunk_bytes(scratch);
  scratch.copy_bytes = 0;
  use.divide(scratch);
  args.space.arrivals = INT32_MAX;
  args.space.rows = use.fitting(scratch.bytes);
  args.result_scales = kNoAddress;
}

}  // namespace ep
