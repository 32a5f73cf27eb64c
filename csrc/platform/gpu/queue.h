// Launches an exchange's kernels in issue order whatever their streams.
#pragma once

#include <map>

#include "platform/gpu/vendor.h"
#include "types.h"

namespace ep::platform {

inline constexpr int kBlockWarps = kBlockThreads / kLanes;
inline constexpr int kVectorBytes = 16;
inline constexpr int kWarpBytes = kLanes * kVectorBytes;
inline constexpr int kMostLoads = 8;  // of a lane at once: what 64 registers leave room for
inline constexpr bool kRingsDoorbell = false;
inline constexpr size_t kSegmentGranularity = size_t{2} << 20;

template <class Params>
struct Kernel {
  const void* entry;
  bool cooperative;
};

class Queue {
 public:
  Queue(int device, int blocks, int ranks_on_device);
  Queue(const Queue&) = delete;
  Queue& operator=(const Queue&) = delete;
  ~Queue();

  // Loads the kernel, and finds the grid that a cooperative one may have.
  template <class Params>
  void load(Kernel<Params> kernel) {
    if (kernel.entry != nullptr) load_entry(kernel.entry, kernel.cooperative);
  }

  // Launches happen within one of these. It makes the stream wait for the previous call.
  class Call {
   public:
    Call(Queue&, Stream, InterruptCheck);

   private:
    DeviceGuard guard_;
  };

  template <class Params>
  void launch(Kernel<Params> kernel, const Params& params, int blocks) {
    launch_entry(kernel.entry, kernel.cooperative, const_cast<Params*>(&params), blocks);
  }

  // After a call's last launch: what `idle` and other streams wait for.
  void end_call();
  // It waits for no other stream, and lasts as long as the queue.
  Stream own_stream();
  bool idle() const;
  bool is_capturing(Stream) const;
  // If so, a kernel's blocks can be resident beside the last block of the kernel before.
  bool starts_early() const { return starts_early_; }
  // If so, a graph may be running calls that `idle` knows nothing of.
  bool was_captured() const { return captured_.capture != 0; }

 private:
  // The last call outside graphs, or inside one. No event may be waited for across that border.
  struct LastCall {
    EP_GPU(Stream_t) stream = nullptr;
    EP_GPU(Event_t) end = nullptr;
    unsigned long long capture = 0;
  };

  struct Grid {
    int blocks;
    int block_threads;
  };

  void begin_call(Stream);
  void load_entry(const void* entry, bool cooperative);
  void launch_entry(const void* entry, bool cooperative, void* params, int blocks);

  int device_;
  int blocks_;
  int ranks_on_device_;
  bool starts_early_;
  std::map<const void*, Grid> cooperative_grids_;
  EP_GPU(Stream_t) own_stream_ = nullptr;
  LastCall eager_;
  LastCall captured_;
  LastCall* current_ = &eager_;
};

}  // namespace ep::platform
