// Each direction between two ranks has a connection of its own. A sender thus never has unread
// data, so the kernel still delivers what it has taken when that sender closes or exits.
#include "transport/tcp_transport.h"

#include <netinet/tcp.h>
#include <sys/uio.h>

#include <algorithm>
#include <deque>
#include <map>
#include <sstream>
#include <stdexcept>

#include "transport/sockets.h"

namespace ep {
namespace {

// Goes before each write's bytes.
struct Header {
  uint64_t key;
  uint64_t offset;
  uint32_t bytes;
  uint32_t label;
};

union SocketAddress {
  sockaddr_in6 v6;
  sockaddr_in v4;
  sockaddr any;

  static SocketAddress of(const std::string& host, uint16_t port) {
    SocketAddress address{};
    address.any.sa_family = is_ipv6(host) ? AF_INET6 : AF_INET;
    address.port() = htons(port);
    void* const bits = is_ipv6(host) ? &address.v6.sin6_addr : (void*)&address.v4.sin_addr;
    if (inet_pton(address.any.sa_family, host.c_str(), bits) == 1) return address;
    throw std::runtime_error("'" + host + "' is not an IP address");
  }
  in_port_t& port() { return any.sa_family == AF_INET6 ? v6.sin6_port : v4.sin_port; }
};

void turn_on(const Descriptor& socket, int level, int option) {
  const int on = 1;
  checked(setsockopt(socket.get(), level, option, &on, sizeof on), "setsockopt");
}

Descriptor open_socket(const SocketAddress& address) {
  const int type = SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC;
  return Descriptor(checked(socket(address.any.sa_family, type, 0), "socket"));
}

// This rank's writes to one peer.
class Sender {
 public:
  Sender(const std::string& host, uint16_t port, uint64_t key)
      : host_(host), address_(SocketAddress::of(host, port)), key_(key) {}

  bool has_started() const { return socket_.get() >= 0; }

  // The source address lets the routing rules choose its interface.
  int start(const SocketAddress& source) {
    socket_ = open_socket(source);
    turn_on(socket_, IPPROTO_TCP, TCP_NODELAY);
    turn_on(socket_, IPPROTO_IP, IP_BIND_ADDRESS_NO_PORT);
    if (bind(socket_.get(), &source.any, sizeof source) != 0 ||
        (connect(socket_.get(), &address_.any, sizeof address_) != 0 && errno != EINPROGRESS)) {
      fail(errno);
    }
    return socket_.get();
  }

  // The socket has connected, has room again, or has failed.
  void wake() {
    is_full_ = false;
    if (std::exchange(is_connected_, true)) return;
    int error = 0;
    socklen_t length = sizeof error;
    getsockopt(socket_.get(), SOL_SOCKET, SO_ERROR, &error, &length);
    if (error != 0) fail(error);
  }

  bool enqueue(const Write& write, char* source) {
    if (!failure_.empty()) throw std::runtime_error(failure_);
    if (!is_connected_) return false;
    const Header header{key_, uint64_t(write.far_offset), uint32_t(write.bytes), write.label};
    queue_.push_back({header, source, write.id});
    return true;
  }

  bool flush(Transport::Listener& listener) {
    const bool has_work = !queue_.empty() && !is_full_;
    while (!queue_.empty() && !is_full_ && failure_.empty()) send_some(listener);
    for (; !queue_.empty() && !failure_.empty(); queue_.pop_front()) {
      listener.write_failed(queue_.front().id, failure_);
    }
    return has_work;
  }

 private:
  struct Message {
    Header header;
    char* source;
    uint32_t id;

    size_t size() const { return sizeof header + header.bytes; }
  };

  void send_some(Transport::Listener& listener) {
    iovec parts[64];
    msghdr all{};
    all.msg_iov = parts;
    size_t skip = sent_;
    const auto add = [&](void* start, size_t bytes) {
      const size_t skipped = std::min(skip, bytes);
      skip -= skipped;
      parts[all.msg_iovlen++] = {static_cast<char*>(start) + skipped, bytes - skipped};
    };
    for (size_t i = 0; i < std::min(queue_.size(), std::size(parts) / 2); ++i) {
      add(&queue_[i].header, sizeof(Header));
      add(queue_[i].source, queue_[i].header.bytes);
    }
    const ssize_t count = sendmsg(socket_.get(), &all, MSG_NOSIGNAL);
    if (count < 0) return errno == EAGAIN ? void(is_full_ = true) : fail(errno);
    for (sent_ += count; !queue_.empty() && sent_ >= queue_.front().size(); queue_.pop_front()) {
      sent_ -= queue_.front().size();
      listener.written(queue_.front().id);
    }
  }

  void fail(int error) {
    if (failure_.empty()) failure_ = std::generic_category().message(error) + " (" + host_ + ")";
  }

  std::string host_;
  SocketAddress address_;
  uint64_t key_;
  Descriptor socket_;
  bool is_connected_ = false;
  bool is_full_ = false;
  std::string failure_;
  std::deque<Message> queue_;
  size_t sent_ = 0;  // of the first message
};

// One caller's writes to this rank. Their bytes go straight to their place.
class Receiver {
 public:
  Receiver(Descriptor socket, uint64_t key, std::span<char> buffers)
      : socket_(std::move(socket)), key_(key), buffers_(buffers) {}

  int descriptor() const { return socket_.get(); }
  bool has_shown_key() const { return has_shown_key_; }

