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
  // On the default stream it would wait for whatever the program runs there.
  EP_GPU(Stream_t) own = nullptr;
  check(EP_GPU(StreamCreateWithFlags)(&own, EP_GPU(StreamNonBlocking)), "creating a stream");
  auto error = EP_GPU(MemcpyAsync)(to, from, bytes, EP_GPU(MemcpyDefault), own);
  if (error == EP_GPU(Success)) error = EP_GPU(StreamSynchronize)(own);
  ignore(EP_GPU(StreamDestroy)(own));
  check(error, "a copy");
}

}  // namespace ep::platform
