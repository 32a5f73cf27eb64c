// Sends every staging buffer back and forth with random ranges, and checks every byte at each
// landing.
#pragma once

#include <cstring>
#include <random>

#include "bare_ports.h"
#include "harness.h"

namespace ep::test {

class Rally {
 public:
  explicit Rally(BarePorts& ports) : ports_(ports), shape_(ports.port(0).staging_buffers.shape) {
    for (int rank = 0; rank < ports.ranks(); ++rank) {
      const std::vector<LinkEnd>& links = ports.port(rank).links;
      for (int link = 0; link < std::ssize(links); ++link) {
        if (!links[link].outward) continue;
        const std::vector<char> zeros(shape_.bytes);
        for (int number = 0; number < shape_.per_link; ++number) {
          staging_buffers_.push_back(
              {{{rank, link, zeros}, {links[link].peer, links[link].far_link, zeros}}, number});
        }
      }
    }
  }

  void play(int round_trips) {
    legs_ += 2 * round_trips;
    wait_until([&] {
      bool finished = true;
      for (StagingBuffer& staging_buffer : staging_buffers_) finished &= advance(staging_buffer);
      return finished;
    });
  }

 private:
  struct End {
    int rank;
    int link;
    std::vector<char> expected;
  };
  struct StagingBuffer {
    End ends[2];
    int number;
    int legs = 0;
  };

  char* buffer(const End& end, int number) const {
    return ports_.port(end.rank).staging_buffers.buffer(end.link, number);
  }

  // True once it has made all its legs.
  bool advance(StagingBuffer& staging_buffer) {
    End& holder = staging_buffer.ends[staging_buffer.legs % 2];
    End& other = staging_buffer.ends[1 - staging_buffer.legs % 2];
    if (const auto problem = ports_.proxies[other.rank]->problem(holder.rank)) fail(*problem);
    const uint64_t landings = ports_.landings(holder.rank, holder.link, staging_buffer.number);
    const uint64_t due = (staging_buffer.legs + 1) / 2;
    if (landings < due) return false;
    EP_CHECK(landings == due);
    char* const held = buffer(holder, staging_buffer.number);
    EP_CHECK(std::memcmp(held, holder.expected.data(), shape_.bytes) == 0);
    if (staging_buffer.legs == legs_) return true;

    // All of it changes, so that a write which strays beyond its range shows.
    for (int64_t at = 0; at < shape_.bytes; at += sizeof(uint64_t)) {
      const uint64_t word = random_();
      std::memcpy(held + at, &word, sizeof word);
    }
    const auto [offset, bytes] = random_range();
    std::memcpy(holder.expected.data(), held, shape_.bytes);
    std::memcpy(other.expected.data() + offset, held + offset, bytes);
    ++staging_buffer.legs;
    ports_.post(holder.rank, holder.link, staging_buffer.number, offset, bytes);
    return false;
  }

  std::pair<int64_t, int64_t> random_range() {
    const int64_t offset = random_() % shape_.bytes;
    switch (random_() % 8) {
      case 0:
        return {0, shape_.bytes};
      case 1:
        return {shape_.bytes, 0};
      case 2:
        return {offset, 1};
      default:
        return {offset, random_() % (shape_.bytes - offset + 1)};
    }
  }

  BarePorts& ports_;
  const StagingShape shape_;
  std::vector<StagingBuffer> staging_buffers_;
  std::mt19937_64 random_{2};
  int legs_ = 0;
};

}  // namespace ep::test
