// CUDA segments come from cuMemCreate and travel as file descriptors. Unlike the older CUDA IPC,
// a peer's mapping stays valid after the owner has exited.
#include "platform/cuda/driver.h"
#include "platform/runtime.h"

namespace ep::platform {
namespace {

constexpr auto kHandleType = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

class CudaSegment final : public Segment {
 public:
  explicit CudaSegment(int device) : device_(device) {}

  ~CudaSegment() override {
    if (!has_memory_) return;
    const DeviceGuard guard(device_);
    if (mapped_) {
      if (!is_idle_) ignore(cudaDeviceSynchronize());  // as cudaFree would; unmapping does not wait
      EP_DRIVER(cuMemUnmap)(address_, bytes_);
    }
    if (address_ != 0) EP_DRIVER(cuMemAddressFree)(address_, bytes_);
    EP_DRIVER(cuMemRelease)(memory_);
  }

  void create(size_t bytes) {
    CUmemAllocationProp properties{};
    properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.requestedHandleTypes = kHandleType;
    properties.location = location();
    size_t granularity = 0;
    check_driver(EP_DRIVER(cuMemGetAllocationGranularity)(&granularity, &properties,
                                                          CU_MEM_ALLOC_GRANULARITY_MINIMUM),
                 "cuMemGetAllocationGranularity");
    bytes_ = round_up(bytes, granularity);
    check_driver(EP_DRIVER(cuMemCreate)(&memory_, bytes_, &properties, 0), "cuMemCreate");
    map();
  }

  void open(const SegmentHandle& handle) {
    bytes_ = handle.bytes;
    void* const descriptor = reinterpret_cast<void*>(intptr_t{handle.descriptor});
    check_driver(EP_DRIVER(cuMemImportFromShareableHandle)(&memory_, descriptor, kHandleType),
                 "importing a peer's memory");
    map();
  }

  SegmentHandle share() const override {
    const DeviceGuard guard(device_);
    SegmentHandle handle{bytes_, -1, {}};
    check_driver(
        EP_DRIVER(cuMemExportToShareableHandle)(&handle.descriptor, memory_, kHandleType, 0),
        "exporting memory");
    return handle;
  }

 private:
  CUmemLocation location() const {
    CUmemLocation location{};
    location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    location.id = device_;
    return location;
  }

  void map() {
    has_memory_ = true;
    check_driver(EP_DRIVER(cuMemAddressReserve)(&address_, bytes_, 0, 0, 0), "cuMemAddressReserve");
    check_driver(EP_DRIVER(cuMemMap)(address_, bytes_, 0, memory_, 0), "cuMemMap");
    mapped_ = true;
    const CUmemAccessDesc access{location(), CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    check_driver(EP_DRIVER(cuMemSetAccess)(address_, bytes_, &access, 1),
                 "enabling access (the GPUs need peer access to each other)");
    data_ = reinterpret_cast<char*>(address_);
  }

  int device_;
  CUmemGenericAllocationHandle memory_ = 0;
  CUdeviceptr address_ = 0;
  bool has_memory_ = false;
  bool mapped_ = false;
};

}  // namespace

std::shared_ptr<Segment> create_segment(int device, size_t bytes, SegmentUse use) {
  const DeviceGuard guard(device);
  auto segment = std::make_shared<CudaSegment>(device);
  segment->create(bytes);
  if (use == SegmentUse::kFlags) zero_now(segment->data(), segment->bytes());
  return segment;
}

std::shared_ptr<Segment> open_segment(int device, const SegmentHandle& handle) {
  const DeviceGuard guard(device);
  auto segment = std::make_shared<CudaSegment>(device);
  segment->open(handle);
  return segment;
}

}  // namespace ep::platform
