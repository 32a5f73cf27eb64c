#include "exchange/calls.h"

#include "bindings/common.h"

namespace ep::bindings {

void bind_calls(nb::module_& module) {
  module.attr("PLAN_BYTES") = sizeof(Plan);
  module.attr("SLOT_BYTES") = sizeof(Slot);
  module.def("note_bytes", [](int top_k) { return notes_per_arrival(top_k) * sizeof(Note); });
  module.attr("OFFSET_BITS") = kOffsetBits;

  nb::enum_<Layout>(module, "Layout").value("EXPERT", Layout::kExpert).value("RANK", Layout::kRank);
  nb::enum_<Verdict>(module, "Verdict")
      .value("GO", Verdict::kGo)
      .value("RESIZE", Verdict::kResize)
      .value("SHARE", Verdict::kShare)
      .value("REFUSED", Verdict::kRefused)
      .value("MISMATCH", Verdict::kMismatch)
      .value("TIMEOUT", Verdict::kTimeout)
      .value("LOST", Verdict::kLost)
      .value("INTERRUPTED", Verdict::kInterrupted);
  nb::enum_<Phase>(module, "Phase")
      .value("PLAN", Phase::kPlan)
      .value("DISPATCH_START", Phase::kDispatchStart)
      .value("DISPATCH_END", Phase::kDispatchEnd)
      .value("COMBINE_START", Phase::kCombineStart)
      .value("COMBINE_END", Phase::kCombineEnd);

  nb::class_<Call>(module, "Call")
      .def_ro("phase", &Call::phase)
      .def_ro("layout", &Call::layout)
      .def_ro("weighted", &Call::weighted)
      .def_ro("route", &Call::route);

  nb::class_<Buffer>(module, "Buffer")
      .def(
          "__init__",
          [](Buffer* self, uintptr_t pointer, std::optional<Address> address) {
            new (self) Buffer{reinterpret_cast<char*>(pointer), address.value_or(kNoAddress)};
          },
          nb::arg("pointer"), nb::arg("address").none())
      .def_prop_ro("visible", [](const Buffer& self) { return self.address != kNoAddress; });

  nb::class_<CommonArgs> common(module, "CommonArgs");
  common.def_rw("status", &CommonArgs::status)
      .def_rw("layout", &CommonArgs::layout)
      .def_rw("weighted", &CommonArgs::weighted)
      .def_rw("tokens", &CommonArgs::tokens);
  def_pointer(common, "plan", &CommonArgs::plan);

  nb::class_<PlanArgs, CommonArgs> plan(module, "PlanArgs");
  plan.def(nb::init<>()).def_rw("wide_ids", &PlanArgs::wide_ids).def_rw("align", &PlanArgs::align);
  def_pointer(plan, "ids", &PlanArgs::ids);
  def_pointer(plan, "counts", &PlanArgs::counts);
  def_pointer(plan, "offsets", &PlanArgs::offsets);
  def_pointer(plan, "rank_counts", &PlanArgs::rank_counts);

  nb::class_<TransferArgs, CommonArgs> transfer(module, "TransferArgs");
  transfer.def_rw("rows", &TransferArgs::rows)
      .def_rw("staging", &TransferArgs::staging)
      .def_rw("notes", &TransferArgs::notes);
  def_pointer(transfer, "weights", &TransferArgs::weights);
  def_pointer(transfer, "arrivals", &TransferArgs::arrivals);

  nb::class_<DispatchArgs, TransferArgs> dispatch(module, "DispatchArgs");
  dispatch.def(nb::init<>())
      .def_rw("fresh_plan", &DispatchArgs::fresh_plan)
      .def_rw("x_stride", &DispatchArgs::x_stride)
      .def_rw("min_rows", &DispatchArgs::min_rows)
      .def_rw("max_rows", &DispatchArgs::max_rows)
      .def_rw("max_arrivals", &DispatchArgs::max_arrivals)
      .def_rw("align", &DispatchArgs::align);
  def_pointer(dispatch, "x", &DispatchArgs::x);
  def_pointer(dispatch, "counts", &DispatchArgs::counts);
  def_pointer(dispatch, "offsets", &DispatchArgs::offsets);
  def_pointer(dispatch, "received_weights", &DispatchArgs::received_weights);
  def_pointer(dispatch, "received_ids", &DispatchArgs::received_ids);

  nb::class_<CombineArgs, TransferArgs> combine(module, "CombineArgs");
  combine.def(nb::init<>());
  def_pointer(combine, "bias", &CombineArgs::bias);
  def_pointer(combine, "out", &CombineArgs::out);
}

}  // namespace ep::bindings
