#include "transport/libfabric_transport.h"

#include <rdma/fi_rma.h>

#include <deque>
#include <map>
#include <stdexcept>

#include "transport/libfabric_endpoint.h"
#include "transport/sockets.h"

namespace ep {
namespace {

class LibfabricTransport final : public Transport {
 public:
  LibfabricTransport(const Offer& offer, const Region& buffers)
      : offer_(offer), buffers_(buffers.bytes), endpoint_(offer, buffers) {}

  std::string kind() const override {
    std::string name = offer_.provider;
    if (is_ipv6(offer_.address)) name += " (IPv6)";
    if (endpoint_.info().addr_format == FI_SOCKADDR_IB) name += " (InfiniBand addresses)";
    if (!offer_.provider.ends_with("ofi_rxm")) return name;
    // rxm turns down a peer whose buffers have another size. This option starts out as that size.
    size_t bytes = 0, length = sizeof bytes;
    fi_getopt(&endpoint_.endpoint()->fid, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &bytes, &length);
    return name + " with buffers of " + std::to_string(bytes) + " bytes (" + kRxmBufferSize + ")";
  }
  std::string address() const override { return endpoint_.address(); }
  void add_peer(int peer, const std::string& address) override {
    targets_[peer] = endpoint_.add_target(address);
  }

  int64_t largest_write() const override {
    return int64_t(smaller<size_t>(endpoint_.info().ep_attr->max_msg_size, INT32_MAX));
  }

  bool write(const Write& write) override {
    if (spare_.empty()) spare_.push_back(&contexts_.emplace_back());
    Context* const context = spare_.back();
    context->id = write.id;
    const Target& target = targets_.at(write.peer);
    const ssize_t result =
        fi_writedata(endpoint_.endpoint(), buffers_.data() + write.offset, write.bytes,
                     endpoint_.memory_descriptor(), write.label, target.endpoint,
                     target.base + write.far_offset, target.key, context);
    if (result == -FI_EAGAIN) return false;
    require_success(result, "fi_writedata");
    context->in_flight = true;
    spare_.pop_back();
    return true;
  }

  bool poll(Listener& listener) override {
    fi_cq_data_entry entries[64];
    const ssize_t count = fi_cq_read(endpoint_.queue(), entries, std::size(entries));
    if (count == -FI_EAGAIN || count == -FI_EINTR) {
      endpoint_.check_events();
      return false;
    }
    if (count == -FI_EAVAIL) return take_error(listener);
    require_success(count, "fi_cq_read");
    for (const fi_cq_data_entry& entry : std::span(entries, count)) {
      // Some providers also flag the sender's own completion as having data, and some releases of
      // shm flag an arrival with nothing else.
      if ((entry.flags & (FI_WRITE | FI_REMOTE_WRITE)) == FI_WRITE) {
        listener.written(retire(*static_cast<Context*>(entry.op_context)));
      } else if (entry.flags & FI_REMOTE_CQ_DATA) {
        listener.arrived(entry.data);
      }
    }
    return count > 0;
  }

  int descriptor() const override { return endpoint_.descriptor(); }
  bool may_sleep() override { return endpoint_.may_sleep(); }

 private:
  // The provider may use the first member while the write lasts.
  struct Context {
    fi_context2 reserved;
    uint32_t id;
    bool in_flight;
  };

  uint32_t retire(Context& context) {
    context.in_flight = false;
    spare_.push_back(&context);
    return context.id;
  }

  // An error that belongs to none of our writes comes from a connection that broke while a peer
  // was writing. It names no peer, and must not be blamed on those that are well.
  bool take_error(Listener& listener) {
    fi_cq_err_entry error{};
    const ssize_t count = fi_cq_readerr(endpoint_.queue(), &error, 0);
    if (count == -FI_EAGAIN) return false;
    require_success(count, "fi_cq_readerr");
    for (Context& context : contexts_) {
      if (&context != error.op_context || !context.in_flight) continue;
      listener.write_failed(retire(context), libfabric().strerror(std::abs(error.err)));
    }
    return true;
  }

  const Offer offer_;
  const std::span<char> buffers_;
  std::deque<Context> contexts_;  // they outlive the endpoint
  std::vector<Context*> spare_;
  LibfabricEndpoint endpoint_;
  std::map<int, Target> targets_;
};

}  // namespace

std::unique_ptr<Transport> open_libfabric_transport(const Offer& offer, const Region& buffers) {
  return std::make_unique<LibfabricTransport>(offer, buffers);
}

}  // namespace ep
