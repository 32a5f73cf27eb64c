// What an endpoint hands to the proxy that carries its staging buffers.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "transport/device_buffers.h"
#include "transport/staging.h"

namespace ep {

struct LinkEnd {
  int peer;      // a rank
  int far_link;  // this link's number there
  bool outward;  // the staging buffers start here: the peer is a gateway of this rank
};

struct Port {
  StagingBuffers staging_buffers;
  std::vector<LinkEnd> links;  // two may lead to one peer
  // An eventfd that the kernels write after posting. -1 on a GPU, whose postings must be polled.
  int doorbell = -1;
  // Ends the kernels' waits for that rank. May be called from any thread.
  std::function<void(int rank)> mark_gone;
  // Keeps all of the above valid, even after the endpoint has gone.
  std::shared_ptr<void> owner;
  // Null if the buffers lie in host memory.
  std::shared_ptr<const DeviceBuffers> device_buffers{};

  Region region() const {
    if (device_buffers) return device_buffers->region();
    return {{staging_buffers.buffers, size_t(staging_buffers.buffer_bytes())}};
  }
};

}  // namespace ep
