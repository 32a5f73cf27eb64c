// libfabric, found at run time. All but these few of its functions are inline in its headers.
#pragma once

#include <rdma/fabric.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>

#include <memory>

#include "transport/libfabric_transport.h"

namespace ep {

inline constexpr char kRxmBufferSize[] = "FI_OFI_RXM_BUFFER_SIZE";

// What later releases have added, in their binary interface. A build on the headers of an earlier
// one may well run on them.
inline constexpr int kCudaApiPermitted = 10;  // FI_OPT_CUDA_API_PERMITTED, from 1.18
inline constexpr uint32_t kDmabufRelease = FI_VERSION(1, 20);
inline constexpr uint64_t kMrDmabuf = uint64_t{1} << 40;  // FI_MR_DMABUF

// fi_mr_dmabuf
struct MrDmabuf {
  int descriptor;
  uint64_t offset;
  size_t bytes;
  void* base;
};

// Providers copy as much of it as their own release has.
struct MrAttributes {
  fi_mr_attr known;
  uint64_t later[8];
};

#ifdef FI_MR_DMABUF
static_assert(kCudaApiPermitted == FI_OPT_CUDA_API_PERMITTED && kMrDmabuf == FI_MR_DMABUF);
static_assert(sizeof(MrDmabuf) == sizeof(fi_mr_dmabuf) &&
              offsetof(MrDmabuf, offset) == offsetof(fi_mr_dmabuf, offset) &&
              offsetof(MrDmabuf, base) == offsetof(fi_mr_dmabuf, base_addr) &&
              offsetof(fi_mr_attr, dmabuf) == offsetof(fi_mr_attr, mr_iov));
#endif

struct Libfabric {
  decltype(&fi_version) version;
  decltype(&fi_getinfo) getinfo;
  decltype(&fi_dupinfo) dupinfo;
  decltype(&fi_freeinfo) freeinfo;
  decltype(&fi_fabric) fabric;
  decltype(&fi_strerror) strerror;
};

// Loads it on first use, or throws a message that says what to install.
const Libfabric& libfabric();

// Throws if a call's result is negative.
void require_success(int64_t result, const char* call);

struct FreeInfo {
  void operator()(fi_info* info) const { libfabric().freeinfo(info); }
};
using Info = std::unique_ptr<fi_info, FreeInfo>;

struct CloseObject {
  template <class Object>
  void operator()(Object* object) const {
    fi_close(&object->fid);
  }
};
template <class Object>
using Opened = std::unique_ptr<Object, CloseObject>;

Info info_of(const Offer&, MemoryKind);

}  // namespace ep
