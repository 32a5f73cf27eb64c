#include "transport/libfabric.h"

#include <dlfcn.h>
#include <signal.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <stdexcept>
#include <string_view>

#include "transport/sockets.h"

namespace ep {
namespace {

constexpr uint32_t kOldestRelease = FI_VERSION(1, 11);
// Later releases keep to the rules of the one that is asked for. Under those before 1.18, EFA
// leaves RDMA unused on its older cards, and aborts on a newer one that lacks it.
constexpr uint32_t kWantedRelease = FI_VERSION(1, 18);

constexpr char kRemedy[] =
    "RDMA needs libfabric 1.11 or later: install libfabric1 (Debian, Ubuntu) or "
    "libfabric (Fedora, RHEL, conda-forge), or add the folder of libfabric.so.1 to LD_LIBRARY_PATH";

// The PSM libraries, which libfabric may link to, take over SIGINT, SIGTERM and others as they
// load. Ctrl-C would then end the process rather than raise KeyboardInterrupt.
class KeptSignalHandlers {
 public:
  KeptSignalHandlers() {
    for (int number = 1; number < kSignals; ++number) sigaction(number, nullptr, &kept_[number]);
  }
  ~KeptSignalHandlers() {
    for (int number = 1; number < kSignals; ++number) {
      struct sigaction now{};
      sigaction(number, nullptr, &now);
      if (now.sa_handler != kept_[number].sa_handler) sigaction(number, &kept_[number], nullptr);
    }
  }

 private:
  static constexpr int kSignals = 32;
  struct sigaction kept_[kSignals]{};
};

// ofi_rxm clears 5,000 buffers of 16 KiB for each endpoint's messages, and ep sends none. Only this
// variable shrinks them. It is read once, as the providers start, so no child need inherit it.
class SmallMessageBuffers {
 public:
  SmallMessageBuffers() { setenv(kRxmBufferSize, "256", /*overwrite=*/0); }
  ~SmallMessageBuffers() {
    if (!was_set_) unsetenv(kRxmBufferSize);
  }

