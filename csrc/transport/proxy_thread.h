// A proxy on any transport.
#pragma once

#include <chrono>
#include <memory>

#include "transport/fabric.h"
#include "transport/transport.h"

namespace ep {

// Providers try to connect for ever, without a word. This is how long a proxy lets them.
inline constexpr std::chrono::milliseconds kConnectPatience = std::chrono::seconds(60);

// The transport must expose the port's region.
std::unique_ptr<Proxy> make_proxy(Port, std::unique_ptr<Transport>,
                                  std::chrono::milliseconds patience = kConnectPatience);

}  // namespace ep
