// Stands in for HIP's header of this name: one device, whose memory is the host's, and whose
// launches have ended when they return. The constants' values are our own.
#pragma once

#include <cstddef>
#include <cstring>

namespace emulation {

inline constexpr int kClockKilohertz = 100'000;

}  // namespace emulation

enum hipError_t {
  hipSuccess,
  hipErrorInvalidValue,
  hipErrorMemoryAllocation,
  hipErrorNotReady,
  hipErrorLaunchFailure,
};
enum hipDeviceAttribute_t {
  hipDeviceAttributeMultiprocessorCount,
  hipDeviceAttributeWallClockRate,
  hipDeviceAttributeIsLargeBar,
  hipDeviceAttributeHdpMemFlushCntl,
};
enum hipFuncAttribute { hipFuncAttributeMaxDynamicSharedMemorySize };
enum hipStreamCaptureStatus { hipStreamCaptureStatusNone };
enum hipMemcpyKind { hipMemcpyDefault };
inline constexpr unsigned hipHostMallocMapped = 1, hipHostMallocPortable = 2,
                          hipHostMallocCoherent = 4;
inline constexpr unsigned hipDeviceMallocDefault = 0, hipDeviceMallocUncached = 1;
inline constexpr unsigned hipEventDisableTiming = 1, hipStreamNonBlocking = 1,
                          hipIpcMemLazyEnablePeerAccess = 1;

using hipStream_t = struct ihipStream_t*;
using hipEvent_t = struct ihipEvent_t*;

struct hipIpcMemHandle_t {
  char reserved[64];
};

struct dim3 {
  unsigned x;
  dim3(unsigned x) : x(x) {}
};

// launches.cpp
const char* hipGetErrorString(hipError_t);
hipError_t hipDeviceGetAttribute(int* value, hipDeviceAttribute_t, int device);
hipError_t hipOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, const void* entry, int threads,
                                                        size_t shared_bytes);
hipError_t hipLaunchKernel(const void* entry, dim3 grid, dim3 block, void** params,
                           size_t shared_bytes, hipStream_t);
hipError_t hipLaunchCooperativeKernel(const void* entry, dim3 grid, dim3 block, void** params,
                                      size_t shared_bytes, hipStream_t);

// memory.cpp
hipError_t hipMalloc(void** memory, size_t bytes);
hipError_t hipFree(void* memory);
hipError_t hipIpcGetMemHandle(hipIpcMemHandle_t*, void* memory);
hipError_t hipIpcOpenMemHandle(void** memory, hipIpcMemHandle_t, unsigned flags);

inline hipError_t hipExtMallocWithFlags(void** memory, size_t bytes, unsigned) {
  return hipMalloc(memory, bytes);
}
inline hipError_t hipHostMalloc(void** memory, size_t bytes, unsigned) {
  return hipMalloc(memory, bytes);
}
inline hipError_t hipHostFree(void* memory) { return hipFree(memory); }
inline hipError_t hipIpcCloseMemHandle(void* memory) { return hipFree(memory); }

inline hipError_t hipMemset(void* memory, int byte, size_t bytes) {
  std::memset(memory, byte, bytes);
  return hipSuccess;
}
inline hipError_t hipMemcpyAsync(void* to, const void* from, size_t bytes, hipMemcpyKind,
                                 hipStream_t) {
  std::memcpy(to, from, bytes);
  return hipSuccess;
}

inline hipError_t hipGetDevice(int* device) {
  *device = 0;
  return hipSuccess;
}
inline hipError_t hipSetDevice(int device) {
  return device == 0 ? hipSuccess : hipErrorInvalidValue;
}
inline hipError_t hipStreamGetCaptureInfo(hipStream_t, hipStreamCaptureStatus* status,
                                          unsigned long long*) {
  *status = hipStreamCaptureStatusNone;
  return hipSuccess;
}

// Nothing is ever in flight, so these have nothing to do.
inline hipError_t hipGetLastError() { return hipSuccess; }
inline hipError_t hipFuncSetAttribute(const void*, hipFuncAttribute, int) { return hipSuccess; }
inline hipError_t hipDeviceSynchronize() { return hipSuccess; }
inline hipError_t hipStreamCreateWithFlags(hipStream_t*, unsigned) { return hipSuccess; }
inline hipError_t hipStreamDestroy(hipStream_t) { return hipSuccess; }
inline hipError_t hipStreamSynchronize(hipStream_t) { return hipSuccess; }
inline hipError_t hipStreamWaitEvent(hipStream_t, hipEvent_t, unsigned) { return hipSuccess; }
inline hipError_t hipEventCreateWithFlags(hipEvent_t*, unsigned) { return hipSuccess; }
inline hipError_t hipEventDestroy(hipEvent_t) { return hipSuccess; }
inline hipError_t hipEventRecord(hipEvent_t, hipStream_t) { return hipSuccess; }
inline hipError_t hipEventQuery(hipEvent_t) { return hipSuccess; }
inline hipError_t hipEventSynchronize(hipEvent_t) { return hipSuccess; }
