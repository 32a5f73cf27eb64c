// What a test sets and reads, and the bookkeeping that all calls share.
#pragma once

#include <api.h>  // this folder's, or rocm/api.h

#include <cstring>
#include <mutex>

// tests/gemm/fake_library.py has the same fields. A mask has a bit for each algorithm's number.
struct Controls {
  char failing[64];    // the name of a call, without the vendor's prefix
  char misuse[128];    // the first breach of the documented rules
  int32_t spared;      // calls of that name that succeed first
  int32_t failure;     // the status
  int32_t offers;      // algorithms that the heuristic knows
  int32_t fastest;     // with empty caches; with warm ones, number 1 is
  int32_t even_only;   // mask: take no odd row count
  int32_t turns_down;  // mask: pass the check, and are refused at launch
  int32_t splitting;   // mask: can split their sums
  int32_t batches;     // whether there are algorithms for a batch
  int32_t capturing;
  int32_t live;  // descriptors and events
  int32_t launches;
  int32_t last_number;
  int32_t last_split_k;
};
extern "C" __attribute__((visibility("default"))) Controls fake_controls;

namespace fake {

inline Controls& controls = fake_controls;
inline std::mutex mutex;
inline float clock = 0;
inline bool caches_empty = false;
inline bool null_stream_busy = false;

inline bool require(bool holds, const char* rule) {
  if (!holds && controls.misuse[0] == 0) std::strncpy(controls.misuse, rule, 127);
  return holds;
}

inline bool fails(const char* call) {
  return std::strcmp(call, controls.failing) == 0 && controls.spared-- <= 0;
}

template <class T>
void create(T** made, T value = {}) {
  *made = new T(value);
  ++controls.live;
}

template <class T>
void destroy(T* object) {
  const std::lock_guard lock(mutex);
  delete object;
  --controls.live;
}

}  // namespace fake

#define ENTER(name, Result)                \
  const std::lock_guard lock(fake::mutex); \
  if (fake::fails(name)) return Result(fake::controls.failure)
