// Function qualifiers that let one source serve the GPU compilers and the host's.
#pragma once

#if defined(__CUDACC__) || defined(__HIP__)
#define EP_DEVICE __attribute__((device, always_inline)) inline
#define EP_ANYWHERE __attribute__((host, device)) inline
#define EP_UNROLL _Pragma("unroll")
#define EP_NO_UNROLL _Pragma("unroll 1")
#else
#define EP_DEVICE inline
#define EP_ANYWHERE inline
#define EP_UNROLL
#define EP_NO_UNROLL
#endif

#define EP_EXPORT __attribute__((visibility("default")))
