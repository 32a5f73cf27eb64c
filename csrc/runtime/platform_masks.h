// The host's reads and writes of its own flags, none of which waits for a kernel.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstring>
#include <stdexcept>

#include "kernels/context.h"
#include "runtime/host_copies.h"
#include "runtime/masks.h"

namespace ep {

class PlatformMasks final : public Masks {
 public:
  PlatformMasks(int device, Flags flags, Mailbox& mailbox, platform::Kernel<HostCopy*> kernel,
                double timeout_seconds)
      : device_(device),
        flags_(flags),
        mailbox_(mailbox),
        copies_(device, kernel, mailbox.copy, std::max(kFieldBytes, counts_bytes()),
                timeout_seconds) {}

  Stall stall() const override {
    Stall stall{std::atomic_ref(mailbox_.waiting_since).load(), {}, {}};
    for (int rank = 0; stall.since != 0 && rank < flags_.ranks; ++rank) {
      if (std::atomic_ref(mailbox_.awaited[rank]).load() == 0) continue;
      stall.ranks.push_back(rank);
      if (std::atomic_ref(mailbox_.gone[rank]).load() != 0) stall.unreachable.push_back(rank);
    }
    return stall;
  }

  void set(int rank, uint64_t mask) override {
    if (mask < kSuspected) write(flags_.masked_ranks(), uint64_t(++count_));
    write(flags_.mask(rank), mask);
  }

  int count() const override { return count_; }

  std::vector<SentHeader> last_headers(int rank) override {
    std::vector<SentHeader> headers;
    for (const uint64_t parity : {0, 1}) {
      const uint64_t epoch = read(flags_.header(parity, rank).epoch);
      if (epoch == 0) continue;
      std::string bytes(kFieldBytes + counts_bytes(), 0);
      copies_.read(bytes.data(), &flags_.header(parity, rank), kFieldBytes);
      copies_.read(&bytes[kFieldBytes], flags_.counts(parity, rank), counts_bytes());
      headers.push_back({epoch, std::move(bytes)});
    }
    return headers;
  }

  void supply(int rank, const SentHeader& sent) override {
    if (sent.bytes.size() != kFieldBytes + counts_bytes())
      throw std::invalid_argument("a header has the wrong length");
    Header& header = flags_.header(sent.epoch, rank);
    if (read(header.epoch) >= sent.epoch) return;
    copies_.write(&header, sent.bytes.data(), kFieldBytes);
    copies_.write(flags_.counts(sent.epoch, rank), &sent.bytes[kFieldBytes], counts_bytes());
    write(header.epoch, sent.epoch);
  }

  void interrupt() override { std::atomic_ref(mailbox_.interrupted).store(1); }

  // While no kernel of an active rank runs. All are active afterwards.
  void clear() {
    const std::string zeros(Flags::bytes(flags_.ranks, 0), 0);
    platform::copy_now(device_, flags_.base, zeros.data(), zeros.size());
    std::memset(mailbox_.gone, 0, sizeof(mailbox_.gone));
    count_ = 0;
  }

 private:
  static constexpr size_t kFieldBytes = offsetof(Header, epoch);

  size_t counts_bytes() const { return flags_.most_columns * sizeof(int32_t); }

  uint64_t read(uint64_t& word) {
    uint64_t value;
    copies_.read(&value, &word, sizeof(value));
    return value;
  }
  void write(uint64_t& word, uint64_t value) { copies_.write(&word, &value, sizeof(value)); }

  const int device_;
  const Flags flags_;
  Mailbox& mailbox_;
  HostCopies copies_;
  std::atomic<int> count_ = 0;
};

}  // namespace ep
