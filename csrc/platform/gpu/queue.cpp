#include "platform/gpu/queue.h"

#include "kernels/context.h"

namespace ep::platform {

Queue::Queue(int device, int blocks, int warp_bytes)
    : device_(device), blocks_(blocks), shared_bytes_(warp_bytes * kBlockWarps) {
  const DeviceGuard guard(device_);
  check(EP_GPU(EventCreateWithFlags)(&last_launch_, EP_GPU(EventDisableTiming)),
        "creating an event");
}

Queue::~Queue() {
  const DeviceGuard guard(device_);
  ignore(EP_GPU(EventSynchronize)(last_launch_));
  ignore(EP_GPU(EventDestroy)(last_launch_));
}

void Queue::load_entry(const void* entry) {
  const DeviceGuard guard(device_);
  // The attribute belongs to the kernel, which other exchanges may share: allow for any of them.
  check(EP_GPU(FuncSetAttribute)(entry, EP_GPU(FuncAttributeMaxDynamicSharedMemorySize),
                                 RowList::bytes(kMaxTopK) * kBlockWarps),
        "loading the kernels (built for " EP_ARCHITECTURES ")");
  int per_multiprocessor = 0;
  int multiprocessors = 0;
  check(EP_GPU(OccupancyMaxActiveBlocksPerMultiprocessor)(&per_multiprocessor, entry, kBlockThreads,
                                                          shared_bytes_),
        "querying occupancy");
  check(EP_GPU(DeviceGetAttribute)(&multiprocessors, kMultiprocessorCount, device_),
        "counting multiprocessors");
  if (blocks_ > per_multiprocessor * multiprocessors) {
    throw std::runtime_error("num_sms is " + std::to_string(blocks_) + ", but only " +
                             std::to_string(per_multiprocessor * multiprocessors) +
                             " blocks fit on the device at once");
  }
}

void Queue::launch_entry(const void* entry, void* params, int blocks, Stream stream) {
  const DeviceGuard guard(device_);
  const auto native = reinterpret_cast<EP_GPU(Stream_t)>(stream);
  if (stream != last_stream_) {
    check(EP_GPU(StreamWaitEvent)(native, last_launch_, 0), "ordering streams");
    last_stream_ = stream;
  }
  check(EP_GPU(LaunchCooperativeKernel)(entry, dim3(blocks), dim3(kBlockThreads), &params,
                                        shared_bytes_, native),
        "launching a kernel");
}

void Queue::end_call() {
  const DeviceGuard guard(device_);
  check(EP_GPU(EventRecord)(last_launch_, reinterpret_cast<EP_GPU(Stream_t)>(last_stream_)),
        "recording an event");
}

bool Queue::idle() const {
  const DeviceGuard guard(device_);
  const auto status = EP_GPU(EventQuery)(last_launch_);
  if (status == EP_GPU(ErrorNotReady)) {
    ignore(EP_GPU(GetLastError)());
    return false;
  }
  check(status, "a kernel");
  return true;
}

}  // namespace ep::platform
