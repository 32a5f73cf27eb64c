// Reads the tensors that a collective call is given.
#pragma once

#include "bindings/tensor.h"
#include "platform/fp8.h"

namespace ep::bindings {

inline constexpr int kVectorBytes = 16;
inline constexpr int64_t kAny = -1;  // as a size

// As ep/exchange/fp8.py codes it. Zero is no FP8.
struct Fp8Format {
  uint32_t code;

  int block() const { return int(code / 16); }
  bool casts() const { return code & 1; }
  bool by_column() const { return code / 4 % 4 == 1 || has_exponents(); }
  bool has_exponents() const { return code / 4 % 4 == 2; }
  bool is_packed() const { return code / 4 % 4 == 3; }
  platform::Scaling scaling() const {
    return is_packed() ? platform::PackedRow::scaling()
                       : platform::Scaling{block(), (code & 2) != 0};
  }
  Scalar scale_dtype() const { return has_exponents() ? Scalar::kInt32 : Scalar::kFloat32; }
  int received_words(int hidden) const {
    return ceil_div(hidden, block() * (has_exponents() ? 4 : 1));
  }
  // A cast's scales travel as f32, whatever their layout.
  int sent_words(int hidden) const {
    return casts() ? ceil_div(hidden, block()) : received_words(hidden);
  }
};

// Whether the kernels can take it as it lies. `gaps` allows any stride between a matrix's rows.
inline bool is_ready(const Tensor& tensor, bool rows, bool gaps) {
  if (!rows) return tensor.is_contiguous();
  const int64_t row_bytes = tensor.size(tensor.dim() - 1) * tensor.itemsize();
  int64_t step = row_bytes;
  if (!tensor.is_contiguous()) {
    if (!gaps || tensor.stride(1) != 1) return false;
    step = tensor.stride_bytes(0);
  }
  // Rows that are no whole number of vectors move two bytes at a time, if their length is even.
  const int unit = row_bytes % kVectorBytes == 0 ? kVectorBytes : 2 - int(row_bytes % 2);
  return (reinterpret_cast<uintptr_t>(tensor.data()) | step) % unit == 0;
}

// Reads a call's tensors. `check` has Python check them all, which only an unusual one needs.
template <class Check>
struct Inputs {
  nb::handle layer;
  Device device;
  Check check;

  Tensor take(nb::handle given, const Shape& shape, Scalar dtype, bool rows = false,
              bool gaps = false) const {
    const Tensor tensor = Tensor::if_plain(given);
    bool fits = tensor && tensor.dim() == int(shape.size()) && tensor.dtype() == dtype &&
                tensor.device() == device;
    for (int dim = 0; fits && dim < tensor.dim(); ++dim) {
      fits = shape[dim] == kAny || shape[dim] == tensor.size(dim);
    }
    if (fits && is_ready(tensor, rows, gaps)) return tensor;
    if (!fits) check();
    return Tensor(layer.attr("converted")(given, torch_dtype(dtype)));
  }

  Tensor optional(nb::handle given, const Shape& shape, Scalar dtype, bool rows = false) const {
    return given.is_none() ? Tensor() : take(given, shape, dtype, rows);
  }
};

}  // namespace ep::bindings
