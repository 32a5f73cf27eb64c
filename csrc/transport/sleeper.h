// How a proxy thread waits when it has nothing to do.
#pragma once

#include <poll.h>
#include <sched.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <system_error>

#include "transport/transport.h"

namespace ep {

class Sleeper {
 public:
  using Duration = std::chrono::nanoseconds;

  explicit Sleeper(int doorbell)
      : doorbell_(doorbell), waker_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
    if (waker_ < 0) throw std::system_error(errno, std::generic_category(), "eventfd");
  }
  Sleeper(const Sleeper&) = delete;
  Sleeper& operator=(const Sleeper&) = delete;
  ~Sleeper() { close(waker_); }

  // May be called from any thread.
  void wake() const { eventfd_write(waker_, 1); }

  // `idle` is the time since the last traffic. It is back by the time that is `left`.
  void rest(Transport& transport, Duration idle, Duration left, bool has_backlog) const {
    const bool must_poll = doorbell_ < 0 || transport.descriptor() < 0;
    // Launchers may pin a rank to one core, so even spinning gives way.
    if (must_poll && idle < (doorbell_ < 0 ? kGpuSpin : kCpuSpin)) return void(sched_yield());
    if (!transport.may_sleep()) return void(sched_yield());
    // A nap that grows with the pause delays the next call by a small part of that pause.
    const Duration longest = must_poll ? kLongestNap : kLongestSleep;
    const Duration nap =
        must_poll || has_backlog ? std::clamp(idle / 64, kShortestNap, longest) : longest;
    sleep(transport, std::clamp(left, Duration::zero(), nap));
  }

 private:
  // Long enough to span the experts between a dispatch and its combine.
  static constexpr Duration kGpuSpin = std::chrono::milliseconds(20);
  // Here the kernels need the cores.
  static constexpr Duration kCpuSpin = std::chrono::microseconds(100);
  static constexpr Duration kShortestNap = std::chrono::microseconds(50);
  static constexpr Duration kLongestNap = std::chrono::milliseconds(1);
  // Some providers have timers that their descriptor does not show.
  static constexpr Duration kLongestSleep = std::chrono::milliseconds(100);

  void sleep(Transport& transport, Duration longest) const {
    pollfd watched[] = {
        {waker_, POLLIN, 0}, {doorbell_, POLLIN, 0}, {transport.descriptor(), POLLIN, 0}};
    const timespec limit{0, long(longest.count())};
    if (ppoll(watched, std::size(watched), &limit, nullptr) <= 0) return;
    eventfd_t rings;
    if (watched[0].revents & POLLIN) eventfd_read(waker_, &rings);
    if (watched[1].revents & POLLIN) eventfd_read(doorbell_, &rings);
  }

  const int doorbell_;
  const int waker_;
};

}  // namespace ep
