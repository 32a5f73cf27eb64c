// A network within one process that does all that the transport's contract allows: it turns writes
// down, reads their source as late as it may, and delivers and completes them in any order.
#pragma once

#include <chrono>
#include <functional>
#include <map>
#include <mutex>
#include <random>
#include <span>

#include "networks.h"
#include "transport/transport.h"

namespace ep::test {

// It must outlive its transports.
class UnrulyNetwork {
 public:
  struct Habits {
    int64_t largest_write = 1000;
    std::chrono::microseconds longest_delay{500};
    double refusals = 0.1;  // the share of writes turned down
    // Sees each write once it is in the receiver's buffer, before the receiver hears of it.
    std::function<void(int sender, const Write&, std::span<char> bytes)> tamper{};
  };

  explicit UnrulyNetwork(Habits habits) : habits_(std::move(habits)) {}

  ProxyMaker proxies();
  std::unique_ptr<Transport> open_transport(int rank, std::span<char> buffers);

  // Tells a rank of a write that nobody made.
  void forge_arrival(int rank, uint64_t label);
  // Writes that arrived after a later one between the same two ranks.
  int64_t overtaken() const;

 private:
  class End;
  using Clock = std::chrono::steady_clock;

  const Habits habits_;
  mutable std::mutex mutex_;
  std::mt19937 random_{1};
  std::map<int, End*> ends_;
  int64_t writes_ = 0;
  int64_t overtaken_ = 0;
};

}  // namespace ep::test
