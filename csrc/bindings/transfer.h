// A `RowTransfer` with its tensors. A GEMM that is given one moves the rows, by itself or through
// `run`. That must happen once, between its dispatch and the next call.
#pragma once

#include "bindings/communicator.h"

namespace ep::bindings {

class Transfer {
 public:
  Transfer(nb::object communicator, int layer, Direction, const Tensor& offsets,
           const Tensor& arrivals, const Tensor& index, const Tensor& rows, const Tensor& received,
           const Tensor& weights, bool packs_sums);

  // On the current stream. A kernel that runs `beside` a GEMM takes few SMs.
  void run(int chunk, int chunks, bool beside);

  RowTransfer args;
  Tensor rows;
  int sms;

 private:
  nb::object communicator_;
  std::array<Tensor, 5> held_;
};

}  // namespace ep::bindings
