// Copies between a rank's flags and its host while a kernel waits for the outcome.
//
// No call of the GPU's runtime can be relied on then. It may block on a lock that another thread
// holds until that kernel ends, as in freeing memory, or be queued behind the kernel. So a waiting
// kernel makes the copy itself. In case none is waiting, another thread launches one.
#pragma once

#include <atomic>
#include <chrono>
#include <cstring>
#include <future>
#include <stdexcept>
#include <thread>

#include "platform/runtime.h"
#include "protocol/calls.h"

namespace ep {

// One thread at a time. Addresses and sizes are multiples of 8 bytes, and so is what a kernel sees
// change at once.
class HostCopies {
 public:
  HostCopies(int device, platform::Kernel<HostCopy*> kernel, HostCopy& copy, size_t most_bytes,
             double timeout_seconds)
      : kernel_(kernel),
        copy_(copy),
        timeout_(timeout_seconds),
        claimed_(device, 1),
        buffer_(platform::allocate_shared_with_host(device, most_bytes)),
        queue_(device, 1, 1),
        stream_(queue_.own_stream()) {
    copy_.claimed = claimed_.data();
    queue_.load(kernel_);
  }

  void read(void* to, void* on_device, size_t bytes) {
    copy(buffer_.get(), on_device, bytes);
    std::memcpy(to, buffer_.get(), bytes);
  }

  void write(void* on_device, const void* from, size_t bytes) {
    std::memcpy(buffer_.get(), from, bytes);
    copy(on_device, buffer_.get(), bytes);
  }

 private:
  void copy(void* to, void* from, size_t bytes) {
    using namespace std::chrono_literals;
    const uint64_t number = copy_.asked + 1;
    copy_.to = static_cast<uint64_t*>(to);
    copy_.from = static_cast<uint64_t*>(from);
    copy_.words = int32_t(bytes / sizeof(uint64_t));
    std::atomic_ref(copy_.asked).store(number, std::memory_order_release);
    const auto start = std::chrono::steady_clock::now();
    for (bool is_launched = false;
         std::atomic_ref(copy_.done).load(std::memory_order_acquire) != number;) {
      if (launch_.valid() && launch_.wait_for(0s) == std::future_status::ready) launch_.get();
      if (!is_launched && !launch_.valid()) {
        launch_ = std::async(std::launch::async, [this] { launch(); });
        is_launched = true;
      }
      if (std::chrono::steady_clock::now() - start > timeout_)
        throw std::runtime_error("the device runs no kernel");
      std::this_thread::sleep_for(50us);
    }
  }

  void launch() {
    const platform::Queue::Call call(queue_, stream_, nullptr);
    queue_.launch(kernel_, &copy_, 1);
    queue_.end_call();
  }

  const platform::Kernel<HostCopy*> kernel_;
  HostCopy& copy_;
  const std::chrono::duration<double> timeout_;
  platform::DeviceArray<uint64_t> claimed_;
  std::shared_ptr<void> buffer_;
  // Last, so that they drain before any memory goes.
  platform::Queue queue_;
  const Stream stream_;
  std::future<void> launch_;
};

}  // namespace ep
