#include "runtime/backend.h"

#include "kernels/table.h"
#include "platform/runtime.h"
#include "runtime/platform_endpoint.h"
#include "runtime/pool.h"

namespace ep {
namespace {

class PlatformBackend final : public Backend {
 public:
  std::vector<KernelShape> kernel_shapes() const override {
    std::vector<KernelShape> shapes;
    for (const KernelSet& kernels : kernel_table()) shapes.push_back(kernels.shape);
    return shapes;
  }
  std::string architectures() const override { return platform::architectures(); }
  bool overlaps_processes(int device) const override {
    return platform::overlaps_processes(device);
  }
  std::shared_ptr<Segment> create_segment(int device, size_t bytes) const override {
    return platform::create_segment(device, bytes, SegmentUse::kRows);
  }
  std::shared_ptr<Segment> open_segment(int device, const SegmentHandle& handle) const override {
    return platform::open_segment(device, handle);
  }
  std::optional<std::string> use_fabric_handles(int device) const override {
    return platform::use_fabric_handles(device);
  }
  void let_pool_grow(bool may_grow) const override { ep::let_pool_grow(may_grow); }
  std::shared_ptr<Segment> pool_segment(uintptr_t pointer) const override {
    return find_pool_segment(pointer);
  }
  std::optional<std::string> rdma_obstacle(int device) const override {
    return platform::rdma_obstacle(device);
  }
  std::shared_ptr<DeviceBuffers> create_device_buffers(int device, size_t bytes) const override {
    return platform::create_device_buffers(device, round_up(bytes, platform::kSegmentGranularity));
  }
  std::unique_ptr<Endpoint> create_endpoint(const EndpointConfig& config) const override {
    return make_platform_endpoint(config);
  }
  size_t endpoint_bytes(const EndpointConfig& config) const override {
    return platform_endpoint_bytes(config);
  }
  std::shared_ptr<CodeObject> load_code_object(int device, std::string_view image) const override {
    return platform::load_code_object(device, image);
  }
};

}  // namespace
}  // namespace ep

const ep::Backend* ep_backend() {
  static const ep::PlatformBackend backend;
  return &backend;
}
