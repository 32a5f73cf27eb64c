#include "bindings/communicator.h"

#include <nanobind/stl/tuple.h>

namespace ep::bindings {

ProfilerRange::ProfilerRange(const char* name) {
  if (name == nullptr || !torch_private().attr("is_profiling")().is(nb::handle(Py_True))) return;
  range_ = nb::module_::import_("torch.profiler").attr("record_function")(name);
  range_.attr("__enter__")();
}

ProfilerRange::~ProfilerRange() {
  if (!range_.is_valid()) return;
  try {
    range_.attr("__exit__")(nb::none(), nb::none(), nb::none());
  } catch (nb::python_error& error) {
    error.discard_as_unraisable(range_);
  }
}

Communicator::Communicator(nb::object endpoint, int gpu, nb::object lock, nb::list spans,
                           nb::dict unshared, nb::dict retired)
    : device{gpu},
      endpoint_object_(endpoint),
      endpoint_(nb::cast<Endpoint*>(endpoint)),
      acquire_(lock.attr("acquire")),
      release_(lock.attr("release")),
      spans_(spans),
      unshared_(unshared),
      retired_(retired) {}

void Communicator::release() {
  is_usable = false;
  endpoint_ = nullptr;
  endpoint_object_.reset();
  launch_flags = {};
  spans_ = nb::list();
  unshared_ = retired_ = nb::dict();
}

bool Communicator::is_capturing() const {
  return device.is_gpu() && endpoint_ != nullptr &&
         endpoint_->is_capturing(device.current_stream());
}

Stream Communicator::stream(bool is_static) const {
  const Stream stream = device.current_stream();
  if (!is_static && endpoint_->is_capturing(stream)) python().attr("refuse_capture")();
  return stream;
}

Buffer Communicator::locate(const Tensor& tensor) const {
  if (masks) return {tensor.data()};  // a masked rank may write to wherever it was last told to
  const auto pointer = reinterpret_cast<uintptr_t>(tensor.data());
  for (const nb::handle span : spans_) {
    const auto [start, end, address] = nb::cast<std::tuple<uintptr_t, uintptr_t, Address>>(span);
    if (start <= pointer && pointer < end) return {tensor.data(), address + (pointer - start)};
  }
  return {tensor.data()};
}

bool Communicator::is_shared(Buffer buffer) const {
  return buffer.visible() && !unshared_.contains(buffer.address >> kOffsetBits);
}

Tensor Communicator::empty_result(const Shape& shape, Scalar dtype, int itemsize,
                                  Stream stream) const {
  if (masks || shape.product() * itemsize <= smallest_visible_bytes) {
    return Tensor::empty(shape, dtype, device);
  }
  return Tensor(python().attr("arena").attr("empty")(shape.to_tuple(), torch_dtype(dtype), stream));
}

Scratch Communicator::scratch(const Reservation& reserved, int64_t budget, int64_t metadata,
                              int64_t staging, bool has_chunks) {
  const int64_t wanted = metadata + staging, spare = budget - reserved.bytes();
  int64_t bytes = wanted <= reserved.copy_bytes() ? 0 : wanted;
  if (has_chunks && bytes > spare) bytes = spare > reserved.bytes() ? spare : 0;
  if (bytes == 0 && reserved.base.visible()) {
    return reserved.divided(metadata, wanted > reserved.copy_bytes());
  }
  if (!grown_.visible() || bytes > grown_bytes_) {
    const int64_t ample = bytes * 5 / 4;
    const auto [pointer, address, size] = nb::cast<std::tuple<uintptr_t, Address, int64_t>>(
        python().attr("grow_scratch")(bytes <= spare ? std::min(ample, spare) : ample));
    grown_ = {reinterpret_cast<char*>(pointer), address};
    grown_bytes_ = size;
  }
  return {grown_, grown_.advanced(metadata), 0, bytes, wanted > bytes};
}

int Communicator::fence_masked_ranks() {
  const int masked = endpoint_->masks().count();
  if (std::exchange(fenced_ranks_, masked) != masked) forget_scratch();
  return masked;
}

void bind_communicator(nb::module_& module) {
  module.attr("LAUNCH_FLAG_BYTES") = LaunchFlags::kFlagBytes;
  nb::class_<Communicator>(module, "Communicator")
      .def(nb::init<nb::object, int, nb::object, nb::list, nb::dict, nb::dict>())
      .def_rw("is_usable", &Communicator::is_usable)
      .def_rw("warns_of_chunks", &Communicator::warns_of_chunks)
      .def_rw("smallest_visible_bytes", &Communicator::smallest_visible_bytes)
      .def_rw("masks", &Communicator::masks)
      .def_rw("warns_of_masks", &Communicator::warns_of_masks)
      .def_rw("has_links", &Communicator::has_links)
      .def_rw("transfer_sms", &Communicator::transfer_sms)
      .def_rw("least_replica_rows", &Communicator::least_replica_rows)
      .def_rw("link_rate", &Communicator::link_rate)
      .def("use_launch_flags",
           [](Communicator& self, std::shared_ptr<Segment> memory, int rank, int ranks) {
             self.launch_flags = {std::move(memory), rank, ranks};
           })
      .def("is_capturing", &Communicator::is_capturing)
      .def("is_visible",
           [](const Communicator& self, const Tensor& it) { return self.locate(it).visible(); })
      .def("forget_scratch", &Communicator::forget_scratch)
      .def("release", &Communicator::release);
}

}  // namespace ep::bindings
