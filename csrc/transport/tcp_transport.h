// The transport over the kernel's TCP, which needs no library.
#pragma once

#include <memory>
#include <span>

#include "transport/transport.h"

namespace ep {

// It listens at that IP address alone. Peers that know its key can write to `buffers`, and nowhere
// else.
std::unique_ptr<Transport> open_tcp_transport(const std::string& host, std::span<char> buffers);

}  // namespace ep
