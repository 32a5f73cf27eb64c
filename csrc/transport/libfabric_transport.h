// All that the rest of the transport uses of libfabric. These load it, and throw a message for the
// user if they cannot, as do all in a build that lacked its headers.
#pragma once

#include <memory>

#include "transport/fabric.h"
#include "transport/transport.h"

namespace ep {

std::string libfabric_version();
std::vector<std::string> list_providers();
std::vector<Offer> list_offers();

// Peers that know its address can write to `buffers`, and nowhere else.
std::unique_ptr<Transport> open_libfabric_transport(const Offer&, const Region& buffers);

}  // namespace ep
