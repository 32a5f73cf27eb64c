#include "runtime/backend.h"

#include "bindings/common.h"

namespace ep::bindings {
namespace {

// Runs Python's signal handlers. An exception that one raises stays pending on this thread.
bool signal_raised() {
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

void bind_memory(nb::module_& module) {
  nb::class_<SegmentHandle>(module, "SegmentHandle")
      .def(
          "__init__",
          [](SegmentHandle* self, size_t size, int descriptor, const nb::bytes& token) {
            new (self) SegmentHandle{size, descriptor, {token.c_str(), token.size()}};
          },
          nb::arg("size"), nb::arg("descriptor"), nb::arg("token"))
      .def_ro("size", &SegmentHandle::bytes)
      .def_ro("descriptor", &SegmentHandle::descriptor)
      .def_prop_ro("token", [](const SegmentHandle& self) {
        return nb::bytes(self.token.data(), self.token.size());
      });
  nb::class_<Segment>(module, "Segment")
      .def_prop_ro("pointer",
                   [](const Segment& self) { return reinterpret_cast<uintptr_t>(self.data()); })
      .def_prop_ro("size", &Segment::bytes)
      .def("mark_idle", &Segment::mark_idle)
      .def("share", &Segment::share);
}

void bind_endpoint(nb::module_& module) {
  nb::class_<EndpointConfig>(module, "EndpointConfig")
      .def(nb::init<int, int, int, bool, int, std::vector<int32_t>, int, int, int, int, double,
                    std::vector<int32_t>, int64_t, int, int>(),
           nb::kw_only(), nb::arg("hidden"), nb::arg("top_k"), nb::arg("max_tokens"),
           nb::arg("exact"), nb::arg("kernel"), nb::arg("placement"), nb::arg("device"),
           nb::arg("rank"), nb::arg("ranks"), nb::arg("blocks"), nb::arg("timeout"),
           nb::arg("nodes") = std::vector<int32_t>{}, nb::arg("shuttle_bytes") = 0,
           nb::arg("shuttles") = 0, nb::arg("ranks_on_device") = 1);
  nb::class_<Port>(module, "Port");
  nb::class_<PlanReport>(module, "PlanReport")
      .def_ro("rows", &PlanReport::rows)
      .def_ro("matrix_rows", &PlanReport::matrix_rows)
      .def_ro("arrivals", &PlanReport::arrivals)
      .def_ro("most_tokens", &PlanReport::most_tokens)
      .def_ro("bad_slot", &PlanReport::bad_slot);
  nb::class_<Progress>(module, "Standing")
      .def_ro("call", &Progress::call)
      .def_ro("phase", &Progress::phase);
  nb::class_<Failure>(module, "Failure")
      .def_ro("verdict", &Failure::status)
      .def_ro("at", &Failure::at)
      .def_ro("last_meeting", &Failure::last_handshake)
      .def_ro("ranks", &Failure::ranks)
      .def_ro("missing", &Failure::missing)
      .def_ro("calls", &Failure::calls);
  nb::class_<Traffic>(module, "Traffic")
      .def_ro("dispatched", &Traffic::dispatched)
      .def_ro("combined", &Traffic::combined)
      .def_ro("dispatched_between_nodes", &Traffic::dispatched_between_nodes)
      .def_ro("combined_between_nodes", &Traffic::combined_between_nodes);

  nb::class_<Endpoint>(module, "Endpoint")
      .def("flags", &Endpoint::flags)
      .def("attach", &Endpoint::attach, nb::arg("rank"), nb::arg("number"),
           nb::arg("segment").none())
      .def("port", &Endpoint::port)
      .def("plan",
           [](Endpoint& self, const DispatchArgs& args, Stream stream) {
             Status status;
             interruptibly([&] { status = self.plan(args, stream, signal_raised); });
             return status;
           })
      .def("dispatch",
           [](Endpoint& self, const DispatchArgs& args, Stream stream) {
             Status status;
             interruptibly([&] { status = self.dispatch(args, stream, signal_raised); });
             return status;
           })
      .def("combine",
           [](Endpoint& self, const CombineArgs& args, Stream stream) {
             Status status;
             interruptibly([&] { status = self.combine(args, stream, signal_raised); });
             return status;
           })
      .def("synchronize",
           [](Endpoint& self) { interruptibly([&] { self.synchronize(signal_raised); }); })
      .def("plan_report", &Endpoint::plan_report)
      .def("counts",
           [](const Endpoint& self, int experts) {
             return std::vector(self.counts(), self.counts() + experts);
           })
      .def("failure", &Endpoint::failure)
      .def("take_refusal", &Endpoint::take_refusal)
      .def("windows", &Endpoint::chunks)
      .def("was_captured", &Endpoint::was_captured)
      .def("void_graphs", &Endpoint::void_graphs)
      .def("traffic", &Endpoint::traffic, WithoutGil())
      .def("mark_gone", &Endpoint::mark_gone);
}

}  // namespace

void bind_backend(nb::module_& module) {
  bind_memory(module);
  bind_endpoint(module);
  nb::class_<KernelShape>(module, "KernelShape")
      .def_ro("ranks", &KernelShape::ranks)
      .def_ro("dtype", &KernelShape::dtype)
      .def_ro("hidden", &KernelShape::hidden)
      .def_ro("nodes", &KernelShape::nodes);
  nb::class_<Backend>(module, "Backend")
      .def("kernel_shapes", &Backend::kernel_shapes)
      .def("architectures", &Backend::architectures)
      .def("overlaps_processes", &Backend::overlaps_processes)
      .def("create_segment", &Backend::create_segment, WithoutGil())
      .def("open_segment", &Backend::open_segment, WithoutGil())
      .def("let_pool_grow", &Backend::let_pool_grow)
      .def("pool_segment", &Backend::pool_segment)
      .def("create_endpoint", &Backend::create_endpoint, WithoutGil())
      .def("endpoint_bytes", &Backend::endpoint_bytes)
      .def("load_code_object", [](const Backend& self, int device, const nb::bytes& bytes) {
        const std::string_view image = view_of(bytes);
        const nb::gil_scoped_release no_gil;
        return self.load_code_object(device, image);
      });
  module.def(
      "load_backend",
      [](const std::string& path) {
        return load_function<decltype(ep_backend)>(path, "ep_backend")();
      },
      nb::rv_policy::reference);
}

}  // namespace ep::bindings
