#include "transport/channel.h"

#include <algorithm>
#include <atomic>
#include <stdexcept>
#include <utility>

namespace ep {
namespace {

using std::to_string;

std::string name_staging_buffer(int link, int number) {
  return "staging buffer " + to_string(number) + " of link " + to_string(link);
}

void require_at_most(const std::string& what, int64_t value, int64_t limit) {
  if (value <= limit) return;
  throw std::runtime_error("there are " + to_string(value) + " " + what +
                           "; the transport takes at most " + to_string(limit));
}

}  // namespace

Channel::Channel(const Port& port, Transport& transport, Clock::duration patience, Alarm alarm)
    : port_(port),
      transport_(transport),
      patience_(patience),
      alarm_(std::move(alarm)),
      delayed_(port.links.size()) {
  const StagingShape& shape = port.staging_buffers.shape;
  require_at_most("links", std::ssize(port.links),
                  smaller(port.staging_buffers.links, Label::kMaxLinks));
  require_at_most("staging buffers on a link", shape.per_link, Label::kMaxStagingBuffers);
  require_at_most("writes to a staging buffer", ceil_div(shape.bytes, transport.largest_write()),
                  Label::kMaxPieces);
  for (int link = 0; link < std::ssize(port.links); ++link) {
    const LinkEnd& end = port.links[link];
    const int peer = int(std::ranges::find(peers_, end.peer, &Peer::rank) - peers_.begin());
    if (peer == std::ssize(peers_)) peers_.push_back({end.peer});
    for (int number = 0; number < shape.per_link; ++number) {
      staging_buffers_.push_back({link, number, peer, end.outward});
    }
  }
}

bool Channel::step(Clock::time_point now) {
  now_ = now;
  const bool posted = take_postings();
  release_credits();
  const bool issued = issue_backlog();
  const bool heard = transport_.poll(*this);
  tell_landings();
  return heard || posted || issued;
}

Clock::time_point Channel::next_deadline() const {
  Clock::time_point next = Clock::time_point::max();
  for (const DelayedCredits& credits : delayed_) next = std::min(next, credits.deadline);
  return next;
}

bool Channel::is_settled() const {
  return std::ranges::all_of(staging_buffers_, [&](const StagingBuffer& staging_buffer) {
    const Peer& peer = peers_[staging_buffer.peer];
    if (peer.failed || peer.forgotten) return true;
    return port_.links[staging_buffer.link].outward
               ? staging_buffer.here
               : staging_buffer.written == staging_buffer.pieces;
  });
}

void Channel::forget(int rank) {
  for (Peer& peer : peers_) peer.forgotten |= peer.rank == rank;
}

void Channel::fail_all(const std::string& cause) {
  for (Peer& peer : peers_) fail(peer, cause);
}

void Channel::fail(Peer& peer, const std::string& cause) {
  if (!std::exchange(peer.failed, true)) alarm_(peer.rank, cause);
}

bool Channel::take_postings() {
  bool found = false;
  for (StagingBuffer& staging_buffer : staging_buffers_) {
    Posting& posting = port_.staging_buffers.posting(staging_buffer.link, staging_buffer.number);
    const uint64_t trips = std::atomic_ref(posting.trips).load(std::memory_order_acquire);
    if (trips == staging_buffer.trips || peers_[staging_buffer.peer].failed) continue;
    take_posting(staging_buffer, trips);
    found = true;
  }
  return found;
}

void Channel::take_posting(StagingBuffer& staging_buffer, uint64_t trips) {
  const auto reject = [&](const std::string& fault) {
    fail(peers_[staging_buffer.peer],
         "this rank posted " + name_staging_buffer(staging_buffer.link, staging_buffer.number) +
             " " + fault);
  };
  if (!staging_buffer.here) return reject("while it was away");
  if (trips != staging_buffer.trips + 1) {
    return reject("for trip " + to_string(trips) + " after trip " +
                  to_string(staging_buffer.trips));
  }
  const Posting& posting =
      port_.staging_buffers.posting(staging_buffer.link, staging_buffer.number);
  const int64_t offset = posting.offset, bytes = posting.bytes;
  if (offset + bytes > port_.staging_buffers.shape.bytes) {
    return reject("up to byte " + to_string(offset + bytes) + " of " +
                  to_string(port_.staging_buffers.shape.bytes));
  }
  staging_buffer.here = false;
  staging_buffer.trips = trips;
  staging_buffer.posted_at = now_;
  // Even an empty write must point inside the peer's buffers.
  staging_buffer.offset = bytes == 0 ? 0 : offset;
  staging_buffer.bytes = bytes;
  staging_buffer.pieces = int(larger<int64_t>(1, ceil_div(bytes, transport_.largest_write())));
  staging_buffer.issued = staging_buffer.written = 0;
  DelayedCredits& credits = delayed_[staging_buffer.link];
  if (posting.is_credit() && !port_.links[staging_buffer.link].outward) {
    credits.staging_buffers.push_back(&staging_buffer);
    credits.deadline = std::min(credits.deadline, staging_buffer.posted_at + kLongestCreditDelay);
  } else {
    backlog_.push_back(&staging_buffer);
  }
  credits.postings += !credits.staging_buffers.empty();
}

// A source takes its staging buffers in turn, so it has yet to miss the first of these.
void Channel::release_credits() {
  for (DelayedCredits& credits : delayed_) {
    if (2 * credits.postings < port_.staging_buffers.shape.per_link && now_ < credits.deadline)
      continue;
    backlog_.insert(backlog_.end(), credits.staging_buffers.begin(), credits.staging_buffers.end());
    credits = {};
  }
}

// A peer whose writes are turned down does not hold up the others.
bool Channel::issue_backlog() {
  bool any = false;
  for (StagingBuffer*& staging_buffer : backlog_) {
    Peer& peer = peers_[staging_buffer->peer];
    while (!peer.failed && staging_buffer->issued < staging_buffer->pieces &&
           issue(*staging_buffer))
      any = true;
    if (!peer.reached && !peer.forgotten && now_ - staging_buffer->posted_at > patience_) {
      const auto seconds = std::chrono::ceil<std::chrono::seconds>(patience_).count();
      fail(peer, "no connection to it over " + transport_.kind() + " came about within " +
                     to_string(seconds) + " s");
    }
    if (staging_buffer->issued == staging_buffer->pieces || peer.failed || peer.forgotten)
      staging_buffer = nullptr;
  }
  std::erase(backlog_, nullptr);
  return any;
}

bool Channel::issue(StagingBuffer& staging_buffer) {
  const StagingShape& shape = port_.staging_buffers.shape;
  const LinkEnd& end = port_.links[staging_buffer.link];
  const int64_t done = staging_buffer.issued * transport_.largest_write();
  const auto place = [&](int64_t link) {
    return (link * shape.per_link + staging_buffer.number) * shape.bytes + staging_buffer.offset +
           done;
  };
  const Credits credits = credits_beside(staging_buffer);
  const uint32_t label =
      credits.members != 0
          ? Credits{end.far_link, credits.group, credits.members}.packed()
          : Label{end.far_link, staging_buffer.number, staging_buffer.pieces}.packed();
  const Write write{end.peer,
                    place(staging_buffer.link),
                    place(end.far_link),
                    smaller(staging_buffer.bytes - done, transport_.largest_write()),
                    label,
                    uint32_t(&staging_buffer - staging_buffers_.data())};
  try {
    if (!transport_.write(write)) return false;
  } catch (const std::runtime_error& error) {
    write_failed(write.id, error.what());
    return false;
  }
  peers_[staging_buffer.peer].reached = true;
  ++staging_buffer.issued;
  staging_buffer.credits = credits;
  credits.each([&](int number) { at(credits.link, number).issued = 1; });
  return true;
}

// None unless it is empty itself.
Credits Channel::credits_beside(const StagingBuffer& staging_buffer) const {
  Credits credits{staging_buffer.link, staging_buffer.number / Credits::kGroup, 0};
  if (staging_buffer.bytes != 0) return credits;
  for (const StagingBuffer* other : backlog_) {
    if (other != nullptr && other->bytes == 0 && other->issued == 0 &&
        other->link == credits.link && other->number / Credits::kGroup == credits.group) {
      credits.members |= 1 << other->number % Credits::kGroup;
    }
  }
  return credits;
}

Channel::StagingBuffer& Channel::at(int link, int number) {
  return staging_buffers_[link * port_.staging_buffers.shape.per_link + number];
}

void Channel::written(uint32_t id) {
  const auto complete = [&](StagingBuffer& staging_buffer) {
    ++staging_buffer.written;
    land_if_ready(staging_buffer);
  };
  const Credits credits = staging_buffers_[id].credits;
  if (credits.members == 0) return complete(staging_buffers_[id]);
  credits.each([&](int number) { complete(at(credits.link, number)); });
}

void Channel::write_failed(uint32_t id, const std::string& cause) {
  fail(peers_[staging_buffers_[id].peer], "a write to it failed: " + cause);
}

void Channel::arrived(uint64_t bits) {
  const Label label = Label::unpack(uint32_t(bits));
  if (bits > UINT32_MAX || label.link >= std::ssize(port_.links)) {
    // Nothing tells who sent it, nor what it overwrote.
    return fail_all("a write arrived with the label " + to_string(bits) + ", which names no link");
  }
  if (bits & Credits::kMark) {
    Credits::unpack(uint32_t(bits)).each([&](int number) {
      take_arrival({label.link, number, 1});
    });
  } else {
    has_unflushed_bytes_ = true;
    take_arrival(label);
  }
}

void Channel::take_arrival(const Label& label) {
  Peer& peer = peers_[at(label.link, 0).peer];
  const auto reject = [&](const std::string& fault) {
    fail(peer, "it sent " + name_staging_buffer(label.link, label.staging_buffer) + ", " + fault);
  };
  if (label.staging_buffer >= port_.staging_buffers.shape.per_link)
    return reject("which does not exist");
  StagingBuffer& staging_buffer = at(label.link, label.staging_buffer);
  if (staging_buffer.here || staging_buffer.issued < staging_buffer.pieces)
    return reject("which it did not hold");
  if (staging_buffer.arrived == 0) staging_buffer.expected = label.pieces;
  if (label.pieces != staging_buffer.expected ||
      staging_buffer.arrived == staging_buffer.expected) {
    return reject("in pieces that do not add up");
  }
  ++staging_buffer.arrived;
  land_if_ready(staging_buffer);
}

// A staging buffer can be back before the transport has reported the end of the write that took it
// away.
void Channel::land_if_ready(StagingBuffer& staging_buffer) {
  if (staging_buffer.arrived == 0 || staging_buffer.arrived < staging_buffer.expected) return;
  if (staging_buffer.written < staging_buffer.pieces || peers_[staging_buffer.peer].failed) return;
  staging_buffer.here = true;
  staging_buffer.arrived = 0;
  landed_.push_back(&staging_buffer);
}

// One flush serves all that a poll has brought.
void Channel::tell_landings() {
  if (landed_.empty()) return;
  if (std::exchange(has_unflushed_bytes_, false) && port_.device_buffers) {
    port_.device_buffers->flush_writes();
  }
  for (StagingBuffer* staging_buffer : landed_) {
    std::atomic_ref(port_.staging_buffers.landings(staging_buffer->link, staging_buffer->number))
        .store(++staging_buffer->landings, std::memory_order_release);
  }
  landed_.clear();
}

}  // namespace ep
