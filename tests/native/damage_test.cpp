// A network that damages what one rank sends to its gateway. The gateway must blame that rank, and
// nobody may touch memory that is not theirs to touch.
#include "cluster.h"
#include "harness.h"
#include "kernels/network/state.h"
#include "transport/label.h"
#include "unruly_network.h"

namespace ep::test {
namespace {

const Shape kShape{even_nodes(2, 2), 8, 3, 32, 10};
constexpr int kSender = 0;
constexpr int kGateway = 2;
constexpr int kSourceLink = 1;  // at the gateway
constexpr int kFar = 1 << 30;

enum class Message { kCounts, kHeader, kRows, kRequest };

// What the gateway has received, by the names of its parts.
struct Received {
  std::span<char> bytes;
  const Workload& work;
  Layout layout;
  bool is_inline;

  HandshakePacket& handshake_packet() const {
    return *reinterpret_cast<HandshakePacket*>(bytes.data());
  }
  // A handshake packet begins with a header's first fields.
  template <class Field>
  Field& header(size_t offset) const {
    return *reinterpret_cast<Field*>(bytes.data() + offset);
  }
  int32_t* counts() const { return reinterpret_cast<int32_t*>(&handshake_packet() + 1); }

  bool has_counts() const { return header<Phase>(offsetof(Header, call.phase)) == Phase::kPlan; }

  PacketLayout form() const {
    return {kShape.top_k, 0, kShape.hidden * int(sizeof(float)), 1,
            has_counts() ? kShape.experts + kShape.ranks() : 0};
  }
  int packet_at() const { return is_inline ? form().inline_at() : 0; }
  PacketSize& load() const { return *reinterpret_cast<PacketSize*>(&bytes[packet_at()]); }
  TokenMeta token_meta() const {
    return form().token_meta(&bytes[packet_at() + PacketLayout::kTokenMetaAt], load().records - 1);
  }
  // One that carries its token to a rank.
  Slot& slot() const {
    return *std::ranges::find_if(std::span(token_meta().slots, kShape.top_k),
                                 [](const Slot& slot) { return slot.arrival >= 0; });
  }
  int arrivals_there() const { return int(work.tokens_on(slot().rank).size()); }
  int rows_there() const {
    return layout == Layout::kRank ? arrivals_there() : int(work.slots_on(slot().rank).size());
  }

  bool holds(Message message) const {
    if (!is_inline) return kind() == message;
    return has_counts() == (message == Message::kCounts || message == Message::kRows);
  }

