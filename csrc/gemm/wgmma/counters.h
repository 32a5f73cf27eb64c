// The tile counters of one device. A kernel leaves its counter at zero, so launches that run one
// after another can share one: those of a stream, or of one stream within a graph.
#pragma once

#include <map>

#include "platform/gpu/vendor.h"
#include "types.h"

namespace ep::wgmma {

class Counters {
 public:
  uint32_t* of(Stream stream) {
    auto status = EP_GPU(StreamCaptureStatusNone);
    unsigned long long capture = 0;
    platform::check(
        EP_GPU(StreamGetCaptureInfo)(reinterpret_cast<EP_GPU(Stream_t)>(stream), &status, &capture),
        "asking about graph capture");
    const bool captured = status != EP_GPU(StreamCaptureStatusNone);
    Holder& holder = holders_[{stream, captured}];
    if (holder.counter == nullptr || (captured && holder.capture != capture)) {
      holder = {take(), capture};
    }
    return holder.counter;
  }

 private:
  static constexpr size_t kBatch = 4096;

  struct Holder {
    uint32_t* counter = nullptr;
    unsigned long long capture = 0;
  };

  // Nothing tells when a graph has gone, so its four bytes are never used again.
  uint32_t* take() {
    if (unused_ == 0) {
      batch_ = allocate_batch();
      unused_ = kBatch;
    }
    return batch_ + --unused_;
  }

  // In a way that a capture in progress allows.
  static uint32_t* allocate_batch() {
    auto mode = EP_GPU(StreamCaptureModeRelaxed);
    platform::ignore(EP_GPU(ThreadExchangeStreamCaptureMode)(&mode));
    void* memory = nullptr;
    EP_GPU(Stream_t) own = nullptr;
    auto error = EP_GPU(StreamCreateWithFlags)(&own, EP_GPU(StreamNonBlocking));
    if (!error) error = EP_GPU(Malloc)(&memory, kBatch * sizeof(uint32_t));
    if (!error) error = EP_GPU(MemsetAsync)(memory, 0, kBatch * sizeof(uint32_t), own);
    if (!error) error = EP_GPU(StreamSynchronize)(own);
    if (own != nullptr) platform::ignore(EP_GPU(StreamDestroy)(own));
    platform::ignore(EP_GPU(ThreadExchangeStreamCaptureMode)(&mode));
    platform::check(error, "allocating tile counters");
    return static_cast<uint32_t*>(memory);
  }

  std::map<std::pair<Stream, bool>, Holder> holders_;
  uint32_t* batch_ = nullptr;
  size_t unused_ = 0;
};

}  // namespace ep::wgmma
