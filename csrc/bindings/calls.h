// The collective calls. Each checks its tensors, takes its memory, launches, and unless it is
// static waits for the ranks to agree. Whatever is unusual goes to Python's subclass, in
// ep/exchange/layer.py, which raises the error or converts the tensor.
#pragma once

#include <algorithm>
#include <string_view>

#include "bindings/layer_buffers.h"

namespace ep::bindings {

inline Layout layout_of(std::string_view name) {
  if (name == "indexed") return Layout::kIndexed;
  return name == "rank" ? Layout::kRank : name == "padded" ? Layout::kPadded : Layout::kExpert;
}

// The parts of a route that calls take. See ep/exchange/batch.py.
struct Route {
  nb::handle plan, arrivals, tie;
  std::string_view layout;
  bool is_static;
};

class Layer : public LayerBuffers {
 public:
  using LayerBuffers::LayerBuffers;

  int split_above = INT32_MAX;  // tokens, for a dispatch in halves

  // Such a dispatch gives no rows; see transfer.h. It copies more than a planned one, so that pays
  // only behind a link. A static call makes those copies anyway.
  bool overlaps(const DispatchArgs& args, uint32_t fp8) const {
    const bool fits = fp8 == 0 || (Fp8Format{fp8}.is_packed() &&
                                   platform::PackedRow{hidden_}.bytes() <= row_bytes_);
    return args.layout == Layout::kIndexed && fits && !can_overflow() &&
           (comm_.has_links || args.is_static);
  }

  // After a first half: whether any rank has a second. All ranks find the same.
  bool has_second_half() const { return comm_.endpoint().plan_report().most_tokens > split_above; }

