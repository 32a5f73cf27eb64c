// A layer's sizes, and the memory of its calls: the tensors that they send and return, and their
// scratch. calls.cpp makes the calls.
#pragma once

#include <algorithm>

#include "bindings/communicator.h"
#include "bindings/estimate.h"
#include "bindings/inputs.h"

namespace ep::bindings {

// Reading `y` in place costs a second wait for the peers. A static call saves that time below this
// many bytes of tokens, by sending every row.
inline constexpr int64_t kWorthAWait = 4 << 20;

class LayerBuffers {
 public:
  LayerBuffers(nb::object communicator, int number, const LayerConfig& config, int rank, int ranks,
               bool spans_nodes, int token_limit, int replicas, nb::handle dtype,
               nb::handle fp8_dtype)
      : owner_(communicator),
        comm_(nb::cast<Communicator&>(communicator)),
        number_(uint16_t(number)),
        ranks_(ranks),
        experts_(int(std::ranges::count(config.placement, rank))),
        all_experts_(int(config.placement.size()) - ranks * replicas),
        hidden_(config.hidden),
        top_k_(config.top_k),
        token_limit_(token_limit),
        replicas_(replicas),
        landing_rows_(Landing::of(ranks, top_k_, false, comm_.masks).token_rows),
        exact_(config.exact),
        spans_nodes_(spans_nodes),
        dtype_(scalar_of(dtype)),
        fp8_dtype_(scalar_of(fp8_dtype)),
        row_bytes_(int64_t{hidden_} * element_bytes(DType(dtype_))) {}

  virtual ~LayerBuffers() = default;

  Reservation reservation;
  int64_t budget = 0;  // for all scratch

  // A route's `plan` holds the offsets, the counts, the ranks' counts, any replicas, and
  // then the kernels' Plan.
  int64_t replicas_at() const { return round_up(2 * experts_ + 1 + ranks_, 4); }
  int64_t table_words() const {
    return replicas_at() + ranks_ * replicas_ * int{sizeof(Replica) / 4};
  }
  int64_t plan_words(int64_t tokens) const {
    const size_t plan = sizeof(Plan) + (experts_ + 1) * sizeof(Plan::Span);
    return table_words() + int64_t(plan + tokens * top_k_ * sizeof(Slot)) / 4;
  }

 protected:
  struct Sent {
    Tensor x, scales;
  };
  struct Received {
    Shape rows;
    Tensor x, scales, weights, ids, index, arrivals;
  };

  virtual nb::object python() const = 0;

  bool can_overflow() const { return spans_nodes_ || exact_; }
  Plan* plan_in(const Tensor& plan) const {
    return reinterpret_cast<Plan*>(plan.data<int32_t>() + table_words());
  }
  int64_t metadata_size(int64_t arrivals, int scale_words) const {
    return round_up(arrivals * metadata_bytes(top_k_, scale_words), int64_t{256});
  }

  template <class Check>
  Sent take_rows(const Inputs<Check>& inputs, DispatchArgs& args, nb::handle x, nb::handle scales,
                 int64_t tokens, Fp8Format fp8) const {
    const bool is_fp8 = fp8.code != 0 && !fp8.casts();
    Sent sent{inputs.take(x, {tokens, hidden_}, is_fp8 ? fp8_dtype_ : dtype_, true, true), {}};
    tokens = sent.x.size(0);
    args.tokens = int32_t(tokens);
    args.x = sent.x.data();
    // A lone row may claim any stride.
    args.x_stride = sent.x.is_contiguous() ? hidden_ * sent.x.itemsize() : sent.x.stride_bytes(0);
    if (fp8.code == 0) return sent;
    const int words = fp8.sent_words(hidden_);
    if (is_fp8) {
      sent.scales = inputs.take(scales, {tokens, words}, fp8.scale_dtype());
    } else if (spans_nodes_ || !(args.is_static || args.overlaps)) {  // those cast into the scratch
      sent.scales = Tensor::empty({tokens, words}, Scalar::kFloat32, comm_.device);
    }
    args.payload = fp8.code;
    args.scales = {
        words,         fp8.casts(),   fp8.by_column(),          fp8.has_exponents() && fp8.casts(),
        args.overlaps, fp8.scaling(), sent.scales.data<float>()};
    return sent;
  }

  void provide_plain(Tensor& tensor, const Shape& shape, Scalar dtype) const {
    provide(tensor, shape, [&](const Shape&) { return Tensor::empty(shape, dtype, comm_.device); });
  }

