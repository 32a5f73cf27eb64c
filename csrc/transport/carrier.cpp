#include "transport/carrier.h"

#include <algorithm>
#include <atomic>
#include <stdexcept>
#include <utility>

#include "transport/label.h"

namespace ep {
namespace {

using std::to_string;

std::string name_shuttle(int link, int number) {
  return "shuttle " + to_string(number) + " of link " + to_string(link);
}

void require_at_most(const std::string& what, int64_t value, int64_t limit) {
  if (value <= limit) return;
  throw std::runtime_error("there are " + to_string(value) + " " + what +
                           "; the transport takes at most " + to_string(limit));
}

}  // namespace

Carrier::Carrier(const Port& port, Wire& wire, Clock::duration patience, Alarm alarm)
    : port_(port), wire_(wire), patience_(patience), alarm_(std::move(alarm)) {
  const ShuttleShape& shape = port.shuttles.shape;
  require_at_most("links", std::ssize(port.links), smaller(port.shuttles.links, Label::kMaxLinks));
  require_at_most("shuttles on a link", shape.per_link, Label::kMaxShuttles);
  require_at_most("writes to a shuttle", ceil_div(shape.bytes, wire.largest_write()),
                  Label::kMaxPieces);
  for (int link = 0; link < std::ssize(port.links); ++link) {
    const LinkEnd& end = port.links[link];
    const int peer = int(std::ranges::find(peers_, end.peer, &Peer::rank) - peers_.begin());
    if (peer == std::ssize(peers_)) peers_.push_back({end.peer});
    for (int number = 0; number < shape.per_link; ++number) {
      shuttles_.push_back({link, number, peer, end.outward});
    }
  }
}

bool Carrier::step() {
  const bool posted = take_postings();
  const bool issued = issue_backlog();
  return wire_.poll(*this) || posted || issued;
}

bool Carrier::is_settled() const {
  return std::ranges::all_of(shuttles_, [&](const Shuttle& shuttle) {
    const Peer& peer = peers_[shuttle.peer];
    if (peer.failed || peer.forgotten) return true;
    return port_.links[shuttle.link].outward ? shuttle.here : shuttle.written == shuttle.pieces;
  });
}

void Carrier::forget(int rank) {
  for (Peer& peer : peers_) peer.forgotten |= peer.rank == rank;
}

void Carrier::fail_all(const std::string& cause) {
  for (Peer& peer : peers_) fail(peer, cause);
}

void Carrier::fail(Peer& peer, const std::string& cause) {
  if (!std::exchange(peer.failed, true)) alarm_(peer.rank, cause);
}

bool Carrier::take_postings() {
  bool found = false;
  for (Shuttle& shuttle : shuttles_) {
    Posting& posting = port_.shuttles.posting(shuttle.link, shuttle.number);
    const uint64_t trips = std::atomic_ref(posting.trips).load(std::memory_order_acquire);
    if (trips == shuttle.trips || peers_[shuttle.peer].failed) continue;
    take_posting(shuttle, trips);
    found = true;
  }
  return found;
}

void Carrier::take_posting(Shuttle& shuttle, uint64_t trips) {
  const auto reject = [&](const std::string& fault) {
    fail(peers_[shuttle.peer],
         "this rank posted " + name_shuttle(shuttle.link, shuttle.number) + " " + fault);
  };
  if (!shuttle.here) return reject("while it was away");
  if (trips != shuttle.trips + 1) {
    return reject("for trip " + to_string(trips) + " after trip " + to_string(shuttle.trips));
  }
  const Posting& posting = port_.shuttles.posting(shuttle.link, shuttle.number);
  const int64_t offset = posting.offset, bytes = posting.bytes;
  if (offset + bytes > port_.shuttles.shape.bytes) {
    return reject("up to byte " + to_string(offset + bytes) + " of " +
                  to_string(port_.shuttles.shape.bytes));
  }
  shuttle.here = false;
  shuttle.trips = trips;
  shuttle.posted_at = Clock::now();
  // Even an empty write must point inside the peer's buffers.
  shuttle.offset = bytes == 0 ? 0 : offset;
  shuttle.bytes = bytes;
  shuttle.pieces = int(larger<int64_t>(1, ceil_div(bytes, wire_.largest_write())));
  shuttle.issued = shuttle.written = 0;
  backlog_.push_back(&shuttle);
}

// A peer whose writes are turned down does not hold up the others.
bool Carrier::issue_backlog() {
  bool any = false;
  for (Shuttle*& shuttle : backlog_) {
    Peer& peer = peers_[shuttle->peer];
    while (!peer.failed && shuttle->issued < shuttle->pieces && issue(*shuttle)) any = true;
    if (!peer.reached && !peer.forgotten && Clock::now() - shuttle->posted_at > patience_) {
      const auto seconds = std::chrono::ceil<std::chrono::seconds>(patience_).count();
      fail(peer, "no connection to it over " + wire_.kind() + " came about within " +
                     to_string(seconds) + " s");
    }
    if (shuttle->issued == shuttle->pieces || peer.failed || peer.forgotten) shuttle = nullptr;
  }
  std::erase(backlog_, nullptr);
  return any;
}

bool Carrier::issue(Shuttle& shuttle) {
  const ShuttleShape& shape = port_.shuttles.shape;
  const LinkEnd& end = port_.links[shuttle.link];
  const int64_t done = shuttle.issued * wire_.largest_write();
  const auto place = [&](int64_t link) {
    return (link * shape.per_link + shuttle.number) * shape.bytes + shuttle.offset + done;
  };
  const Write write{end.peer,
                    place(shuttle.link),
                    place(end.far_link),
                    smaller(shuttle.bytes - done, wire_.largest_write()),
                    Label{end.far_link, shuttle.number, shuttle.pieces}.packed(),
                    uint32_t(&shuttle - shuttles_.data())};
  try {
    if (!wire_.write(write)) return false;
  } catch (const std::runtime_error& error) {
    write_failed(write.ticket, error.what());
    return false;
  }
  peers_[shuttle.peer].reached = true;
  ++shuttle.issued;
  return true;
}

void Carrier::written(uint32_t ticket) {
  ++shuttles_[ticket].written;
  land_if_ready(shuttles_[ticket]);
}

void Carrier::write_failed(uint32_t ticket, const std::string& cause) {
  fail(peers_[shuttles_[ticket].peer], "a write to it failed: " + cause);
}

void Carrier::arrived(uint64_t bits) {
  const Label label = Label::unpack(uint32_t(bits));
  const ShuttleShape& shape = port_.shuttles.shape;
  if (bits > UINT32_MAX || label.link >= std::ssize(port_.links)) {
    // Nothing tells who sent it, nor what it overwrote.
    return fail_all("a write arrived with the label " + to_string(bits) + ", which names no link");
  }
  Shuttle* const first = &shuttles_[label.link * shape.per_link];
  Peer& peer = peers_[first->peer];
  const auto reject = [&](const std::string& fault) {
    fail(peer, "it sent " + name_shuttle(label.link, label.shuttle) + ", " + fault);
  };
  if (label.shuttle >= shape.per_link) return reject("which does not exist");
  Shuttle& shuttle = first[label.shuttle];
  if (shuttle.here || shuttle.issued < shuttle.pieces) return reject("which it did not hold");
  if (shuttle.arrived == 0) shuttle.expected = label.pieces;
  if (label.pieces != shuttle.expected || shuttle.arrived == shuttle.expected) {
    return reject("in pieces that do not add up");
  }
  ++shuttle.arrived;
  land_if_ready(shuttle);
}

// A shuttle can be back before the wire has reported the end of the write that took it away.
void Carrier::land_if_ready(Shuttle& shuttle) {
  if (shuttle.arrived == 0 || shuttle.arrived < shuttle.expected) return;
  if (shuttle.written < shuttle.pieces || peers_[shuttle.peer].failed) return;
  shuttle.here = true;
  shuttle.arrived = 0;
  std::atomic_ref(port_.shuttles.landings(shuttle.link, shuttle.number))
      .store(++shuttle.landings, std::memory_order_release);
}

}  // namespace ep
