// The wire that libfabric provides.
#pragma once

#include <memory>
#include <span>

#include "transport/fabric.h"
#include "transport/wire.h"

namespace ep {

// Peers that know its address can write to `buffers`, and nowhere else.
std::unique_ptr<Wire> open_libfabric_wire(const Offer&, std::span<char> buffers);

inline std::span<char> buffers_of(const Shuttles& shuttles) {
  return {shuttles.base + shuttles.buffers_at(), shuttles.base + shuttles.total_bytes()};
}

}  // namespace ep
