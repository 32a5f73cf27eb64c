// Staging buffers for GPUDirect RDMA on CUDA. They come from cudaMalloc, which both dmabuf and
// nvidia-peermem can hand to a NIC.
#include "platform/gpu/device_buffers.h"

namespace ep::platform {
namespace {

// Only the GPU that owns the buffers reads them.
bool needs_flush(int device) {
  return device_attribute(device, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING) <
         CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER;
}

// -1 if the driver has none to give.
int export_dmabuf(int device, void* memory, size_t bytes) {
  if (!device_attribute(device, CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED)) return -1;
  int descriptor = -1;
  const CUresult result = EP_DRIVER(cuMemGetHandleForAddressRange)(
      &descriptor, CUdeviceptr(memory), bytes, CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, 0);
  return result == CUDA_SUCCESS ? descriptor : -1;
}

class CudaBuffers final : public GpuBuffers {
 public:
  CudaBuffers(std::shared_ptr<void> owner, const Region& region)
      : GpuBuffers(std::move(owner), region), needs_flush_(needs_flush(region.device)) {}

  void select_device() const override {
    GpuBuffers::select_device();
    // Or else this thread's calls could break a capture that another has begun.
    auto mode = cudaStreamCaptureModeRelaxed;
    check(cudaThreadExchangeStreamCaptureMode(&mode), "setting the capture mode");
  }

  void flush_writes() const override {
    if (!needs_flush_) return;
    check_driver(
        EP_DRIVER(cuFlushGPUDirectRDMAWrites)(CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX,
                                              CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER),
        "flushing the NIC's writes");
  }

 private:
  const bool needs_flush_;
};

}  // namespace

std::optional<std::string> rdma_obstacle(int device) {
  const DeviceGuard guard(device);
  if (!device_attribute(device, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED) &&
      !device_attribute(device, CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED)) {
    return "the GPU or its driver lacks GPUDirect RDMA";
  }
  const int options =
      device_attribute(device, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS);
  if (needs_flush(device) && !(options & CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST)) {
    return "the GPU neither orders a NIC's writes nor lets the host flush them";
  }
  return std::nullopt;
}

std::shared_ptr<DeviceBuffers> create_device_buffers(int device, size_t bytes) {
  const DeviceGuard guard(device);
  const std::shared_ptr<void> memory = allocate_on_device(device, bytes);
  return std::make_shared<CudaBuffers>(memory, Region{{static_cast<char*>(memory.get()), bytes},
                                                      MemoryKind::kCuda,
                                                      device,
                                                      export_dmabuf(device, memory.get(), bytes)});
}

}  // namespace ep::platform