  // False once the connection has ended, or has broken the rules.
  bool receive(Transport::Listener& listener) {
    for (;;) {
      const iovec parts[] = {{rest_.data(), rest_.size()},
                             {reinterpret_cast<char*>(&next_) + got_, sizeof next_ - got_}};
      const ssize_t count = readv(descriptor(), parts, std::size(parts));
      if (count <= 0) return count < 0 && errno == EAGAIN;
      const size_t placed = std::min<size_t>(count, rest_.size());
      rest_ = rest_.subspan(placed);
      if (placed > 0 && rest_.empty()) listener.arrived(label_);
      got_ += count - placed;
      if (got_ < sizeof next_) return true;

      if (next_.key != key_ || next_.offset > buffers_.size()) return false;
      if (next_.bytes > buffers_.size() - next_.offset) return false;
      has_shown_key_ = true;
      rest_ = buffers_.subspan(next_.offset, next_.bytes);
      label_ = next_.label;
      got_ = 0;
      if (rest_.empty()) listener.arrived(label_);
    }
  }

 private:
  Descriptor socket_;
  uint64_t key_;
  std::span<char> buffers_;
  bool has_shown_key_ = false;
  std::span<char> rest_;  // of the write that is arriving
  uint32_t label_ = 0;
  Header next_{};
  size_t got_ = 0;  // of the next header
};

class TcpTransport final : public Transport {
 public:
  TcpTransport(const std::string& host, std::span<char> buffers)
      : host_(host),
        source_(SocketAddress::of(host, 0)),
        buffers_(buffers),
        listening_(open_socket(source_)) {
    checked(getentropy(&key_, sizeof key_), "getentropy");
    checked(bind(listening_.get(), &source_.any, sizeof source_), "bind");
    checked(listen(listening_.get(), SOMAXCONN), "listen");
    epoll_.add(listening_.get(), EPOLLIN, kListening);
  }

  std::string kind() const override { return is_ipv6(host_) ? "tcp (IPv6)" : "tcp"; }

  std::string address() const override {
    SocketAddress own{};
    socklen_t length = sizeof own;
    checked(getsockname(listening_.get(), &own.any, &length), "getsockname");
    return std::to_string(key_) + " " + host_ + " " + std::to_string(ntohs(own.port()));
  }

  void add_peer(int peer, const std::string& address) override {
    uint64_t key;
    std::string host;
    uint16_t port;
    std::istringstream text(address);
    if (!(text >> key >> host >> port) || !text.eof()) throw std::runtime_error("it is malformed");
    senders_.insert_or_assign(peer, Sender(host, port, key));
  }

  int64_t largest_write() const override { return INT32_MAX; }

  // `poll` sends it, in one system call with the others to that peer.
  bool write(const Write& write) override {
    Sender& sender = senders_.at(write.peer);
    if (!sender.has_started()) epoll_.add(sender.start(source_), EPOLLOUT | EPOLLET, write.peer);
    return sender.enqueue(write, buffers_.data() + write.offset);
  }

  bool poll(Listener& listener) override {
    bool any = false;
    for (auto& [peer, sender] : senders_) any |= sender.flush(listener);
    epoll_event events[64];
    const int count = epoll_wait(epoll_.get(), events, std::size(events), 0);
    if (count < 0 && errno == EINTR) return true;
    for (const epoll_event& event : std::span(events, checked(count, "epoll_wait"))) {
      const uint64_t tag = event.data.u64;
      if (tag < kListening) {
        senders_.at(int(tag)).wake();
      } else if (tag == kListening) {
        accept_caller();
      } else if (const auto found = receivers_.find(tag); found != receivers_.end()) {
        if (!found->second.receive(listener)) hang_up(found);
      }
    }
    return any || count > 0;
  }

  int descriptor() const override { return epoll_.get(); }
  bool may_sleep() override { return true; }

 private:
  using Receivers = std::map<uint64_t, Receiver>;  // by tag, so the oldest first

  // The tags below it are peers' ranks, and those above it are callers.
  static constexpr uint64_t kListening = uint64_t{1} << 32;
  // Callers beyond the peers that may wait without showing the key.
  static constexpr size_t kMostStrangers = 16;

  void accept_caller() {
    Descriptor socket(accept4(listening_.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
    if (socket.get() < 0) {
      // Any other error is that one connection's.
      if (errno == EMFILE || errno == ENFILE) checked(-1, "accept (see `ulimit -n`)");
      return;
    }
    if (receivers_.size() >= senders_.size() + kMostStrangers) {
      const auto oldest = std::ranges::find_if(
          receivers_, [](const auto& each) { return !each.second.has_shown_key(); });
      if (oldest != receivers_.end()) hang_up(oldest);
    }
    epoll_.add(socket.get(), EPOLLIN, ++last_tag_);
    receivers_.try_emplace(last_tag_, std::move(socket), key_, buffers_);
  }

  void hang_up(Receivers::iterator receiver) {
    epoll_.remove(receiver->second.descriptor());
    receivers_.erase(receiver);
  }

  const std::string host_;
  const SocketAddress source_;
  const std::span<char> buffers_;
  uint64_t key_ = 0;
  const Epoll epoll_;
  const Descriptor listening_;
  std::map<int, Sender> senders_;
  Receivers receivers_;
  uint64_t last_tag_ = kListening;
};

}  // namespace

std::unique_ptr<Transport> open_tcp_transport(const std::string& host, std::span<char> buffers) {
  return std::make_unique<TcpTransport>(host, buffers);
}

}  // namespace ep
