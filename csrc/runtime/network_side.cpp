#include "runtime/network_side.h"

#include <sys/eventfd.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <system_error>

namespace ep {
namespace {

constexpr int64_t kStagingBufferBudget = int64_t{64} << 20;  // of a rank
constexpr int64_t kSmallestStagingBuffer = 64 << 10;
constexpr int64_t kLargestStagingBuffer = 1 << 20;
constexpr int kShortestWrite = 64 << 10;
// One block makes an answer and one adds it, while several rounds have a block each.
constexpr int kLongestInlineAnswer = 256 << 10;

// The kept ones come first.
int count_workspaces(const EndpointConfig& config) {
  return std::ranges::max(config.nodes) + std::min(config.blocks, kMostRelayBlocks);
}

// What one token needs in any call. FP8 rows with their scales are no longer than the others.
int64_t least_staging_buffer_bytes(const LayerConfig& config, int ranks, int row_bytes) {
  const int rows = config.exact ? config.top_k : 1;
  const PacketLayout form{config.top_k, config.top_k * 4, row_bytes, rows};
  const int columns = int(config.placement.size()) + ranks;
  return std::max<int64_t>(form.bytes({1, rows}) + 256, HandshakePacket::bytes(columns));
}

StagingBuffers lay_out_staging_buffers(const EndpointConfig& config, const Topology& topology,
                                       int row_bytes) {
  const int links = topology.most_links();
  const int per_link = config.staging_buffers != 0 ? config.staging_buffers : links <= 8 ? 16 : 8;
  if (!std::has_single_bit(unsigned(per_link)) || per_link > kMostStagingBuffers) {
    throw std::invalid_argument("staging buffers must be a power of two up to 16");
  }
  const int64_t usual = std::clamp(kStagingBufferBudget / (links * per_link),
                                   kSmallestStagingBuffer, kLargestStagingBuffer);
  const int64_t bytes =
      std::max(config.staging_buffer_bytes != 0 ? config.staging_buffer_bytes : usual,
               least_staging_buffer_bytes(config, config.ranks, row_bytes));
  return {nullptr,
          topology.nodes() - 1 + int(topology.sources(config.rank).size()),
          {per_link, round_up(bytes, int64_t{128})}};
}

size_t allocated_bytes(const StagingBuffers& staging_buffers) {
  return round_up(size_t(staging_buffers.buffer_bytes()), platform::kSegmentGranularity);
}

struct PortMemory {
  std::shared_ptr<void> flags;
  std::shared_ptr<void> mailbox;
  int doorbell = -1;

