// The router's kernels, which are the same on every architecture.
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
