// The kernels that wait for no peer, for the platform that includes this.
#include "fused/count_tokens.h"
#include "fused/fp8/launch.h"
#include "fused/logit_gradients.h"
#include "fused/losses.h"
#include "fused/select_experts.h"
#include "platform/launch.h"

#ifdef EP_PLATFORM_CUDA
#include "fused/logits.h"

bool ep_launch_logits(const ep::router::LogitsArgs& args, int device, ep::Stream stream) {
  using namespace ep;
  using router::kLogitsTile, router::Logits;
  if (std::min({__CUDA_ARCH_LIST__}) < 800) return false;
  const platform::LaunchConfig config{
      device, stream, ceil_div(args.tokens, kLogitsTile) * ceil_div(args.experts, kLogitsTile),
      router::kBlockWarps * kLogitsTile * kLogitsTile * sizeof(float)};
  args.dtype == DType::kBFloat16 ? platform::launch<Logits<BFloat16>>(config, args)
                                 : platform::launch<Logits<Float16>>(config, args);
  return true;
}
#else
bool ep_launch_logits(const ep::router::LogitsArgs&, int, ep::Stream) { return false; }
#endif

void ep_launch_router(ep::router::Kernel kernel, const ep::router::Args& args, int blocks,
                      int device, ep::Stream stream) {
  using namespace ep::router;
  using ep::platform::launch;
  ep::platform::LaunchConfig config{device, stream, blocks, kBlockWarps * sizeof(float)};
  switch (kernel) {
    case Kernel::kSelectExperts:
      if (args.scratch == nullptr) {
        config.shared_bytes = kBlockWarps * args.scratch_words() * sizeof(uint64_t);
      }
      return launch<SelectExperts>(config, args);
    case Kernel::kLosses:
      return launch<Losses<false>>(config, args);
    case Kernel::kLossesOfRanks:
      return launch<Losses<true>>(config, args);
    case Kernel::kLogitGradients:
      return launch<LogitGradients>(config, args);
  }
}

void ep_launch_fp8_cast(const ep::fp8::Args& args, int device, ep::Stream stream) {
  ep::fp8::launch(args, device, stream);
}

void ep_launch_dispatch_layout(const ep::DispatchLayoutArgs& args, int device, ep::Stream stream) {
  const size_t shared_bytes = args.kBlockExperts * sizeof(int32_t);
  ep::platform::launch<ep::CountTokens>({device, stream, args.blocks(), shared_bytes}, args);
}
