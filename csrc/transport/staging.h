// The memory through which kernels and the proxy thread pass data between nodes.
//
// A link joins a rank to its gateway on another node. It has a few staging buffers, each with one
// buffer at either end. A staging buffer starts at the source, and then goes back and forth:
// whoever holds it fills a range of the buffer and posts it, and the proxy writes that range to the
// same place in the far buffer. Its return is the credit to send again, so no buffer can overflow,
// and staging buffers may overtake each other.
#pragma once

#include <cstddef>

#include "types.h"

namespace ep {

// The same on all ranks.
struct StagingShape {
  int32_t per_link = 0;
  int64_t bytes = 0;  // a multiple of 128, below 2^32
};

// From a kernel to the proxy. `trips` counts this end's postings, and publishes the rest.
struct Posting {
  uint32_t offset;
  uint32_t bytes;  // may be 0
  uint64_t trips;

  // Only returns the staging buffer. An empty answer, which a kernel waits for, has an offset.
  bool is_credit() const { return offset == 0 && bytes == 0; }
};

// A view of one rank's memory, which starts as zeros.
struct StagingBuffers {
  char* base = nullptr;  // of the postings and landings, which lie in host memory
  int32_t links = 0;
  StagingShape shape;
  char* buffers = nullptr;  // in host or device memory; peers may write here, and nowhere else

  EP_ANYWHERE Posting& posting(int link, int staging_buffer) const {
    return reinterpret_cast<Posting*>(base)[staging_buffer * links + link];
  }
  // From the proxy to the kernels: how often the staging buffer has come here. It publishes the
  // buffer, and rises only once this end's own last write no longer needs that.
  EP_ANYWHERE uint64_t& landings(int link, int staging_buffer) const {
    return reinterpret_cast<uint64_t*>(base + landings_at())[staging_buffer * links + link];
  }
  EP_ANYWHERE char* buffer(int link, int staging_buffer) const {
    return buffers + (int64_t{link} * shape.per_link + staging_buffer) * shape.bytes;
  }

  EP_ANYWHERE int64_t landings_at() const { return page_up(count() * sizeof(Posting)); }
  EP_ANYWHERE int64_t flag_bytes() const {
    return landings_at() + page_up(count() * sizeof(uint64_t));
  }
  EP_ANYWHERE int64_t buffer_bytes() const { return count() * shape.bytes; }

 private:
  EP_ANYWHERE int64_t count() const { return int64_t{links} * shape.per_link; }
  EP_ANYWHERE static int64_t page_up(int64_t bytes) { return round_up(bytes, int64_t{4096}); }
};

}  // namespace ep
