// What kernels may use. Each platform defines, in ep::platform:
//
//   kLanes, LaneMask, count_lanes   the warp
//   Team                            a thread's place in the grid, syncs, votes, and `pause`
//   load_acquire, store_release     flags, at system scope
//   atomic_add, atomic_increment, atomic_max, ticks
//   copy_row, sum_rows, zero_row    one warp moves one row, or `piece_bytes` of it
//   kernel_of<Body>()               the launchable form of `Body::run(team, params)`
//
// `sum_rows` multiplies and adds in f32, in list order and without fusing, so that all platforms
// give the same bits. With kRoundTerms each product is first rounded to the row type.
#pragma once

#ifdef EP_PLATFORM_HOST
#include "platform/host/rows.h"
#include "platform/host/team.h"
#else
#include "platform/gpu/rows.h"
#include "platform/gpu/team.h"
#endif
