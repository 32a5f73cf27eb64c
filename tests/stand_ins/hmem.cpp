// A libfabric.so.1 whose tcp;ofi_rxm offers FI_HMEM, on the memory of gpu_direct.h. It holds ep to
// the rules of fi_mr(3) and fi_endpoint(3), and $REAL_LIBFABRIC moves the bytes.
#include <dlfcn.h>
#include <rdma/fabric.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>

#include <atomic>
#include <utility>

#include "gpu_direct.h"

#define REAL(name) reinterpret_cast<decltype(&name)>(dlsym(real, #name))

using namespace stand_in;

namespace {

void* const real = dlopen(std::getenv("REAL_LIBFABRIC"), RTLD_NOW | RTLD_DEEPBIND);
constexpr uint32_t kNoBytes = UINT32_MAX;
std::atomic<int> by_dmabuf, by_address;

// Of release 1.20, whose headers may not be here.
constexpr int kCudaApiPermitted = 10;
constexpr uint64_t kMrDmabuf = uint64_t{1} << 40;
struct Dmabuf {
  int fd;
  uint64_t offset;
  size_t len;
  char* base_addr;
};

// A domain with FI_HMEM, and its one endpoint, queue and region. Each object finds it through its
// table of calls, which is the first member of one of these bases.
template <class Calls>
struct Table {
  Calls calls, real;
  void replace(Calls*& table) { calls = real = *table, table = &calls; }
};
struct Nic : Table<fi_ops_domain>,
             Table<fi_ops_mr>,
             Table<fi_ops_ep>,
             Table<fi_ops_rma>,
             Table<fi_ops_cq>,
             Table<fi_ops> {
  template <class Calls>
  Table<Calls>& table() {
    return *this;
  }
  template <class Calls>
  static Nic& of(Calls* calls) {
    return static_cast<Nic&>(*reinterpret_cast<Table<Calls>*>(calls));
  }

  uint32_t release;
  GpuMemory* memory = nullptr;
  void* descriptor = nullptr;
  bool may_call_cuda = true;
};

GpuMemory* memory_at(const void* address, size_t bytes) {
  const std::lock_guard lock(GpuMemory::all().mutex);
  for (GpuMemory* memory : GpuMemory::all().living) {
    const std::span range = memory->region().bytes;
    if (range.data() == address && range.size() == bytes) return memory;
  }
  require(false, "a registration names the device's memory");
  return nullptr;
}

int register_memory(fid* domain, const fi_mr_attr* given, uint64_t flags, fid_mr** region) {
  Nic& nic = Nic::of(reinterpret_cast<fid_domain*>(domain)->mr);
  require(given->iface == FI_HMEM_CUDA && given->iov_count == 1, "it says whose memory it is");
  require(GpuMemory::is_device_selected, "a thread selects the device before it registers");
  if (has_fault("no registration")) return -FI_EFAULT;
  if (flags & kMrDmabuf) {
    require(nic.release >= FI_VERSION(1, 20), "a dmabuf needs release 1.20 to be asked for");
    if (has_fault("no dmabuf")) return -FI_ENOSYS;
    const auto& dmabuf = *reinterpret_cast<const Dmabuf*>(given->mr_iov);
    nic.memory = memory_at(dmabuf.base_addr + dmabuf.offset, dmabuf.len);
    require(dmabuf.fd == nic.memory->region().dmabuf && dmabuf.offset == kDmabufOffset,
            "the dmabuf is the memory's own");
    ++by_dmabuf;
  } else {
    nic.memory = memory_at(given->mr_iov->iov_base, given->mr_iov->iov_len);
    ++by_address;
  }
  const std::span incoming = nic.memory->incoming();
  const int result =
      nic.table<fi_ops_mr>().real.reg(domain, incoming.data(), incoming.size(), given->access, 0,
                                      given->requested_key, 0, region, nullptr);
  if (result != 0) return result;
  ++nic.memory->registrations;
  nic.descriptor = fi_mr_desc(*region);
  nic.table<fi_ops>().replace((*region)->fid.ops);
  (*region)->fid.ops->close = [](fid* closed) {
    Nic& nic = Nic::of(closed->ops);
    --nic.memory->registrations;
    return nic.table<fi_ops>().real.close(closed);
  };
  return 0;
}

// The upper half of a completion's data tells the far end where the bytes are.
ssize_t write_data(fid_ep* endpoint, const void* from, size_t bytes, void* descriptor,
                   uint64_t data, fi_addr_t peer, uint64_t offset, uint64_t key, void* context) {
  Nic& nic = Nic::of(endpoint->rma);
  require(descriptor == nic.descriptor, "with FI_MR_HMEM, a write has its region's descriptor");
  require(!nic.may_call_cuda, "the provider is kept from calling CUDA");
  require(GpuMemory::is_device_selected, "a thread selects the device before it writes");
  const size_t start = static_cast<const char*>(from) - nic.memory->region().bytes.data();
  const std::span packet = bytes > 0 ? nic.memory->read(start, bytes) : std::span<char>();
  return nic.table<fi_ops_rma>().real.writedata(endpoint, packet.data(), packet.size(), descriptor,
                                                data | (bytes > 0 ? offset : kNoBytes) << 32, peer,
                                                GpuMemory::kStretch * offset, key, context);
}

ssize_t read_queue(fid_cq* queue, void* entries, size_t most) {
  Nic& nic = Nic::of(queue->ops);
  const ssize_t count = nic.table<fi_ops_cq>().real.read(queue, entries, most);
  for (ssize_t i = 0; i < count; ++i) {
    fi_cq_data_entry& entry = static_cast<fi_cq_data_entry*>(entries)[i];
    if (!(entry.flags & FI_REMOTE_WRITE)) continue;
    if (entry.data >> 32 != kNoBytes) nic.memory->unflushed.push_back(entry.data >> 32);
    entry.data = uint32_t(entry.data);
  }
  return count;
}

int set_option(fid* endpoint, int level, int name, const void* value, size_t bytes) {
  require(level == FI_OPT_ENDPOINT && name == kCudaApiPermitted && bytes == sizeof(bool),
          "the only option is a bool");
  if (has_fault("copies")) return -FI_EOPNOTSUPP;
  Nic::of(reinterpret_cast<fid_ep*>(endpoint)->ops).may_call_cuda =
      *static_cast<const bool*>(value);
  return 0;
}

int open_endpoint(fid_domain* domain, fi_info* info, fid_ep** endpoint, void* context) {
  Nic& nic = Nic::of(domain->ops);
  const int result = nic.table<fi_ops_domain>().real.endpoint(domain, info, endpoint, context);
  if (result != 0) return result;
  nic.table<fi_ops_ep>().replace((*endpoint)->ops);
  (*endpoint)->ops->setopt = set_option;
  nic.table<fi_ops_rma>().replace((*endpoint)->rma);
  (*endpoint)->rma->writedata = write_data;
  return 0;
}

int open_queue(fid_domain* domain, fi_cq_attr* attributes, fid_cq** queue, void* context) {
  Nic& nic = Nic::of(domain->ops);
  const int result = nic.table<fi_ops_domain>().real.cq_open(domain, attributes, queue, context);
  if (result != 0) return result;
  nic.table<fi_ops_cq>().replace((*queue)->ops);
  (*queue)->ops->read = read_queue;
  return 0;
}

// The real library never sees FI_HMEM. This field, which TCP leaves at 0, holds the release that
// was asked for with it.
uint32_t& release_of(fi_info* info) { return info->tx_attr->tclass; }

Table<fi_ops_fabric> fabric_calls;

int open_domain(fid_fabric* fabric, fi_info* info, fid_domain** domain, void* context) {
  const uint32_t release = std::exchange(release_of(info), 0);
  const int result = fabric_calls.real.domain(fabric, info, domain, context);
  if (result != 0 || release == 0) return result;
  Nic& nic = *new Nic;
  nic.release = release;
  nic.table<fi_ops_domain>().replace((*domain)->ops);
  (*domain)->ops->endpoint = open_endpoint;
  (*domain)->ops->cq_open = open_queue;
  nic.table<fi_ops_mr>().replace((*domain)->mr);
  (*domain)->mr->regattr = register_memory;
  return 0;
}

}  // namespace