 private:
  Message kind() const {
    const size_t counts = (kShape.experts + kShape.ranks()) * sizeof(int32_t);
    if (bytes.size() == sizeof(HandshakePacket)) return Message::kHeader;
    if (bytes.size() == sizeof(HandshakePacket) + counts) return Message::kCounts;
    return std::ssize(bytes) == form().extra_at(load(), 0) ? Message::kRequest : Message::kRows;
  }
};

using Damage = std::function<void(const Received&)>;
using Damages = std::vector<std::pair<const char*, Damage>>;

// Damages the first such message.
std::vector<Outcome> run_damaged(Message kind, Layout layout, Options options,
                                 const Damage& damage) {
  const std::vector<Workload> calls{Workload(kShape, 1, true)};
  bool done = false;
  const auto tamper = [&](int sender, const Write& write, std::span<char> bytes) {
    if (done || bytes.empty() || sender != kSender ||
        Label::unpack(write.label).link != kSourceLink)
      return;
    const Received received{bytes, calls[0], layout, options.is_static};
    if (!received.holds(kind)) return;
    damage(received);
    done = true;
  };
  UnrulyNetwork network({.largest_write = INT32_MAX, .tamper = tamper});
  options.staging_buffer_bytes = 8192;
  const std::vector<Outcome> outcomes =
      Cluster(kShape, options, network.proxies()).run(calls, layout);
  EP_CHECK(done);
  return outcomes;
}

void check_all_are_found(Message kind, const Damages& damages) {
  // A request goes unread if its sums have been sent already.
  const Options inline_calls{.is_static = true,
                             .patience_seconds = kind == Message::kRequest ? 0.0 : 5.0};
  const std::pair<Layout, Options> ways[] = {{Layout::kExpert, {}},
                                             {Layout::kExpert, {.exact = true}},
                                             {Layout::kRank, {}},
                                             {Layout::kExpert, inline_calls},
                                             {Layout::kRank, inline_calls}};
  for (const auto& [name, damage] : damages) {
    for (const auto& [layout, options] : ways) {
      const std::vector<Outcome> outcomes = run_damaged(kind, layout, options, damage);
      const Outcome& found = outcomes[kGateway];
      if (found.status != Status::kCorrupt || found.blamed != std::vector{kSender}) {
        fail(std::string(name) + " ended in status " + std::to_string(int(found.status)));
      }
      for (const Outcome& outcome : outcomes) {
        if (!outcome.is_right) fail(std::string(name) + " gave wrong rows without an error");
      }
    }
  }
}

const Damages kOfTokenMeta{
    {"a row just past the end", [](auto& it) { it.slot().row = it.rows_there(); }},
    {"a row far past the end", [](auto& it) { it.slot().row = kFar; }},
    {"a negative row", [](auto& it) { it.slot().row = -2; }},
    {"an arrival just past the end", [](auto& it) { it.slot().arrival = it.arrivals_there(); }},
    {"an arrival far past the end", [](auto& it) { it.slot().arrival = kFar; }},
    {"no arrival", [](auto& it) { it.slot().arrival = -1; }},
    {"a rank that does not exist", [](auto& it) { it.slot().rank = int16_t(kShape.ranks()); }},
    {"a rank far past the last", [](auto& it) { it.slot().rank = INT16_MAX; }},
    {"a negative rank", [](auto& it) { it.slot().rank = -2; }},
    {"a rank on another node", [](auto& it) { it.slot().rank = 1; }},
    {"an expert past the last", [](auto& it) { it.slot().expert = kShape.experts_on(kGateway); }},
    {"a negative expert", [](auto& it) { it.slot().expert = -1; }},
    {"too many rows on a rank", [](auto& it) { it.slot().rows_on_rank = 100; }},
    {"a negative token", [](auto& it) { it.token_meta().end().token = -1; }},
    {"a record's row past the end",
     [](auto& it) { it.token_meta().end().first_row = it.load().rows; }},
    {"a record's row that is negative", [](auto& it) { it.token_meta().end().first_row = -1; }},
    {"one record more", [](auto& it) { ++it.load().records, ++it.load().rows; }},
    {"more records than fit", [](auto& it) { it.load() = {100, 100}; }},
    {"far too many records", [](auto& it) { it.load() = {kFar, kFar}; }},
    {"a negative number of records", [](auto& it) { it.load() = {-1, -1}; }},
    {"far too many rows", [](auto& it) { it.load().rows = kFar; }},
    {"fewer rows than records", [](auto& it) { it.load().rows = 0; }},
};

Damage header_field(size_t offset, int32_t value) {
  return [=](const Received& it) { it.header<int32_t>(offset) = value; };
}

const Damages kOfHandshakes{
    {"a negative number of tokens", [](auto& it) { it.handshake_packet().tokens = -1; }},
    {"far too many tokens", [](auto& it) { it.handshake_packet().tokens = INT32_MAX; }},
    {"a negative number of rounds", [](auto& it) { it.handshake_packet().rounds = -1; }},
    {"more rounds than tokens",
     [](auto& it) { it.handshake_packet().rounds = kShape.most_tokens + 1; }},
    {"an unknown way to send tokens", [](auto& it) { it.handshake_packet().cargo = Cargo(3); }},
    {"tokens both inline and in rounds",
     [](auto& it) {
       it.handshake_packet().cargo = Cargo::kTokens, it.handshake_packet().rounds = 1;
     }},
    {"inline tokens in a call that is not static",
     [](auto& it) {
       it.template header<bool>(offsetof(Header, call.is_static)) = false;
       it.handshake_packet().cargo = Cargo::kTokens, it.handshake_packet().rounds = 0;
     }},
    {"an unknown phase", header_field(offsetof(Header, call.phase), 99)},
    {"an unknown layout", header_field(offsetof(Header, call.layout), 99)},
    {"an unknown status", header_field(offsetof(Header, status), 99)},
    {"an alignment of zero", header_field(offsetof(Header, capacity.align), 0)},
    {"a negative capacity", header_field(offsetof(Header, capacity.rows), -1)},
};

const Damages kOfCounts{
    {"a plan that overflows", header_field(offsetof(Header, status), int(Status::kOverflow))},
    {"sums in a dispatch", [](auto& it) { it.handshake_packet().cargo = Cargo::kTokensAndSums; }},
    {"a negative count", [](auto& it) { it.counts()[2] = -1; }},
    {"more slots than the tokens have", [](auto& it) { ++it.counts()[2]; }},
    {"counts whose sum overflows", [](auto& it) { it.counts()[2] = it.counts()[3] = INT32_MAX; }},
    {"more arrivals than tokens",
     [](auto& it) { it.counts()[kShape.experts + kGateway] = kShape.most_tokens + 1; }},
};

EP_TEST(without_damage_all_goes_well) {
  for (const Message kind :
       {Message::kCounts, Message::kHeader, Message::kRows, Message::kRequest}) {
    for (const Options options : {Options{}, Options{.is_static = true}}) {
      for (const Outcome& outcome : run_damaged(kind, Layout::kExpert, options, [](auto&) {})) {
        EP_CHECK(outcome.status == Status::kOk && outcome.is_right);
      }
    }
  }
}

EP_TEST(damaged_counts) {
  check_all_are_found(Message::kCounts, kOfHandshakes);
  check_all_are_found(Message::kCounts, kOfCounts);
}
EP_TEST(damaged_headers) { check_all_are_found(Message::kHeader, kOfHandshakes); }
EP_TEST(damaged_token_metas_in_dispatch) { check_all_are_found(Message::kRows, kOfTokenMeta); }
EP_TEST(damaged_token_metas_in_combine) { check_all_are_found(Message::kRequest, kOfTokenMeta); }

// Such a row exists on its rank, but it is another source's or another expert's.
EP_TEST(inline_rows_beyond_their_own_counts) {
  const Damage damages[] = {
      [](auto& it) { it.slot().arrival = it.counts()[kShape.experts + it.slot().rank]; },
      [](auto& it) {
        it.slot().row = it.counts()[it.slot().rank * kShape.experts_on(0) + it.slot().expert];
      }};
  for (const Damage& damage : damages) {
    const Outcome found =
        run_damaged(Message::kRows, Layout::kExpert, {.is_static = true}, damage)[kGateway];
    EP_CHECK(found.status == Status::kCorrupt && found.blamed == std::vector{kSender});
  }
}

// A value that is wrong but within range need not be noticed. It still must not lead astray.
EP_TEST(any_damage_stays_within_the_buffers) {
  std::mt19937 random(3);
  int failures = 0;
  for (int trial = 0; trial < 600; ++trial) {
    const auto damage = [&](const Received& it) {
      const int64_t bytes = it.holds(Message::kRows)
                                ? it.packet_at() + it.form().extra_at(it.load(), 0)
                                : it.bytes.size();
      int32_t& word = it.header<int32_t>(random() % (bytes / 4) * 4);
      const int32_t values[] = {word ^ 1, word & (word - 1), 0, -1, int32_t(random())};
      word = values[random() % std::size(values)];
    };
    const Layout layout = trial / 4 % 2 == 0 ? Layout::kExpert : Layout::kRank;
    const Options options{.exact = trial < 400 && trial / 4 % 4 == 2,
                          .is_static = trial >= 400,
                          .timeout_seconds = 1};
    failures += run_damaged(Message(trial % 4), layout, options, damage)[kGateway].status ==
                Status::kCorrupt;
  }
  EP_CHECK(failures > 0);
}

}  // namespace
}  // namespace ep::test