  // The options have been checked, and a static call has both of its bounds. In indexed layout, the
  // index takes the place of the ids. With `half`, 0 or 1, only those tokens are sent. `table`
  // is a module's placement. `with_copies` sends rows to its lasting copies, in place of replicas.
  nb::tuple dispatch(nb::handle given_x, nb::handle given_ids, nb::handle given_weights,
                     nb::handle given_scales, std::string_view layout, int align, bool is_static,
                     std::optional<int> max_tokens, std::optional<int> capacity, uint32_t fp8,
                     std::optional<int> half, const Tensor& table, int signature,
                     bool with_copies) {
    return comm_.run("ep.dispatch", [&] {
      const Stream stream = comm_.stream(is_static);
      const nb::object self = python();
      DispatchArgs args;
      args.layer = number_;
      args.layout = layout_of(layout);
      args.is_static = is_static;
      args.overlaps = overlaps(args, fp8);
      args.weighted = !given_weights.is_none();
      choose_counters(args);
      int64_t first_slot = 0;
      args.capacity = {align, capacity.value_or(0), 0, 0};
      Sent sent;
      Received got;
      Tensor ids, weights, plan, balanced_ids;
      const nb::object problem = attempt([&] {
        const auto check = [&] {
          self.attr("checks").attr("dispatch")(given_x, given_ids, given_weights, given_scales,
                                               fp8);
        };
        const Inputs inputs{self, comm_.device, check};
        sent = take_rows(inputs, args, given_x, given_scales, kAny, {fp8});
        if (sent.x.size(0) > token_limit_) check();
        const Tensor peek = Tensor::if_plain(given_ids);
        args.wide_ids = !peek || peek.dtype() != Scalar::kInt32;
        const Shape slots{args.tokens, top_k_};
        ids = inputs.take(given_ids, slots, args.wide_ids ? Scalar::kInt64 : Scalar::kInt32);
        weights = inputs.optional(given_weights, slots, Scalar::kFloat32);
        if (max_tokens && args.tokens > *max_tokens) {
          if (!is_static) self.attr("fail")(Cause::kTokens, args.tokens, *max_tokens);
          args.status = Status::kRefused;
          args.refusal = {0, Cause::kTokens, args.tokens, *max_tokens};
        }
        if (half) first_slot = take_half(args, *half) * top_k_;
        plan = Tensor::empty({plan_words(args.tokens)}, Scalar::kInt32, comm_.device);
        if (table && !is_placement(table)) self.attr("fail_table")();
        if (replicas_ != 0 && !with_copies)
          balanced_ids = Tensor::empty(slots, Scalar::kInt32, comm_.device);
        if (is_static) allocate(args, got, *capacity, ranks_ * *max_tokens, {fp8}, stream);
      });
      if (!problem.is_none()) self.attr("refuse")(Phase::kPlan, problem, is_static);
      args.ids = ids.data() + first_slot * ids.itemsize();
      args.weights = weights ? weights.data<float>() + first_slot : nullptr;
      args.plan = plan_in(plan);
      args.offsets = args.by_rank() ? nullptr : plan.data<int32_t>();
      args.counts = plan.data<int32_t>() + experts_ + 1;
      args.rank_counts = args.counts + experts_;
      if (table) place(args, table, with_copies);
      if (with_copies) {
        args.signature = uint16_t(signature);
        args.balancing.slots = replicas_;
      } else if (replicas_ != 0) {
        balance(args, plan, balanced_ids, signature, stream);
      }

      Tensor host_counts;
      if (is_static) {
        args.scratch = reservation.for_static_call();
        launch(&Endpoint::dispatch, args, stream);
      } else {
        plan_and_transfer(args, got, ids, first_slot, capacity, {fp8}, stream);
        host_counts = Tensor::empty({experts_}, Scalar::kInt32, Device{});
        std::copy_n(comm_.endpoint().counts(), experts_, host_counts.data<int32_t>());
      }
      if (args.overlaps && !is_static) comm_.launch_flags.begin_call();
      if (comm_.device.is_gpu()) nb::setattr(plan.object(), "_ep_stream", nb::int_(stream));
      Shape tie{args.tokens};
      for (size_t dim = 0; dim < got.rows.size(); ++dim) tie.push_back(got.rows[dim]);
      return nb::make_tuple(
          got.x, got.scales, got.weights, got.index ? got.index : got.ids, plan, got.arrivals,
          Tensor::empty(tie.with(0), Scalar::kFloat32, comm_.device), host_counts);
    });
  }

  // Gives the rows, times their `weights`; their scales; and their dot products with `partners`.
  nb::tuple redispatch(const Route& route, nb::handle given_x, nb::handle given_scales,
                       uint32_t fp8, nb::handle given_weights, nb::handle given_partners,
                       int signature) {
    return comm_.run("ep.redispatch", [&] {
      const Stream stream = comm_.stream(route.is_static);
      const nb::object self = python();
      DispatchArgs args;
      args.along_route = true;
      args.signature = uint16_t(signature);
      args.weighted = !given_weights.is_none();
      Sent sent;
      Received got;
      Tensor weights, partners;
      const nb::object problem = attempt([&] {
        got.rows = follow(args, route, stream);
        args.overlaps = overlaps(args, fp8);
        choose_counters(args);
        const auto check = [&] {
          self.attr("checks").attr("payload")(given_x, args.tokens, given_scales, fp8);
        };
        const Inputs inputs{self, comm_.device, check};
        sent = take_rows(inputs, args, given_x, given_scales, args.tokens, {fp8});
        // Only backward passes give these.
        const Inputs trusted{self, comm_.device, [] {}};
        weights = trusted.optional(given_weights, got.rows, Scalar::kFloat32);
        partners = trusted.optional(given_partners, got.rows.with(hidden_), dtype_, true);
        if (partners) got.weights = Tensor::empty(got.rows, Scalar::kFloat32, comm_.device);
        allocate_rows(args, got, {fp8}, stream);
      });
      if (!problem.is_none()) refuse_on(route, args, Phase::kRedispatch, problem);
      args.weights = weights.data<float>();
      args.partners = partners.data();
      args.received_weights = got.weights.data<float>();
      transfer(&Endpoint::dispatch, args, stream, "redispatch", [&] {
        if (!args.weighs_rows()) return offer_result(args, got);
        // Across nodes the rows wait at their receivers, and otherwise at their senders.
        offer_scratch(args, 0, (spans_nodes_ ? args.capacity.arrivals : args.tokens) * row_bytes_);
      });
      if (args.overlaps && !args.is_static) comm_.launch_flags.begin_call();
      return nb::make_tuple(got.x, got.scales, got.weights);
    });
  }

