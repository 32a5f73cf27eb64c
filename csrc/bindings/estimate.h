// Lets a dispatch allocate its results before it has its counts.
#pragma once

#include <algorithm>

#include "bindings/tensor.h"
#include "runtime/endpoint.h"

namespace ep::bindings {

// The sizes that the next dispatch is expected to have.
struct Estimate {
  int tokens = -1;
  Layout layout = Layout::kExpert;
  int least_rows = 0, most_rows = 0, most_arrivals = 0;
  bool is_steady = false;  // the estimate before this one has held
  bool overlaps = false;

  bool serves(const DispatchArgs& args) const {
    return is_steady && layout == args.layout && overlaps == args.overlaps &&
           (overlaps || tokens == args.tokens);
  }

  Estimate after(const PlanReport& found, const DispatchArgs& args, int64_t row_bytes, int experts,
                 int ranks) const {
    if (args.overlaps) {  // only tables are allocated, so there is room for the next layer's skew
      const auto twice = [](int64_t size, int64_t most) {
        return int(std::min(2 * size + 64, most));
      };
      const int64_t all_tokens = std::max<int64_t>(int64_t{ranks} * args.tokens, found.arrivals);
      return {args.tokens,
              args.layout,
              0,
              twice(found.matrix_rows, INT32_MAX - 1),
              twice(found.arrivals, all_tokens),
              true,
              true};
    }
    // A twentieth either way; small batches vary more, and can afford to.
    const int64_t matrices = args.layout == Layout::kPadded ? std::max(experts, 1) : 1;
    const int64_t spare = (256 << 10) / (row_bytes * matrices);
    const auto margin = [&](int64_t size) { return size / 20 + std::min(spare, size / 2 + 8); };
    const auto most = [&](int size) {
      return int(std::min<int64_t>(size + margin(size), INT32_MAX));
    };
    const int rows = found.matrix_rows;
    const bool has_held = tokens == args.tokens && layout == args.layout && least_rows <= rows &&
                          rows <= most_rows && found.arrivals <= most_arrivals;
    return {args.tokens, args.layout,          int(rows - margin(rows)),
            most(rows),  most(found.arrivals), has_held};
  }
};

// Allocates it, or cuts it down if it was allocated for an estimate.
template <class Allocate>
void provide(Tensor& tensor, const Shape& shape, Allocate allocate) {
  tensor = tensor ? Tensor(tensor.object().attr("resize_")(shape.to_tuple())) : allocate(shape);
}

}  // namespace ep::bindings
