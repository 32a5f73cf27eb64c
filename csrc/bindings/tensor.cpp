#include "bindings/tensor.h"

#include <algorithm>

namespace ep::bindings {
namespace {

constexpr int kDlpackCpu = 1, kDlpackCuda = 2, kDlpackRocm = 10;

// The table of functions that DLPack 1.2 defines for a type of tensor.
struct ExchangeApi {
  uint32_t major, minor;
  const void* older;
  const void* unused[3];
  int (*view)(void* tensor, nb::dlpack::dltensor*);
  int (*current_stream)(int device_type, int32_t device, void** stream);
};

// In Scalar's order: torch's name, and DLPack's code and bits.
constexpr struct {
  const char* name;
  uint8_t code, bits;
} kScalars[] = {{"bfloat16", 4, 16}, {"float32", 2, 32},       {"float16", 2, 16},
                {"int32", 0, 32},    {"int64", 0, 64},         {"bool", 6, 8},
                {"uint8", 1, 8},     {"float8_e4m3fn", 10, 8}, {"float8_e4m3fnuz", 11, 8}};

struct Torch {
  Torch() {
    const nb::object capsule = tensor.attr("__dlpack_c_exchange_api__");
    api = static_cast<ExchangeApi*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
    if (api == nullptr) throw nb::python_error();
    if (api->major != 1) throw std::runtime_error("this torch has a newer DLPack than ep knows");
    for (const auto& scalar : kScalars) dtypes.push_back(module.attr(scalar.name));
  }

  nb::object module = nb::module_::import_("torch");
  nb::object own = nb::module_::import_("ep._base.torch_private");
  nb::object tensor = module.attr("Tensor");
  nb::object parameter = module.attr("nn").attr("Parameter");
  nb::object is_neg = tensor.attr("is_neg");
  nb::object empty_on_cpu = own.attr("empty_on_cpu");
  nb::object empty_on_gpu = own.attr("empty_on_gpu");
  nb::object current_gpu = own.attr("current_gpu");
  nb::object is_deterministic = own.attr("is_deterministic");
  int gpu_type = module.attr("version").attr("hip").is_none() ? kDlpackCuda : kDlpackRocm;
  std::vector<nb::object> dtypes;
  const ExchangeApi* api;
};

// Never destroyed, since Python may have ended by then. A static's guard could deadlock on the GIL.
const Torch& torch() {
  static const Torch* instance = nullptr;
  if (instance == nullptr) instance = new Torch;
  return *instance;
}

}  // namespace

Scalar scalar_of(nb::handle dtype) {
  const auto& all = torch().dtypes;
  return Scalar(std::ranges::find(all, dtype.ptr(), &nb::handle::ptr) - all.begin());
}

nb::handle torch_dtype(Scalar scalar) { return torch().dtypes.at(size_t(scalar)); }

nb::handle torch_private() { return torch().own; }

Stream Device::current_stream() const {
  void* stream = nullptr;
  if (is_gpu() && torch().api->current_stream(torch().gpu_type, gpu, &stream) != 0) {
    throw nb::python_error();
  }
  return reinterpret_cast<Stream>(stream);
}

int64_t Shape::product() const {
  int64_t product = 1;
  for (size_t index = 0; index < count_; ++index) product *= sizes_[index];
  return product;
}

nb::object Shape::to_tuple() const {
  nb::object tuple = nb::steal(PyTuple_New(Py_ssize_t(count_)));
  for (size_t index = 0; index < count_; ++index) {
    PyTuple_SET_ITEM(tuple.ptr(), index, PyLong_FromLongLong(sizes_[index]));
  }
  return tuple;
}

Tensor::Tensor(nb::handle object) {
  if (object.is_none()) return;
  if (!PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(torch().tensor.ptr()))) {
    throw nb::type_error("a tensor is needed");
  }
  if (torch().api->view(object.ptr(), &view_) != 0) throw nb::python_error();
  object_ = nb::borrow(object);
}

Tensor Tensor::if_plain(nb::handle object) {
  const Torch& t = torch();
  Tensor tensor;
  if (!object.type().is(t.tensor) && !object.type().is(t.parameter)) return tensor;
  if (t.api->view(object.ptr(), &tensor.view_) != 0) {
    PyErr_Clear();  // a sparse or nested tensor, or one without memory
    return {};
  }
  if (t.is_neg(object).is(nb::handle(Py_True))) return {};
  tensor.object_ = nb::borrow(object);
  return tensor;
}

Tensor Tensor::empty(const Shape& shape, Scalar dtype, Device device) {
  Shape strides;
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    int64_t stride = 1;
    for (size_t later = dim + 1; later < shape.size(); ++later) {
      stride *= std::max<int64_t>(shape[later], 1);
    }
    strides.push_back(stride);
  }
  return empty(shape, strides, dtype, device);
}

Tensor Tensor::empty(const Shape& shape, const Shape& strides, Scalar dtype, Device device) {
  const Torch& t = torch();
  // Only the public call takes a device, and fills the memory in torch's deterministic mode.
  if (t.is_deterministic().is(nb::handle(Py_True)) ||
      (device.is_gpu() && nb::cast<int>(t.current_gpu()) != device.gpu)) {
    const nb::object place = device.is_gpu() ? nb::cast(device.gpu) : nb::cast("cpu");
    return Tensor(t.module.attr("empty_strided")(shape.to_tuple(), strides.to_tuple(),
                                                 nb::arg("dtype") = torch_dtype(dtype),
                                                 nb::arg("device") = place));
  }
  const nb::handle allocate = device.is_gpu() ? t.empty_on_gpu : t.empty_on_cpu;
  return Tensor(allocate(shape.to_tuple(), strides.to_tuple(), torch_dtype(dtype)));
}

Scalar Tensor::dtype() const {
  const auto* found = std::ranges::find_if(kScalars, [this](const auto& scalar) {
    return scalar.code == view_.dtype.code && scalar.bits == view_.dtype.bits;
  });
  return Scalar(found - kScalars);
}

Device Tensor::device() const {
  const int type = view_.device.device_type;
  return {type == kDlpackCpu ? -1 : type == torch().gpu_type ? view_.device.device_id : -2};
}

bool Tensor::is_contiguous() const {
  int64_t step = 1;
  bool dense = true;
  for (int index = dim() - 1; index >= 0; --index) {
    dense &= size(index) == 1 || stride(index) == step;
    step *= size(index);
  }
  return dense || step == 0;
}

bool Tensor::is(const Shape& wanted, Scalar scalar, Device place) const {
  return *this && std::ranges::equal(shape(), std::span<const int64_t>(wanted)) &&
         dtype() == scalar && device() == place;
}

}  // namespace ep::bindings