 private:
  const bool was_set_ = std::getenv(kRxmBufferSize) != nullptr;
};

std::string version_text(uint32_t version) {
  return std::to_string(FI_MAJOR(version)) + "." + std::to_string(FI_MINOR(version));
}

Libfabric load() {
  const KeptSignalHandlers kept;
  const SmallMessageBuffers small;
  void* const library = dlopen("libfabric.so.1", RTLD_NOW | RTLD_LOCAL);
  const auto find = [&]<class Function>(Function*& function, const char* name) {
    function = library != nullptr ? reinterpret_cast<Function*>(dlsym(library, name)) : nullptr;
    if (function != nullptr) return;
    throw std::runtime_error(std::string("libfabric does not load (") + dlerror() + "). " +
                             kRemedy);
  };
  Libfabric found;
  find(found.version, "fi_version");
  find(found.getinfo, "fi_getinfo");
  find(found.dupinfo, "fi_dupinfo");
  find(found.freeinfo, "fi_freeinfo");
  find(found.fabric, "fi_fabric");
  find(found.strerror, "fi_strerror");
  if (found.version() < kOldestRelease) {
    throw std::runtime_error("libfabric is " + version_text(found.version()) + ". " + kRemedy);
  }
  // The first query loads the providers that are libraries of their own.
  fi_info* all = nullptr;
  if (found.getinfo(kOldestRelease, nullptr, nullptr, FI_PROV_ATTR_ONLY, nullptr, &all) == 0) {
    found.freeinfo(all);
  }
  return found;
}

Info query(uint64_t flags, const fi_info* hints, uint32_t wanted = kWantedRelease) {
  fi_info* found = nullptr;
  const uint32_t release = std::min(libfabric().version(), wanted);
  const int result = libfabric().getinfo(release, nullptr, nullptr, flags, hints, &found);
  if (result != -FI_ENODATA) require_success(result, "fi_getinfo");
  return Info(found);
}

Info usable_infos(MemoryKind kind) {
  const Info hints(libfabric().dupinfo(nullptr));
  if (!hints) throw std::bad_alloc();
  hints->caps = FI_RMA | FI_WRITE | FI_REMOTE_WRITE;
  hints->mode = FI_CONTEXT | FI_CONTEXT2;
  hints->ep_attr->type = FI_EP_RDM;
  hints->domain_attr->threading = FI_THREAD_DOMAIN;
  hints->domain_attr->data_progress = FI_PROGRESS_MANUAL;
  hints->domain_attr->cq_data_size = sizeof(uint32_t);
  hints->domain_attr->mr_mode =
      FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_ENDPOINT;
  if (kind == MemoryKind::kHost) return query(0, hints.get());
  hints->caps |= FI_HMEM;
  hints->domain_attr->mr_mode |= FI_MR_HMEM;
  return query(0, hints.get(), kDmabufRelease);
}

// It is listed first, under EFA's own names, but leaves the card's limits to the caller. Only
// recent releases of it provide for empty writes.
bool is_bare_efa(const fi_info& info) {
  return info.fabric_attr->name && std::string_view(info.fabric_attr->name) == "efa-direct";
}

Offer offer_of(const fi_info& info) {
  const uint32_t format = info.addr_format;
  const bool uses_ip =
      format == FI_SOCKADDR || format == FI_SOCKADDR_IN || format == FI_SOCKADDR_IN6;
  return {info.fabric_attr->prov_name, info.domain_attr->name ? info.domain_attr->name : "",
          uses_ip ? ip_text(static_cast<const sockaddr*>(info.src_addr)) : ""};
}

// Verbs connects by an IP address or by an InfiniBand port's own, and TCP is ep's.
bool is_wanted(const fi_info& info) {
  const Offer offer = offer_of(info);
  if (is_bare_efa(info) || offer.provider == kTcpProvider) return false;
  return !offer.provider.starts_with("verbs") || !offer.address.empty() ||
         info.addr_format == FI_SOCKADDR_IB;
}

// Releases before 1.21 resolve an InfiniBand address as ofi_rxm opens its domain, and fail without
// a destination. Each connection then replaces it. fi_freeinfo frees the copy.
void aim_at_itself(fi_info& info) {
  if (libfabric().version() >= FI_VERSION(1, 21) || info.dest_addr != nullptr) return;
  info.dest_addr = std::malloc(info.src_addrlen);
  if (info.dest_addr == nullptr) throw std::bad_alloc();
  std::memcpy(info.dest_addr, info.src_addr, info.src_addrlen);
  info.dest_addrlen = info.src_addrlen;
}

}  // namespace

const Libfabric& libfabric() {
  static const Libfabric loaded = load();
  return loaded;
}

void require_success(int64_t result, const char* call) {
  if (result >= 0) return;
  throw std::runtime_error(std::string(call) + ": " + libfabric().strerror(int(-result)));
}

std::string libfabric_version() { return version_text(libfabric().version()); }

std::vector<std::string> list_providers() {
  std::vector<std::string> names;
  const Info all = query(FI_PROV_ATTR_ONLY, nullptr);
  for (const fi_info* info = all.get(); info != nullptr; info = info->next) {
    names.push_back(info->fabric_attr->prov_name);
  }
  return names;
}

std::vector<Offer> list_offers() {
  std::vector<Offer> offers;
  const Info all = usable_infos(MemoryKind::kHost);
  for (const fi_info* info = all.get(); info != nullptr; info = info->next) {
    if (!is_wanted(*info)) continue;
    Offer offer = offer_of(*info);
    if (std::ranges::find(offers, offer) == offers.end()) offers.push_back(std::move(offer));
  }
  return offers;
}

Info info_of(const Offer& offer, MemoryKind kind) {
  const Info all = usable_infos(kind);
  for (const fi_info* info = all.get(); info != nullptr; info = info->next) {
    if (!is_wanted(*info) || offer_of(*info) != offer) continue;
    Info copy(libfabric().dupinfo(info));
    if (!copy) throw std::bad_alloc();
    if (copy->addr_format == FI_SOCKADDR_IB) aim_at_itself(*copy);
    return copy;
  }
  if (kind == MemoryKind::kHost) throw std::runtime_error("libfabric no longer offers it");
  throw std::runtime_error("libfabric " + libfabric_version() + " offers no FI_HMEM there");
}

}  // namespace ep
