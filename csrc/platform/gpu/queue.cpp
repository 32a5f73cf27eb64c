#include "platform/gpu/queue.h"

#include <algorithm>

namespace ep::platform {
namespace {

// A cooperative launch starts only once all its blocks fit, and a collective's blocks stay until
// their peers come, who may be waiting for this launch. So it must fit beside them. An NCCL kernel
// has up to 64 blocks, and each fills an SM's registers.
int sms_beside_collectives(int device) {
  constexpr int kMostCollectiveBlocks = 64;
  int all = 0;
  check(EP_GPU(DeviceGetAttribute)(&all, kMultiprocessorCount, device), "counting SMs");
  return std::clamp(all - kMostCollectiveBlocks, all / 4, all / 2);
}

int blocks_per_sm(const void* entry, int block_threads) {
  int blocks = 0;
  check(
      EP_GPU(OccupancyMaxActiveBlocksPerMultiprocessor)(&blocks, entry, block_threads, kBlockBytes),
      "querying occupancy");
  return blocks;
}

// From 1, whatever the vendor's first number is; 0 outside a graph's capture.
unsigned long long capture_on(Stream stream) {
  auto status = EP_GPU(StreamCaptureStatusNone);
  unsigned long long capture = 0;
  check(EP_GPU(StreamGetCaptureInfo)(reinterpret_cast<EP_GPU(Stream_t)>(stream), &status, &capture),
        "asking about graph capture");
  return status == EP_GPU(StreamCaptureStatusNone) ? 0 : capture + 1;
}

}  // namespace

Queue::Queue(int device, int blocks, int ranks_on_device)
    : device_(device),
      blocks_(blocks),
      ranks_on_device_(ranks_on_device),
      starts_early_(starts_kernels_early(device)) {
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
  if (own_stream_ != nullptr) ignore(EP_GPU(StreamDestroy)(own_stream_));
}

Stream Queue::own_stream() {
  const DeviceGuard guard(device_);
  if (own_stream_ == nullptr) {
    check(EP_GPU(StreamCreateWithFlags)(&own_stream_, EP_GPU(StreamNonBlocking)),
          "creating a stream");
  }
  return reinterpret_cast<Stream>(own_stream_);
}

void Queue::load_entry(const void* entry, bool cooperative) {
  const DeviceGuard guard(device_);
  check(
      EP_GPU(FuncSetAttribute)(entry, EP_GPU(FuncAttributeMaxDynamicSharedMemorySize), kBlockBytes),
      "loading the kernels (built for " EP_ARCHITECTURES ")");
  if (!cooperative) return;
  const int room = std::max(sms_beside_collectives(device_) / ranks_on_device_, 1);
  // Blocks of half the size spread over an idle device, and pair up on a busy one.
  const bool halves = blocks_ > room && blocks_per_sm(entry, kBlockThreads / 2) >= 2;
  cooperative_grids_[entry] =
      halves ? Grid{2 * room, kBlockThreads / 2} : Grid{room, kBlockThreads};
}

Queue::Call::Call(Queue& queue, Stream stream, InterruptCheck) : guard_(queue.device_) {
  queue.begin_call(stream);
}

void Queue::begin_call(Stream stream) {
  const auto native = reinterpret_cast<EP_GPU(Stream_t)>(stream);
  const unsigned long long capture = capture_on(stream);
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
  const Grid most = cooperative ? cooperative_grids_.at(entry) : Grid{blocks, kBlockThreads};
  const dim3 grid(std::min(blocks, most.blocks));
  const dim3 block(most.block_threads);
  const auto stream = current_->stream;
  check(cooperative
            ? EP_GPU(LaunchCooperativeKernel)(entry, grid, block, &params, kBlockBytes, stream)
            : launch_kernel(entry, grid, block, &params, kBlockBytes, stream, starts_early_),
        "launching a kernel");
}

void Queue::end_call() {
  check(EP_GPU(EventRecord)(current_->end, current_->stream), "recording an event");
}

bool Queue::is_capturing(Stream stream) const {
  const DeviceGuard guard(device_);
  return capture_on(stream) != 0;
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
