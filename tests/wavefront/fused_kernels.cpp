// The kernels that wait for no peer.
#include "fused/instances.h"

bool is_router_kernel(const void* entry) {
  using namespace ep::router;
  using ep::platform::local_kernel;
  const auto is = [entry](void (*kernel)(Args)) {
    return entry == reinterpret_cast<void*>(kernel);
  };
  return is(local_kernel<SelectExperts>) || is(local_kernel<Losses<false>>) ||
         is(local_kernel<Losses<true>>) || is(local_kernel<LogitGradients>);
}

bool is_cast_kernel(const void* entry) {
  using namespace ep;
  bool found = false;
  for (int cast = 0; cast <= int(fp8::Cast::kSample); ++cast) {
    for (int form = 0; form < 6; ++form) {
      fp8::with_kernel(fp8::Cast(cast), DType(form / 2), form % 2, [&]<class Body>(Body) {
        found |= entry == reinterpret_cast<void*>(platform::local_kernel<Body>);
      });
    }
  }
  return found;
}

bool is_layout_kernel(const void* entry) {
  return entry == reinterpret_cast<void*>(ep::platform::local_kernel<ep::CountTokens>);
}
