// The loop over experts.
#include <algorithm>

#include "gemm/lt_planner.h"

namespace ep::lt {
namespace {

// What holds for every expert's operands, so that a plan does not depend on the row offsets.
uint32_t common_alignment(const ExpertGemm& gemm) {
  constexpr uintptr_t kEnough = 16;
  const PlanKey& shape = gemm.shape;
  const auto [x, weights, y, bias] = gemm.operands;
  const int64_t strides = shape.x_stride | shape.weights_stride | shape.y_stride |
                          shape.expert_stride | (bias != nullptr ? shape.outputs : 0);
  uintptr_t bits = kEnough | uintptr_t(strides * element_bytes(shape.dtype));
  for (const char* pointer : std::array<const char*, 4>{x, weights, y, bias}) {
    bits |= reinterpret_cast<uintptr_t>(pointer);
  }
  return uint32_t{1} << std::countr_zero(bits);
}

// How many experts from `first` on share a call. Powers of two keep the keys few.
int32_t batch_from(const ExpertGemm& gemm, int64_t first) {
  constexpr int64_t kLargest = 1024;
  if (!gemm.batched || (gemm.operands.bias != nullptr && !kBatchesBiases)) return 1;
  const int64_t most = std::min<int64_t>(kLargest, std::ssize(gemm.counts) - first);
  int64_t equal = 1;
  while (equal < most && gemm.counts[first + equal] == gemm.counts[first]) ++equal;
  return int32_t(std::bit_floor(uint64_t(equal)));
}

class Engine final : public GemmEngine {
 public:
  GemmOutcome run(const ExpertGemm& gemm) override {
    const platform::DeviceGuard guard(gemm.shape.device);
    const Operands& all = gemm.operands;
    PlanKey shape = gemm.shape;
    shape.bias = all.bias != nullptr;
    shape.alignment = common_alignment(gemm);
    const int64_t size = element_bytes(shape.dtype);
    GemmOutcome outcome;
    Handle library = nullptr;
    int64_t first_row = 0;

    const auto multiply = [&](int64_t expert, int32_t batch) {
      shape.batch = batch;
      shape.expert_stride = batch > 1 ? gemm.shape.expert_stride : 0;
      if (library == nullptr) library = library_for(shape, stream_of(gemm));
      const Operands own{all.x + first_row * shape.x_stride * size,
                         all.weights + expert * gemm.shape.expert_stride * size,
                         all.y + first_row * shape.y_stride * size,
                         shape.bias ? all.bias + expert * shape.outputs * size : nullptr};
      return planner_.run(Problem(library, shape, own, gemm), outcome);
    };

    for (int64_t expert = 0; expert < std::ssize(gemm.counts);) {
      shape.rows = gemm.counts[expert];
      int32_t batch = batch_from(gemm, expert);
      if (shape.rows > 0) {
        if (batch > 1 && !multiply(expert, batch)) batch = 1;
        if (batch == 1 && !multiply(expert, 1)) outcome.unserved.push_back(expert);
      }
      expert += batch;
      first_row += batch * shape.rows;
    }
    return outcome;
  }

  void adopt(const PlanKey& key, std::string_view bytes) override { planner_.adopt(key, bytes); }
  // The handles stay, since other threads and captured graphs may be using them.
  void clear() override { planner_.clear(); }
  GemmStatistics statistics() const override { return planner_.statistics(); }
  bool splits_sums() const override { return kSplitsSums; }
  bool batches_biases() const override { return kBatchesBiases; }

  int64_t version() override {
    int64_t version = 0;
    const auto any_library = [&] {
      PlanKey nothing;
      platform::check(EP_GPU(GetDevice)(&nothing.device), "finding the current device");
      return library_for(nothing, nullptr);
    };
    if (library_version(any_library, version) != kSuccess) {
      throw std::runtime_error(EP_LT_LIBRARY "GetVersion failed");
    }
    return version;
  }

 private:
  Handle library_for(const PlanKey& shape, EP_GPU(Stream_t) stream) {
    const std::lock_guard lock(mutex_);
    const auto lane = kHandleForEachStream ? reinterpret_cast<Stream>(stream) : 0;
    if (const auto own = libraries_.find({shape.device, lane}); own != libraries_.end()) {
      return own->second.get();
    }
    // Creating one allocates, which a capture forbids.
    refuse_capture(stream, shape);
    // First, so that a missing device is an error: hipblasLtCreate would end the process.
    check_runtime(EP_GPU(SetDevice)(shape.device), "selecting the device", shape);
    Handle raw = nullptr;
    EP_LT_CALL(shape, Create, &raw);
    Library library(raw);
    // hipblasLtCreate clears that memory on the null stream, which torch's streams do not wait for.
    if (kHandleForEachStream) {
      check_runtime(EP_GPU(StreamSynchronize)(nullptr), "waiting for a new handle", shape);
    }
    libraries_.emplace(std::pair{shape.device, lane}, std::move(library));
    return raw;
  }

  using Library = Owned<Handle, EP_LT(Destroy)>;

  std::mutex mutex_;
  std::map<std::pair<int, Stream>, Library> libraries_;
  Planner planner_;
};

}  // namespace
}  // namespace ep::lt

ep::GemmEngine* ep_create_gemm_engine() { return new ep::lt::Engine; }
