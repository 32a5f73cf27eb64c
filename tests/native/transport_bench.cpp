// The transport's rate beside that of a bare libfabric write stream: one way, on loopback, with the
// same write size and number of buffers. Each end has one thread. Before that comes a bare
// ping-pong, against which a small batch's round trip is judged; `ping-pong` asks for it alone.
#include <rdma/fi_rma.h>

#include <algorithm>
#include <cstring>

#include "bare_ports.h"
#include "harness.h"
#include "transport/libfabric_endpoint.h"

namespace ep::test {
namespace {

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

constexpr int kBuffers = 16;
constexpr int kRuns = 5;
constexpr Clock::duration kRunTime = 400ms;
constexpr int64_t kSmallBatchBytes = 8 * 7168 * 2;

double gigabytes_per_second(int64_t bytes, Clock::time_point start) {
  return double(bytes) / 1e9 / ((Clock::now() - start) / 1.0s);
}

// Both ends spin, and the sender waits for nothing but its own completions.
class BareStream {
 public:
  BareStream(const Offer& offer, int64_t bytes)
      : bytes_(bytes),
        source_(kBuffers * bytes),
        sink_(kBuffers * bytes),
        sender_(offer, {source_}),
        receiver_(offer, {sink_}),
        target_(sender_.add_target(receiver_.address())),
        way_back_(receiver_.add_target(sender_.address())) {}

  double run(char filling) {
    std::ranges::fill(source_, filling);
    std::atomic<int64_t> total = INT64_MAX;
    const Clock::time_point start = Clock::now();
    std::jthread receiving([&] {
      for (int64_t arrived = 0; arrived < total;) arrived += completions(receiver_);
    });
    int64_t issued = 0;
    for (int64_t completed = 0; completed < total; completed += completions(sender_)) {
      if (issued >= kBuffers && Clock::now() - start > kRunTime) total = issued;
      while (issued < total && issued - completed < kBuffers && write(issued % kBuffers)) ++issued;
    }
    receiving.join();
    const double rate = gigabytes_per_second(issued * bytes_, start);
    EP_CHECK(sink_ == source_);
    return rate;
  }

  // The microseconds of each trip there and back. An end hears of its own write and of the other's.
  std::vector<double> ping_pong(int trips) {
    std::ranges::fill(source_, 1);
    std::jthread answering([&] {
      int64_t heard = 0;
      for (int trip = 0; trip < trips; ++trip) {
        while (heard < 2 * trip + 1 || !write(receiver_, way_back_, sink_, 0, 1))
          heard += completions(receiver_);
      }
      while (heard < 2 * trips) heard += completions(receiver_);
    });
    std::vector<double> times;
    for (int64_t heard = 0; std::ssize(times) < trips;) {
      const Clock::time_point start = Clock::now();
      while (!write(0)) heard += completions(sender_);
      while (heard < 2 * std::ssize(times) + 2) heard += completions(sender_);
      times.push_back((Clock::now() - start) / 1.0us);
    }
    answering.join();
    EP_CHECK(std::ranges::count(sink_, 1) == bytes_);
    return times;
  }

 private:
  bool write(int buffer) { return write(sender_, target_, source_, buffer, buffer); }

  bool write(LibfabricEndpoint& end, const Target& target, std::vector<char>& from, int buffer,
             int context) {
    const int64_t offset = buffer * bytes_;
    const ssize_t result =
        fi_writedata(end.endpoint(), &from[offset], bytes_, end.memory_descriptor(), 0,
                     target.endpoint, target.base + offset, target.key, &contexts_[context]);
    if (result != -FI_EAGAIN) require_success(result, "fi_writedata");
    return result == 0;
  }

  static int64_t completions(LibfabricEndpoint& end) {
    fi_cq_data_entry entries[kBuffers];
    const ssize_t count = fi_cq_read(end.queue(), entries, kBuffers);
    if (count == -FI_EAGAIN) return 0;
    require_success(count, "fi_cq_read");
    return count;
  }

  const int64_t bytes_;
  std::vector<char> source_, sink_;
  fi_context2 contexts_[kBuffers];
  LibfabricEndpoint sender_, receiver_;
  const Target target_, way_back_;
};

// Staging buffers go out full and come back empty, as in a dispatch. The calling thread stands in
// for the kernels of both ranks.
class StagingBufferStream {
 public:
  StagingBufferStream(const Offer& offer, int64_t bytes, Postings postings)
      : bytes_(bytes), ports_({0, 1}, {kBuffers, bytes}, postings) {
    ports_.start(over_network(1, offer));
  }

