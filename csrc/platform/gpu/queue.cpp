#include "platform/gpu/queue.h"

namespace ep::platform {

Queue::Queue(int device, int blocks)
    : device_(device), blocks_(blocks), starts_early_(starts_kernels_early(device)) {
  const DeviceGuard guard(device_);
  for (LastCall* call : {&eager_, &captured_}) {
    check(EP_GPU(EventCreateWithFlags)(&call->end, EP_GPU(EventDisableTiming)),
          "creating an event");
  }
}

Queue::~Queue() {
  const DeviceGuard guard(device_);
  ignore(was_captured() ? EP_GPU(DeviceSynchronize)() : EP_GPU(EventSynchronize)(eager_.end));
  for (LastCall* call : {&eager_, &captured_}) ignore(EP_GPU(EventDestroy)(call->end));
}

void Queue::load_entry(const void* entry) {
  const DeviceGuard guard(device_);
  check(
      EP_GPU(FuncSetAttribute)(entry, EP_GPU(FuncAttributeMaxDynamicSharedMemorySize), kBlockBytes),
      "loading the kernels (built for " EP_ARCHITECTURES ")");
  int per_multiprocessor = 0;
  int multiprocessors = 0;
  check(EP_GPU(OccupancyMaxActiveBlocksPerMultiprocessor)(&per_multiprocessor, entry, kBlockThreads,
                                                          kBlockBytes),
        "querying occupancy");
  check(EP_GPU(DeviceGetAttribute)(&multiprocessors, kMultiprocessorCount, device_),
        "counting multiprocessors");
  if (blocks_ > per_multiprocessor * multiprocessors) {
    throw std::runtime_error("num_sms is " + std::to_string(blocks_) + ", but only " +
                             std::to_string(per_multiprocessor * multiprocessors) +
                             " blocks fit on the device at once");
  }
}

Queue::Call::Call(Queue& queue, Stream stream, InterruptCheck) : guard_(queue.device_) {
  queue.begin_call(stream);
}

void Queue::begin_call(Stream stream) {
  const auto native = reinterpret_cast<EP_GPU(Stream_t)>(stream);
  auto status = EP_GPU(StreamCaptureStatusNone);
  unsigned long long capture = 0;
  check(EP_GPU(StreamGetCaptureInfo)(native, &status, &capture), "asking about graph capture");
  // From 1, whatever the vendor's first number is.
  capture = status == EP_GPU(StreamCaptureStatusNone) ? 0 : capture + 1;
  current_ = capture == 0 ? &eager_ : &captured_;
  if (native != current_->stream && capture == current_->capture) {
    check(EP_GPU(StreamWaitEvent)(native, current_->end, 0), "ordering streams");
  }
  current_->stream = native;
  current_->capture = capture;
}

void Queue::launch_entry(const void* entry, bool cooperative, void* params, int blocks) {
  if (cooperative && current_->capture != 0 && !kCapturesCooperativeLaunches) {
    throw std::runtime_error("a graph can capture this call only with ROCm 7 or later");
  }
  const dim3 grid(blocks);
  const dim3 block(kBlockThreads);
  const auto stream = current_->stream;
  check(cooperative
            ? EP_GPU(LaunchCooperativeKernel)(entry, grid, block, &params, kBlockBytes, stream)
            : launch_kernel(entry, grid, block, &params, kBlockBytes, stream, starts_early_),
        "launching a kernel");
}

void Queue::end_call() {
  check(EP_GPU(EventRecord)(current_->end, current_->stream), "recording an event");
}

bool Queue::idle() const {
  const DeviceGuard guard(device_);
  const auto status = EP_GPU(EventQuery)(eager_.end);
  if (status == EP_GPU(ErrorNotReady)) {
    ignore(EP_GPU(GetLastError)());
    return false;
  }
  check(status, "a kernel");
  return true;
}

}  // namespace ep::platform
