// One rank's part in a script. It drives its endpoint as ep/exchange does, and checks every value.
#pragma once

#include <map>

#include "memory.h"
#include "payload.h"
#include "script.h"

namespace ep::test {

class Player {
 public:
  Player(const Script&, int rank);

  void attach(const Player& neighbour);
  // False if the exchange has failed. The step's buffers then stay, for late peers.
  bool play(const Step&);

  const std::unique_ptr<Endpoint> endpoint;

 private:
  static bool never() { return false; }

  struct Route {
    Rows rows;
    TransferArgs args;
    const int32_t* offsets;
    const int32_t* index;
  };

  void dispatch(const Step&);
  Status dispatch_by_plan(const Step&, DispatchArgs&, const Rows&);
  void redispatch(const Step&, const Route&);
  void combine(const Step&, const Route&);
  void run_experts(const Step&, const Route&, const DispatchArgs&);
  void refuse(const Step&, const Route*);

  void offer_rows(const Step&, DispatchArgs&);
  void make_result(const Step&, DispatchArgs&, bool may_be_visible);
  Buffer rows_buffer(int64_t bytes, bool may_be_visible);
  Scratch static_scratch() const;
  Scratch scratch(const TransferArgs&, int64_t metadata, int64_t staging, bool is_combine = false);
  template <class Args>
  Status launch(Status (Endpoint::*)(const Args&, Stream, InterruptCheck), Args&);
  // Checks the status. True if the rows must have moved.
  bool has_moved(const Step&, Status);

  void check_rows(const Step&, const DispatchArgs&, const Rows&) const;
  void check_routing(const Step&, const DispatchArgs&, const Rows&) const;
  void expect(bool, Place = Place::current()) const;

  const Script& script_;
  const Shape& shape_;
  const int rank_;
  const int64_t row_bytes_;
  const Reservation reservation_;
  Dice dice_;
  SharedMemory reserved_memory_;
  SharedMemory arena_;
  Buffer reserved_;
  Heap of_call_;
  Heap of_routes_;
  std::map<int, Route> routes_;  // by trip
  int steps_ = 0;
  bool is_owed_ = false;
};

}  // namespace ep::test
