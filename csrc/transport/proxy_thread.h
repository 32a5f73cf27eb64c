// A proxy on any transport.
#pragma once

#include <chrono>
#include <memory>
#include <span>

#include "transport/fabric.h"
#include "transport/transport.h"

namespace ep {

// Providers try to connect for ever, without a word. This is how long a proxy lets them.
inline constexpr std::chrono::milliseconds kConnectPatience = std::chrono::seconds(60);

inline std::span<char> buffers_of(const StagingBuffers& staging_buffers) {
  return {staging_buffers.base + staging_buffers.buffers_at(),
          staging_buffers.base + staging_buffers.total_bytes()};
}

// The transport must expose the port's buffers.
std::unique_ptr<Proxy> make_proxy(Port, std::unique_ptr<Transport>,
                                  std::chrono::milliseconds patience = kConnectPatience);

}  // namespace ep