  // Sums `y`, returns `values` to their slots, or both. Only the first takes `weights`. The sums
  // go to `given_out` if the kernels can write there. `ends_overlap` follows an overlapped
  // dispatch: a transfer has sent `y` already, and with nothing to return the ranks only meet.
  // `by_source` is None, or the tensors of `SourceWeights` in place of `weights`.
  nb::tuple combine(const Route& route, nb::handle given_y, nb::handle given_weights,
                    nb::handle given_bias, nb::handle given_values, nb::handle given_out,
                    bool ends_overlap, bool packs_sums, nb::handle by_source) {
    return comm_.run("ep.combine", [&] {
      const Stream stream = comm_.stream(route.is_static);
      const nb::object self = python();
      CombineArgs args;
      args.returns_values = !given_values.is_none();
      args.overlaps = ends_overlap;
      args.sums_rows = !given_y.is_none() || !(args.returns_values || ends_overlap);
      args.weighted = !given_weights.is_none();
      args.packs_sums = packs_sums && args.sums_rows;
      args.payload = args.returns_values + 2 * !args.sums_rows + 4 * args.packs_sums;
      Tensor y, weights, bias, out, slots, source[3];
      const nb::object problem = attempt([&] {
        const Shape rows = follow(args, route, stream), tokens{args.tokens, hidden_};
        // With values, Python has checked them or they are gradients.
        const auto check = [&] {
          if (!args.returns_values)
            self.attr("checks").attr("combine")(route.tie, route.layout, given_y, given_weights,
                                                given_bias);
        };
        const Inputs inputs{self, comm_.device, check};
        if (args.sums_rows) {
          if (!ends_overlap) y = inputs.take(given_y, rows.with(hidden_), dtype_, true);
          weights = inputs.optional(given_weights, rows, Scalar::kFloat32);
          bias = inputs.optional(given_bias, tokens, dtype_, true);
          out = Tensor::if_plain(given_out);
          if (!out.is(tokens, dtype_, comm_.device) || !is_ready(out, true, false)) {
            out = Tensor::empty(tokens, dtype_, comm_.device);
          }
          if (packs_sums) {
            args.rows = {y.data()};
          } else if (!ends_overlap) {
            args.rows = route.is_static ? static_rows(args, y) : comm_.locate(y);
          }
        }
        if (!by_source.is_none()) {
          const Shape shape{args.tokens, top_k_};
          const auto check_slots = [&] {
            self.attr("checks").attr("source_weights")(args.tokens, *by_source);
          };
          const Inputs own{self, comm_.device, check_slots};
          for (int part = 0; part < 3; ++part)
            source[part] =
                own.take(by_source[part], shape, part == 0 ? Scalar::kFloat32 : Scalar::kInt64);
          args.by_source = {source[0].data<float>(), source[1].data<int64_t>(),
                            source[2].data<int64_t>()};
        }
        if (args.returns_values) {
          const bool has_parts = args.layout == Layout::kIndexed;
          const Shape shape = args.by_rank() ? rows.with(top_k_)
                              : has_parts    ? Shape{kAny, rows[0]}
                                             : rows;
          weights = inputs.take(given_values, shape, Scalar::kFloat32);
          if (has_parts) args.value_parts = int32_t(weights.size(0));
          slots = Tensor::empty({args.tokens, top_k_}, Scalar::kFloat32, comm_.device);
        }
      });
      if (!problem.is_none()) refuse_on(route, args, Phase::kCombineStart, problem);
      args.weights = weights.data<float>();
      args.bias = bias.data();
      args.out = out.data();
      args.values = slots.data<float>();
      transfer(&Endpoint::combine, args, stream, "combine", [&] {
        const int64_t arrivals = args.capacity.arrivals;
        const int64_t most =
            exact_ ? std::min<int64_t>(args.capacity.rows, arrivals * top_k_) : arrivals;
        const int64_t staged = args.stages_rows(exact_) ? most : 0;
        offer_scratch(args, metadata_size(arrivals, 0), staged * row_bytes_, can_overflow());
      });
      return nb::make_tuple(out, slots);
    });
  }

