// Follows each staging buffer of a port: from posting to writes, and from arrivals to landing.
// It knows no threads and no libfabric.
#pragma once

#include <chrono>
#include <functional>
#include <string>
#include <vector>

#include "transport/label.h"
#include "transport/port.h"
#include "transport/transport.h"

namespace ep {

using Clock = std::chrono::steady_clock;

class Channel final : private Transport::Listener {
 public:
  // Hears once of each peer that fails.
  using Alarm = std::function<void(int rank, const std::string& cause)>;

  static constexpr std::chrono::milliseconds kLongestCreditDelay{1};

  // `patience` is how long the first write to a peer may be turned down.
  Channel(const Port&, Transport&, Clock::duration patience, Alarm);

  // Does what can be done without waiting. False if that was nothing.
  bool step(Clock::time_point now);
  // Whether the transport has turned down a write, which no event will bring up again.
  bool has_backlog() const { return !backlog_.empty(); }
  // When `step` has work again, even if nothing happens.
  Clock::time_point next_deadline() const;
  bool is_settled() const;

  void forget(int rank);
  void fail_all(const std::string& cause);

 private:
  struct Peer {
    int rank;
    bool reached = false;
    bool forgotten = false;
    bool failed = false;
  };

  struct StagingBuffer;

  // Of one link. They wait to share a write, while their source has enough other buffers.
  struct DelayedCredits {
    std::vector<StagingBuffer*> staging_buffers;
    int postings = 0;  // on the link, from the first of them on
    Clock::time_point deadline = Clock::time_point::max();
  };

  struct StagingBuffer {
    int link;
    int number;
    int peer;  // an index into `peers_`
    bool here;
    uint64_t trips = 0;
    uint64_t landings = 0;

    // Of the last posting.
    Clock::time_point posted_at{};
    int64_t offset = 0;
    int64_t bytes = 0;
    int pieces = 0;
    int issued = 0;
    int written = 0;
    Credits credits{};  // that its write has returned, if that was empty

    // Of the way back.
    int expected = 0;
    int arrived = 0;
  };

  bool take_postings();
  void take_posting(StagingBuffer&, uint64_t trips);
  void release_credits();
  bool issue_backlog();
  bool issue(StagingBuffer&);
  Credits credits_beside(const StagingBuffer&) const;
  StagingBuffer& at(int link, int number);
  void take_arrival(const Label&);
  void land_if_ready(StagingBuffer&);
  void tell_landings();
  void fail(Peer&, const std::string& cause);

  void written(uint32_t id) override;
  void write_failed(uint32_t id, const std::string& cause) override;
  void arrived(uint64_t label) override;

  const Port& port_;
  Transport& transport_;
  const Clock::duration patience_;
  const Alarm alarm_;
  std::vector<Peer> peers_;
  std::vector<StagingBuffer> staging_buffers_;  // by link, then number; an index is a write's id
  std::vector<DelayedCredits> delayed_;         // by link
  std::vector<StagingBuffer*> backlog_;
  std::vector<StagingBuffer*> landed_;  // the kernels have yet to be told
  Clock::time_point now_;               // of the last step
  bool has_unflushed_bytes_ = false;
};

}  // namespace ep
