// A piece of memory that other processes on this node can map.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

namespace ep {

// Flags need memory that is coherent while a kernel runs, which costs speed on AMD GPUs.
enum class SegmentUse { kRows, kFlags };

// What a peer needs to map a segment: a descriptor or a token, as the platform has it. With both,
// the token is for other machines. Whoever holds the handle closes the descriptor.
struct SegmentHandle {
  size_t bytes = 0;
  int descriptor = -1;
  std::string token;
};

class Segment {
 public:
  Segment() = default;
  Segment(const Segment&) = delete;
  Segment& operator=(const Segment&) = delete;
  virtual ~Segment() = default;

  char* data() const { return data_; }
  size_t bytes() const { return bytes_; }
  virtual SegmentHandle share() const = 0;
  // Says that no kernel uses it, now or later, so that freeing it need not wait for the device.
  void mark_idle() { is_idle_ = true; }

 protected:
  char* data_ = nullptr;
  size_t bytes_ = 0;
  bool is_idle_ = false;
};

// A place in a rank's segments, meaningful in every process: segment number, then offset.
using Address = uint64_t;
inline constexpr int kOffsetBits = 48;
inline constexpr Address kNoAddress = ~Address{0};

}  // namespace ep
