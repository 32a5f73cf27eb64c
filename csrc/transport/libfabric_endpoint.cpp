#include "transport/libfabric_endpoint.h"

#include <rdma/fi_cm.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <sstream>
#include <stdexcept>
#include <system_error>

namespace ep {
namespace {

constexpr size_t kQueueEntries = 4096;
constexpr uint64_t kAccess = FI_WRITE | FI_REMOTE_WRITE;
// Providers read a name by its format, not by a length, so it always lies in this much room.
using Name = std::array<unsigned char, 256>;

template <class Object, class Open>
Opened<Object> open(const char* call, Open open_into) {
  Object* object = nullptr;
  require_success(open_into(&object), call);
  return Opened<Object>(object);
}

uint64_t random_key(size_t bytes) {
  uint64_t key;
  do {
    if (getentropy(&key, sizeof key) != 0) {
      throw std::system_error(errno, std::generic_category(), "getentropy");
    }
  } while (key == FI_KEY_NOTAVAIL);
  return bytes == 0 || bytes >= sizeof key ? key : key >> (64 - 8 * bytes);
}

}  // namespace

LibfabricEndpoint::LibfabricEndpoint(const Offer& offer, const Region& memory)
    : memory_(memory), info_(info_of(offer, memory.kind)) {
  fabric_ = open<fid_fabric>(
      "fi_fabric", [&](auto out) { return libfabric().fabric(info_->fabric_attr, out, nullptr); });
  domain_ = open<fid_domain>(
      "fi_domain", [&](auto out) { return fi_domain(fabric_.get(), info_.get(), out, nullptr); });
  open_queue();
  fi_av_attr table{};
  table.type = FI_AV_TABLE;
  table.count = kMaxRanks;
  targets_ = open<fid_av>(
      "fi_av_open", [&](auto out) { return fi_av_open(domain_.get(), &table, out, nullptr); });
  // The info's source address keeps it to the offer's interface.
  endpoint_ = open<fid_ep>("fi_endpoint", [&](auto out) {
    return fi_endpoint(domain_.get(), info_.get(), out, nullptr);
  });
  require_success(fi_ep_bind(endpoint(), &queue_->fid, FI_TRANSMIT | FI_RECV), "fi_ep_bind");
  require_success(fi_ep_bind(endpoint(), &targets_->fid, 0), "fi_ep_bind");
  if (offer.provider == "efa") open_events();
  if (memory.kind == MemoryKind::kCuda) forbid_cuda_calls();
  require_success(fi_enable(endpoint()), "fi_enable");
  register_memory();
}

// A region that is bound to the endpoint must go first; any other outlives the writes from it.
LibfabricEndpoint::~LibfabricEndpoint() {
  if (has_mode(FI_MR_ENDPOINT)) region_.reset();
}

void LibfabricEndpoint::open_queue() {
  for (const fi_wait_obj wait : {FI_WAIT_FD, FI_WAIT_NONE}) {
    fi_cq_attr attributes{};
    attributes.size = kQueueEntries;
    attributes.format = FI_CQ_FORMAT_DATA;
    attributes.wait_obj = wait;
    fid_cq* queue = nullptr;
    const int result = fi_cq_open(domain_.get(), &attributes, &queue, nullptr);
    if (result != 0 && wait == FI_WAIT_FD) continue;
    require_success(result, "fi_cq_open");
    queue_.reset(queue);
    // The descriptor of `net`, the forerunner of today's `tcp`, stays readable for ever.
    const bool usable = wait == FI_WAIT_FD && std::string(info_->fabric_attr->prov_name) != "net";
    if (!usable || fi_control(&queue->fid, FI_GETWAIT, &descriptor_) != 0) descriptor_ = -1;
    return;
  }
}

// EFA aborts the process at an error that belongs to no write, unless it has this queue for it.
void LibfabricEndpoint::open_events() {
  fi_eq_attr attributes{};
  attributes.wait_obj = FI_WAIT_NONE;
  events_ = open<fid_eq>(
      "fi_eq_open", [&](auto out) { return fi_eq_open(fabric_.get(), &attributes, out, nullptr); });
  require_success(fi_ep_bind(endpoint(), &events_->fid, 0), "fi_ep_bind");
}

void LibfabricEndpoint::check_events() const {
  if (!events_) return;
  uint32_t kind = 0;
  fi_eq_entry event{};
  if (fi_eq_read(events_.get(), &kind, &event, sizeof event, 0) != -FI_EAVAIL) return;
  fi_eq_err_entry error{};
  require_success(fi_eq_readerr(events_.get(), &error, 0), "fi_eq_readerr");
  throw std::runtime_error(std::string("the provider reports: ") +
                           libfabric().strerror(std::abs(error.err)) + " (its own code is " +
                           std::to_string(error.prov_errno) + ")");
}

// A cudaMemcpy in the proxy thread would wait for the kernel that is waiting for the proxy.
void LibfabricEndpoint::forbid_cuda_calls() {
  const bool is_permitted = false;
  const int result = fi_setopt(&endpoint_->fid, FI_OPT_ENDPOINT, kCudaApiPermitted, &is_permitted,
                               sizeof is_permitted);
  if (result == 0) return;
  if (result == -FI_EINVAL) {
    throw std::runtime_error("libfabric was built without CUDA, or did not find libcudart.so");
  }
  throw std::runtime_error(
      result == -FI_EOPNOTSUPP
          ? "the provider would copy with CUDA calls, which wait for the exchange's kernels"
          : "the provider cannot be kept from making CUDA calls, which needs libfabric 1.18");
}

// A dmabuf needs no module beside the GPU's driver, but a recent kernel and a provider that takes
// it.
int LibfabricEndpoint::register_on_device(uint64_t key, fid_mr** region) const {
  MrAttributes attributes{};
  fi_mr_attr& known = attributes.known;
  known.iov_count = 1;
  known.access = kAccess;
  known.requested_key = key;
  known.iface = memory_.kind == MemoryKind::kCuda ? FI_HMEM_CUDA : FI_HMEM_ROCR;
  if (memory_.kind == MemoryKind::kCuda) known.device.cuda = memory_.device;
  if (memory_.dmabuf >= 0 && libfabric().version() >= kDmabufRelease) {
    const MrDmabuf dmabuf{memory_.dmabuf, memory_.dmabuf_offset, memory_.bytes.size(),
                          memory_.bytes.data() - memory_.dmabuf_offset};
    known.mr_iov = reinterpret_cast<const iovec*>(&dmabuf);
    if (fi_mr_regattr(domain_.get(), &known, kMrDmabuf, region) == 0) return 0;
  }
  const iovec range{memory_.bytes.data(), memory_.bytes.size()};
  known.mr_iov = &range;
  return fi_mr_regattr(domain_.get(), &known, 0, region);
}

void LibfabricEndpoint::register_memory() {
  const uint64_t key = has_mode(FI_MR_PROV_KEY) ? 0 : random_key(info_->domain_attr->mr_key_size);
  fid_mr* region = nullptr;
  const bool on_host = memory_.kind == MemoryKind::kHost;
  const std::span<char> bytes = memory_.bytes;
  const int result = on_host ? fi_mr_reg(domain_.get(), bytes.data(), bytes.size(), kAccess, 0, key,
                                         0, &region, nullptr)
                             : register_on_device(key, &region);
  if (result != 0) {
    throw std::runtime_error(
        "registering " + std::to_string(bytes.size()) +
        " bytes failed: " + libfabric().strerror(-result) +
        (on_host ? ". RDMA locks them in memory, so `ulimit -l` must allow that"
                 : ". GPU memory needs a libfabric that was built for this GPU, and dmabuf or a "
                   "peer-memory module in the kernel"));
  }
  region_.reset(region);
  if (has_mode(FI_MR_ENDPOINT)) {
    require_success(fi_mr_bind(region, &endpoint_->fid, 0), "fi_mr_bind");
    require_success(fi_mr_enable(region), "fi_mr_enable");
  }
}

std::string LibfabricEndpoint::address() const {
  Name name{};
  size_t length = name.size() - 1;
  require_success(fi_getname(&endpoint_->fid, name.data(), &length), "fi_getname");
  std::ostringstream text;
  text << std::hex << fi_mr_key(region_.get()) << ' '
       << (has_mode(FI_MR_VIRT_ADDR) ? reinterpret_cast<uintptr_t>(memory_.bytes.data()) : 0);
  for (size_t i = 0; i < length; ++i) text << ' ' << unsigned{name[i]};
  return text.str();
}

Target LibfabricEndpoint::add_target(const std::string& address) {
  Target target;
  Name name{};
  size_t length = 0;
  std::istringstream text(address);
  text >> std::hex >> target.key >> target.base;
  for (unsigned byte; length < name.size() - 1 && text >> byte;) name[length++] = byte;
  if (length == 0 || !text.eof()) throw std::runtime_error("it is malformed");
  if (fi_av_insert(targets_.get(), name.data(), 1, &target.endpoint, 0, nullptr) != 1) {
    throw std::runtime_error("the provider does not accept it");
  }
  return target;
}

bool LibfabricEndpoint::may_sleep() const {
  fid* waited = &queue_->fid;
  return descriptor_ < 0 || fi_trywait(fabric_.get(), &waited, 1) != -FI_EAGAIN;
}

}  // namespace ep
