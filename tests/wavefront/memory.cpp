// The emulated device's memory. Each allocation is an anonymous file, which a peer opens in /proc.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <map>
#include <mutex>

#include "hip/hip_runtime_api.h"

namespace {

struct Allocation {
  int descriptor;
  size_t bytes;
};

struct Allocations {
  std::mutex mutex;
  std::map<void*, Allocation> by_address;
};

// Never destroyed: tensors may outlive static destructors.
Allocations& allocations = *new Allocations;

hipError_t map(void** memory, int descriptor, size_t bytes) {
  *memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
  if (*memory == MAP_FAILED) {
    close(descriptor);
    return hipErrorMemoryAllocation;
  }
  const std::lock_guard lock(allocations.mutex);
  allocations.by_address[*memory] = {descriptor, bytes};
  return hipSuccess;
}

}  // namespace

hipError_t hipMalloc(void** memory, size_t bytes) {
  const size_t most = size_t(sysconf(_SC_PHYS_PAGES)) * sysconf(_SC_PAGE_SIZE);
  if (bytes > most) return hipErrorMemoryAllocation;
  const int descriptor = memfd_create("ep", MFD_CLOEXEC);
  if (descriptor < 0) return hipErrorMemoryAllocation;
  return map(memory, descriptor, ftruncate(descriptor, off_t(bytes)) == 0 ? bytes : 0);
}

hipError_t hipFree(void* memory) {
  const std::lock_guard lock(allocations.mutex);
  const auto node = allocations.by_address.extract(memory);
  if (node.empty()) return hipErrorInvalidValue;
  munmap(memory, node.mapped().bytes);
  close(node.mapped().descriptor);
  return hipSuccess;
}

hipError_t hipIpcGetMemHandle(hipIpcMemHandle_t* handle, void* memory) {
  const std::lock_guard lock(allocations.mutex);
  const auto found = allocations.by_address.find(memory);
  if (found == allocations.by_address.end()) return hipErrorInvalidValue;
  *handle = {};
  std::snprintf(handle->reserved, sizeof(handle->reserved), "/proc/%d/fd/%d", getpid(),
                found->second.descriptor);
  return hipSuccess;
}

hipError_t hipIpcOpenMemHandle(void** memory, hipIpcMemHandle_t handle, unsigned) {
  const int descriptor = open(handle.reserved, O_RDWR | O_CLOEXEC);
  if (descriptor < 0) return hipErrorInvalidValue;
  return map(memory, descriptor, lseek(descriptor, 0, SEEK_END));
}
