// HIP segments travel as IPC handles. Flags are uncached. Rows are cached, since GEMMs read them;
// docs/maintainers/protocol.md says why peers still see them.
#include <cstring>

#include "platform/runtime.h"

namespace ep::platform {
namespace {

class HipSegment final : public Segment {
 public:
  explicit HipSegment(int device) : device_(device) {}

  ~HipSegment() override {
    if (data_ == nullptr) return;
    const DeviceGuard guard(device_);
    if (!is_idle_) ignore(hipDeviceSynchronize());
    ignore(owned_ ? hipFree(data_) : hipIpcCloseMemHandle(data_));
  }

  void create(size_t bytes, SegmentUse use) {
    void* memory = nullptr;
    const unsigned kind =
        use == SegmentUse::kFlags ? hipDeviceMallocUncached : hipDeviceMallocDefault;
    check(hipExtMallocWithFlags(&memory, bytes, kind), "allocating device memory");
    data_ = static_cast<char*>(memory);
    bytes_ = bytes;
    owned_ = true;
  }

  void open(const SegmentHandle& handle) {
    hipIpcMemHandle_t token;
    if (handle.token.size() != sizeof(token)) throw std::runtime_error("a malformed IPC handle");
    std::memcpy(&token, handle.token.data(), sizeof(token));
    void* memory = nullptr;
    check(hipIpcOpenMemHandle(&memory, token, hipIpcMemLazyEnablePeerAccess),
          "importing a peer's memory (the GPUs need peer access to each other)");
    data_ = static_cast<char*>(memory);
    bytes_ = handle.bytes;
  }

  SegmentHandle share() const override {
    const DeviceGuard guard(device_);
    hipIpcMemHandle_t token;
    check(hipIpcGetMemHandle(&token, data_),
          "exporting memory (some drivers need HSA_ENABLE_IPC_MODE_LEGACY=0)");
    return {bytes_, -1, std::string(reinterpret_cast<const char*>(&token), sizeof(token))};
  }

 private:
  int device_;
  bool owned_ = false;
};

}  // namespace

std::shared_ptr<Segment> create_segment(int device, size_t bytes, SegmentUse use) {
  const DeviceGuard guard(device);
  auto segment = std::make_shared<HipSegment>(device);
  segment->create(round_up(bytes, kSegmentGranularity), use);
  if (use == SegmentUse::kFlags) zero_now(segment->data(), segment->bytes());
  return segment;
}

std::shared_ptr<Segment> open_segment(int device, const SegmentHandle& handle) {
  const DeviceGuard guard(device);
  auto segment = std::make_shared<HipSegment>(device);
  segment->open(handle);
  return segment;
}

std::optional<std::string> use_fabric_handles(int) { return "HIP has no fabric handles"; }

}  // namespace ep::platform