  // A `y` for a route, which peers read in place if that pays.
  Tensor empty(int64_t rows, bool is_static) {
    const Shape shape{rows, hidden_};
    // A captured graph could not keep its hold on peer-visible memory.
    if (is_static) return Tensor::empty(shape, dtype_, comm_.device);
    const int itemsize = element_bytes(DType(dtype_));
    const Stream stream = comm_.device.current_stream();
    Tensor y;
    const nb::object problem = comm_.run(nullptr, [&] {
      return attempt([&] { y = comm_.empty_result(shape, dtype_, itemsize, stream); });
    });
    if (!problem.is_none()) raise(problem);  // the caller tells the peers
    return y;
  }

  // Takes part in a call with nothing but a status, so that the peers hear of it in that call.
  Status send_refusal(Phase phase, Cause cause, bool is_static, const Tensor& route_plan) {
    const Stream stream = comm_.stream(is_static);
    const Tensor plan = phase == Phase::kPlan
                            ? Tensor::empty({plan_words(0)}, Scalar::kInt32, comm_.device)
                            : route_plan;
    DispatchArgs args;
    args.layer = number_;
    args.status = Status::kRefused;
    args.refusal.cause = cause;
    args.is_static = is_static;
    args.along_route = phase != Phase::kPlan;
    if (plan) args.plan = plan_in(plan);
    if (phase == Phase::kCombineStart) return launch(&Endpoint::combine, CombineArgs{args}, stream);
    return launch(args.along_route || is_static ? &Endpoint::dispatch : &Endpoint::plan, args,
                  stream);
  }

 private:
  nb::object python() const override { return nb::find(this); }

  void choose_counters(DispatchArgs& args) const {
    if (args.layout != Layout::kIndexed) return;
    args.counter_set = comm_.counter_set = (comm_.counter_set + 1) % kCounterSets;
  }

  // ep/balance/table.py lays it out.
  int64_t load_words() const { return 2 * (experts_ - replicas_ + kMostSlots); }
  int64_t id_words() const { return 3 * all_experts_ + ranks_ * kMostSlots; }
  bool is_placement(const Tensor& table) const {
    return table.is({load_words() + id_words() + ranks_}, Scalar::kInt32, comm_.device);
  }
  void place(DispatchArgs& args, const Tensor& table, bool with_copies) const {
    int32_t* const ids = table.data<int32_t>() + load_words();
    args.expert_load = table.data<uint64_t>();
    args.physical_ids = ids + with_copies * all_experts_;
    if (with_copies) args.next_holders = ids + 2 * all_experts_;
    args.rank_load = ids + id_words();
  }

  // Leaves `args` for a dispatch to the experts and replicas that are to compute.
  void balance(DispatchArgs& args, const Tensor& plan, const Tensor& ids, int signature,
               Stream stream) const {
    DispatchArgs first = args;
    first.signature = uint16_t(signature);
    first.balancing = {replicas_, comm_.least_replica_rows,
                       reinterpret_cast<Replica*>(plan.data<int32_t>() + replicas_at()),
                       ids.data<int32_t>()};
    interruptibly([&] { comm_.endpoint().balance(first, stream, signal_raised); });
    args.ids = ids.data();
    args.wide_ids = false;
    args.physical_ids = nullptr;
    args.expert_load = nullptr;
    args.follows_balancing = true;
  }

