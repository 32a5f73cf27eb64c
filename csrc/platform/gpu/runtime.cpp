#include "platform/runtime.h"

#include <algorithm>
#include <cstring>

namespace ep::platform {

std::string architectures() { return EP_ARCHITECTURES; }

std::shared_ptr<void> allocate_on_device(int device, size_t bytes) {
  const DeviceGuard guard(device);
  void* memory = nullptr;
  check(EP_GPU(Malloc)(&memory, std::max<size_t>(bytes, 1)), "allocating device memory");
  std::shared_ptr<void> owner(memory, [device](void* pointer) {
    const DeviceGuard on_device(device);
    ignore(EP_GPU(Free)(pointer));
  });
  zero_now(memory, bytes);
  return owner;
}

std::shared_ptr<void> allocate_shared_with_host(int device, size_t bytes) {
  const DeviceGuard guard(device);
  void* memory = nullptr;
  check(allocate_mapped(&memory, bytes), "allocating pinned memory");
  std::memset(memory, 0, bytes);
  return {memory, [device](void* pointer) {
            const DeviceGuard on_device(device);
            ignore(free_mapped(pointer));
          }};
}

void copy_now(int device, void* to, const void* from, size_t bytes) {
  const DeviceGuard guard(device);
  check(EP_GPU(Memcpy)(to, from, bytes, EP_GPU(MemcpyDefault)), "a copy");
  // A copy from pageable memory can return before it has reached the device.
  check(EP_GPU(StreamSynchronize)(nullptr), "a copy");
}

}  // namespace ep::platform
