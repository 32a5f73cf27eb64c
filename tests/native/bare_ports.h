// Ports with no endpoint behind them, where the test plays the kernels' part.
#pragma once

#include <sys/eventfd.h>
#include <unistd.h>

#include <array>
#include <atomic>

#include "networks.h"
#include "protocol/topology.h"

namespace ep::test {

enum class Postings { kRung, kPolled };  // as on the CPU, and as on a GPU

class BarePorts {
 public:
  BarePorts(const std::vector<int32_t>& nodes, StagingShape shape,
            Postings postings = Postings::kRung) {
    const Topology topology(nodes);
    for (int rank = 0; rank < topology.ranks(); ++rank) {
      Port& port = ports_.emplace_back();
      port.links = topology.links(rank);
      port.staging_buffers = {nullptr, topology.most_links(), shape};
      StagingBuffers& view = port.staging_buffers;
      const auto owner = std::make_shared<Owner>(view.flag_bytes() + view.buffer_bytes(), postings);
      view.base = owner->memory.data();
      view.buffers = view.base + view.flag_bytes();
      port.doorbell = owner->doorbell;
      port.mark_gone = [gone = owner->gone.data()](int peer) { gone[peer] = true; };
      port.owner = owner;
    }
  }

  void open(const ProxyMaker& make) {
    for (int rank = 0; rank < ranks(); ++rank) proxies.push_back(make(rank, port(rank)));
  }
  void start(const ProxyMaker& make) {
    open(make);
    connect_all(proxies);
  }

  int ranks() const { return int(ports_.size()); }
  const Port& port(int rank) const { return ports_[rank]; }

  void post(int rank, int link, int staging_buffer, uint32_t offset, uint32_t bytes,
            int trips = 1) const {
    Posting& posting = port(rank).staging_buffers.posting(link, staging_buffer);
    posting.offset = offset;
    posting.bytes = bytes;
    std::atomic_ref(posting.trips).fetch_add(trips, std::memory_order_release);
    if (port(rank).doorbell >= 0) eventfd_write(port(rank).doorbell, 1);
  }
  uint64_t landings(int rank, int link, int staging_buffer) const {
    return std::atomic_ref(port(rank).staging_buffers.landings(link, staging_buffer))
        .load(std::memory_order_acquire);
  }
  bool is_gone(int rank, int peer) const {
    return static_cast<Owner*>(port(rank).owner.get())->gone[peer];
  }

  std::vector<std::unique_ptr<Proxy>> proxies;

 private:
  struct Owner {
    Owner(int64_t bytes, Postings postings)
        : memory(bytes), doorbell(postings == Postings::kRung ? eventfd(0, EFD_CLOEXEC) : -1) {}
    ~Owner() {
      if (doorbell >= 0) close(doorbell);
    }

    std::vector<char> memory;
    int doorbell;
    std::array<std::atomic<bool>, kMaxRanks> gone{};
  };

  std::vector<Port> ports_;
};

}  // namespace ep::test
