// Stands in for HIP's header of this name.
#pragma once

#include "grid.h"

namespace cooperative_groups {

struct grid_group {
  void sync() const { emulation::stop(emulation::Stop::kGridBarrier); }
};

inline grid_group this_grid() { return {}; }

}  // namespace cooperative_groups
