#include "player.h"

#include <span>
#include <utility>

#include "runtime/platform_endpoint.h"

namespace ep::test {
namespace {

std::unique_ptr<Endpoint> make_endpoint(EndpointConfig config, int rank) {
  config.rank = rank;
  return make_platform_endpoint(config);
}

// Enough for a result and its scratch, with spare rows and padding.
int64_t arena_bytes(const Script& script, int rank, int64_t row_bytes, int64_t ration) {
  int64_t rows = script.shape.most_tokens;
  for (const Trip& trip : script.trips)
    rows = larger<int64_t>(rows, Rows(script.shape, trip, rank).size());
  rows += 16 * (script.shape.experts_on(rank) + 1);
  const int64_t posted = script.shape.most_tokens * (script.shape.ranks() + 1);
  return 4096 + posted * row_bytes + (script.chunk() != 0 ? 4 * ration : 0) +
         rows * (3 * row_bytes + metadata_bytes(script.shape.top_k, script.shape.hidden));
}

}  // namespace

Player::Player(const Script& script, int rank)
    : endpoint(make_endpoint(script.config, rank)),
      script_(script),
      shape_(script.shape),
      rank_(rank),
      row_bytes_(shape_.hidden * element_bytes(script.dtype)),
      reservation_(script.config, row_bytes_, script.chunk()),
      dice_(script.seed * kMaxRanks + rank),
      reserved_memory_(1, reservation_.copies * reservation_.copy_bytes()),
      arena_(2, arena_bytes(script, rank, row_bytes_, reservation_.ration)),
      reserved_(reserved_memory_.take(reservation_.copies * reservation_.copy_bytes())) {}

void Player::attach(const Player& neighbour) {
  endpoint->attach(neighbour.rank_, 0, neighbour.endpoint->flags());
  for (const SharedMemory* memory : {&neighbour.reserved_memory_, &neighbour.arena_})
    endpoint->attach(neighbour.rank_, memory->number, memory->segment);
}

bool Player::play(const Step& step) {
  if (dice_.one_in(4))
    std::this_thread::sleep_for(std::chrono::microseconds(dice_.between(0, 500)));
  const Trip& trip = script_.trips[step.trip];
  const auto found = routes_.find(step.trip);
  const Route* const route = found == routes_.end() ? nullptr : &found->second;
  const Fault own = step.culprit == rank_ ? step.fault : Fault::kNone;
  if (own == Fault::kOtherCall) {
    CombineArgs other;
    other.status = Status::kRefused;
    endpoint->combine(other, 0, never);
  } else if (own == Fault::kArgument || own == Fault::kNoRoute) {
    refuse(step, own == Fault::kArgument ? route : nullptr);
  } else if (step.kind == Kind::kDispatch) {
    dispatch(step);
  } else if (route == nullptr) {
    expect(trip.fault ==
           Fault::kArgument);  // this rank has raised, and the others have a void route
  } else if (step.kind == Kind::kCombine) {
    combine(step, *route);
  } else {
    redispatch(step, *route);
  }
  if (endpoint->failure()) return false;
  if (step.takes_refusals)
    expect(endpoint->take_refusal().has_value() == std::exchange(is_owed_, false));
  of_call_.clear();
  arena_.clear();
  ++steps_;
  return true;
}

void Player::refuse(const Step& step, const Route* route) {
  const bool is_static = script_.trips[step.trip].is_static;
  DispatchArgs sent;
  sent.status = Status::kRefused;
  sent.is_static = is_static && step.fault == Fault::kArgument;
  sent.along_route = step.kind != Kind::kDispatch;
  if (route != nullptr) sent.plan = route->args.plan;
  if (!sent.along_route) {
    const int spans = shape_.experts_on(rank_) + 1;
    sent.plan =
        reinterpret_cast<Plan*>(of_call_.take<char>(sizeof(Plan) + spans * sizeof(Plan::Span)));
  }
  const Status status = step.kind == Kind::kCombine     ? endpoint->combine({{sent}}, 0, never)
                        : sent.along_route || is_static ? endpoint->dispatch(sent, 0, never)
                                                        : endpoint->plan(sent, 0, never);
  const Status wanted = sent.is_static ? Status::kOk
                        : is_static    ? Status::kDeferred
                                       : Status::kRefused;
  // Alone, a rank has no peer to tell it that the call was static.
  expect(status == wanted || shape_.ranks() == 1 || endpoint->failure());
}

void Player::offer_rows(const Step& step, DispatchArgs& args) {
  const Payloads payloads(script_, step);
  args.scales = step.scales;
  const bool is_quantized = step.scales.words != 0 && !step.scales.cast;
  if (step.scales.words != 0 && (is_quantized || !args.is_static || !script_.config.nodes.empty()))
    args.scales.sent = of_call_.take<float>(args.tokens * step.scales.words);
  args.x_stride = (is_quantized ? shape_.hidden : row_bytes_) + dice_.pick({0, 0, 16});
  char* const x = of_call_.take<char>(args.tokens * args.x_stride);
  for (Origin at{rank_, 0, -1}; at.token < args.tokens; ++at.token) {
    if (is_quantized) {
      payloads.quantize(x + at.token * args.x_stride, args.scales.of_token(at.token), at);
    } else {
      payloads.write(x + at.token * args.x_stride, at, 1);
    }
  }
  args.x = x;
}

// For the sizes in `args.capacity`.
void Player::make_result(const Step& step, DispatchArgs& args, bool may_be_visible) {
  const int64_t rows = args.capacity.rows, arrivals = args.capacity.arrivals;
  const int64_t bytes = Payloads(script_, step).travelling_bytes();
  Scales& scales = args.scales;
  const bool is_indexed = args.layout == Layout::kIndexed;
  args.overlaps = is_indexed && script_.config.nodes.empty() && !script_.config.exact;
  if (!args.overlaps)
    args.rows = rows_buffer((is_indexed ? arrivals : rows) * bytes, may_be_visible);
  const int matrices = args.layout == Layout::kPadded ? larger(shape_.experts_on(rank_), 1) : 1;
  const int64_t scale_rows =
      scales.by_column ? matrices * round_up(rows / matrices, int64_t{4}) : rows;
  const int words = scales.pack_exponents ? ceil_div(scales.words, 4) : scales.words;
  const Buffer received = rows_buffer(scale_rows * words * sizeof(uint32_t),
                                      may_be_visible && args.by_rank() && !scales.by_column);
  scales.received = reinterpret_cast<uint32_t*>(received.pointer);
  args.result_scales = received.address;
  if (args.overlaps && !args.is_static) {
    const int64_t metadata = round_up(arrivals * metadata_bytes(shape_.top_k, 0), int64_t{256});
    const int64_t posted = args.tokens * bytes,
                  sums = smaller(shape_.ranks(), shape_.top_k) * posted;
    const bool has_copies =
        script_.config.max_tokens != 0 && metadata + sums <= reservation_.copy_bytes();
    args.scratch = scratch(args, metadata, has_copies ? sums : posted + sums);
    if (args.scratch.copy_bytes == 0) args.scratch.posted_bytes = posted;
  } else if (may_be_visible) {
    args.scratch = scratch(args, arrivals * metadata_bytes(shape_.top_k, scales.words),
                           args.rows.visible() ? 0 : arrivals * bytes);
  }
  if (args.along_route) return;
  const int64_t slots = rows * (args.by_rank() ? shape_.top_k : 1);
  args.arrivals = of_routes_.take<int32_t>(arrivals * arrival_fields(shape_.top_k));
  if (args.weighted) args.received_weights = of_call_.take<float>(slots);
  if (is_indexed) args.index = of_routes_.take<int32_t>(rows);
  if (args.by_rank()) args.received_ids = of_call_.take<int64_t>(slots);
}

// Each rank's arena may be full.
Buffer Player::rows_buffer(int64_t bytes, bool may_be_visible) {
  if (may_be_visible && bytes != 0 && !dice_.one_in(3)) return arena_.take(bytes);
  return {of_call_.take<char>(bytes)};
}

Scratch Player::static_scratch() const {
  const int64_t bytes = reservation_.copy_bytes();
  return {reserved_, reserved_.advanced(reservation_.metadata), reservation_.copies > 1 ? bytes : 0,
          bytes, !script_.config.nodes.empty()};
}

// Other calls use the static scratch too, if it is large enough. Ranks' rations may differ.
Scratch Player::scratch(const TransferArgs& args, int64_t metadata, int64_t staging,
                        bool is_combine) {
  metadata = round_up(metadata, int64_t{256});
  const bool is_divisible = !script_.config.nodes.empty() || (is_combine && script_.config.exact);
  if (args.in_chunks || (is_divisible && metadata + staging > reservation_.ration)) {
    const int64_t bytes = reservation_.ration * dice_.between(1, 2);
    const Buffer memory = arena_.take(bytes);
    return {memory, memory, 0, bytes, true};
  }
  if (script_.config.max_tokens == 0 || metadata + staging > reservation_.copy_bytes()) {
    const Buffer memory = arena_.take(metadata + staging);
    return {memory, memory.advanced(metadata), 0, metadata + staging};
  }
  const Scratch whole = static_scratch();
  return {reserved_, reserved_.advanced(metadata), whole.copy_bytes, whole.bytes};
}

bool Player::has_moved(const Step& step, Status status) {
  if (endpoint->failure()) return false;
  const Trip& trip = script_.trips[step.trip];
  const bool is_refused = step.fault != Fault::kNone && step.fault < Fault::kLeaves;
  expect(status == (is_refused && !trip.is_static ? Status::kRefused : Status::kOk));
  is_owed_ |= is_refused && trip.is_static;
  return !is_refused && (step.kind == Kind::kDispatch || trip.fault == Fault::kNone);
}

void Player::check_rows(const Step& step, const DispatchArgs& args, const Rows& rows) const {
  const Payloads payloads(script_, step);
  const Scales& scales = args.scales;
  const int64_t bytes = payloads.travelling_bytes();
  const bool padded = args.layout == Layout::kPadded;
  const int matrix_rows = padded           ? rows.expert_rows
                          : args.is_static ? args.capacity.rows
                                           : rows.size();
  const int words = scales.pack_exponents ? ceil_div(scales.words, 4) : scales.words;
  for (int index = 0; index < rows.size(); ++index) {
    const Origin from = rows.origins[index];
    const char* const row = args.rows.pointer + index * bytes;
    if (from.rank < 0) {
      expect((args.is_static && padded) || std::count(row, row + bytes, 0) == bytes);
    } else if (scales.words == 0) {
      expect(payloads.holds(row, from, args.weighs_rows() ? payloads.weight(from, rank_) : 1));
    } else if (scales.by_column) {
      const int distance = round_up(matrix_rows, 4);
      const int first = index / matrix_rows * words * distance + index % matrix_rows;
      expect(payloads.holds_quantized(row, scales.received + first, distance, from));
    } else {
      expect(payloads.holds_quantized(row, scales.received + index * words, 1, from));
    }
  }
}

void Player::check_routing(const Step& step, const DispatchArgs& args, const Rows& rows) const {
  const Workload& work = script_.trips[step.trip].work;
  expect(std::ranges::equal(rows.counts, std::span(args.counts, rows.counts.size())));
  if (!args.by_rank())
    expect(std::ranges::equal(rows.offsets, std::span(args.offsets, rows.offsets.size())));
  const int width = args.by_rank() ? shape_.top_k : 1;
  for (int index = 0; index < (args.is_static ? args.capacity.rows : rows.size()) * width;
       ++index) {
    Origin from = index / width < rows.size() ? rows.origins[index / width] : Rows::kPadding;
    if (args.by_rank()) from.slot = index % width;
    const bool is_here = from.rank >= 0 && work.goes_to(from, rank_);
    if (args.weighted) expect(args.received_weights[index] == (is_here ? work.weight(from) : 0));
    if (args.by_rank())
      expect(args.received_ids[index] == (is_here ? shape_.local_number(work.expert(from)) : -1));
  }
}

void Player::expect(bool condition, Place place) const {
  if (condition) return;
  fail("wrong on rank " + std::to_string(rank_) + " in step " + std::to_string(steps_) +
           " of seed " + std::to_string(script_.seed),
       place);
}

}  // namespace ep::test
