// The rows of an overlapped dispatch or combine. A GEMM that is given one moves them, by itself or
// through `run`. No other call may come between that dispatch and its combine.
#pragma once

#include "bindings/communicator.h"

namespace ep::bindings {

class Transfer {
 public:
  // It allocates `rows`: those that a dispatch fills, or those that a GEMM fills for a combine.
  Transfer(nb::object communicator, int layer, Direction, const Tensor& offsets,
           const Tensor& arrivals, const Tensor& index, const Tensor& weights, nb::handle dtype);

  // On the current stream. A kernel that runs `beside` a GEMM takes few SMs.
  void run(int chunk, int chunks, bool beside);

  RowTransfer args;
  Tensor rows;
  int sms;

 private:
  nb::object communicator_;
  std::array<Tensor, 4> tables_;
};

}  // namespace ep::bindings
