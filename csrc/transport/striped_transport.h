// A transport that spreads its writes over a rank's NICs.
#pragma once

#include <chrono>
#include <memory>
#include <vector>

#include "transport/transport.h"

namespace ep {

struct Nic {
  std::string name;
  std::unique_ptr<Transport> transport;  // all expose the same buffers
  // If there is one, peers write to it, and `transport` only sends.
  std::unique_ptr<Transport> receiver{};
};

// Two ranks pair their NICs in order, as far as both have them, so that each pair may be a network
// of its own. `patience` is how long a pair's first write may be turned down.
std::unique_ptr<Transport> stripe(std::vector<Nic>, std::chrono::milliseconds patience);

}  // namespace ep
