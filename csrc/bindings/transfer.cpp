#include "bindings/transfer.h"

namespace ep::bindings {

Transfer::Transfer(nb::object communicator, int layer, Direction direction, const Tensor& offsets,
                   const Tensor& arrivals, const Tensor& index, const Tensor& rows,
                   const Tensor& received, const Tensor& weights, bool packs_sums)
    : rows(rows), communicator_(communicator), held_{offsets, arrivals, index, received, weights} {
  for (const Tensor& tensor : held_) {  // a saved-tensor hook may have given back anything
    if (tensor && (!tensor.is_contiguous() || tensor.device() != rows.device()))
      throw nb::value_error("a saved tensor has come back with other strides or on another device");
  }
  auto& comm = nb::cast<Communicator&>(communicator);
  if (!comm.is_usable) communicator.attr("check")();
  sms = comm.transfer_sms;
  const int row_bytes = int(rows.size(1) * rows.itemsize());  // less for packed rows
  const int crossing = packs_sums ? platform::PackedRow{int(rows.size(1))}.bytes() : row_bytes;
  args = comm.endpoint().row_transfer(layer, comm.link_rate > 0 ? crossing / comm.link_rate : 0);
  args.row_bytes = row_bytes;
  args.packs_sums = packs_sums;
  if (comm.transfers_left == 0) throw std::logic_error("a transfer must follow its dispatch");
  args.number = comm.counter_set * kMostTransfers + --comm.transfers_left;
  args.direction = direction;
  args.row_count = offsets.data<int32_t>() + offsets.size(0) - 1;
  args.arrivals = arrivals.data<int32_t>();
  args.index = index.data<int32_t>();
  args.weights = weights.data<float>();
  args.received = received.data();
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
    return true;
  });
}

void bind_transfer(nb::module_& module) {
  using nb::arg;
  nb::enum_<Direction>(module, "Direction")
      .value("DISPATCH", Direction::kDispatch)
      .value("COMBINE", Direction::kCombine)
      .value("EXPAND", Direction::kExpand);
  nb::class_<Transfer>(module, "Transfer")
      .def(nb::init<nb::object, int, Direction, const Tensor&, const Tensor&, const Tensor&,
                    const Tensor&, const Tensor&, const Tensor&, bool>(),
           arg(), arg(), arg(), arg(), arg(), arg(), arg(), arg().none(), arg().none(), arg())
      .def("run", &Transfer::run, arg("chunk") = 0, arg("chunks") = 1, arg("beside") = false)
      .def_ro("rows", &Transfer::rows)
      .def_ro("sms", &Transfer::sms)
      .def_prop_ro("direction", [](const Transfer& self) { return self.args.direction; });
}

}  // namespace ep::bindings
