// CUDA segments come from cuMemCreate and travel as file descriptors. Unlike the older CUDA IPC,
// a peer's mapping stays valid after the owner has exited. To the other machines of an NVLink
// domain they travel as fabric handles.
#include <unistd.h>

#include <atomic>
#include <cstring>

#include "platform/cuda/driver.h"
#include "platform/runtime.h"

namespace ep::platform {
namespace {

constexpr auto kDescriptor = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
constexpr auto kFabric = CU_MEM_HANDLE_TYPE_FABRIC;

std::atomic<bool> uses_fabric_handles = false;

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

  void create(size_t bytes, bool has_fabric_handle) {
    has_fabric_handle_ = has_fabric_handle;
    CUmemAllocationProp properties{};
    properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.requestedHandleTypes =
        has_fabric_handle ? CUmemAllocationHandleType(kDescriptor | kFabric) : kDescriptor;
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
    if (handle.descriptor >= 0) {
      void* const descriptor = reinterpret_cast<void*>(intptr_t{handle.descriptor});
      check_driver(EP_DRIVER(cuMemImportFromShareableHandle)(&memory_, descriptor, kDescriptor),
                   "importing a peer's memory");
    } else {
      CUmemFabricHandle token;
      if (handle.token.size() != sizeof token)
        throw std::runtime_error("a malformed fabric handle");
      std::memcpy(&token, handle.token.data(), sizeof token);
      check_driver(EP_DRIVER(cuMemImportFromShareableHandle)(&memory_, &token, kFabric),
                   "importing another machine's memory (the two need one IMEX channel)");
    }
    map();
  }

  SegmentHandle share() const override {
    const DeviceGuard guard(device_);
    SegmentHandle handle{bytes_, -1, {}};
    if (has_fabric_handle_) {
      CUmemFabricHandle token;
      check_driver(EP_DRIVER(cuMemExportToShareableHandle)(&token, memory_, kFabric, 0),
                   "exporting memory as a fabric handle");
      handle.token.assign(reinterpret_cast<const char*>(&token), sizeof token);
    }
    check_driver(
        EP_DRIVER(cuMemExportToShareableHandle)(&handle.descriptor, memory_, kDescriptor, 0),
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
  bool has_fabric_handle_ = false;
};

}  // namespace

std::shared_ptr<Segment> create_segment(int device, size_t bytes, SegmentUse use) {
  const DeviceGuard guard(device);
  auto segment = std::make_shared<CudaSegment>(device);
  segment->create(bytes, uses_fabric_handles);
  if (use == SegmentUse::kFlags) zero_now(segment->data(), segment->bytes());
  return segment;
}

std::shared_ptr<Segment> open_segment(int device, const SegmentHandle& handle) {
  const DeviceGuard guard(device);
  auto segment = std::make_shared<CudaSegment>(device);
  segment->open(handle);
  return segment;
}

// A driver that has them refuses them all the same to a user without an IMEX channel.
std::optional<std::string> use_fabric_handles(int device) try {
  const DeviceGuard guard(device);
  if (!device_attribute(device, CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED)) {
    return "the GPU's driver has no fabric handles";
  }
  CudaSegment trial(device);
  trial.mark_idle();
  trial.create(1, true);
  close(trial.share().descriptor);
  uses_fabric_handles = true;
  return std::nullopt;
} catch (const std::runtime_error& error) {
  return std::string(
             "fabric handles need an IMEX channel in /dev/nvidia-caps-imex-channels, and ") +
         error.what();
}

}  // namespace ep::platform
