#include "script.h"

#include "networks.h"

namespace ep::test {
namespace {

constexpr int kSteps = 30;

Shape draw_shape(Dice& dice, Setting setting) {
  // With more slots, sums would not be exact in bf16.
  if (setting == Setting::kListedShape)
    return {even_nodes(1, 4), dice.between(1, 16), dice.between(1, 6), 2048, dice.between(1, 5)};
  std::vector<int32_t> nodes = even_nodes(1, dice.between(1, 5));
  if (setting == Setting::kSeveralNodes) {
    nodes = dice.pick({even_nodes(2, 1), even_nodes(2, 2), even_nodes(3, 2), {0, 1, 1, 2, 1}});
  }
  // Long batches take several blocks to plan, and several rounds to move.
  if (dice.one_in(8)) return {nodes, dice.between(1, 40), dice.between(2, 4), 3, 700};
  if (dice.one_in(10)) return {nodes, dice.between(1, 300), dice.between(30, kMaxTopK), 9, 4};
  return {nodes, dice.between(1, 20), dice.between(1, 8), dice.between(1, 70), dice.between(1, 40)};
}

EndpointConfig draw_config(Dice& dice, Setting setting, const Shape& shape) {
  EndpointConfig config;
  config.ranks = shape.ranks();
  config.hidden = shape.hidden;
  config.top_k = shape.top_k;
  config.max_tokens = dice.one_in(5) ? 0 : shape.most_tokens;
  config.exact = dice.one_in(4);
  config.kernel = int(setting);
  // The C++ library's barriers share state, and so may hide a race from ThreadSanitizer.
  config.blocks = dice.pick({1, 1, 1, 2, 3, 5});
  config.timeout_seconds = 120;
  for (int e = 0; e < shape.experts; ++e) config.placement.push_back(shape.rank_of(e));
  if (setting != Setting::kSeveralNodes) return config;
  config.nodes = shape.nodes;
  config.staging_buffers = dice.pick({1, 2, 4});
  config.staging_buffer_bytes = shape.most_tokens > 100 ? 8192 : dice.pick({1, 2048, 8192, 65536});
  config.patience_seconds = dice.pick({2e-4, 1.0});
  return config;
}

Trip draw_trip(Dice& dice, const Shape& shape, const EndpointConfig& config) {
  Layout layout = dice.pick({Layout::kExpert, Layout::kRank, Layout::kPadded, Layout::kIndexed});
  if (layout == Layout::kRank && config.exact) layout = Layout::kExpert;
  return {Workload(shape, dice.between(0, 1 << 30), dice.one_in(4)), layout,
          layout == Layout::kRank || layout == Layout::kIndexed ? 1 : dice.pick({1, 1, 3, 8}),
          config.max_tokens != 0 && dice.one_in(2)};
}

Scales draw_scales(Dice& dice, int hidden) {
  Scales scales;
  scales.scaling = {dice.pick({8, 16, 128}), dice.one_in(2)};
  scales.words = ceil_div(hidden, scales.scaling.block);
  scales.cast = !dice.one_in(3);
  scales.by_column = dice.one_in(2);
  scales.pack_exponents = scales.cast && scales.by_column && scales.scaling.pow2;
  return scales;
}

Step draw_step(Dice& dice, const Shape& shape, Kind kind) {
  Step step;
  step.kind = kind;
  step.seed = dice.between(0, 1 << 30);
  step.culprit = dice.between(0, shape.ranks() - 1);
  step.takes_refusals = dice.one_in(2);
  step.weighted =
      kind == Kind::kWeightedRedispatch || (kind != Kind::kRedispatch && dice.one_in(2));
  if (kind == Kind::kCombine) {
    step.returns_values = !step.weighted && dice.one_in(2);
    step.sums_rows = !step.returns_values || dice.one_in(2);
    step.bias = step.sums_rows && dice.one_in(3);
  } else if (kind != Kind::kWeightedRedispatch && dice.one_in(3)) {
    step.scales = draw_scales(dice, shape.hidden);
  }
  return step;
}

Fault draw_fault(Dice& dice, const Shape& shape, const Trip& trip, const Step& step) {
  if (!dice.one_in(7)) return Fault::kNone;
  if (step.kind != Kind::kDispatch) return dice.pick({Fault::kArgument, Fault::kNoRoute});
  if (dice.one_in(3) || trip.work.tokens(step.culprit) == 0) return Fault::kArgument;
  return dice.one_in(2) || Rows(shape, trip, step.culprit).arrivals == 0 ? Fault::kExpert
                                                                         : Fault::kCapacity;
}

}  // namespace

Script::Script(Setting setting, int seed, Fault ending) : seed(seed) {
  Dice dice(seed);
  do shape = draw_shape(dice, setting);
  while (ending != Fault::kNone && shape.ranks() == 1);
  dtype = setting == Setting::kListedShape ? DType::kBFloat16 : DType::kFloat32;
  config = draw_config(dice, setting, shape);
  // Any wait may run out then, which is as good a test as the one that is meant to.
  if (ending == Fault::kLate) config.timeout_seconds = 0.02;

  std::vector<int> routes;  // the trips that have left one
  bool is_owed = false;
  const size_t count = ending == Fault::kNone ? kSteps : dice.between(1, kSteps / 3);
  while (steps.size() < count) {
    const bool ends = ending != Fault::kNone && steps.size() + 1 == count;
    Kind kind = dice.pick({Kind::kDispatch, Kind::kDispatch, Kind::kRedispatch,
                           Kind::kWeightedRedispatch, Kind::kCombine, Kind::kCombine});
    if (ends && ending == Fault::kLate && dice.one_in(2)) kind = Kind::kCombine;
    if (routes.empty() || (ends && ending == Fault::kOtherCall)) kind = Kind::kDispatch;
    Step step = draw_step(dice, shape, kind);
    if (kind == Kind::kDispatch) trips.push_back(draw_trip(dice, shape, config));
    step.trip = kind == Kind::kDispatch ? int(trips.size()) - 1
                                        : routes[dice.between(0, int(routes.size()) - 1)];
    Trip& trip = trips[step.trip];
    if (trip.layout == Layout::kIndexed) {  // whose rows are never weighted on their way here
      step.scales = {};
      if (kind == Kind::kWeightedRedispatch) step.kind = Kind::kRedispatch, step.weighted = false;
    }
    if (trip.fault != Fault::kNone) {  // a call along a void route meets nobody
      if (!ends) steps.push_back(step);
      is_owed &= ends || !step.takes_refusals;
      continue;
    }
    step.fault = ends                         ? ending
                 : is_owed && !trip.is_static ? Fault::kOwed
                                              : draw_fault(dice, shape, trip, step);
    const bool is_refused = step.fault != Fault::kNone;
    // Alone, a rank raises its own bad arguments at once, and nobody else hears of them.
    step.takes_refusals |= !trip.is_static || (is_refused && shape.ranks() == 1);
    step.takes_refusals |= ending != Fault::kNone;  // or a refusal could take the ending's place
    is_owed = (is_owed || is_refused) && !step.takes_refusals;
    if (kind == Kind::kDispatch) {
      trip.fault = step.fault;
      if (!is_refused || trip.is_static) routes.push_back(step.trip);
    }
    steps.push_back(step);
  }
}

Script::Script(Setting setting, const Shape& given)
    : seed(0), shape(given), dtype(DType::kFloat32) {
  Dice dice(seed);
  config = draw_config(dice, setting, shape);
  config.blocks = 1;
  config.max_tokens = shape.most_tokens;
  for (const bool is_static : {false, true}) {
    for (const Kind kind : {Kind::kDispatch, Kind::kCombine}) {
      steps.push_back(draw_step(dice, shape, kind));
      steps.back().trip = int(trips.size());
    }
    trips.push_back({Workload(shape, is_static, true), Layout::kExpert, 1, is_static});
  }
}

Rows::Rows(const Shape& shape, const Trip& trip, int rank, int least_expert_rows)
    : counts(shape.experts_on(rank)), offsets{0} {
  const std::vector<Origin> slots = trip.work.slots_on(rank);
  for (const Origin& slot : slots) ++counts[shape.local_number(trip.work.expert(slot))];
  origins = trip.work.tokens_on(rank);
  arrivals = size();
  if (trip.layout == Layout::kRank) return;

  expert_rows = least_expert_rows;
  for (const int count : counts) expert_rows = larger(expert_rows, round_up(count, trip.align));
  origins.clear();
  auto next = slots.begin();
  for (const int count : counts) {
    origins.insert(origins.end(), next, next + count);
    next += count;
    offsets.push_back(offsets.back() +
                      (trip.layout == Layout::kPadded ? expert_rows : round_up(count, trip.align)));
    origins.resize(offsets.back(), kPadding);
  }
}

}  // namespace ep::test
