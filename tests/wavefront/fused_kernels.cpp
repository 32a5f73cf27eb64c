// The kernels that wait for no peer, which are the same on every architecture.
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

bool is_layout_kernel(const void* entry) {
  return entry == reinterpret_cast<void*>(ep::platform::local_kernel<ep::CountTokens>);
}
