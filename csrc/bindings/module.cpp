#include "bindings/common.h"
#include "types.h"

NB_MODULE(_core, module) {
  using namespace ep;
  namespace nb = nanobind;

  // A program may well end with an exchange still open.
  nb::set_leak_warnings(false);

  module.attr("VERSION") = EP_VERSION;
  module.attr("MAX_RANKS") = kMaxRanks;
  module.attr("MAX_TOP_K") = kMaxTopK;
  module.attr("MAX_SEGMENTS") = kMaxSegments;
  nb::enum_<DType>(module, "DType")
      .value("BFLOAT16", DType::kBFloat16)
      .value("FLOAT32", DType::kFloat32)
      .value("FLOAT16", DType::kFloat16);

  bindings::bind_code_object(module);
  bindings::bind_backend(module);
  bindings::bind_communicator(module);
  bindings::bind_transfer(module);
  bindings::bind_calls(module);
  bindings::bind_dispatch_layout(module);
  bindings::bind_fabric(module);
  bindings::bind_fp8_casts(module);
  bindings::bind_gemm(module);
  bindings::bind_replicas(module);
  bindings::bind_router(module);
  bindings::bind_wgmma(module);
}
