// The transport that libfabric provides.
#pragma once

#include <memory>
#include <span>

#include "transport/fabric.h"
#include "transport/transport.h"

namespace ep {

// Peers that know its address can write to `buffers`, and nowhere else.
std::unique_ptr<Transport> open_libfabric_transport(const Offer&, std::span<char> buffers);

inline std::span<char> buffers_of(const StagingBuffers& staging_buffers) {
  return {staging_buffers.base + staging_buffers.buffers_at(),
          staging_buffers.base + staging_buffers.total_bytes()};
}

}  // namespace ep
