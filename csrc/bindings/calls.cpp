#include "protocol/calls.h"

#include "bindings/common.h"

namespace ep::bindings {

namespace {

void bind_sizes(nb::module_& module) {
  module.attr("OFFSET_BITS") = kOffsetBits;
  module.attr("SLOT_WORDS") = sizeof(Slot) / 4;
  module.def("plan_head_words",
             [](int experts) { return (sizeof(Plan) + (experts + 1) * sizeof(Plan::Span)) / 4; });
  module.def("arrival_fields", arrival_fields);
  module.def("note_bytes", metadata_bytes);
  module.def("posted_notes_bytes", posted_metadata_bytes);
  module.def("lands_by_slot", lands_by_slot);
}

void bind_enums(nb::module_& module) {
  nb::enum_<Layout>(module, "Layout")
      .value("EXPERT", Layout::kExpert)
      .value("RANK", Layout::kRank)
      .value("PADDED", Layout::kPadded);
  nb::enum_<Status>(module, "Verdict")
      .value("GO", Status::kOk)
      .value("CROWDED", Status::kOverflow)
      .value("SHARE", Status::kShare)
      .value("REFUSED", Status::kRefused)
      .value("DEFERRED", Status::kDeferred)
      .value("MISMATCH", Status::kMismatch)
      .value("CORRUPT", Status::kCorrupt)
      .value("TIMEOUT", Status::kTimeout)
      .value("LOST", Status::kLost)
      .value("INTERRUPTED", Status::kInterrupted);
  nb::enum_<Phase>(module, "Phase")
      .value("PLAN", Phase::kPlan)
      .value("DISPATCH_START", Phase::kDispatchStart)
      .value("REDISPATCH", Phase::kRedispatch)
      .value("DISPATCH_END", Phase::kDispatchEnd)
      .value("COMBINE_START", Phase::kCombineStart)
      .value("COMBINE_END", Phase::kCombineEnd);
  nb::enum_<Cause>(module, "Cause")
      .value("ARGUMENT", Cause::kArgument)
      .value("MEMORY", Cause::kMemory)
      .value("TOKENS", Cause::kTokens)
      .value("EXPERT", Cause::kExpert)
      .value("ROWS", Cause::kRows)
      .value("ARRIVALS", Cause::kArrivals);
}

void bind_parts(nb::module_& module) {
  nb::class_<Call>(module, "Call")
      .def_ro("phase", &Call::phase)
      .def_ro("layout", &Call::layout)
      .def_ro("weighted", &Call::weighted)
      .def_ro("is_static", &Call::is_static)
      .def_ro("payload", &Call::payload)
      .def_ro("route", &Call::route);
  nb::class_<Refusal>(module, "Refusal")
      .def(nb::init<int32_t, Cause, int64_t, int64_t>())
      .def_ro("rank", &Refusal::rank)
      .def_ro("cause", &Refusal::cause)
      .def_ro("value", &Refusal::value)
      .def_ro("limit", &Refusal::limit);
  nb::class_<Capacity>(module, "Room")
      .def(nb::init<int32_t, int32_t, int32_t, int32_t>(), nb::arg("align"), nb::arg("expert_rows"),
           nb::arg("rows"), nb::arg("arrivals"));
  nb::class_<Buffer>(module, "Buffer")
      .def(
          "__init__",
          [](Buffer* self, uintptr_t pointer, std::optional<Address> address) {
            new (self) Buffer{reinterpret_cast<char*>(pointer), address.value_or(kNoAddress)};
          },
          nb::arg("pointer"), nb::arg("address").none())
      .def_ro("address", &Buffer::address)
      .def_prop_ro("visible", &Buffer::visible);
  nb::class_<Scratch>(module, "Scratch").def(nb::init<Buffer, Buffer, int64_t, int64_t, bool>());

  nb::class_<platform::Scaling>(module, "Scaling").def(nb::init<int32_t, bool>());
  nb::class_<Scales> scales(module, "Scales");
  scales.def_rw("words", &Scales::words)
      .def_rw("cast", &Scales::cast)
      .def_rw("by_column", &Scales::by_column)
      .def_rw("pack_exponents", &Scales::pack_exponents)
      .def_rw("scaling", &Scales::scaling);
  def_pointer(scales, "sent", &Scales::sent);
  def_pointer(scales, "received", &Scales::received);
}

void bind_args(nb::module_& module) {
  nb::class_<TransferArgs> transfer(module, "TransferArgs");
  transfer.def_rw("status", &TransferArgs::status)
      .def_rw("refusal", &TransferArgs::refusal)
      .def_rw("layout", &TransferArgs::layout)
      .def_rw("weighted", &TransferArgs::weighted)
      .def_rw("is_static", &TransferArgs::is_static)
      .def_rw("payload", &TransferArgs::payload)
      .def_rw("tokens", &TransferArgs::tokens)
      .def_rw("rows", &TransferArgs::rows)
      .def_rw("room", &TransferArgs::capacity)
      .def_rw("result_scales", &TransferArgs::result_scales)
      .def_rw("scratch", &TransferArgs::scratch)
      .def_rw("in_windows", &TransferArgs::in_chunks);
  // `rows` when peers cannot see them, without the cost of making a Buffer.
  transfer.def_prop_rw(
      "own_rows",
      [](const TransferArgs& self) { return reinterpret_cast<uintptr_t>(self.rows.pointer); },
      [](TransferArgs& self, uintptr_t pointer) {
        self.rows = {reinterpret_cast<char*>(pointer)};
      });
  def_pointer(transfer, "plan", &TransferArgs::plan);
  def_pointer(transfer, "arrivals", &TransferArgs::arrivals);
  def_pointer(transfer, "weights", &TransferArgs::weights);

  nb::class_<DispatchArgs, TransferArgs> dispatch(module, "DispatchArgs");
  dispatch.def(nb::init<>())
      .def_rw("along_route", &DispatchArgs::along_route)
      .def_rw("fresh_plan", &DispatchArgs::fresh_plan)
      .def_rw("x_stride", &DispatchArgs::x_stride)
      .def_rw("wide_ids", &DispatchArgs::wide_ids)
      .def_rw("scales", &DispatchArgs::scales);
  def_pointer(dispatch, "x", &DispatchArgs::x);
  def_pointer(dispatch, "ids", &DispatchArgs::ids);
  def_pointer(dispatch, "counts", &DispatchArgs::counts);
  def_pointer(dispatch, "offsets", &DispatchArgs::offsets);
  def_pointer(dispatch, "rank_counts", &DispatchArgs::rank_counts);
  def_pointer(dispatch, "received_weights", &DispatchArgs::received_weights);
  def_pointer(dispatch, "received_ids", &DispatchArgs::received_ids);
  def_pointer(dispatch, "partners", &DispatchArgs::partners);

  nb::class_<CombineArgs, TransferArgs> combine(module, "CombineArgs");
  combine.def(nb::init<>())
      .def_rw("sums_rows", &CombineArgs::sums_rows)
      .def_rw("returns_values", &CombineArgs::returns_values);
  def_pointer(combine, "bias", &CombineArgs::bias);
  def_pointer(combine, "out", &CombineArgs::out);
  def_pointer(combine, "values", &CombineArgs::values);
}

}  // namespace

void bind_calls(nb::module_& module) {
  bind_sizes(module);
  bind_enums(module);
  bind_parts(module);
  bind_args(module);
}

}  // namespace ep::bindings
