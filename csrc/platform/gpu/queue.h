// Launches an exchange's kernels cooperatively, in issue order whatever their streams.
#pragma once

#include "platform/gpu/vendor.h"
#include "types.h"

namespace ep::platform {

inline constexpr int kBlockThreads = 1024;
inline constexpr int kBlockWarps = kBlockThreads / kLanes;
inline constexpr size_t kSegmentGranularity = size_t{2} << 20;

template <class Params>
struct Kernel {
  const void* entry;
};

class Queue {
 public:
  Queue(int device, int blocks, int warp_bytes);
  Queue(const Queue&) = delete;
  Queue& operator=(const Queue&) = delete;
  ~Queue();

  // Loads the kernel, and checks that the whole grid can be resident.
  template <class Params>
  void load(Kernel<Params> kernel) {
    load_entry(kernel.entry);
  }

  template <class Params>
  void launch(Kernel<Params> kernel, const Params& params, int blocks, Stream stream,
              InterruptCheck) {
    launch_entry(kernel.entry, const_cast<Params*>(&params), blocks, stream);
  }

  // After a call's last launch: what `idle` and other streams wait for.
  void end_call();
  bool idle() const;

 private:
  void load_entry(const void* entry);
  void launch_entry(const void* entry, void* params, int blocks, Stream stream);

  int device_;
  int blocks_;
  int shared_bytes_;
  Stream last_stream_ = 0;
  EP_GPU(Event_t) last_launch_ = nullptr;
};

}  // namespace ep::platform
