// Moves rows into or out of the expert layout, between the kernels of a call's dispatch and those
// of its combine.
#pragma once

#include "protocol/route.h"

namespace ep {

struct State;

enum class Direction : int32_t {
  kDispatch,  // fetches each arrival from its source's scratch
  kCombine,   // stores each arrival's sum in its source's scratch
  kExpand,    // copies each arrival from the rank layout
};

inline constexpr int kMostChunks = 8;
inline constexpr int kMostTransfers = 3;  // after one dispatch
// Dispatches take turns with the sets of counters, so one may run beside the last one's transfers.
inline constexpr int kCounterSets = 2;

// All directions go through the expert layout's rows in order, as the GEMMs do. An arrival comes
// with its first row, and goes back with its last.
struct RowTransfer {
  State* state = nullptr;  // null if there is nothing to move
  Direction direction = Direction::kDispatch;
  int32_t number = 0;  // of its counters, which its dispatch has cleared
  int32_t layer = 0;
  int32_t rank = 0;
  Landing landing;
  int32_t top_k = 0;
  int32_t row_bytes = 0;
  bool packs_sums = false;  // as in `CombineArgs`
  const int32_t* row_count = nullptr;
  // If a combine's GEMM makes only the first rows, their count. The others are ready before it.
  const int32_t* awaited_rows = nullptr;
  const int32_t* index = nullptr;  // each row's arrival
  const int32_t* arrivals = nullptr;
  const float* weights = nullptr;  // of the rows that are summed, or null
  char* rows = nullptr;            // in expert layout
  char* received = nullptr;        // in rank layout; a dispatch fills it too, unless it is null
  int32_t chunk = 0;
  int32_t chunks = 1;
  // What a row adds to its ready counter: a transfer adds 1, and a combine waits for all that its
  // GEMM adds. With 0 the stream orders the transfer, and there are no counters.
  uint32_t signals_per_row = 0;
  uint32_t link_ticks = 0;  // that a row takes to cross, if links are being modelled
};

}  // namespace ep
