#include "transport/striped_transport.h"

#include <algorithm>
#include <map>
#include <optional>
#include <stdexcept>

#include "transport/sockets.h"

namespace ep {
namespace {

using Clock = std::chrono::steady_clock;

// Small enough that one staging buffer keeps several NICs busy, and large enough for their rate.
constexpr int64_t kStripeBytes = 128 << 10;
constexpr char kSeparator = ',';

class StripedTransport final : public Transport {
 public:
  StripedTransport(std::vector<Nic> nics, std::chrono::milliseconds patience)
      : nics_(std::move(nics)), patience_(patience), descriptor_(first().descriptor()) {
    for (const Nic& nic : nics_) {
      largest_write_ = std::min(largest_write_, nic.transport->largest_write());
      endpoints_.push_back({nic, *nic.transport});
      if (nic.receiver) endpoints_.push_back({nic, *nic.receiver});
    }
    if (endpoints_.size() == 1) return;
    descriptor_ = epoll_.emplace().get();
    for (const Endpoint& endpoint : endpoints_) {
      const int own = endpoint.transport.descriptor();
      own < 0 ? void(descriptor_ = -1) : epoll_->add(own, EPOLLIN);
    }
  }

  std::string kind() const override { return first().kind(); }

  std::string address() const override {
    std::string all;
    for (const Nic& nic : nics_)
      all += (nic.receiver ? nic.receiver : nic.transport)->address() + kSeparator;
    all.pop_back();
    return all;
  }

  void add_peer(int peer, const std::string& address) override {
    std::vector<Path> paths;
    for (size_t start = 0; start <= address.size() && paths.size() < nics_.size();) {
      const size_t end = std::min(address.find(kSeparator, start), address.size());
      Nic& nic = nics_[paths.size()];
      nic.transport->add_peer(peer, address.substr(start, end - start));
      paths.push_back({&nic});
      start = end + 1;
    }
    paths_[peer] = std::move(paths);
  }

  int64_t largest_write() const override { return largest_write_; }

  // No other NIC takes over a write that is turned down: that would hide a dead one.
  bool write(const Write& write) override {
    Path& path = *std::ranges::min_element(paths_.at(write.peer), {}, &Path::bytes);
    try {
      if (!path.nic->transport->write(write)) return require_progress(path), false;
    } catch (const std::runtime_error& error) {
      throw std::runtime_error(blame(*path.nic, error.what()));
    }
    path.is_reached = true;
    path.bytes += write.bytes;
    return true;
  }

  bool poll(Listener& listener) override {
    bool any = false;
    for (const Endpoint& endpoint : endpoints_) {
      NamingListener naming(listener, endpoint.nic);
      any |= endpoint.transport.poll(naming);
    }
    return any;
  }

  int descriptor() const override { return descriptor_; }
  bool may_sleep() override {
    return std::ranges::all_of(endpoints_, [](auto& each) { return each.transport.may_sleep(); });
  }

 private:
  struct Endpoint {
    const Nic& nic;
    Transport& transport;
  };

  // From one NIC to one peer.
  struct Path {
    const Nic* nic;
    int64_t bytes = 0;
    bool is_reached = false;
    std::optional<Clock::time_point> first_try{};
  };

  class NamingListener final : public Listener {
   public:
    NamingListener(Listener& listener, const Nic& nic) : listener_(listener), nic_(nic) {}

    void written(uint32_t id) override { listener_.written(id); }
    void write_failed(uint32_t id, const std::string& cause) override {
      listener_.write_failed(id, blame(nic_, cause));
    }
    void arrived(uint64_t label) override { listener_.arrived(label); }

   private:
    Listener& listener_;
    const Nic& nic_;
  };

  static std::string blame(const Nic& nic, const std::string& cause) {
    return "on " + nic.name + ": " + cause;
  }

  void require_progress(Path& path) const {
    if (path.is_reached) return;
    if (!path.first_try) path.first_try = Clock::now();
    if (Clock::now() - *path.first_try <= patience_) return;
    const auto seconds = std::chrono::ceil<std::chrono::seconds>(patience_).count();
    throw std::runtime_error("no connection came about within " + std::to_string(seconds) + " s");
  }

  Transport& first() const { return *nics_.at(0).transport; }

  std::vector<Nic> nics_;
  const std::chrono::milliseconds patience_;
  int descriptor_;
  int64_t largest_write_ = nics_.size() > 1 ? kStripeBytes : INT64_MAX;
  std::vector<Endpoint> endpoints_;
  std::optional<Epoll> epoll_;
  std::map<int, std::vector<Path>> paths_;
};

}  // namespace

std::unique_ptr<Transport> stripe(std::vector<Nic> nics, std::chrono::milliseconds patience) {
  return std::make_unique<StripedTransport>(std::move(nics), patience);
}

}  // namespace ep
