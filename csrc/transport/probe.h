// Tries a NIC on writes to itself, before an exchange relies on it.
#pragma once

#include <algorithm>
#include <random>
#include <thread>

#include "transport/open_transport.h"

namespace ep {

class Probe final : private Transport::Listener {
 public:
  Probe(const Offer& offer, const DeviceBuffers* on_device)
      : on_device_(on_device),
        transport_(open_transport({offer}, on_device ? on_device->region() : Region{on_host_})) {
    transport_->add_peer(0, transport_->address());
  }

  void run(double seconds) {
    const auto deadline = Clock::now() + std::chrono::duration<double>(seconds);
    std::generate_n(on_host_.begin(), kBytes,
                    [random = std::minstd_rand()]() mutable { return char(random()); });
    if (on_device_) on_device_->copy(on_device_->data(), on_host_.data(), on_host_.size());
    // Providers move a credit, a header and a run of rows in different ways.
    const Write writes[] = {{0, 0, kBytes, 0, 0, 0},
                            {0, 0, kBytes, kShortBytes, 0, 0},
                            {0, kShortBytes, kBytes + kShortBytes, kBytes - kShortBytes, 0, 0}};
    for (size_t issued = 0; std::min(written_, arrived_) < std::size(writes);) {
      if (Clock::now() > deadline) throw std::runtime_error("nothing arrived in time");
      if (issued < std::size(writes) && transport_->write(writes[issued])) ++issued;
      if (!transport_->poll(*this)) std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    if (on_device_) {
      on_device_->flush_writes();
      on_device_->copy(&on_host_[kBytes], on_device_->data() + kBytes, kBytes);
    }
    if (!std::equal(&on_host_[0], &on_host_[kBytes], &on_host_[kBytes])) {
      throw std::runtime_error("other bytes arrived");
    }
  }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr int64_t kBytes = kProbeBytes / 2;  // of the source, which the target follows
  static constexpr int64_t kShortBytes = 128;

  void written(uint32_t) override { ++written_; }
  void write_failed(uint32_t, const std::string& cause) override {
    throw std::runtime_error(cause);
  }
  void arrived(uint64_t) override { ++arrived_; }

  const DeviceBuffers* const on_device_;
  std::vector<char> on_host_ = std::vector<char>(kProbeBytes);
  const std::unique_ptr<Transport> transport_;
  size_t written_ = 0;
  size_t arrived_ = 0;
};

}  // namespace ep