  // Gives its first token. A small batch is all in the first half.
  int64_t take_half(DispatchArgs& args, int half) const {
    const int all = args.tokens, in_second = all > split_above ? all / 2 : 0;
    const int64_t first = half == 0 ? 0 : all - in_second;
    args.space.tokens = all;  // so that the plan tells the peers
    args.tokens = half == 0 ? all - in_second : in_second;
    args.x += first * args.x_stride;
    return first;
  }

  template <class Args>
  Status launch(Status (Endpoint::*call)(const Args&, Stream, InterruptCheck), const Args& args,
                Stream stream) const {
    const bool clears = std::is_same_v<Args, DispatchArgs> && args.layout == Layout::kIndexed;
    comm_.transfers_left = clears ? kMostTransfers : 0;
    comm_.launch_flags.end_call();
    Status status;
    interruptibly([&] { status = (comm_.endpoint().*call)(args, stream, signal_raised); });
    return status;
  }

  // Launches again if peers must first map new memory, or if the rows must move in chunks.
  template <class Args, class Offer>
  void transfer(Status (Endpoint::*call)(const Args&, Stream, InterruptCheck), Args& args,
                Stream stream, const char* phase, Offer offer) {
    if (args.is_static) {
      args.scratch = reservation.for_static_call();
      launch(call, args, stream);
      return;
    }
    for (;;) {
      // An overlapped combine's sums have landed already.
      if (comm_.masks && !(std::is_same_v<Args, CombineArgs> && args.overlaps))
        args.fenced_ranks = comm_.fence_masked_ranks();
      const nb::object problem = attempt(offer);
      // Memory that the arena has just given back is free only once the peers have let go of it.
      const bool refuses = !problem.is_none() && !comm_.has_retired_segments();
      args.status = refuses                        ? Status::kRefused
                    : comm_.has_changed_segments() ? Status::kShare
                                                   : Status::kOk;
      args.only_launches = comm_.launch_flags.end_call() && std::is_same_v<Args, CombineArgs> &&
                           args.overlaps && args.status == Status::kOk;
      Status status = launch(call, args, stream);
      if (args.only_launches) status = wait_for_launches(args.payload);
      if (status == Status::kOk) return;
      comm_.python().attr("settle")(status, phase, problem);
      args.in_chunks |= status == Status::kOverflow;
      if constexpr (std::is_same_v<Args, DispatchArgs>) args.fresh_plan = false;
    }
  }

