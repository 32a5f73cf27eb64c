// What host code may use of the platform that this library is built for.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>

#include "gemm/code_object.h"
#include "runtime/segment.h"
#include "transport/device_buffers.h"
#include "types.h"

// These define kBlockWarps, kRingsDoorbell, kSegmentGranularity, Kernel<Params> and Queue.
#ifdef EP_PLATFORM_HOST
#include "platform/host/queue.h"
#else
#include "platform/gpu/queue.h"
#endif

namespace ep::platform {

std::string architectures();
bool overlaps_processes(int device);
double ticks_per_second(int device);

// A segment for flags starts as zeros.
std::shared_ptr<Segment> create_segment(int device, size_t bytes, SegmentUse);
std::shared_ptr<Segment> open_segment(int device, const SegmentHandle&);
std::optional<std::string> use_fabric_handles(int device);

std::optional<std::string> rdma_obstacle(int device);
// Of a multiple of kSegmentGranularity.
std::shared_ptr<DeviceBuffers> create_device_buffers(int device, size_t bytes);

std::shared_ptr<CodeObject> load_code_object(int device, std::string_view image);

// Both kinds of memory start as zeros.
std::shared_ptr<void> allocate_on_device(int device, size_t bytes);
std::shared_ptr<void> allocate_shared_with_host(int device, size_t bytes);
// In either direction; done on return. It waits for no kernel, which sees an aligned word change
// all at once.
void copy_now(int device, void* to, const void* from, size_t bytes);

template <class T>
class DeviceArray {
 public:
  DeviceArray(int device, size_t size)
      : device_(device), memory_(allocate_on_device(device, size * sizeof(T))) {}

  T* data() const { return static_cast<T*>(memory_.get()); }
  void write(size_t first, std::span<const T> values) {
    copy_now(device_, data() + first, values.data(), values.size_bytes());
  }
  T read(size_t index) const {
    T value;
    copy_now(device_, &value, data() + index, sizeof(T));
    return value;
  }

 private:
  int device_;
  std::shared_ptr<void> memory_;
};

}  // namespace ep::platform
