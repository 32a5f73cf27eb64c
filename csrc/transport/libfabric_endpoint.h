// A libfabric endpoint with one registered range of memory, and all that it is built from.
#pragma once

#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>

#include "transport/libfabric.h"

namespace ep {

// What a write to another endpoint's memory takes.
struct Target {
  fi_addr_t endpoint = FI_ADDR_NOTAVAIL;
  uint64_t key = 0;
  uint64_t base = 0;
};

class LibfabricEndpoint {
 public:
  LibfabricEndpoint(const Offer&, const Region& memory);
  ~LibfabricEndpoint();

  // Printable. It includes the key.
  std::string address() const;
  Target add_target(const std::string& address);

  const fi_info& info() const { return *info_; }
  fid_ep* endpoint() const { return endpoint_.get(); }
  fid_cq* queue() const { return queue_.get(); }
  void* memory_descriptor() const { return fi_mr_desc(region_.get()); }

  // -1 if the provider has no wait object.
  int descriptor() const { return descriptor_; }
  bool may_sleep() const;
  // Throws if the provider has met an error that it cannot go on from.
  void check_events() const;

 private:
  void open_queue();
  void open_events();
  void forbid_cuda_calls();
  void register_memory();
  int register_on_device(uint64_t key, fid_mr** region) const;
  bool has_mode(int bit) const { return (info_->domain_attr->mr_mode & bit) != 0; }

  const Region memory_;
  const Info info_;
  Opened<fid_fabric> fabric_;
  Opened<fid_domain> domain_;
  Opened<fid_eq> events_;
  Opened<fid_cq> queue_;
  Opened<fid_av> targets_;
  Opened<fid_mr> region_;
  Opened<fid_ep> endpoint_;
  int descriptor_ = -1;
};

}  // namespace ep
