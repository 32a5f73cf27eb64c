// A token and its slots, as its source or a gateway knows them.
#pragma once

#include "kernels/warp.h"

namespace ep {

struct Token {
  const Slot* slots;
  const float* weights;
  int number;
  int source;

  EP_DEVICE static Token own(const Context& context, const DispatchArgs& args, int number) {
    const int first = number * context.top_k;
    return {args.plan->slots() + first, args.weighted ? args.weights + first : nullptr, number,
            context.rank};
  }

  // Without its weights.
  EP_DEVICE static Token routed(const Context& context, const TransferArgs& args, int number) {
    return {args.plan->slots() + number * context.top_k, nullptr, number, context.rank};
  }

  // In the scratch of the rank that this slot carries it to.
  EP_DEVICE int place(const Context& context, const Slot& slot) const {
    return context.place(slot.arrival, source, number);
  }
};

}  // namespace ep
