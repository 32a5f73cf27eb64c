// What a back-end library offers. The bindings load one on demand and see nothing else of it.
#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#include "gemm/code_object.h"
#include "runtime/endpoint.h"
#include "runtime/segment.h"

namespace ep {

class Backend {
 public:
  virtual ~Backend() = default;

  // The kernels that were built. `EndpointConfig::kernel` is an index into this list.
  virtual std::vector<KernelShape> kernel_shapes() const = 0;
  // The instruction sets that the kernels use.
  virtual std::string architectures() const = 0;
  // Whether kernels of different processes run at the same time on this device.
  virtual bool overlaps_processes(int device) const = 0;

  // Throws std::bad_alloc when the memory is not to be had.
  virtual std::shared_ptr<Segment> create_segment(int device, size_t bytes) const = 0;
  virtual std::shared_ptr<Segment> open_segment(int device, const SegmentHandle&) const = 0;
  // Lets other machines of an NVLink domain open the segments that this process makes from now on,
  // by their tokens. Gives the reason if it cannot.
  virtual std::optional<std::string> use_fabric_handles(int device) const = 0;
  // Whether torch's memory pools may take new segments on this thread.
  virtual void let_pool_grow(bool) const = 0;
  // The segment behind a block of torch's memory pool, or null.
  virtual std::shared_ptr<Segment> pool_segment(uintptr_t pointer) const = 0;

  // Why NICs cannot use that device's memory, if it says so.
  virtual std::optional<std::string> rdma_obstacle(int device) const = 0;
  virtual std::shared_ptr<DeviceBuffers> create_device_buffers(int device, size_t bytes) const = 0;

  virtual std::unique_ptr<Endpoint> create_endpoint(const EndpointConfig&) const = 0;
  // What an endpoint allocates, whatever the batch.
  virtual size_t endpoint_bytes(const EndpointConfig&) const = 0;

  // The driver takes no length, so the caller has checked that the image is whole.
  virtual std::shared_ptr<CodeObject> load_code_object(int device,
                                                       std::string_view image) const = 0;
};

}  // namespace ep

extern "C" EP_EXPORT const ep::Backend* ep_backend();