  // Peers store into the result, unless this rank fetches the rows.
  void allocate_rows(DispatchArgs& args, Received& got, Fp8Format fp8, Stream stream) const {
    if (args.overlaps) return;
    const Shape rows = args.layout == Layout::kIndexed ? Shape{args.capacity.arrivals} : got.rows;
    const auto for_peers = [&](Scalar dtype, int itemsize) {
      return [=, this, &args](const Shape& shape) {
        return args.is_posted() ? Tensor::empty(shape, dtype, comm_.device)
                                : comm_.empty_result(shape, dtype, itemsize, stream);
      };
    };
    provide(
        got.x, rows.with(hidden_),
        fp8.code != 0 ? for_peers(fp8_dtype_, 1) : for_peers(dtype_, element_bytes(DType(dtype_))));
    args.rows = {got.x.data()};
    if (fp8.code == 0) return;
    const int64_t words = fp8.received_words(hidden_);
    const Shape sizes = rows.with(words);
    if (fp8.by_column()) {
      const int64_t step = round_up<int64_t>(got.rows.back(), 4);  // as TMA needs
      const Shape strides = got.rows.size() == 1 ? Shape{1, step} : Shape{step * words, 1, step};
      got.scales = got.scales ? Tensor(got.scales.object().attr("as_strided_")(sizes.to_tuple(),
                                                                               strides.to_tuple()))
                              : Tensor::empty(sizes, strides, fp8.scale_dtype(), comm_.device);
    } else if (args.delivers_once()) {  // senders can store them in place
      provide(got.scales, sizes, for_peers(Scalar::kFloat32, 4));
    } else {
      provide_plain(got.scales, sizes, Scalar::kFloat32);
    }
    args.scales.received = got.scales.data<uint32_t>();
  }

  // In padded layout, `matrix_rows` are those of each expert.
  void allocate(DispatchArgs& args, Received& got, int matrix_rows, int arrivals, Fp8Format fp8,
                Stream stream) const {
    got.rows = args.layout == Layout::kPadded ? Shape{experts_, matrix_rows} : Shape{matrix_rows};
    const int64_t rows = got.rows.product();
    if (rows >= INT32_MAX) python().attr("settings").attr("checked_rows")(rows);
    args.capacity = {args.capacity.align, args.is_static ? matrix_rows : 0, int32_t(rows),
                     arrivals};
    allocate_rows(args, got, fp8, stream);
    const Shape slots = args.by_rank() ? got.rows.with(top_k_) : got.rows;
    if (args.weighted) provide_plain(got.weights, slots, Scalar::kFloat32);
    if (args.by_rank()) provide_plain(got.ids, slots, Scalar::kInt64);
    provide_plain(got.arrivals, {arrivals, arrival_fields(top_k_)}, Scalar::kInt32);
    args.received_weights = got.weights.data<float>();
    args.received_ids = got.ids.data<int64_t>();
    args.arrivals = got.arrivals.data<int32_t>();
    if (args.layout != Layout::kIndexed) return;
    provide_plain(got.index, got.rows, Scalar::kInt32);
    args.index = got.index.data<int32_t>();
  }

  // Says where peers are to store: in the result if they can see it, or else in the scratch.
  void offer_result(DispatchArgs& args, const Received& got) {
    if (args.overlaps) return offer_posting(args);
    args.rows = comm_.locate(got.x);
    if (got.scales && args.delivers_once() && !args.scales.by_column) {
      args.result_scales = comm_.locate(got.scales).address;
    }
    const int64_t arrivals = args.capacity.arrivals;
    offer_scratch(args, metadata_size(arrivals, args.scales.words),
                  args.rows.visible() ? 0 : arrivals * hidden_ * got.x.itemsize());
  }

  // Room for the posted rows and the sums, which a static scratch has in its two copies.
  void offer_posting(DispatchArgs& args) {
    const int64_t metadata = metadata_size(args.capacity.arrivals, 0);
    const int64_t posted = args.tokens * row_bytes_, sums = landing_rows_ * posted;
    const bool has_copies = !comm_.masks && metadata + sums <= reservation.copy_bytes();
    offer_scratch(args, metadata, has_copies ? sums : posted + sums);
    if (args.scratch.copy_bytes == 0) args.scratch.posted_bytes = posted;
  }

  void offer_scratch(TransferArgs& args, int64_t metadata, int64_t staging,
                     bool has_chunks = false) {
    if (comm_.masks) {  // in the reserved scratch, each peer may write only its own places
      args.scratch = comm_.scratch({}, budget, metadata, staging, false);
      return;
    }
    // Chunks take all that the budget allows.
    args.scratch =
        args.in_chunks
            ? comm_.scratch(reservation, budget, 0, budget + reservation.bytes() + 1, true)
            : comm_.scratch(reservation, budget, metadata, staging, has_chunks || spans_nodes_);
  }

  Buffer static_rows(const CombineArgs& args, const Tensor& y) const {
    if (args.capacity.arrivals * row_bytes_ < kWorthAWait) return {y.data()};
    const Buffer rows = comm_.locate(y);
    if (comm_.is_shared(rows)) return rows;
    if (rows.visible()) python().attr("warn_of_unshared_rows")();
    return {y.data()};
  }

  const nb::object owner_;
  Communicator& comm_;
  const uint16_t number_;
  const int ranks_, experts_, all_experts_, hidden_, top_k_, token_limit_, replicas_;
  const int landing_rows_;  // of a token
  const bool exact_, spans_nodes_;
  const Scalar dtype_, fp8_dtype_;
  const int64_t row_bytes_;
};

}  // namespace ep::bindings
