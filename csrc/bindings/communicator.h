// What a call needs of its communicator. Python's subclass does all that is rare: it takes new
// memory, shares it with the peers, and words the errors. See ep/exchange/communicator.py.
#pragma once

#include "bindings/launch_flags.h"
#include "bindings/tensor.h"
#include "runtime/endpoint.h"

namespace ep::bindings {

// Runs Python's signal handlers. An exception that one raises stays pending on this thread.
inline bool signal_raised() {
  const nb::gil_scoped_acquire gil;
  return PyErr_Occurred() != nullptr || PyErr_CheckSignals() != 0;
}

// Waits without the GIL, then raises whatever a signal handler raised meanwhile.
template <class Wait>
void interruptibly(Wait wait) {
  {
    const nb::gil_scoped_release no_gil;
    wait();
  }
  if (PyErr_Occurred() != nullptr) throw nb::python_error();
}

// Gives the exception that the step raised, or None. Ctrl-C passes through.
template <class Step>
nb::object attempt(Step step) {
  try {
    step();
    return nb::none();
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) throw;
    return nb::borrow(error.value());
  }
}

[[noreturn]] inline void raise(nb::handle exception) {
  PyErr_SetObject(exception.type().ptr(), exception.ptr());
  throw nb::python_error();
}

// A range of torch's profiler, if that is on.
class ProfilerRange {
 public:
  explicit ProfilerRange(const char* name);
  ProfilerRange(const ProfilerRange&) = delete;
  ~ProfilerRange();

 private:
  nb::object range_;
};

// The scratch that static calls have. Peers write there unasked.
struct Reservation {
  Buffer base;
  int64_t metadata = 0;  // bytes, of one copy
  int64_t staging = 0;
  int copies = 1;
  bool is_rationed = false;  // too small for some routings
  int64_t posted = 0;        // bytes, as in `Scratch`

  int64_t copy_bytes() const { return metadata + staging; }
  int64_t bytes() const { return copies * copy_bytes(); }
  Scratch divided(int64_t metadata_bytes, bool rationed) const {
    return {
        base,  base.advanced(metadata_bytes), copies > 1 ? copy_bytes() : 0, copy_bytes(), rationed,
        posted};
  }
  Scratch for_static_call() const { return divided(metadata, is_rationed); }
};

class Communicator {
 public:
  // The containers are those of Python's `SegmentTable`, which keeps them up to date.
  Communicator(nb::object endpoint, int gpu, nb::object lock, nb::list spans, nb::dict unshared,
               nb::dict retired);

  nb::object python() const { return nb::find(this); }
  Endpoint& endpoint() const { return *endpoint_; }
  void release();

  // Runs a collective call, one at a time.
  template <class Body>
  auto run(const char* range, Body body) {
    const ProfilerRange profiled(range);
    const Lock lock(*this);
    try {
      if (!is_usable || endpoint_->has_failed() || (warns_of_chunks && endpoint_->chunks() != 0)) {
        python().attr("check")();
      }
      auto result = body();
      if (warns_of_masks) python().attr("warn_of_masks")();
      return result;
    } catch (const nb::python_error& error) {
      python().attr("left_call")(error.value());
      throw;
    } catch (const std::exception& error) {
      python().attr("left_call")(nb::handle(PyExc_RuntimeError)(error.what()));
      throw;
    }
  }

  bool is_capturing() const;
  Stream stream(bool is_static) const;
  Buffer locate(const Tensor&) const;
  bool is_shared(Buffer buffer) const;
  bool has_retired_segments() const { return retired_.size() != 0; }
  bool has_changed_segments() const { return has_retired_segments() || unshared_.size() != 0; }

  // Peer-visible if that pays.
  Tensor empty_result(const Shape&, Scalar, int itemsize, Stream) const;
  // For a call that is not static: the reserved scratch, or one that grows. Together they keep to
  // the budget, unless the call cannot move in chunks.
  Scratch scratch(const Reservation&, int64_t budget, int64_t metadata, int64_t staging,
                  bool has_chunks);
  void forget_scratch() { grown_ = {}, grown_bytes_ = 0; }  // the one that grows
  // A rank that was masked while it had the address of that one may yet write there, so the next
  // call gets another. Gives `TransferArgs::fenced_ranks`.
  int fence_masked_ranks();

  const Device device;
  bool is_usable = true;
  bool warns_of_chunks = true;
  bool masks = false;
  bool warns_of_masks = false;
  bool has_links = true;  // unless all ranks are on one GPU
  int64_t smallest_visible_bytes = 0;
  LaunchFlags launch_flags;
  uint8_t counter_set = 0;     // of the last dispatch in indexed layout
  int transfers_left = 0;      // that may follow the last call
  int transfer_sms = 1;        // of a kernel that moves rows beside a GEMM
  int least_replica_rows = 0;  // that pay for one
  double link_rate = 0;        // bytes a second. Only a benchmark sets it, to model a slow link.

 private:
  struct Lock {
    explicit Lock(const Communicator& owner) : owner(owner) { owner.acquire_(); }
    ~Lock() { owner.release_(); }
    const Communicator& owner;
  };

  nb::object endpoint_object_;
  Endpoint* endpoint_;
  nb::object acquire_, release_;
  nb::list spans_;
  nb::dict unshared_, retired_;
  Buffer grown_;
  int64_t grown_bytes_ = 0;
  int fenced_ranks_ = 0;
};

}  // namespace ep::bindings
