// Descriptors and IP addresses.
#pragma once

#include <arpa/inet.h>
#include <sys/epoll.h>
#include <unistd.h>

#include <cerrno>
#include <string>
#include <system_error>
#include <utility>

namespace ep {

// Throws if a system call has failed.
inline int checked(int result, const char* call) {
  if (result < 0) throw std::system_error(errno, std::generic_category(), call);
  return result;
}

class Descriptor {
 public:
  explicit Descriptor(int number = -1) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor() {
    if (number_ < 0) return;
    // Closing alone would leave a socket open in forked children.
    shutdown(number_, SHUT_RDWR);
    close(number_);
  }

  int get() const { return number_; }

 private:
  int number_;
};

class Epoll {
 public:
  void add(int descriptor, uint32_t events, uint64_t tag = 0) const {
    epoll_event event{events, {.u64 = tag}};
    checked(epoll_ctl(get(), EPOLL_CTL_ADD, descriptor, &event), "epoll_ctl");
  }
  void remove(int descriptor) const { epoll_ctl(get(), EPOLL_CTL_DEL, descriptor, nullptr); }
  int get() const { return own_.get(); }

 private:
  const Descriptor own_{checked(epoll_create1(EPOLL_CLOEXEC), "epoll_create1")};
};

// Empty unless it is an IP address.
inline std::string ip_text(const sockaddr* address) {
  char text[INET6_ADDRSTRLEN] = "";
  if (address != nullptr && address->sa_family == AF_INET) {
    inet_ntop(AF_INET, &reinterpret_cast<const sockaddr_in*>(address)->sin_addr, text, sizeof text);
  } else if (address != nullptr && address->sa_family == AF_INET6) {
    inet_ntop(AF_INET6, &reinterpret_cast<const sockaddr_in6*>(address)->sin6_addr, text,
              sizeof text);
  }
  return text;
}

inline bool is_ipv6(const std::string& address) { return address.find(':') != std::string::npos; }

}  // namespace ep
