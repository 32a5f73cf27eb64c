// Staging buffers for RDMA on HIP. They are uncached, as flags are, since a NIC's writes need not
// reach the L2 cache.
#include "platform/gpu/device_buffers.h"

#include <dlfcn.h>

#include <atomic>

namespace ep::platform {
namespace {

// HIP has no call for this before ROCm 7, so it is ROCr's, which HIP has loaded.
void export_dmabuf(Region& region) {
  const std::unique_ptr<void, int (*)(void*)> rocr(
      dlopen("libhsa-runtime64.so.1", RTLD_NOW | RTLD_NOLOAD), dlclose);
  if (!rocr) return;
  const auto call = reinterpret_cast<int (*)(const void*, size_t, int*, uint64_t*)>(
      dlsym(rocr.get(), "hsa_amd_portable_export_dmabuf"));
  if (call == nullptr ||
      call(region.bytes.data(), region.bytes.size(), &region.dmabuf, &region.dmabuf_offset) != 0) {
    region.dmabuf = -1;
  }
}

// Null on a GPU that has none to flush.
volatile unsigned* hdp_flush_register(int device) {
  unsigned* address = nullptr;
  // This attribute is a pointer, whatever the parameter's type says.
  check(hipDeviceGetAttribute(reinterpret_cast<int*>(&address), hipDeviceAttributeHdpMemFlushCntl,
                              device),
        "finding the HDP's flush register");
  return address;
}

class HipBuffers final : public GpuBuffers {
 public:
  HipBuffers(std::shared_ptr<void> owner, const Region& region)
      : GpuBuffers(std::move(owner), region), hdp_flush_(hdp_flush_register(region.device)) {}

  // HIP has no call for this either. Writes over PCIe pass through the GPU's host data path (HDP),
  // which may hold them back, and a read over PCIe cannot overtake them.
  void flush_writes() const override {
    std::atomic_thread_fence(std::memory_order_seq_cst);
    if (hdp_flush_ != nullptr) *hdp_flush_ = 1;
    std::atomic_thread_fence(std::memory_order_seq_cst);
    [[maybe_unused]] const unsigned word = *reinterpret_cast<volatile unsigned*>(data());
    std::atomic_thread_fence(std::memory_order_seq_cst);
  }

 private:
  volatile unsigned* const hdp_flush_;
};

}  // namespace

std::optional<std::string> rdma_obstacle(int device) {
  int is_large = 0;
  check(hipDeviceGetAttribute(&is_large, hipDeviceAttributeIsLargeBar, device),
        "asking about the BAR");
  if (is_large) return std::nullopt;
  return "the GPU does not show all its memory on PCIe (large BAR)";
}

std::shared_ptr<DeviceBuffers> create_device_buffers(int device, size_t bytes) {
  const std::shared_ptr<Segment> memory = create_segment(device, bytes, SegmentUse::kFlags);
  Region region{{memory->data(), bytes}, MemoryKind::kRocm, device};
  export_dmabuf(region);
  return std::make_shared<HipBuffers>(memory, region);
}

}  // namespace ep::platform