  ~PortMemory() {
    if (doorbell >= 0) close(doorbell);
  }
};

Port make_port(const EndpointConfig& config, int row_bytes, std::shared_ptr<void> mailbox) {
  const Topology topology(config.nodes);
  StagingBuffers staging_buffers = lay_out_staging_buffers(config, topology, row_bytes);
  const auto memory = std::make_shared<PortMemory>();
  memory->flags = platform::allocate_shared_with_host(config.device, staging_buffers.flag_bytes());
  memory->mailbox = std::move(mailbox);
  if (platform::kRingsDoorbell) {
    memory->doorbell = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (memory->doorbell < 0) throw std::system_error(errno, std::generic_category(), "eventfd");
  }
  staging_buffers.base = static_cast<char*>(memory->flags.get());
  uint64_t* const gone = static_cast<Mailbox*>(memory->mailbox.get())->gone;
  return {staging_buffers, topology.links(config.rank), memory->doorbell,
          [gone](int rank) { std::atomic_ref(gone[rank]).store(1, std::memory_order_release); },
          memory};
}

}  // namespace

NetworkSide::NetworkSide(const EndpointConfig& config, int row_bytes, std::shared_ptr<void> mailbox)
    : device_(config.device),
      network_(config.device, 1),
      send_states_(config.device, kMostStagingBuffers),
      workspaces_(config.device, count_workspaces(config)),
      port_(make_port(config, row_bytes, std::move(mailbox))),
      at_first_(std::make_unique<Network>()) {
  const Topology topology(config.nodes);
  Network& network = *at_first_;
  network.staging_buffer_bits = std::countr_zero(unsigned(port_.staging_buffers.shape.per_link));
  network.doorbell = port_.doorbell;
  network.node = topology.node_of(config.rank);
  network.send_states = send_states_.data();
  network.kept = workspaces_.data();
  network.workspaces = network.kept + topology.nodes() - 1;
  // Other nodes must get the header long before they look for a rank to blame.
  network.patience_nanoseconds =
      uint64_t(std::min(config.patience_seconds, config.timeout_seconds / 16) * 1e9);
  for (const int rank : topology.members(network.node)) {
    network.neighbour[network.neighbours++] = int16_t(rank);
  }
  for (int rank = 0; rank < config.ranks; ++rank) {
    network.node_of[rank] = int16_t(topology.node_of(rank));
    network.gateway_of[rank] = int16_t(topology.gateway(rank, network.node));
  }
  for (size_t link = 0; link < port_.links.size(); ++link) {
    network.peer[link] = int16_t(port_.links[link].peer);
    gateways_are_sources_ &= !port_.links[link].outward ||
                             topology.gateway(port_.links[link].peer, network.node) == config.rank;
  }
}

size_t NetworkSide::staging_bytes() const { return allocated_bytes(port_.staging_buffers); }

Port NetworkSide::open_port(std::shared_ptr<const DeviceBuffers> on_device) {
  Port port = port_;
  if (on_device) {
    if (on_device->region().bytes.size() < staging_bytes()) {
      throw std::invalid_argument("the device buffers are too small");
    }
    port.staging_buffers.buffers = on_device->data();
    buffers_ = port.device_buffers = std::move(on_device);
  } else {
    const auto pinned = platform::allocate_shared_with_host(device_, staging_bytes());
    port.staging_buffers.buffers = static_cast<char*>(pinned.get());
    port.owner = std::make_shared<std::pair<std::shared_ptr<void>, std::shared_ptr<void>>>(
        port_.owner, pinned);
    buffers_ = pinned;
  }
  at_first_->staging_buffers = port.staging_buffers;
  network_.write(0, {at_first_.get(), 1});
  send_states_.write(0, std::vector<SendState>(kMostStagingBuffers));
  std::memset(port_.staging_buffers.base, 0, port_.staging_buffers.flag_bytes());
  return port;
}

size_t NetworkSide::bytes(const EndpointConfig& config, int row_bytes) {
  const StagingBuffers layout = lay_out_staging_buffers(config, Topology(config.nodes), row_bytes);
  return layout.flag_bytes() + allocated_bytes(layout) + sizeof(Network) +
         kMostStagingBuffers * sizeof(SendState) + count_workspaces(config) * sizeof(Workspace);
}

bool NetworkSide::holds(const LayerConfig& config, int ranks, int row_bytes) const {
  return least_staging_buffer_bytes(config, ranks, row_bytes) <= port_.staging_buffers.shape.bytes;
}

bool NetworkSide::fits_inline(const PacketLayout& form, int tokens, int max_tokens) const {
  return std::max(tokens, 1) <= form.most_inline(max_tokens, port_.staging_buffers.shape.bytes);
}

bool NetworkSide::fits_inline(const PacketLayout& form, int tokens, int max_tokens,
                              bool may_send_sums) const {
  const bool needs_answers = !may_send_sums || !gateways_are_sources_;
  return fits_inline(form, tokens, max_tokens) &&
         (!needs_answers || tokens <= form.fitting(kLongestInlineAnswer));
}

int NetworkSide::round_tokens(const PacketLayout& form, int tokens) const {
  const StagingShape shape = port_.staging_buffers.shape;
  const int wanted = std::max(ceil_div(tokens, shape.per_link),
                              form.fitting(kShortestWrite + 2 * PacketLayout::kTokenMetaAt));
  return std::max(std::min(wanted, form.fitting(shape.bytes)), 1);
}

}  // namespace ep
