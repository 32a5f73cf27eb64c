// One rank's side of an exchange: its flags, its view of the peers' memory, and its launches.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "protocol/calls.h"
#include "protocol/row_transfer.h"
#include "runtime/masks.h"
#include "transport/port.h"

namespace ep {

// Zero ranks, hidden and nodes mean that the kernel takes them at run time.
struct KernelShape {
  int ranks;
  DType dtype;
  int hidden;
  int nodes;
};

// What may differ between the layers that share an endpoint.
struct LayerConfig {
  int hidden = 0;
  int top_k = 0;
  int max_tokens = 0;
  bool exact = false;
  int kernel = 0;
  std::vector<int32_t> placement;
};

// A layer may have this many experts, or as many as the endpoint's first.
inline constexpr int kSharedExperts = 1024;

// It begins with layer 0.
struct EndpointConfig : LayerConfig {
  int device = 0;
  int rank = 0;
  int ranks = 1;
  int blocks = 1;
  double timeout_seconds = 0;
  std::vector<int32_t> nodes{};  // each rank's, numbered from 0; empty for one node
  // Zero leaves these to the endpoint. All ranks must give the same.
  int64_t staging_buffer_bytes = 0;  // raised to what one token needs
  int staging_buffers = 0;           // to a link: a power of two up to 16
  int ranks_on_device = 1;           // whose cooperative grids must fit beside NCCL's together
  // The host then masks a rank that is lost or late, and the timeout only bounds that. With several
  // nodes, each rank must be one.
  bool masks = false;
  // [R] each, on the device, or null. The kernels add to the first, and clear the second's entries.
  uint64_t* waited_nanoseconds = nullptr;
  bool* active = nullptr;
  // How long a small static combine keeps its header from other nodes, to send sums with it.
  double patience_seconds = 1e-3;
};

// What the last plan found.
struct PlanReport {
  int rows;
  int matrix_rows;
  int arrivals;
  int most_tokens;
  std::optional<int> bad_slot;
};

struct Failure {
  Status status;
  Progress at;
  Progress last_handshake;  // the last handshake that all ranks came to
  std::vector<int> ranks;
  std::vector<int> missing;  // these, and any that they hold up
  std::vector<Call> calls;   // by rank; only for kMismatch
};

class Endpoint {
 public:
  virtual ~Endpoint() = default;

  // Segment 0 of every rank. Those of the node's other ranks must be attached before the first
  // call.
  virtual std::shared_ptr<Segment> flags() const = 0;
  // Makes a peer's segment reachable for the kernels; null takes away one that no kernel uses.
  virtual void attach(int rank, int number, std::shared_ptr<Segment>) = 0;

  // Gives its number, or nothing if the flags or the staging buffers are too small for it.
  virtual std::optional<int> add_layer(const LayerConfig&) = 0;

  // These are only for several nodes, and for when no call and no proxy runs. A port is for one
  // proxy, which must run before the next call. Its staging buffers are pinned, unless others of
  // that many bytes are given.
  virtual size_t staging_bytes() const = 0;
  virtual Port open_port(std::shared_ptr<const DeviceBuffers> = nullptr) = 0;
  // Lets go of the staging buffers, while it sleeps.
  virtual void close_port() = 0;

  // These return once the ranks have agreed on a status; a GPU is then still moving rows. After a
  // plan that is kOk comes a dispatch with buffers of the report's sizes. A static call only
  // launches, needs no plan, and gives kOk. After kOverflow, all ranks launch again `in_chunks`.
  virtual Status plan(const DispatchArgs&, Stream, InterruptCheck) = 0;
  virtual Status dispatch(const DispatchArgs&, Stream, InterruptCheck) = 0;
  virtual Status combine(const CombineArgs&, Stream, InterruptCheck) = 0;
  // After `only_launches`: the status of the last plan, or of the last launch.
  virtual Status wait_for_plan(InterruptCheck) = 0;
  virtual Status wait(InterruptCheck) = 0;
  // The same, but kOk as soon as the host knows in another way that the status will be that.
  virtual Status wait_unless(const std::function<bool()>& is_known, InterruptCheck) = 0;
  virtual void synchronize(InterruptCheck) = 0;
  // For the calls from now on, which are to run beside a GEMM.
  virtual void limit_blocks(int most) = 0;

  // For overlapped calls. The caller adds the direction and the tensors, and has a GEMM move the
  // rows or launches a kernel for that. A modelled link takes `link_seconds` for a row, or else 0.
  virtual RowTransfer row_transfer(int layer, double link_seconds) const = 0;
  virtual void move_rows(const RowTransfer&, int blocks, Stream, InterruptCheck) = 0;

  // Comes before the plan, or before a static dispatch, which takes the ids that this writes. It
  // only launches, and that call has its status.
  virtual void balance(const DispatchArgs&, Stream, InterruptCheck) = 0;
  // It only launches. A modelled link takes `link_seconds` for a byte, or else 0.
  virtual void serve_replicas(ReplicaStep, const ReplicaArgs&, double link_seconds, int blocks,
                              Stream, InterruptCheck) = 0;

  virtual PlanReport plan_report() const = 0;
  virtual const int32_t* counts() const = 0;  // [L], from the same plan
  virtual bool has_failed() const = 0;
  virtual std::optional<Failure> failure() const = 0;
  // The earliest static call refused since this was last asked, if any.
  virtual std::optional<DeferredRefusal> take_refusal() = 0;
  // Those of the last call that overflowed, or 0 if there has been none.
  virtual int chunks() const = 0;
  virtual bool was_captured() const = 0;
  virtual bool is_capturing(Stream) const = 0;
  // For when no call runs and none will be made. A graph that replays one then gets no result.
  virtual void void_graphs() = 0;
  virtual Traffic traffic() const = 0;

  // Ends any wait for that rank, now or later. May be called from any thread.
  virtual void mark_gone(int rank) = 0;
  virtual Masks& masks() = 0;

  // The rest is for when no call runs on any active rank.
  virtual uint64_t epoch() const = 0;
  // Forgets all masks. With several nodes, a new port must follow.
  virtual void restart(uint64_t epoch) = 0;
  // Takes away all of a peer's segments.
  virtual void detach(int rank) = 0;
  // While it sleeps its kernels touch no scratch, and give no result.
  virtual void set_asleep(bool) = 0;
};

}  // namespace ep
