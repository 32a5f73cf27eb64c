// torch's tensors, read through DLPack's C exchange interface. Nothing here is linked to torch, so
// one build serves every release of it. All of it needs the GIL.
#pragma once

#include <nanobind/ndarray.h>

#include <span>

#include "bindings/common.h"
#include "types.h"

namespace ep::bindings {

// The first three are those of DType.
enum class Scalar {
  kBFloat16,
  kFloat32,
  kFloat16,
  kInt32,
  kInt64,
  kBool,
  kUInt8,
  kFp8,
  kFp8Fnuz,
  kOther
};

constexpr Scalar scalar_of(DType dtype) { return Scalar(dtype); }
// From a torch.dtype, and back.
Scalar scalar_of(nb::handle dtype);
nb::handle torch_dtype(Scalar);

// The module ep._base.torch_private.
nb::handle torch_private();

struct Device {
  int gpu = -1;  // its index; -1 is the CPU, and -2 any other kind of device

  bool is_gpu() const { return gpu >= 0; }
  bool operator==(const Device&) const = default;
  Stream current_stream() const;
};

// A few sizes or strides.
class Shape {
 public:
  Shape() = default;
  Shape(std::initializer_list<int64_t> sizes) : Shape(std::span(sizes)) {}
  Shape(std::span<const int64_t> sizes) {
    for (const int64_t size : sizes) push_back(size);
  }

  void push_back(int64_t size) { sizes_.at(count_++) = size; }
  Shape with(int64_t last) const {
    Shape longer = *this;
    longer.push_back(last);
    return longer;
  }
  int64_t product() const;
  nb::object to_tuple() const;
  operator std::span<const int64_t>() const { return {sizes_.data(), count_}; }
  size_t size() const { return count_; }
  int64_t operator[](size_t index) const { return sizes_[index]; }
  int64_t back() const { return sizes_[count_ - 1]; }

 private:
  std::array<int64_t, 6> sizes_{};
  size_t count_ = 0;
};

// Holds a reference. It is false, and its data null, if it stands for None.
class Tensor {
 public:
  Tensor() = default;
  // For None, or a tensor that has been checked.
  explicit Tensor(nb::handle);
  // False unless it is a torch.Tensor or a Parameter whose memory holds its values.
  static Tensor if_plain(nb::handle);
  // From torch's allocator, so that `record_stream` and graphs know of it.
  static Tensor empty(const Shape&, Scalar, Device);
  static Tensor empty(const Shape&, const Shape& strides, Scalar, Device);

  explicit operator bool() const { return object_.is_valid(); }
  nb::object object() const { return *this ? object_ : nb::none(); }
  template <class T = char>
  T* data() const {
    return reinterpret_cast<T*>(static_cast<char*>(view_.data) + view_.byte_offset);
  }
  std::span<const int64_t> shape() const { return {view_.shape, size_t(view_.ndim)}; }
  int dim() const { return view_.ndim; }
  int64_t size(int dim) const { return view_.shape[dim]; }
  int64_t stride(int dim) const { return view_.strides[dim]; }
  int itemsize() const { return view_.dtype.bits / 8; }
  int64_t stride_bytes(int dim) const { return stride(dim) * itemsize(); }
  Scalar dtype() const;
  Device device() const;
  bool is_contiguous() const;
  bool is(const Shape&, Scalar, Device) const;

 private:
  nb::object object_;
  nb::dlpack::dltensor view_;
};

}  // namespace ep::bindings

// So that bound functions can take and return them. An argument that may be None needs `.none()`.
template <>
struct nanobind::detail::type_caster<ep::bindings::Tensor> {
  NB_TYPE_CASTER(ep::bindings::Tensor, const_name("torch.Tensor"))

  bool from_python(handle source, uint8_t, cleanup_list*) noexcept {
    try {
      value = Value(source);
      return true;
    } catch (const std::exception&) {
      return false;
    }
  }
  static handle from_cpp(const Value& tensor, rv_policy, cleanup_list*) noexcept {
    return tensor.object().release();
  }
};
