// Staging buffers in a GPU's memory, which NICs read and write themselves (GPUDirect RDMA).
#pragma once

#include <cstdint>
#include <span>

namespace ep {

enum class MemoryKind { kHost, kCuda, kRocm };

// What a NIC is told of the memory that it is to use. The host may touch only its own kind.
struct Region {
  std::span<char> bytes;
  MemoryKind kind = MemoryKind::kHost;
  int device = 0;
  int dmabuf = -1;  // a descriptor, if the driver exports one
  uint64_t dmabuf_offset = 0;
};

// They start as zeros. Failures throw std::runtime_error.
class DeviceBuffers {
 public:
  DeviceBuffers() = default;
  DeviceBuffers(const DeviceBuffers&) = delete;
  DeviceBuffers& operator=(const DeviceBuffers&) = delete;
  virtual ~DeviceBuffers() = default;

  // For the kernels.
  virtual char* data() const = 0;
  virtual Region region() const = 0;
  // Into them or out of them; done on return.
  virtual void copy(void* to, const void* from, size_t bytes) const = 0;

  // Makes their device the calling thread's for good. A thread that drives a NIC does this first.
  virtual void select_device() const = 0;
  // A write's completion reaches the host by another way than its bytes reach the GPU. After this,
  // running kernels see all writes that have completed. It waits for no kernel.
  virtual void flush_writes() const = 0;
};

}  // namespace ep