extern "C" int registrations(bool dmabufs) { return dmabufs ? by_dmabuf : by_address; }

uint32_t fi_version() { return has_fault("old") ? FI_VERSION(1, 18) : FI_VERSION(2, 2); }
const char* fi_strerror(int error) { return REAL(fi_strerror)(error); }
fi_info* fi_dupinfo(const fi_info* info) { return REAL(fi_dupinfo)(info); }
void fi_freeinfo(fi_info* info) { REAL(fi_freeinfo)(info); }

int fi_getinfo(uint32_t release, const char* node, const char* service, uint64_t flags,
               const fi_info* hints, fi_info** found) {
  require(release <= fi_version(), "no later release is asked for");
  if (hints == nullptr || !(hints->caps & FI_HMEM)) {
    return REAL(fi_getinfo)(FI_VERSION(1, 11), node, service, flags, hints, found);
  }
  if (has_fault("no hmem") || !(hints->domain_attr->mr_mode & FI_MR_HMEM)) return -FI_ENODATA;
  fi_info* const plain = fi_dupinfo(hints);
  plain->caps &= ~FI_HMEM;
  plain->domain_attr->mr_mode &= ~(FI_MR_HMEM | FI_MR_VIRT_ADDR);
  const int result = REAL(fi_getinfo)(FI_VERSION(1, 11), node, service, flags, plain, found);
  fi_freeinfo(plain);
  for (fi_info* info = result == 0 ? *found : nullptr; info != nullptr; info = info->next) {
    release_of(info) = release;
  }
  return result;
}

int fi_fabric(fi_fabric_attr* attributes, fid_fabric** fabric, void* context) {
  const int result = REAL(fi_fabric)(attributes, fabric, context);
  if (result != 0) return result;
  fabric_calls.replace((*fabric)->ops);
  (*fabric)->ops->domain = open_domain;
  return 0;
}
