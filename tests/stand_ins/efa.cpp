// A libfabric.so.1 that passes the real one's TCP off as EFA, with these habits of that provider:
// it lists efa-direct first, needs the rules of release 1.18, and has errors in an event queue.
// An error comes up once the file $EFA_FAULT exists. As before Linux 5.13, a fork aborts the
// process unless FI_EFA_FORK_SAFE was set by the time that the library loaded.
#include <dlfcn.h>
#include <pthread.h>
#include <rdma/fabric.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <utility>

#define REAL(name) reinterpret_cast<decltype(&name)>(dlsym(real, #name))

namespace {

void* const real = dlopen(std::getenv("REAL_LIBFABRIC"), RTLD_NOW | RTLD_DEEPBIND);
const bool is_fork_safe = std::getenv("FI_EFA_FORK_SAFE") != nullptr;
constexpr char kTcp[] = "tcp;ofi_rxm";

void set(char*& text, const char* value) { std::free(std::exchange(text, strdup(value))); }

fi_ops_fabric fabric_calls;
fi_ops_eq queue_calls;
decltype(fi_ops_fabric::eq_open) real_eq_open;

int open_queue(fid_fabric* fabric, fi_eq_attr* attributes, fid_eq** queue, void* context) {
  const int result = real_eq_open(fabric, attributes, queue, context);
  if (result != 0) return result;
  queue_calls = *(*queue)->ops;
  queue_calls.read = [](fid_eq*, uint32_t*, void*, size_t, uint64_t) -> ssize_t {
    return access(std::getenv("EFA_FAULT"), F_OK) == 0 ? -FI_EAVAIL : -FI_EAGAIN;
  };
  queue_calls.readerr = [](fid_eq*, fi_eq_err_entry* error, uint64_t) -> ssize_t {
    error->err = FI_ENOBUFS;
    error->prov_errno = 4100;
    return sizeof *error;
  };
  (*queue)->ops = &queue_calls;
  return 0;
}

}  // namespace

uint32_t fi_version() { return FI_VERSION(2, 2); }
const char* fi_strerror(int error) { return REAL(fi_strerror)(error); }
fi_info* fi_dupinfo(const fi_info* info) { return REAL(fi_dupinfo)(info); }
void fi_freeinfo(fi_info* info) { REAL(fi_freeinfo)(info); }

int fi_getinfo(uint32_t version, const char* node, const char* service, uint64_t flags,
               const fi_info* hints, fi_info** found) {
  if (hints != nullptr && version < FI_VERSION(1, 18)) return -FI_ENODATA;
  const int result = REAL(fi_getinfo)(FI_VERSION(1, 11), node, service, flags, hints, found);
  for (fi_info** at = found; result == 0 && *at != nullptr; at = &(*at)->next) {
    if (std::strcmp((*at)->fabric_attr->prov_name, kTcp) != 0) continue;
    set((*at)->fabric_attr->prov_name, "efa");
    fi_info* const direct = fi_dupinfo(*at);
    set(direct->fabric_attr->name, "efa-direct");
    direct->next = std::exchange(*at, direct);
    at = &direct->next;
  }
  return result;
}

int fi_fabric(fi_fabric_attr* attributes, fid_fabric** fabric, void* context) {
  if (std::strcmp(attributes->name, "efa-direct") == 0) return -FI_EINVAL;
  if (!is_fork_safe) pthread_atfork(std::abort, nullptr, nullptr);
  set(attributes->prov_name, kTcp);
  const int result = REAL(fi_fabric)(attributes, fabric, context);
  if (result != 0) return result;
  fabric_calls = *(*fabric)->ops;
  real_eq_open = std::exchange(fabric_calls.eq_open, open_queue);
  (*fabric)->ops = &fabric_calls;
  return 0;
}
