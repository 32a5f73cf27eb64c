#include "unruly_network.h"

#include <sys/timerfd.h>
#include <unistd.h>

#include <cstring>

#include "harness.h"
#include "transport/proxy_thread.h"

namespace ep::test {

class UnrulyNetwork::End final : public Transport {
 public:
  using Event = std::function<void(Listener&)>;

  End(UnrulyNetwork& network, int rank, std::span<char> buffers)
      : network_(network), rank_(rank), buffers_(buffers) {
    EP_CHECK(timer_ >= 0);
    const std::lock_guard lock(network_.mutex_);
    network_.ends_[rank] = this;
  }
  ~End() override {
    const std::lock_guard lock(network_.mutex_);
    network_.ends_.erase(rank_);
    close(timer_);
  }

  std::string kind() const override { return "unruly"; }
  std::string address() const override { return std::to_string(rank_); }
  void add_peer(int peer, const std::string& address) override {
    EP_CHECK(address == std::to_string(peer));
  }
  int64_t largest_write() const override { return network_.habits_.largest_write; }

  bool write(const Write& write) override {
    EP_CHECK(write.bytes <= largest_write());
    const std::lock_guard lock(network_.mutex_);
    if (std::bernoulli_distribution(network_.habits_.refusals)(network_.random_)) return false;
    if (End* const receiver = find(write.peer)) {
      receiver->schedule([=, sender = rank_, number = ++network_.writes_](Listener& listener) {
        receiver->receive(sender, write, number, listener);
      });
    } else {
      schedule([=](Listener& listener) { listener.write_failed(write.id, "nobody is there"); });
    }
    return true;
  }

  bool poll(Listener& listener) override {
    const std::lock_guard lock(network_.mutex_);
    bool any = false;
    for (; !events_.empty() && events_.begin()->first <= Clock::now(); any = true) {
      events_.extract(events_.begin()).mapped()(listener);
    }
    return any;
  }

  int descriptor() const override { return timer_; }
  bool may_sleep() override {
    const std::lock_guard lock(network_.mutex_);
    set_timer();
    return true;
  }

  // With the network's lock held, as are the events themselves.
  void schedule(Event event) {
    std::uniform_int_distribution<int64_t> delay(0, network_.habits_.longest_delay.count());
    const auto added = events_.emplace(
        Clock::now() + std::chrono::microseconds(delay(network_.random_)), std::move(event));
    if (added == events_.begin()) set_timer();
  }

 private:
  End* find(int rank) const {
    const auto found = network_.ends_.find(rank);
    return found == network_.ends_.end() ? nullptr : found->second;
  }

  void receive(int sender, const Write& write, int64_t number, Listener& listener) {
    End* const from = find(sender);
    if (from == nullptr) return;  // it closed too early, and the write is lost
    EP_CHECK(write.offset >= 0 && write.offset + write.bytes <= std::ssize(from->buffers_));
    EP_CHECK(write.far_offset >= 0 && write.far_offset + write.bytes <= std::ssize(buffers_));
    const std::span<char> bytes = buffers_.subspan(write.far_offset, write.bytes);
    std::memcpy(bytes.data(), from->buffers_.data() + write.offset, bytes.size());
    if (network_.habits_.tamper) network_.habits_.tamper(sender, write, bytes);
    network_.overtaken_ += number < latest_[sender];
    latest_[sender] = std::max(latest_[sender], number);
    listener.arrived(write.label);
    from->schedule([=](Listener& theirs) { theirs.written(write.id); });
  }

  void set_timer() const {
    itimerspec due{};
    if (!events_.empty()) {
      const int64_t time =
          std::chrono::nanoseconds(events_.begin()->first.time_since_epoch()).count();
      due.it_value = {time / 1'000'000'000, time % 1'000'000'000};
    }
    timerfd_settime(timer_, TFD_TIMER_ABSTIME, &due, nullptr);
  }

  UnrulyNetwork& network_;
  const int rank_;
  const std::span<char> buffers_;
  const int timer_ = timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC);
  std::multimap<Clock::time_point, Event> events_;
  std::map<int, int64_t> latest_;  // by sender
};

std::unique_ptr<Transport> UnrulyNetwork::open_transport(int rank, std::span<char> buffers) {
  return std::make_unique<End>(*this, rank, buffers);
}

ProxyMaker UnrulyNetwork::proxies() {
  return [this](int rank, const Port& port) {
    return make_proxy(port, open_transport(rank, port.region().bytes));
  };
}

void UnrulyNetwork::forge_arrival(int rank, uint64_t label) {
  const std::lock_guard lock(mutex_);
  ends_.at(rank)->schedule([=](Transport::Listener& listener) { listener.arrived(label); });
}

int64_t UnrulyNetwork::overtaken() const {
  const std::lock_guard lock(mutex_);
  return overtaken_;
}

}  // namespace ep::test
