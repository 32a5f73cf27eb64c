// The CPU's back end, $REAL_BACKEND, with the device memory of gpu_direct.h.
#include <dlfcn.h>

#include "gpu_direct.h"
#include "runtime/backend.h"

namespace stand_in {
namespace {

using namespace ep;

const Backend& real() {
  static const Backend* const loaded = reinterpret_cast<decltype(&ep_backend)>(
      dlsym(dlopen(std::getenv("REAL_BACKEND"), RTLD_NOW), "ep_backend"))();
  return *loaded;
}

class GpuBackend final : public Backend {
 public:
  std::optional<std::string> rdma_obstacle(int) const override {
    if (has_fault("incapable")) return "the GPU says no";
    return std::nullopt;
  }
  std::shared_ptr<DeviceBuffers> create_device_buffers(int, size_t bytes) const override {
    if (has_fault("full")) throw std::bad_alloc();
    return std::make_shared<GpuMemory>(bytes);
  }

  std::optional<std::string> use_fabric_handles(int device) const override {
    return real().use_fabric_handles(device);
  }
  std::shared_ptr<Segment> create_segment(int device, size_t bytes) const override {
    return real().create_segment(device, bytes);
  }
  std::shared_ptr<Segment> open_segment(int device, const SegmentHandle& handle) const override {
    return real().open_segment(device, handle);
  }

  std::vector<KernelShape> kernel_shapes() const override { return real().kernel_shapes(); }
  std::string architectures() const override { return real().architectures(); }
  bool overlaps_processes(int device) const override { return real().overlaps_processes(device); }
  void let_pool_grow(bool may_grow) const override { real().let_pool_grow(may_grow); }
  std::shared_ptr<Segment> pool_segment(uintptr_t at) const override {
    return real().pool_segment(at);
  }
  std::unique_ptr<Endpoint> create_endpoint(const EndpointConfig& config) const override {
    return real().create_endpoint(config);
  }
  size_t endpoint_bytes(const EndpointConfig& config) const override {
    return real().endpoint_bytes(config);
  }
  std::shared_ptr<CodeObject> load_code_object(int device, std::string_view image) const override {
    return real().load_code_object(device, image);
  }
};

}  // namespace
}  // namespace stand_in

const ep::Backend* ep_backend() {
  static const stand_in::GpuBackend backend;
  return &backend;
}

extern "C" size_t device_bytes() {
  auto& all = stand_in::GpuMemory::all();
  const std::lock_guard lock(all.mutex);
  size_t bytes = 0;
  for (const auto* memory : all.living) bytes += memory->region().bytes.size();
  return bytes;
}
