// A rank's memory. All ranks see it at one address, so ThreadSanitizer follows it between them.
// Every buffer has exactly its size for AddressSanitizer, and starts and ends as junk.
#pragma once

#include <sanitizer/asan_interface.h>

#include <cstring>
#include <memory>
#include <vector>

#include "harness.h"
#include "platform/runtime.h"
#include "runtime/endpoint.h"

namespace ep::test {

inline constexpr char kJunk = 0x7f;  // far out of range as an index

// After a failure a program may write over its `y`. A late peer's loads race with that by design:
// it must then fail too.
[[gnu::no_sanitize("thread")]] inline void spoil_unseen(volatile char* rows, int64_t bytes) {
  for (int64_t at = 0; at < bytes; ++at) rows[at] = kJunk;
}

// What peers cannot see. As in torch, an empty buffer is null.
class Heap {
 public:
  template <class T>
  T* take(int64_t count) {
    if (count == 0) return nullptr;
    blocks_.emplace_back(count * sizeof(T), kJunk);
    return reinterpret_cast<T*>(blocks_.back().data());
  }
  void clear() { blocks_.clear(); }

 private:
  std::vector<std::vector<char>> blocks_;
};

class SharedMemory {
 public:
  SharedMemory(int number, int64_t bytes)
      : number(number), segment(platform::create_segment(0, bytes + kGap, SegmentUse::kRows)) {
    ASAN_POISON_MEMORY_REGION(segment->data(), segment->bytes());
  }
  SharedMemory(const SharedMemory&) = delete;
  ~SharedMemory() { ASAN_UNPOISON_MEMORY_REGION(segment->data(), segment->bytes()); }

  Buffer take(int64_t bytes) {
    const int64_t begin = used_;
    used_ = round_up(begin + bytes + kGap, kGap);
    EP_CHECK(size_t(used_) <= segment->bytes());
    ASAN_UNPOISON_MEMORY_REGION(segment->data() + begin, bytes);
    std::memset(segment->data() + begin, kJunk, bytes);
    return {segment->data() + begin, Address(number) << kOffsetBits | begin};
  }

  // A peer that still uses the memory races with this.
  void clear() {
    ASAN_UNPOISON_MEMORY_REGION(segment->data(), used_);
    std::memset(segment->data(), kJunk, used_);
    ASAN_POISON_MEMORY_REGION(segment->data(), used_);
    used_ = 0;
  }

  const int number;
  const std::shared_ptr<Segment> segment;

 private:
  static constexpr int64_t kGap = 256;

  int64_t used_ = 0;
};

// The scratch that `max_tokens` reserves, as ep/exchange/budget.py sizes it. With a `chunk` of
// tokens, a call that can overflow gets a ration that holds little more than those.
struct Reservation {
  Reservation(const EndpointConfig& config, int64_t row_bytes, int chunk) {
    const auto aligned = [](int64_t bytes) { return round_up(bytes, int64_t{256}); };
    const int ranks = config.ranks, top_k = config.top_k;
    const int64_t tokens = config.max_tokens;
    const auto bytes_for = [&](int64_t each) {
      const int64_t rows = ranks * each * (config.exact ? top_k : 1);
      return aligned(rows * (row_bytes + metadata_bytes(top_k, 0) + 64) + 1024);
    };
    if (chunk != 0) ration = bytes_for(chunk);
    if (!config.nodes.empty()) {
      staging = smaller(bytes_for(tokens), ration);
      return;
    }
    const auto for_rows = [&](int rows) { return aligned(tokens * (rows * row_bytes + 4) + 16); };
    metadata = aligned(larger(ranks * tokens * metadata_bytes(top_k, 0),
                              PostedLayout::of(tokens, top_k, ranks, false).bytes));
    staging = 2 * top_k <= ranks
                  ? for_rows(top_k)
                  : larger(for_rows(ranks), smaller(for_rows(config.exact ? top_k : 1), ration));
    copies = 2;
  }

  int64_t copy_bytes() const { return metadata + staging; }

  int64_t ration = INT64_MAX;
  int64_t metadata = 0;
  int64_t staging;
  int copies = 1;
};

}  // namespace ep::test
