// The completion data of a write. Verbs carries no more than 32 bits.
#pragma once

#include <bit>
#include <cstdint>

namespace ep {

// A posting that is too large for one write goes in pieces. Each says how many there are, so the
// receiver can count them in any order.
struct Label {
  static constexpr int kMaxLinks = 1 << 10;
  static constexpr int kMaxStagingBuffers = 1 << 8;
  static constexpr int kMaxPieces = 1 << 13;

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

// Staging buffers that go back empty share one write, since each write costs TCP a system call and
// a packet. Its label has the top bit set, and its link where a Label has.
struct Credits {
  static constexpr uint32_t kMark = uint32_t{1} << 31;
  static constexpr int kGroup = 16;  // neighbouring staging buffers that one write can return

  int link;
  int group;
  uint16_t members;  // a bit for each

  uint32_t packed() const {
    return kMark | ((uint32_t(members) * kGroups + group) * Label::kMaxLinks + link);
  }
  static Credits unpack(uint32_t bits) {
    return {int(bits % Label::kMaxLinks), int(bits / Label::kMaxLinks % kGroups),
            uint16_t(bits / Label::kMaxLinks / kGroups)};
  }

  // With the number of each staging buffer.
  template <class Visit>
  void each(Visit visit) const {
    for (unsigned rest = members; rest != 0; rest &= rest - 1) {
      visit(group * kGroup + std::countr_zero(rest));
    }
  }

 private:
  static constexpr int kGroups = Label::kMaxStagingBuffers / kGroup;
};

}  // namespace ep