  // The CPU's kernels nap when they wait, and a GPU's do not.
  double run(char filling, bool naps = true) {
    char* const source = ports_.port(0).staging_buffers.buffer(0, 0);
    std::memset(source, filling, kBuffers * bytes_);
    const Clock::time_point start = Clock::now();
    const uint64_t first = sent_;
    for (bool more = true; more || returned_ < sent_;) {
      for (; more && has_landed(0, sent_, 0); ++sent_)
        ports_.post(0, 0, sent_ % kBuffers, 0, bytes_);
      for (; has_landed(1, returned_, 1); ++returned_)
        ports_.post(1, 1, returned_ % kBuffers, 0, 0);
      EP_CHECK(!ports_.is_gone(0, 1) && !ports_.is_gone(1, 0));
      more = sent_ - first < kBuffers || Clock::now() - start < kRunTime;
      naps ? std::this_thread::sleep_for(20us) : std::this_thread::yield();
    }
    const double rate = gigabytes_per_second((sent_ - first) * bytes_, start);
    EP_CHECK(std::memcmp(ports_.port(1).staging_buffers.buffer(1, 0), source, kBuffers * bytes_) ==
             0);
    std::this_thread::sleep_for(50ms);  // until the proxies have stopped spinning
    return rate;
  }

 private:
  // Rank 0's outward link is number 0, and it is number 1 at rank 1.
  bool has_landed(int rank, uint64_t round, int extra_trips) const {
    return ports_.landings(rank, rank, round % kBuffers) >= round / kBuffers + extra_trips;
  }

  const int64_t bytes_;
  BarePorts ports_;
  uint64_t sent_ = 0;
  uint64_t returned_ = 0;
};

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

// They take turns, after a run that connects them.
void compare(const Offer& bare_offer, const Offer& offer, int64_t bytes) {
  BareStream bare(bare_offer, bytes);
  StagingBufferStream rung(offer, bytes, Postings::kRung), polled(offer, bytes, Postings::kPolled);
  std::vector<double> rates[4];
  for (char run = 0; run <= kRuns; ++run) {
    const double measured[] = {bare.run(run), rung.run(run), polled.run(run),
                               polled.run(run, false)};
    for (int i = 0; run > 0 && i < 4; ++i) rates[i].push_back(measured[i]);
  }
  const double base = median(rates[0]);
  std::printf("%7d KiB %12.2f", int(bytes >> 10), base);
  for (int i = 1; i < 4; ++i)
    std::printf(" %15.2f (%3.0f%%)", median(rates[i]), 100 * median(rates[i]) / base);
  std::printf("\n");
  std::fflush(stdout);
}

}  // namespace
}  // namespace ep::test

int main(int count, char** words) try {
  using namespace ep::test;
  const ep::Offer bare = find_offer(setting("EP_TEST_PROVIDER", "tcp;ofi_rxm"));
  std::printf("The bare stream: libfabric %s, %s on %s, %d buffers.\n",
              ep_fabric()->version().c_str(), bare.provider.c_str(), bare.domain.c_str(), kBuffers);
  std::printf("\nA bare ping-pong, there and back. The median of 1000, in microseconds.\n");
  for (const int64_t bytes : {int64_t{64}, kSmallBatchBytes})
    std::printf("%7d bytes %10.1f\n", int(bytes), median(BareStream(bare, bytes).ping_pong(1000)));
  if (count > 1 && std::string(words[1]) == "ping-pong") return 0;
  for (const ep::Offer& offer : {bare, find_offer(ep::kTcpProvider)}) {
    std::printf("\nThe proxy on %s. GB/s one way, the median of %d runs.\n", offer.provider.c_str(),
                kRuns);
    std::printf("%11s %12s %22s %22s %22s\n", "Write size", "Bare stream", "Proxy as on the CPU",
                "Proxy as on a GPU", "And kernels that poll");
    for (const int64_t bytes : {64 << 10, 256 << 10, 1 << 20}) compare(bare, offer, bytes);
  }
} catch (const std::exception& error) {
  ep::test::fail(error.what());
}
