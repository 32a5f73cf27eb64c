// Turns a GEMM into a launch.
#include <mutex>
#include <set>
#include <tuple>
#include <vector>

#include "gemm/wgmma/counters.h"
#include "gemm/wgmma/kernel.h"
#include "platform/cuda/clusters.h"

namespace ep::wgmma {
namespace {

template <class T, Form kForm = Form{}>
const void* entry_of(Form form) {
  if constexpr (kForm != Form::kMxfp4Weights) {
    if (form != kForm) return entry_of<T, Form(int(kForm) + 1)>(form);
  }
  return reinterpret_cast<const void*>(&grouped_gemm<int(kForm), T>);
}

// A matrix for each row at which an expert may start.
platform::MatrixStack from_any_row(const Operand& operand, uint64_t columns, uint64_t rows) {
  const uint64_t stride = operand.row_stride;
  return {operand.data, 2, columns, rows, rows, stride, stride};
}

platform::MatrixStack in_blocks(const Operand& operand, uint64_t columns, uint64_t blocks) {
  return {operand.data,
          1,
          kFp8Block,
          columns,
          blocks,
          uint64_t(operand.row_stride),
          uint64_t(operand.other_stride)};
}

platform::MatrixStack weights_of(const Problem& problem) {
  const Operand& weights = problem.weights;
  if (problem.form == Form::kFp8WeightGradient)
    return in_blocks(weights, problem.outputs, problem.rows);
  if (problem.form == Form::kWeightGradient) {
    return from_any_row(weights, problem.outputs, problem.rows);
  }
  uint64_t columns = has_nibbles(problem.form) ? problem.inputs / 2 : problem.inputs;
  uint64_t rows = problem.outputs;
  if (problem.form == Form::kTransposed) std::swap(columns, rows);
  return {weights.data,
          is_quantized(problem.form) ? 1 : 2,
          columns,
          rows,
          uint64_t(problem.experts),
          uint64_t(weights.row_stride),
          uint64_t(weights.other_stride)};
}

platform::MatrixStack rows_of(const Problem& problem) {
  if (problem.form == Form::kFp8WeightGradient)
    return in_blocks(problem.x, problem.inputs, problem.rows);
  platform::MatrixStack rows = from_any_row(problem.x, problem.inputs, problem.rows);
  if (problem.form != Form::kWeightGradient) rows.matrices = 1;
  if (problem.form == Form::kFp8) rows.element_bytes = 1;
  return rows;
}

// A static call needs a map of its rows for every height of tile, and torch's allocator gives it
// the same addresses each time. A map holds nothing but what it was made from, so none goes stale.
class RowMaps {
 public:
  void fill(Params& params) {
    const Problem& problem = params.problem;
    const int rows = sums_over_rows(problem.form) ? problem.inputs : problem.rows;
    const int highest =
        problem.form == Form::kWeightGradient ? 1 : smaller(rows, params.traits.tile_rows);
    const Key key{problem.x.data, problem.x.row_stride, problem.inputs,
                  problem.rows,   problem.form,         highest};
    auto known = maps_.find(key);
    if (known == maps_.end()) {
      std::vector<platform::TensorMap> maps;
      for (int height = 16; height - 16 < highest; height += 16) {
        maps.push_back(platform::map_tensor(rows_of(problem), box_rows(problem.form, height)));
      }
      if (maps_.size() == kCapacity) maps_.clear();
      known = maps_.emplace(key, std::move(maps)).first;
    }
    std::copy(known->second.begin(), known->second.end(), params.x);
  }

 private:
  using Key = std::tuple<char*, int64_t, int, int, Form, int>;
  static constexpr size_t kCapacity = 1024;

