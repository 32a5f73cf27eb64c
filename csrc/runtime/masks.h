// What a host needs of its kernels to mask a rank. Any thread may use it while kernels wait, but
// only one at a time may read or write the flags.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace ep {

// A kernel's long wait for its peers.
struct Stall {
  uint64_t since = 0;  // tells one from the next; 0 if there is none
  std::vector<int> ranks;
  std::vector<int> unreachable;  // those of them that the proxy has given up on
};

// With the counts that came with it.
struct SentHeader {
  uint64_t epoch;
  std::string bytes;
};

class Masks {
 public:
  virtual ~Masks() = default;

  virtual Stall stall() const = 0;
  // kGone, kSuspected or an epoch, in that order.
  virtual void set(int rank, uint64_t mask) = 0;
  // Those that have an epoch. It rises before any kernel acts on that.
  virtual int count() const = 0;
  // Of a suspected rank. No kernel has accepted a later one.
  virtual std::vector<SentHeader> last_headers(int rank) = 0;
  // One that has reached another rank, unless this rank has it.
  virtual void supply(int rank, const SentHeader&) = 0;
  // Fails the present wait, and any later one.
  virtual void interrupt() = 0;
};

}  // namespace ep