  // To allocate and launch only after the counts have come leaves a GPU idle for over 100 us. So
  // while sizes are steady, that is done for the last call's size, during the plan.
  void plan_and_transfer(DispatchArgs& args, Received& got, const Tensor& ids, int64_t first_slot,
                         std::optional<int> capacity, Fp8Format fp8, Stream stream) {
    const nb::object self = python();
    const Estimate last = estimate_;
    bool is_launched = false;
    {
      const ProfilerRange range("ep.dispatch.plan");
      args.only_launches = true;
      launch(&Endpoint::plan, args, stream);
      args.fresh_plan = true;
      if (last.serves(args)) {
        args.least_rows = last.least_rows;
        args.most_rows = std::min(last.most_rows, capacity.value_or(INT32_MAX));
        if (comm_.masks) args.fenced_ranks = comm_.fence_masked_ranks();
        const nb::object problem = attempt([&] {
          allocate(args, got, args.most_rows, last.most_arrivals, fp8, stream);
          offer_result(args, got);
        });
        is_launched = problem.is_none() && !comm_.has_changed_segments();
        if (is_launched) launch(&Endpoint::dispatch, args, stream);
      }
      if (const Status status = wait(&Endpoint::wait_for_plan); status != Status::kOk) {
        std::optional<int64_t> bad_slot = comm_.endpoint().plan_report().bad_slot;
        if (bad_slot) *bad_slot += first_slot;
        self.attr("fail_plan")(status, ids, bad_slot);
      }
    }
    const ProfilerRange range("ep.dispatch.transfer");
    const PlanReport report = comm_.endpoint().plan_report();
    if (can_overflow() && report.most_tokens > most_tokens_) {
      self.attr("raise_budget")(most_tokens_ = report.most_tokens);
    }
    if (!spans_nodes_) estimate_ = last.after(report, args, row_bytes_, experts_, ranks_);
    if (!args.suits(report.matrix_rows, report.arrivals)) got = {}, is_launched = false;
    args.most_rows = -1;
    args.only_launches = false;

    bool is_sized = false;
    const auto size_result = [&] {
      if (capacity && report.matrix_rows > *capacity) {
        self.attr("fail")(Cause::kRows, report.matrix_rows, *capacity);
      }
      if (!is_sized) allocate(args, got, report.matrix_rows, report.arrivals, fp8, stream);
      is_sized = true;
    };
    if (is_launched) {
      size_result();
      const Status status = wait(&Endpoint::wait);
      if (status == Status::kOk) return;
      comm_.python().attr("settle")(status, "dispatch", nb::none());
      args.fresh_plan = false;
    }
    transfer(&Endpoint::dispatch, args, stream, "dispatch", [&] {
      size_result();
      offer_result(args, got);
    });
  }

  Status wait_for_launches(uint32_t payload) const {
    const LaunchFlags& flags = comm_.launch_flags;
    flags.raise(payload);
    Status status;
    interruptibly([&] {
      status = comm_.endpoint().wait_unless([&] { return flags.are_all_raised(); }, signal_raised);
    });
    return status;
  }

  Status wait(Status (Endpoint::*call)(InterruptCheck)) const {
    Status status;
    interruptibly([&] { status = (comm_.endpoint().*call)(signal_raised); });
    return status;
  }

  // Gives the shape of the route's rows.
  Shape follow(TransferArgs& args, const Route& route, Stream stream) const {
    const Tensor tie(route.tie), plan = Tensor::if_plain(route.plan);
    const Tensor arrivals = Tensor::if_plain(route.arrivals);
    const auto is_table = [&](const Tensor& table, const Shape& shape) {
      return table.is(shape, Scalar::kInt32, comm_.device) && table.is_contiguous();
    };
    if (!is_table(plan, {plan_words(tie.size(0))}) || arrivals.dim() != 2 ||
        !is_table(arrivals, {arrivals.size(0), arrival_fields(top_k_)})) {
      python().attr("fail_route")(route.plan, route.arrivals);
    }
    const Shape rows(tie.shape().subspan(1, tie.dim() - 2));
    args.layer = number_;
    args.layout = layout_of(route.layout);
    args.is_static = route.is_static;
    args.tokens = int32_t(tie.size(0));
    args.plan = plan_in(plan);
    args.arrivals = arrivals.data<int32_t>();
    args.capacity = {1, 0, int32_t(rows.product()), int32_t(arrivals.size(0))};
    // Callers cannot be expected to call `record_stream` on a route's tensors.
    if (comm_.device.is_gpu() &&
        !nb::getattr(route.plan, "_ep_stream", nb::none()).equal(nb::int_(stream))) {
      python().attr("record_stream")(route.plan, route.arrivals);
    }
    return rows;
  }

  // Without a valid route, a rank learns from its peers whether the call was static.
  void refuse_on(const Route& route, const TransferArgs& args, Phase phase,
                 nb::handle problem) const {
    python().attr("refuse")(phase, problem, args.is_static, args.plan ? route.plan : nb::none());
  }

  int most_tokens_ = 0;
  Estimate estimate_;
};

}  // namespace ep::bindings
