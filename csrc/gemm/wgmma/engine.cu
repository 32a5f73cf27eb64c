// Turns a product into a launch.
#include <mutex>
#include <set>

#include "gemm/wgmma/counters.h"
#include "gemm/wgmma/kernel.h"
#include "platform/cuda/clusters.h"

namespace ep::wgmma {
namespace {

template <class T, Form kForm = Form{}>
const void* entry_of(Form form) {
  if constexpr (kForm != Form::kInt4Weights) {
    if (form != kForm) return entry_of<T, Form(int(kForm) + 1)>(form);
  }
  return reinterpret_cast<const void*>(&multiply_groups<int(kForm), T>);
}

// A matrix for each row at which an expert may start.
platform::MatrixStack from_any_row(const Operand& operand, uint64_t columns, uint64_t rows) {
  const uint64_t stride = operand.row_stride;
  return {operand.data, 2, columns, rows, rows, stride, stride};
}

platform::MatrixStack weights_of(const Product& product) {
  const Operand& weights = product.weights;
  if (product.form == Form::kWeightGradient) {
    return from_any_row(weights, product.outputs, product.rows);
  }
  uint64_t columns = product.form == Form::kInt4Weights ? product.inputs / 2 : product.inputs;
  uint64_t rows = product.outputs;
  if (product.form == Form::kTransposed) std::swap(columns, rows);
  return {weights.data,
          is_quantized(product.form) ? 1 : 2,
          columns,
          rows,
          uint64_t(product.experts),
          uint64_t(weights.row_stride),
          uint64_t(weights.other_stride)};
}

platform::MatrixStack rows_of(const Product& product) {
  platform::MatrixStack rows = from_any_row(product.x, product.inputs, product.rows);
  if (product.form != Form::kWeightGradient) rows.matrices = 1;
  if (product.form == Form::kFp8) rows.element_bytes = 1;
  return rows;
}

Params params_of(const Product& product, Traits traits) {
  Params params{.weights = platform::map_tensor(weights_of(product), kHalfColumns),
                .product = product,
                .traits = traits};
  const int highest =
      product.form == Form::kWeightGradient ? 1 : smaller(product.rows, traits.tile_rows);
  for (int map = 0; 16 * map < highest; ++map) {
    params.x[map] = platform::map_tensor(rows_of(product), box_rows(product.form, 16 * (map + 1)));
  }
  // A gate and its partner must meet in one tile.
  const Activation& activation = product.activation;
  const bool paired = activation.gated() && !activation.interleaved && !activation.backward;
  params.columns = paired ? product.outputs / 2 : product.outputs;
  params.tile_step = paired ? kHalfColumns : kTileColumns;
  params.half_step = paired ? params.columns : kHalfColumns;
  params.column_tiles = ceil_div(params.columns, params.tile_step * traits.cluster);
  params.tile_rows = Divisor(traits.tile_rows);
  params.band_tiles = Divisor(kBand * params.column_tiles);
  return params;
}

// Whatever the counts are.
int64_t most_tiles(const Params& params) {
  const Product& product = params.product;
  const int64_t height = params.traits.tile_rows;
  const int64_t row_tiles = product.form == Form::kWeightGradient
                                ? product.experts * ceil_div<int64_t>(product.inputs, height)
                                : product.rows / height + smaller(product.experts, product.rows);
  return row_tiles * params.column_tiles;
}

class HopperEngine final : public Engine {
 public:
  void run(const Product& product, const Traits& traits, int device, Stream stream) override {
    const platform::DeviceGuard guard(device);
    const void* const entry = product.dtype == DType::kBFloat16 ? entry_of<BFloat16>(product.form)
                                                                : entry_of<Float16>(product.form);
    Params params = params_of(product, traits);
    const int multiprocessors = prepare(device, entry, stream, params.counter);
    const int64_t clusters = smaller<int64_t>(most_tiles(params), multiprocessors / traits.cluster);
    platform::launch_clusters({entry, int(clusters), traits.cluster, kThreads, kSharedBytes},
                              &params, stream);
  }

 private:
  struct Device {
    int multiprocessors = 0;
    std::set<const void*> loaded;
    Counters counters;
  };

  int prepare(int number, const void* entry, Stream stream, uint32_t*& counter) {
    const std::lock_guard lock(mutex_);
    Device& device = devices_[number];
    if (!device.loaded.contains(entry)) {
      platform::check(EP_GPU(DeviceGetAttribute)(&device.multiprocessors,
                                                 platform::kMultiprocessorCount, number),
                      "counting multiprocessors");
      platform::check(EP_GPU(FuncSetAttribute)(
                          entry, EP_GPU(FuncAttributeMaxDynamicSharedMemorySize), kSharedBytes),
                      "loading the wgmma engine's kernels");
      device.loaded.insert(entry);
    }
    counter = device.counters.of(stream);
    return device.multiprocessors;
  }

  std::mutex mutex_;
  std::map<int, Device> devices_;
};

}  // namespace
}  // namespace ep::wgmma

ep::wgmma::Engine* ep_create_wgmma_engine() { return new ep::wgmma::HopperEngine; }
