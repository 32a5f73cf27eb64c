#include "runtime/backend.h"

#include <cstring>

#include "bindings/communicator.h"
#include "runtime/pool.h"

namespace ep::bindings {
namespace {

// Null if the pool has no block for it. A collection meanwhile could destroy another pool, and
// torch would then abort the process.
Tensor empty_in_pool(const std::vector<int64_t>& shape, nb::handle dtype, int gpu,
                     nb::handle pool) {
  const nb::handle torch = torch_private();
  const bool collects = PyGC_Disable();
  Tensor tensor;
  torch.attr("begin_pool")(gpu, pool);
  const nb::object problem =
      attempt([&] { tensor = Tensor::empty(std::span(shape), scalar_of(dtype), {gpu}); });
  torch.attr("end_pool")(gpu, pool);
  torch.attr("release_pool")(gpu, pool);
  if (collects) PyGC_Enable();
  if (!problem.is_none() && !std::strstr(nb::str(problem).c_str(), kSegmentIsFull)) raise(problem);
  return tensor;
}

void bind_memory(nb::module_& module) {
  module.attr("OFFSET_BITS") = kOffsetBits;
  module.attr("SLOT_WORDS") = sizeof(Slot) / 4;
  module.def("metadata_bytes", metadata_bytes);
  module.def("posted_metadata_bytes", [](int64_t max_tokens, int top_k, int ranks, bool masks) {
    return PostedLayout::of(max_tokens, top_k, ranks, masks).bytes;
  });
  module.def("empty_in_pool", empty_in_pool);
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

void bind_reports(nb::module_& module) {
  nb::enum_<Layout>(module, "Layout")
      .value("EXPERT", Layout::kExpert)
      .value("RANK", Layout::kRank)
      .value("PADDED", Layout::kPadded)
      .value("INDEXED", Layout::kIndexed);
  nb::enum_<Status>(module, "Status")
      .value("OK", Status::kOk)
      .value("OVERFLOW", Status::kOverflow)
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
      .value("COMBINE_END", Phase::kCombineEnd)
      .value("REPLICAS", Phase::kReplicas);
  nb::enum_<Cause>(module, "Cause")
      .value("ARGUMENT", Cause::kArgument)
      .value("MEMORY", Cause::kMemory)
      .value("TOKENS", Cause::kTokens)
      .value("EXPERT", Cause::kExpert)
      .value("ROWS", Cause::kRows)
      .value("ARRIVALS", Cause::kArrivals);
  nb::class_<Call>(module, "Call")
      .def_ro("phase", &Call::phase)
      .def_ro("layout", &Call::layout)
      .def_ro("weighted", &Call::weighted)
      .def_ro("is_static", &Call::is_static)
      .def_ro("layer", &Call::layer)
      .def_ro("payload", &Call::payload)
      .def_ro("route", &Call::route);
  nb::class_<DeferredRefusal>(module, "Refusal")
      .def_ro("layer", &DeferredRefusal::layer)
      .def_ro("rank", &DeferredRefusal::rank)
      .def_ro("cause", &DeferredRefusal::cause)
      .def_ro("value", &DeferredRefusal::value)
      .def_ro("limit", &DeferredRefusal::limit);
  nb::class_<Progress>(module, "Progress")
      .def_ro("call", &Progress::call)
      .def_ro("phase", &Progress::phase);
  nb::class_<Failure>(module, "Failure")
      .def_ro("status", &Failure::status)
      .def_ro("at", &Failure::at)
      .def_ro("last_handshake", &Failure::last_handshake)
      .def_ro("ranks", &Failure::ranks)
      .def_ro("missing", &Failure::missing)
      .def_ro("calls", &Failure::calls);
  nb::class_<Traffic>(module, "Traffic")
      .def_ro("dispatched", &Traffic::dispatched)
      .def_ro("combined", &Traffic::combined)
      .def_ro("dispatched_between_nodes", &Traffic::dispatched_between_nodes)
      .def_ro("combined_between_nodes", &Traffic::combined_between_nodes);
}

void bind_endpoint(nb::module_& module) {
  using nb::arg;
  nb::class_<LayerConfig>(module, "LayerConfig")
      .def(nb::init<int, int, int, bool, int, std::vector<int32_t>>(), nb::kw_only(), arg("hidden"),
           arg("top_k"), arg("max_tokens"), arg("exact"), arg("kernel"), arg("placement"));
  nb::class_<EndpointConfig>(module, "EndpointConfig")
      .def(nb::init<const LayerConfig&, int, int, int, int, double, std::vector<int32_t>, int64_t,
                    int, int, bool>(),
           arg("first"), nb::kw_only(), arg("device") = 0, arg("rank"), arg("ranks"),
           arg("blocks") = 1, arg("timeout") = 0.0, arg("nodes"), arg("staging_buffer_bytes") = 0,
           arg("staging_buffers") = 0, arg("ranks_on_device") = 1, arg("masks") = false)
      .def("report_to", [](EndpointConfig& self, const Tensor& waited, const Tensor& active) {
        self.waited_nanoseconds = waited.data<uint64_t>();
        self.active = active.data<bool>();
      });
  nb::class_<Port>(module, "Port");
  nb::class_<DeviceBuffers>(module, "DeviceBuffers");
  nb::class_<Endpoint>(module, "Endpoint")
      .def("add_layer", &Endpoint::add_layer, WithoutGil())
      .def("flags", &Endpoint::flags)
      .def("attach", &Endpoint::attach, nb::arg("rank"), nb::arg("number"),
           nb::arg("segment").none())
      .def("staging_bytes", &Endpoint::staging_bytes)
      .def(
          "open_port",
          [](Endpoint& self, std::shared_ptr<DeviceBuffers> buffers) {
            return self.open_port(std::move(buffers));
          },
          nb::arg("buffers").none(), WithoutGil())
      .def("close_port", &Endpoint::close_port, WithoutGil())
      .def("limit_blocks", &Endpoint::limit_blocks)
      .def("synchronize",
           [](Endpoint& self) { interruptibly([&] { self.synchronize(signal_raised); }); })
      .def("failure", &Endpoint::failure)
      .def("take_refusal", &Endpoint::take_refusal)
      .def("chunks", &Endpoint::chunks)
      .def("was_captured", &Endpoint::was_captured)
      .def("void_graphs", &Endpoint::void_graphs)
      .def("traffic", &Endpoint::traffic, WithoutGil())
      .def("mark_gone", &Endpoint::mark_gone)
      .def("masks", &Endpoint::masks, nb::rv_policy::reference_internal)
      .def("epoch", &Endpoint::epoch)
      .def("restart", &Endpoint::restart)
      .def("detach", &Endpoint::detach)
      .def("set_asleep", &Endpoint::set_asleep);
}

void bind_masks(nb::module_& module) {
  nb::class_<Stall>(module, "Stall")
      .def_ro("since", &Stall::since)
      .def_ro("ranks", &Stall::ranks)
      .def_ro("unreachable", &Stall::unreachable);
  nb::class_<SentHeader>(module, "SentHeader")
      .def_ro("epoch", &SentHeader::epoch)
      .def_prop_ro("bytes", [](const SentHeader& self) {
        return nb::bytes(self.bytes.data(), self.bytes.size());
      });
  nb::class_<Masks>(module, "Masks")
      .def("stall", &Masks::stall)
      .def("avoid", [](Masks& self, int rank) { self.set(rank, kGone); })
      .def("suspect", [](Masks& self, int rank) { self.set(rank, kSuspected); })
      .def("mask", &Masks::set, nb::arg("rank"), nb::arg("epoch"))
      .def("last_headers", &Masks::last_headers)
      .def("supply",
           [](Masks& self, int rank, uint64_t epoch, const nb::bytes& bytes) {
             self.supply(rank, {epoch, std::string(view_of(bytes))});
           })
      .def("interrupt", &Masks::interrupt);
}

}  // namespace

void bind_backend(nb::module_& module) {
  bind_memory(module);
  bind_reports(module);
  bind_masks(module);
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
      .def("use_fabric_handles", &Backend::use_fabric_handles, WithoutGil())
      .def("rdma_obstacle", &Backend::rdma_obstacle)
      .def("create_device_buffers", &Backend::create_device_buffers, WithoutGil())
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
