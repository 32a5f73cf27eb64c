// The calls of CUDA that segments and device buffers make, on NVIDIA's own headers, with the rules
// that those state. This file is libcuda.so.1 too. `check_rules` names the first that ep breaks.
#include <fcntl.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <map>

#include "platform/runtime.h"

namespace {

std::map<CUdevice_attribute, int> attributes;
bool has_imex_channel = false;
int flushes = 0, imported_as = 0, allocations = 0;
thread_local bool has_context = false;
constexpr unsigned char kFabricByte = 7;

int any_descriptor() { return open("/dev/null", O_RDONLY); }

}  // namespace

cudaError_t cudaGetLastError() { return cudaSuccess; }
const char* cudaGetErrorString(cudaError_t) { return "an error"; }
cudaError_t cudaSetDevice(int) { return has_context = true, cudaSuccess; }
cudaError_t cudaDeviceSynchronize() { return cudaSuccess; }
cudaError_t cudaMemset(void*, int, size_t) { return cudaSuccess; }
cudaError_t cudaStreamSynchronize(cudaStream_t) { return cudaSuccess; }
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) { return cudaSuccess; }

CUresult cuGetErrorString(CUresult, const char** text) { return *text = "no", CUDA_SUCCESS; }
CUresult cuCtxGetCurrent(CUcontext* context) {
  return *context = reinterpret_cast<CUcontext>(has_context), CUDA_SUCCESS;
}
CUresult cuCtxSetCurrent(CUcontext context) { return has_context = context, CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice* device, int ordinal) { return *device = ordinal, CUDA_SUCCESS; }
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice) {
  return *value = attributes[which], CUDA_SUCCESS;
}

CUresult cuFlushGPUDirectRDMAWrites(CUflushGPUDirectRDMAWritesTarget,
                                    CUflushGPUDirectRDMAWritesScope) {
  return has_context ? (++flushes, CUDA_SUCCESS) : CUDA_ERROR_INVALID_CONTEXT;
}
CUresult cuMemGetHandleForAddressRange(void* handle, CUdeviceptr, size_t, CUmemRangeHandleType,
                                       unsigned long long) {
  return *static_cast<int*>(handle) = any_descriptor(), CUDA_SUCCESS;
}

CUresult cuMemGetAllocationGranularity(size_t* bytes, const CUmemAllocationProp*,
                                       CUmemAllocationGranularity_flags) {
  return *bytes = 2 << 20, CUDA_SUCCESS;
}
// An allocation's handle is the types that it may be exported as.
CUresult cuMemCreate(CUmemGenericAllocationHandle* memory, size_t, const CUmemAllocationProp* asked,
                     unsigned long long) {
  *memory = asked->requestedHandleTypes;
  if ((*memory & CU_MEM_HANDLE_TYPE_FABRIC) && !has_imex_channel) return CUDA_ERROR_NOT_PERMITTED;
  return ++allocations, CUDA_SUCCESS;
}
CUresult cuMemExportToShareableHandle(void* handle, CUmemGenericAllocationHandle memory,
                                      CUmemAllocationHandleType type, unsigned long long) {
  if (!(memory & type)) return CUDA_ERROR_INVALID_VALUE;
  if (type != CU_MEM_HANDLE_TYPE_FABRIC) *static_cast<int*>(handle) = any_descriptor();
  if (type == CU_MEM_HANDLE_TYPE_FABRIC)
    std::memset(handle, kFabricByte, sizeof(CUmemFabricHandle));
  return CUDA_SUCCESS;
}
// A descriptor is passed by value, and a fabric handle by its address.
CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle*, void* handle,
                                        CUmemAllocationHandleType type) {
  const bool is_right = type == CU_MEM_HANDLE_TYPE_FABRIC
                            ? static_cast<CUmemFabricHandle*>(handle)->data[63] == kFabricByte
                            : fcntl(int(intptr_t(handle)), F_GETFD) >= 0;
  return is_right ? (imported_as = type, ++allocations, CUDA_SUCCESS) : CUDA_ERROR_INVALID_VALUE;
}
CUresult cuMemRelease(CUmemGenericAllocationHandle) { return --allocations, CUDA_SUCCESS; }
CUresult cuMemAddressReserve(CUdeviceptr* address, size_t, size_t, CUdeviceptr,
                             unsigned long long) {
  return *address = 2 << 20, CUDA_SUCCESS;
}
CUresult cuMemAddressFree(CUdeviceptr, size_t) { return CUDA_SUCCESS; }
CUresult cuMemMap(CUdeviceptr, size_t, size_t, CUmemGenericAllocationHandle, unsigned long long) {
  return CUDA_SUCCESS;
}
CUresult cuMemUnmap(CUdeviceptr, size_t) { return CUDA_SUCCESS; }
CUresult cuMemSetAccess(CUdeviceptr, size_t, const CUmemAccessDesc*, size_t) {
  return CUDA_SUCCESS;
}

namespace ep::platform {

std::shared_ptr<void> allocate_on_device(int, size_t bytes) {
  return {std::malloc(bytes), std::free};
}
void copy_now(int, void* to, const void* from, size_t bytes) { std::memcpy(to, from, bytes); }

namespace {

int flushes_of_new_buffers() {
  const auto buffers = create_device_buffers(0, kSegmentGranularity);
  flushes = 0;
  buffers->select_device();
  buffers->flush_writes();
  return flushes;
}

const char* check_device_buffers() {
  attributes[CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS] =
      CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST;
  if (!rdma_obstacle(0)) return "the device must have GPUDirect RDMA";
  attributes[CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED] = 1;
  if (rdma_obstacle(0) || flushes_of_new_buffers() != 1) return "unordered writes are flushed";
  attributes[CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS] =
      CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_MEMOPS;
  if (!rdma_obstacle(0)) return "the host must be able to flush them";
  attributes[CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING] =
      CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER;
  if (rdma_obstacle(0) || flushes_of_new_buffers() != 0) return "ordered writes need no flush";
  const auto dmabuf = [] { return create_device_buffers(0, kSegmentGranularity)->region().dmabuf; };
  if (dmabuf() >= 0) return "a dmabuf needs the device's support";
  attributes[CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED] = 1;
  const int descriptor = dmabuf();
  return descriptor < 0 || close(descriptor) == 0 ? "a dmabuf lasts as long as its buffers"
                                                  : nullptr;
}

const char* check_fabric_handles() {
  const auto share = [] { return create_segment(0, 1, SegmentUse::kRows)->share(); };
  if (!use_fabric_handles(0)) return "fabric handles need the device's support";
  attributes[CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED] = 1;
  if (!use_fabric_handles(0) || !share().token.empty()) return "they need an IMEX channel";
  has_imex_channel = true;
  if (!share().token.empty()) return "a segment has none until they are asked for";
  if (use_fabric_handles(0)) return "they can then be used";
  SegmentHandle handle = share();
  open_segment(0, handle);
  if (imported_as != CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR) return "a descriptor comes first";
  handle.descriptor = -1;
  open_segment(0, handle);
  if (imported_as != CU_MEM_HANDLE_TYPE_FABRIC) return "another machine takes the fabric handle";
  return allocations != 0 ? "all memory is released" : nullptr;
}

}  // namespace
}  // namespace ep::platform

extern "C" const char* check_rules() {
  using namespace ep::platform;
  const char* broken = check_device_buffers();
  if (broken == nullptr) broken = check_fabric_handles();
  return broken != nullptr ? broken : "none";
}
