#include "bindings/transfer.h"

namespace ep::bindings {

Transfer::Transfer(nb::object communicator, int layer, Direction direction, const Tensor& offsets,
                   const Tensor& arrivals, const Tensor& index, const Tensor& weights,
                   nb::handle dtype)
    : communicator_(communicator), tables_{offsets, arrivals, index, weights} {
  auto& comm = nb::cast<Communicator&>(communicator);
  if (!comm.is_usable) communicator.attr("check")();
  sms = comm.transfer_sms;
  args = comm.endpoint().row_transfer(layer, comm.link_rate);
  args.direction = direction;
  args.row_count = offsets.data<int32_t>() + offsets.size(0) - 1;
  args.arrivals = arrivals.data<int32_t>();
  args.index = index.data<int32_t>();
  args.weights = weights.data<float>();
  const int64_t count = (direction == Direction::kDispatch ? arrivals : index).size(0);
  const Scalar scalar = scalar_of(dtype);
  rows = Tensor::empty({count, args.row_bytes / element_bytes(DType(scalar))}, scalar, comm.device);
  args.rows = rows.data();
}

void Transfer::run(int chunk, int chunks, bool beside) {
  if (chunk < 0 || chunk >= chunks || chunks > kMostChunks) throw nb::value_error("no such chunk");
  auto& comm = nb::cast<Communicator&>(communicator_);
  RowTransfer part = args;
  part.chunk = chunk;
  part.chunks = chunks;
  comm.run(nullptr, [&] {
    const Stream stream = comm.device.current_stream();
    interruptibly(
        [&] { comm.endpoint().move_rows(part, beside ? sms : INT32_MAX, stream, signal_raised); });
  });
}

void bind_transfer(nb::module_& module) {
  using nb::arg;
  nb::enum_<Direction>(module, "Direction")
      .value("DISPATCH", Direction::kDispatch)
      .value("COMBINE", Direction::kCombine);
  nb::class_<Transfer>(module, "Transfer")
      .def(nb::init<nb::object, int, Direction, const Tensor&, const Tensor&, const Tensor&,
                    const Tensor&, nb::handle>(),
           arg(), arg(), arg(), arg(), arg(), arg(), arg().none(), arg())
      .def("run", &Transfer::run, arg("chunk") = 0, arg("chunks") = 1, arg("beside") = false)
      .def_ro("rows", &Transfer::rows)
      .def_ro("sms", &Transfer::sms)
      .def_prop_ro("top_k", [](const Transfer& self) { return self.args.top_k; });
}

}  // namespace ep::bindings