  std::map<Key, std::vector<platform::TensorMap>> maps_;
};

// A low band lets a tile follow the arrival of its rows closely, and their departure the tile. But
// each band reads the expert's weights again, so they must stay in L2.
int band_of(const Problem& problem) {
  const bool is_small = int64_t{problem.inputs} * problem.outputs <= 4 << 20;
  return problem.transfer.signals_per_row != 0 && is_small ? 2 : 12;
}

// All but the rows' maps and the counter.
Params params_of(const Problem& problem, Traits traits) {
  traits.tile_rows = round_up(traits.tile_rows, row_unit(problem.form));
  Params params{.weights = platform::map_tensor(weights_of(problem), kHalfColumns),
                .problem = problem,
                .traits = traits};
  // A gate and its partner must meet in one tile.
  const Activation& activation = problem.activation;
  const bool paired = activation.gated() && !activation.interleaved && !activation.backward;
  params.columns = paired ? problem.outputs / 2 : problem.outputs;
  params.tile_step = paired ? kHalfColumns : kTileColumns;
  params.half_step = paired ? params.columns : kHalfColumns;
  params.column_tiles = ceil_div(params.columns, params.tile_step * traits.cluster);
  if (problem.signals_rows()) {
    params.problem.transfer.signals_per_row = params.column_tiles * traits.cluster * kEpilogueWarps;
  }
  params.tile_rows = Divisor(traits.tile_rows);
  params.band = band_of(problem);
  params.band_tiles = Divisor(params.band * params.column_tiles);
  return params;
}

// Whatever the counts are.
int64_t most_tiles(const Params& params) {
  const Problem& problem = params.problem;
  const int64_t height = params.traits.tile_rows;
  const int64_t row_tiles = sums_over_rows(problem.form)
                                ? problem.experts * ceil_div<int64_t>(problem.inputs, height)
                                : problem.rows / height + smaller(problem.experts, problem.rows);
  return row_tiles * params.column_tiles;
}

// A quarter reach NVLink's rate. An eighth keep up with a GEMM that takes long over each row.
int count_movers(const Problem& problem, int clusters) {
  const bool is_long = problem.awaits_rows()    ? problem.outputs >= 2048
                       : problem.signals_rows() ? problem.inputs > 1024
                                                : problem.transfer.direction == Direction::kCombine;
  const int movers = larger(clusters / (is_long ? 8 : 4), 1);
  return problem.signals_rows() ? smaller(movers, clusters - 1) : movers;
}

// In a large batch the kernel before is long, and early blocks would idle on SMs that others need.
bool starts_early(const Problem& problem) { return problem.rows <= 8192; }

class HopperEngine final : public Engine {
 public:
  void run(const Problem& problem, const Traits& traits, int device, Stream stream) override {
    const platform::DeviceGuard guard(device);
    const void* const entry = problem.dtype == DType::kBFloat16 ? entry_of<BFloat16>(problem.form)
                                                                : entry_of<Float16>(problem.form);
    Params params = params_of(problem, traits);
    const int all = prepare(device, entry, stream, params);
    const int sms = traits.sms != 0 ? smaller(traits.sms, all) : all;
    const int64_t clusters = smaller<int64_t>(most_tiles(params), larger(sms / traits.cluster, 1));
    params.mover_clusters = count_movers(problem, int(clusters));
    platform::launch_clusters(
        {entry, int(clusters), traits.cluster, kThreads, kSharedBytes, starts_early(problem)},
        &params, stream);
  }

 private:
  struct Device {
    int sms = 0;
    std::set<const void*> loaded;
    Counters counters;
    RowMaps row_maps;
  };

  int prepare(int number, const void* entry, Stream stream, Params& params) {
    const std::lock_guard lock(mutex_);
    Device& device = devices_[number];
    if (!device.loaded.contains(entry)) {
      platform::check(
          EP_GPU(DeviceGetAttribute)(&device.sms, platform::kMultiprocessorCount, number),
          "counting SMs");
      platform::check(EP_GPU(FuncSetAttribute)(
                          entry, EP_GPU(FuncAttributeMaxDynamicSharedMemorySize), kSharedBytes),
                      "loading the wgmma engine's kernels");
      device.loaded.insert(entry);
    }
    params.counter = device.counters.of(stream);
    device.row_maps.fill(params);
    return device.sms;
  }

  std::mutex mutex_;
  std::map<int, Device> devices_;
};

}  // namespace
}  // namespace ep::wgmma

ep::wgmma::Engine* ep_create_wgmma_engine() { return new ep::wgmma::HopperEngine; }
