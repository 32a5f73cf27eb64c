// libfabric, found at run time. All but these few of its functions are inline in its headers.
#pragma once

#include <rdma/fabric.h>
#include <rdma/fi_errno.h>

#include <memory>

#include "transport/libfabric_transport.h"

namespace ep {

inline constexpr char kRxmBufferSize[] = "FI_OFI_RXM_BUFFER_SIZE";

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

Info info_of(const Offer&);

}  // namespace ep
