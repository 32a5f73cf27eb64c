// The completion data of a write. Verbs carries no more than 32 bits.
#pragma once

#include <cstdint>

namespace ep {

// A posting that is too large for one write goes in pieces. Each says how many there are, so the
// receiver can count them in any order.
struct Label {
  static constexpr int kMaxLinks = 1 << 10;
  static constexpr int kMaxStagingBuffers = 1 << 8;
  static constexpr int kMaxPieces = 1 << 14;

  int link;  // the receiver's number for it
  int staging_buffer;
  int pieces;

  uint32_t packed() const {
    return (uint32_t(pieces - 1) * kMaxStagingBuffers + staging_buffer) * kMaxLinks + link;
  }
  static Label unpack(uint32_t bits) {
    return {int(bits % kMaxLinks), int(bits / kMaxLinks % kMaxStagingBuffers),
            int(bits / kMaxLinks / kMaxStagingBuffers) + 1};
  }
};

}  // namespace ep
