#include "bindings/tensor.h"
#include "fused/fp8/casts.h"

namespace ep::bindings {
namespace {

using fp8::Cast;

// Shapes and types have been checked. See ep/gemm/casts.py.
class Fp8Casts {
 public:
  explicit Fp8Casts(const std::string& path)
      : launch_(load_function<Launch>(path, "ep_launch_fp8_cast")) {}

  void to_rows(const Tensor& x, const Tensor& offsets, const Tensor& values,
               const Tensor& scales) const {
    of_rows(Cast::kToRows, x, {}, offsets, rows_of(values, scales), x);
  }

  void from_rows(const Tensor& values, const Tensor& scales, const Tensor& offsets,
                 const Tensor& out) const {
    of_rows(Cast::kFromRows, values, scales, offsets, rows_of(out), out);
  }

  void to_columns(const Tensor& x, const Tensor& x_scales, const Tensor& offsets,
                  const Tensor& values, const Tensor& scales) const {
    const fp8::Matrix to{.data = values.data(), .scales = scales.data<float>()};
    of_rows(x_scales ? Cast::kRowsToColumns : Cast::kToColumns, x, x_scales, offsets, to,
            x_scales ? x_scales : x);
  }

  // With a `sample`, whose last word is a flag, it may leave weights that seem unchanged.
  void to_weights(const Tensor& weights, const Tensor& values, const Tensor& scales,
                  const Tensor& sample, bool only_if_changed) {
    const int rows = weights.stride(2) == 1 ? 1 : 2;
    fp8::Args args{Cast::kSample,
                   DType(weights.dtype()),
                   {weights.data(), weights.stride_bytes(rows), weights.stride_bytes(0)},
                   {values.data(), values.stride(1), values.stride(0), scales.data<float>()},
                   int32_t(weights.size(0)),
                   int32_t(weights.size(rows)),
                   int32_t(weights.size(3 - rows))};
    if (sample) {
      args.sample = sample.data<uint32_t>();
      args.changed = args.sample + sample.size(0) - 1;
      args.stamp = ++stamp_;
      launch(args, weights.device());
    }
    if (!only_if_changed) args.changed = nullptr;
    args.cast = rows == 1 ? Cast::kToWeights : Cast::kTransposedToWeights;
    launch(args, weights.device());
  }

 private:
  using Launch = decltype(ep_launch_fp8_cast);

  static fp8::Matrix rows_of(const Tensor& values, const Tensor& scales = {}) {
    if (!scales) return {values.data(), values.stride_bytes(0)};
    return {values.data(),
            values.stride(0),
            0,
            scales.data<float>(),
            {scales.stride(0), scales.stride(1)}};
  }

  void of_rows(Cast cast, const Tensor& x, const Tensor& scales, const Tensor& offsets,
               const fp8::Matrix& to, const Tensor& plain) const {
    launch({cast, DType(plain.dtype()), rows_of(x, scales), to, int32_t(offsets.size(0) - 1),
            int32_t(x.size(0)), int32_t(x.size(1)), offsets.data<const int32_t>()},
           x.device());
  }

  void launch(const fp8::Args& args, Device device) const {
    const Stream stream = device.current_stream();
    const nb::gil_scoped_release no_gil;
    launch_(args, device.gpu, stream);
  }

  Launch* launch_;
  uint32_t stamp_ = 0;
};

}  // namespace

void bind_fp8_casts(nb::module_& module) {
  using nb::arg;
  module.attr("FP8_SAMPLE_STEP") = fp8::kSampleStep;
  nb::class_<Fp8Casts>(module, "Fp8Casts")
      .def(nb::init<const std::string&>())
      .def("to_rows", &Fp8Casts::to_rows)
      .def("from_rows", &Fp8Casts::from_rows)
      .def("to_columns", &Fp8Casts::to_columns, arg("x"), arg("x_scales").none(), arg("offsets"),
           arg("values"), arg("scales"))
      .def("to_weights", &Fp8Casts::to_weights, arg("weights"), arg("values"), arg("scales"),
           arg("sample").none(), arg("only_if_changed"));
}

}  // namespace ep::bindings
