// What kernels may use. Each platform defines, in ep::platform:
//
//   kLanes, LaneMask                the warp, with count_lanes and highest_lane
//   Team                            a thread's place in the grid, syncs, votes, and `pause`
//   load_acquire, store_release     flags, at system scope
//   load_relaxed                    a word that the host may be writing; it may give the old value
//   check_in, checked_in            counters that order the accesses within a device
//   atomic_add, atomic_count, atomic_increment, atomic_max, atomic_or, atomic_take, advance_from,
//   ticks touch, admit_next_kernel, ring  hints, which a platform may ignore, as is sleep_briefly
//   copy_row, sum_rows, fill_row    one warp moves one row, or a range of it
//   EarlyCopy                       the same copy, which starts before its destinations are known
//   cast_row, weigh_row             the same, with a cast to FP8 or with combine's gradients
//   pack, unpack                    a word of any element type, from f32 and to it
//   sum_packed_rows                 a sum whose terms or result are `PackedRow`s
//   kernel_of<Body>()               the launchable form of `Body::run(team, params)`
//
// `sum_rows` multiplies and adds in f32, in list order and without fusing, so that all platforms
// give the same bits. With kRoundTerms each product is first rounded to the row type.
#pragma once

#ifdef EP_PLATFORM_HOST
#include "platform/host/cast.h"
#include "platform/host/packed_rows.h"
#include "platform/host/rows.h"
#include "platform/host/team.h"
#else
#include "platform/gpu/cast.h"
#include "platform/gpu/packed_rows.h"
#include "platform/gpu/rows.h"
#include "platform/gpu/team.h"
#include "platform/gpu/weigh.h"
#endif
