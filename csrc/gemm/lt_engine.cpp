// The loop over experts, on plans from the cache.
#include <algorithm>

#include "gemm/lt_plan.h"
#include "platform/runtime.h"

namespace ep::lt {
namespace {

constexpr size_t kMostPlans = 1024;

// What holds for every expert's operands, so that the plan does not depend on the row offsets.
uint32_t common_alignment(const ExpertGemm& gemm) {
  constexpr uintptr_t kEnough = 16;
  uintptr_t bits = kEnough | uintptr_t((gemm.inputs | gemm.outputs) * element_bytes(gemm.dtype));
  for (const char* pointer : {gemm.x, gemm.weights, gemm.y, gemm.bias}) {
    bits |= reinterpret_cast<uintptr_t>(pointer);
  }
  return uint32_t{1} << std::countr_zero(bits);
}

class Engine final : public GemmEngine {
 public:
  int run(const ExpertGemm& gemm, Stream stream) override {
    const platform::DeviceGuard guard(gemm.device);
    PlanKey key{gemm.product,           gemm.device, gemm.dtype,   gemm.bias != nullptr,
                common_alignment(gemm), gemm.inputs, gemm.outputs, 0};
    StreamState& state = state_of(key, stream);
    const std::lock_guard lock(state.mutex);
    const int64_t size = element_bytes(gemm.dtype);
    int misses = 0;
    int64_t first_row = 0;
    for (int64_t expert = 0; expert < std::ssize(gemm.counts); ++expert) {
      const Operands operands{gemm.counts[expert], gemm.x + first_row * gemm.inputs * size,
                              gemm.weights + expert * gemm.outputs * gemm.inputs * size,
                              gemm.y + first_row * gemm.outputs * size,
                              key.bias ? gemm.bias + expert * gemm.outputs * size : nullptr};
      if (operands.rows == 0) continue;
      first_row += operands.rows;
      for (const int64_t rows : {row_bucket(operands.rows), operands.rows}) {
        key.rows = rows;
        const auto plan = plans_.get(key, [&] {
          auto made = std::make_shared<const Plan>(state.library, key, operands.bias);
          misses += !made->found();
          return made;
        });
        if (plan->run(operands, state.workspace.get(), stream)) break;
      }
    }
    return misses;
  }

  GemmStatistics statistics() const override { return plans_.statistics(); }

 private:
  // The mutex keeps two threads from interleaving kernels that share the workspace.
  struct StreamState {
    std::mutex mutex;
    EP_LT(Handle_t) library = nullptr;
    std::shared_ptr<void> workspace;
  };

  StreamState& state_of(const PlanKey& key, Stream stream) {
    const std::lock_guard lock(mutex_);
    StreamState& state = streams_[{key.device, stream}];
    // First, so that a missing device is an error: hipblasLtCreate would end the process.
    if (!state.workspace)
      state.workspace = platform::allocate_on_device(key.device, kWorkspaceBytes);
    Library& library = libraries_[key.device];
    if (!library) {
      EP_LT(Handle_t) raw = nullptr;
      check(EP_LT(Create)(&raw), "Create", key);
      library.reset(raw);
    }
    if (state.library == nullptr) state.library = library.get();
    return state;
  }

  std::mutex mutex_;
  std::map<int, Library> libraries_;
  std::map<std::pair<int, Stream>, StreamState> streams_;
  PlanCache<Plan> plans_{kMostPlans};
};

}  // namespace
}  // namespace ep::lt

ep::GemmEngine* ep_create_gemm_engine() { return new ep::lt::Engine; }
