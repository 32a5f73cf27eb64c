// A player's calls.
#include "gemm.h"
#include "player.h"

namespace ep::test {

template <class Args>
Status Player::launch(Status (Endpoint::*call)(const Args&, Stream, InterruptCheck), Args& args) {
  for (;;) {
    args.status =
        !args.is_static && dice_.one_in(4 * shape_.ranks()) ? Status::kShare : Status::kOk;
    const Status status = (*endpoint.*call)(args, 0, never);
    if (status == Status::kOverflow) {
      args.in_chunks = true;
      args.scratch = scratch(args, 0, 0);
    } else if (status != Status::kShare) {
      return status;
    }
  }
}

void Player::dispatch(const Step& step) {
  const Trip& trip = script_.trips[step.trip];
  const Fault own = step.culprit == rank_ ? step.fault : Fault::kNone;
  const int experts = shape_.experts_on(rank_), slots = int(trip.work.ids[rank_].size());
  const bool padded = trip.layout == Layout::kPadded;
  DispatchArgs args;
  args.layout = trip.layout;
  args.is_static = trip.is_static;
  args.weighted = step.weighted;
  args.tokens = trip.work.tokens(rank_);
  if (step.weighted) args.weights = trip.work.weights[rank_].data();
  std::vector<int32_t> ids = trip.work.ids[rank_];
  if (own == Fault::kExpert) ids[dice_.between(0, slots - 1)] = dice_.pick({-2, shape_.experts});
  const std::vector<int64_t> wide_ids(ids.begin(), ids.end());
  args.wide_ids = dice_.one_in(2);
  args.ids = args.wide_ids ? static_cast<const void*>(wide_ids.data()) : ids.data();
  offer_rows(step, args);
  args.plan = reinterpret_cast<Plan*>(of_routes_.take<char>(sizeof(Plan) + slots * sizeof(Slot) +
                                                            (experts + 1) * sizeof(Plan::Span)));
  args.counts = of_call_.take<int32_t>(experts);
  args.rank_counts = of_call_.take<int32_t>(shape_.ranks());
  if (!args.by_rank()) args.offsets = of_routes_.take<int32_t>(experts + 1);

  const Rows least(shape_, trip, rank_);
  Rows rows = least;
  Status status;
  if (trip.is_static) {
    const int spare = own == Fault::kCapacity ? -trip.align : dice_.between(0, 1) * trip.align;
    const int capacity = (padded ? least.expert_rows : least.size()) + spare;
    if (padded) rows = Rows(shape_, trip, rank_, capacity);
    args.capacity = {trip.align, capacity, padded ? experts * capacity : capacity,
                     shape_.ranks() * shape_.most_tokens};
    args.scratch = static_scratch();
    make_result(step, args, false);
    status = endpoint->dispatch(args, 0, never);
  } else {
    status = dispatch_by_plan(step, args, rows);
  }
  const bool moved = has_moved(step, status), is_indexed = trip.layout == Layout::kIndexed;
  if (moved) {
    if (!is_indexed) check_rows(step, args, rows);
    check_routing(step, args, rows);
  } else if (!trip.is_static || endpoint->failure()) {
    return;
  } else {
    expect(std::count(args.counts, args.counts + experts, 0) == experts);
  }
  TransferArgs kept;
  kept.layout = args.layout;
  kept.is_static = args.is_static;
  kept.tokens = args.tokens;
  kept.plan = args.plan;
  kept.arrivals = args.arrivals;
  kept.capacity = trip.is_static ? Capacity{1, 0, args.capacity.rows, args.capacity.arrivals}
                                 : Capacity{1, 0, rows.size(), rows.arrivals};
  routes_.emplace(step.trip, Route{rows, kept, args.offsets, args.index});
  if (moved && is_indexed) run_experts(step, routes_.at(step.trip), args);
}

Status Player::dispatch_by_plan(const Step& step, DispatchArgs& args, const Rows& rows) {
  const int align = script_.trips[step.trip].align;
  args.capacity = {align, 0, 0, 0};
  if (const Status status = endpoint->plan(args, 0, never); status != Status::kOk) return status;
  expect(endpoint->plan_report().rows == rows.size());
  expect(endpoint->plan_report().arrivals == rows.arrivals);
  args.fresh_plan = true;
  args.capacity = {align, 0, rows.size(), rows.arrivals};
  for (;;) {
    arena_.clear();
    make_result(step, args, true);
    args.status = step.culprit == rank_ && step.fault == Fault::kCapacity ? Status::kRefused
                  : dice_.one_in(4 * shape_.ranks())                      ? Status::kShare
                                                                          : Status::kOk;
    const Status status = endpoint->dispatch(args, 0, never);
    args.fresh_plan = false;
    if (status == Status::kOk || status > Status::kShare) return status;
    args.in_chunks |= status == Status::kOverflow;
  }
}

void Player::redispatch(const Step& step, const Route& route) {
  const Payloads payloads(script_, step);
  DispatchArgs args;
  static_cast<TransferArgs&>(args) = route.args;
  args.along_route = true;
  args.weighted = step.weighted;
  offer_rows(step, args);
  make_result(step, args, !args.is_posted());
  if (args.is_static) {
    args.scratch = static_scratch();
  } else if (step.weighted) {
    args.scratch =
        scratch(args, 0,
                (script_.config.nodes.empty() ? args.tokens : args.capacity.arrivals) * row_bytes_);
  }
  const int count = smaller(route.rows.size(), args.capacity.rows);
  if (step.weighted) {
    float* const weights = of_call_.take<float>(args.capacity.rows);
    char* const partners = of_call_.take<char>(args.capacity.rows * row_bytes_);
    for (int row = 0; row < count; ++row) {
      const Origin from = route.rows.origins[row];
      if (from.rank < 0) continue;
      weights[row] = payloads.weight(from, rank_);
      payloads.write(partners + row * row_bytes_, from, 3);
    }
    args.weights = weights;
    if (dice_.one_in(2)) {
      args.partners = partners;
      args.received_weights = of_call_.take<float>(args.capacity.rows);
    }
  }
  if (!has_moved(step, launch(&Endpoint::dispatch, args))) return;
  if (args.layout == Layout::kIndexed) return run_experts(step, route, args);
  check_rows(step, args, route.rows);
  for (int row = 0; args.received_weights != nullptr && row < args.capacity.rows; ++row) {
    const Origin from = row < count ? route.rows.origins[row] : Rows::kPadding;
    expect(args.received_weights[row] == (from.rank < 0 ? 0 : 3 * payloads.square(from)));
  }
}

// What follows a dispatch in indexed layout, up to the combine that ends an overlapped one.
void Player::run_experts(const Step& step, const Route& route, const DispatchArgs& sent) {
  const Payloads payloads(script_, step);
  const int count = route.rows.size();
  RowTransfer in = endpoint->row_transfer(0, dice_.one_in(4) ? 2e-7 : 0);
  in.row_count = route.offsets + shape_.experts_on(rank_);
  in.index = route.index;
  in.arrivals = route.args.arrivals;
  RowTransfer out = sent.overlaps ? in : RowTransfer{};
  in.direction = sent.overlaps ? Direction::kDispatch : Direction::kExpand;
  in.rows = of_call_.take<char>(count * row_bytes_);
  in.received = sent.overlaps && dice_.one_in(2)
                    ? of_call_.take<char>(route.rows.arrivals * row_bytes_)
                    : sent.rows.pointer;
  out.direction = Direction::kCombine;
  out.number = 1;
  out.rows = of_call_.take<char>(count * row_bytes_);
  out.weights = sent.received_weights;

  const auto multiply = [&](int row) {
    const Origin from = route.rows.origins[row];
    expect(payloads.holds(in.rows + row * row_bytes_, from, 1));
    expect(in.received == nullptr ||
           payloads.holds(in.received + in.index[row] * row_bytes_, from, 1));
    payloads.write(out.rows + row * row_bytes_, from, payloads.factor(from, rank_));
  };
  if (dice_.one_in(3)) {
    in.chunks = out.chunks = 3;
    for (; in.chunk < in.chunks; out.chunk = ++in.chunk) {
      endpoint->move_rows(in, 2, 0, never);
      for (int row = count * in.chunk / 3; row < count * (in.chunk + 1) / 3; ++row) multiply(row);
      if (sent.overlaps) endpoint->move_rows(out, 2, 0, never);
    }
  } else {
    (script_.dtype == DType::kFloat32 ? run_gemm<float> : run_gemm<BFloat16>)(in, out, multiply);
  }
  if (!sent.overlaps) return;

  CombineArgs args{route.args};
  args.overlaps = true;
  args.out = of_call_.take<char>(args.tokens * row_bytes_);
  args.scratch = args.is_static ? static_scratch() : scratch(args, 0, 0);
  if (!has_moved(step, launch(&Endpoint::combine, args))) return;
  for (Origin at{rank_, 0, 0}; at.token < args.tokens; ++at.token)
    expect(payloads.holds(args.out + at.token * row_bytes_, at, payloads.combined_factor(at)));
}

void Player::combine(const Step& step, const Route& route) {
  const Payloads payloads(script_, step);
  const Workload& work = script_.trips[step.trip].work;
  const int top_k = shape_.top_k;
  CombineArgs args{route.args};
  args.weighted = step.weighted;
  args.sums_rows = step.sums_rows;
  args.returns_values = step.returns_values;
  const int width = step.returns_values && args.by_rank() ? top_k : 1;
  float* const weights = of_call_.take<float>(args.capacity.rows * width);
  if (step.weighted || step.returns_values) args.weights = weights;
  if (step.returns_values) args.values = of_call_.take<float>(args.tokens * top_k);
  if (step.sums_rows) {
    args.rows = rows_buffer(args.capacity.rows * row_bytes_, true);
    args.out = of_call_.take<char>(args.tokens * row_bytes_);
  }
  for (int row = 0; row < smaller(route.rows.size(), args.capacity.rows); ++row) {
    const Origin from = route.rows.origins[row];
    if (from.rank < 0) continue;
    if (step.sums_rows)
      payloads.write(args.rows.pointer + row * row_bytes_, from, payloads.factor(from, rank_));
    weights[row * width] = payloads.weight(from, rank_);
    for (int k = 0; step.returns_values && args.by_rank() && k < top_k; ++k)
      weights[row * top_k + k] = work.weight({from.rank, from.token, k});
  }
  if (step.bias) {
    char* const bias = of_call_.take<char>(args.tokens * row_bytes_);
    for (int t = 0; t < args.tokens; ++t) payloads.write(bias + t * row_bytes_, {rank_, t, -1}, 1);
    args.bias = bias;
  }
  const bool exact = script_.config.exact;
  const bool stays = !step.sums_rows || (args.rows.visible() && (exact || args.by_rank()));
  const int staged = stays ? 0 : exact ? args.capacity.rows : args.capacity.arrivals;
  args.scratch = args.is_static ? static_scratch()
                                : scratch(args, args.capacity.arrivals * metadata_bytes(top_k, 0),
                                          staged * row_bytes_, true);

  const bool moved = has_moved(step, launch(&Endpoint::combine, args));
  if (endpoint->failure() && step.sums_rows)
    spoil_unseen(args.rows.pointer, args.capacity.rows * row_bytes_);
  if (!moved && !args.is_static) return;
  // A failure may come when the sums are complete.
  const bool may_have_moved = moved || endpoint->failure();
  for (Origin at{rank_, 0, 0}; at.token < args.tokens; ++at.token) {
    if (step.sums_rows) {
      const char* const row = args.out + at.token * row_bytes_;
      expect((may_have_moved && payloads.holds(row, at, payloads.combined_factor(at))) ||
             (!moved && payloads.is_nan(row)));
    }
    for (at.slot = 0; step.returns_values && at.slot < top_k; ++at.slot) {
      const float value = args.values[at.token * top_k + at.slot];
      expect((may_have_moved && value == (work.expert(at) < 0 ? 0 : work.weight(at))) ||
             (!moved && std::isnan(value)));
    }
  }
}

}  // namespace ep::test
