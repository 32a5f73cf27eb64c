// The warps that finish a tile while the next one is summed. A thread keeps to one piece of eight
// columns, and takes every few rows.
#pragma once

#include "gemm/wgmma/activations.h"
#include "gemm/wgmma/block.h"

namespace ep::wgmma {

template <Form kForm, class T>
class Writer {
 public:
  EP_DEVICE Writer(const Params& params, Mailboxes& mailboxes, int thread)
      : params_(params),
        product_(params.product),
        mailboxes_(mailboxes),
        sums_(platform::shared_address(&mailboxes + 1)),
        thread_(thread) {}

  EP_DEVICE void run() {
    for (uint32_t parity = 0;; parity ^= 1) {
      mailboxes_.summed.await(parity);
      tile_ = mailboxes_.finished;
      if (tile_.rows == 0) return;
      finish<kForm == Form::kWeightGradient ? ActivationKind::kNone : ActivationKind{}>();
      platform::warp_barrier();
      if (thread_ % 32 == 0) mailboxes_.written.arrive();
    }
  }

 private:
  using Vector = platform::Vector;
  static constexpr int kWriters = 32 * kWriterWarps;
  static constexpr int kPieces = kTileColumns / 8;

  // Eight gates and their partners; or, in memory, the two pieces that hold them.
  struct Both {
    Vector first;
    Vector second;
  };

  template <ActivationKind kKind>
  EP_DEVICE void finish() const {
    if constexpr (kKind == ActivationKind::kNone) {
      copy();
    } else if (product_.activation.kind != kKind) {
      finish<ActivationKind(int(kKind) + 1)>();
    } else if (is_quantized(kForm) || !product_.activation.backward) {
      activate<kKind>();
    } else if constexpr (!is_quantized(kForm)) {
      differentiate<kKind>();
    }
  }

  EP_DEVICE void copy() const {
    const int piece = thread_ % kPieces;
    const int column = tile_.first_column + 8 * piece;
    if (column >= params_.columns) return;
    char* const out = at(product_.out, column) + tile_.expert * product_.out.other_stride;
#pragma unroll 4
    for (int row = thread_ / kPieces; row < tile_.rows; row += kWriters / kPieces) {
      platform::store_vector(out + row * product_.out.row_stride, sums(row, piece));
    }
  }

  template <ActivationKind kKind>
  EP_DEVICE void activate() const {
    constexpr bool kGated = kKind != ActivationKind::kRelu2;
    constexpr int kOwners = kGated ? kPieces / 2 : kPieces;
    const Activation& activation = product_.activation;
    const int own = thread_ % kOwners;
    const int piece = activation.interleaved ? 2 * own : own;
    const int partner = piece + (activation.interleaved ? 1 : kPieces / 2);
    const int column = tile_.first_column + 8 * piece;
    if (column >= params_.columns) return;
    char* const out = at(product_.out, activation.interleaved ? column / 2 : column);
    const Operand& kept = product_.preactivation;
    char* const kept_at = at(kept, column);
    const int apart = bytes_apart(product_.outputs / 2);
#pragma unroll 2
    for (int row = thread_ / kOwners; row < tile_.rows; row += kWriters / kOwners) {
      const Both pieces{sums(row, piece), kGated ? sums(row, partner) : Vector{}};
      if (kept.data != nullptr) store<kGated>(kept_at + row * kept.row_stride, apart, pieces);
      const auto [gates, ups] = separated(pieces);
      Vector result;
      EP_UNROLL
      for (int word = 0; word < 4; ++word) {
        float gate[2], up[2];
        platform::unpack(T{}, gates.words[word], gate);
        platform::unpack(T{}, ups.words[word], up);
        EP_UNROLL
        for (int i = 0; i < 2; ++i) {
          gate[i] =
              of_gate<kKind>(activation, gate[i]).value * of_up<kKind>(activation, up[i]).value;
        }
        result.words[word] = platform::pack(T{}, gate);
      }
      platform::store_vector(out + row * product_.out.row_stride, result);
    }
  }

  // So few threads hide the memory's latency only by loading a batch of rows ahead.
  template <ActivationKind kKind>
  EP_DEVICE void differentiate() const {
    constexpr bool kGated = kKind != ActivationKind::kRelu2;
    constexpr int kAhead = 4;
    constexpr int kRowStep = kWriters / kPieces;
    const int piece = thread_ % kPieces;
    const int column = tile_.first_column + 8 * piece;
    if (column >= params_.columns) return;
    const int wide_column = product_.activation.interleaved ? 2 * column : column;
    const char* const kept = at(product_.preactivation, wide_column);
    char* const out = at(product_.out, wide_column);
    const int apart = bytes_apart(product_.outputs);
    Both coming[kAhead];
    const auto fetch = [&](int first) {
      EP_UNROLL
      for (int i = 0; i < kAhead; ++i) {
        const int row = smaller(first + i * kRowStep, tile_.rows - 1);
        const char* const from = kept + row * product_.preactivation.row_stride;
        coming[i] = {platform::load_vector(from),
                     kGated ? platform::load_vector(from + apart) : Vector{}};
      }
    };
    fetch(thread_ / kPieces);
    EP_NO_UNROLL
    for (int first = thread_ / kPieces; first < tile_.rows; first += kAhead * kRowStep) {
      Both inputs[kAhead];
      EP_UNROLL
      for (int i = 0; i < kAhead; ++i) inputs[i] = separated(coming[i]);
      fetch(first + kAhead * kRowStep);
      EP_UNROLL
      for (int i = 0; i < kAhead; ++i) {
        const int row = smaller(first + i * kRowStep, tile_.rows - 1);
        const Both result = woven(gradients<kKind>(inputs[i], sums(row, piece)));
        if (row == first + i * kRowStep)
          store<kGated>(out + row * product_.out.row_stride, apart, result);
      }
    }
  }

  template <ActivationKind kKind>
  EP_DEVICE Both gradients(const Both& inputs, const Vector& of_result) const {
    Both result;
    EP_UNROLL
    for (int word = 0; word < 4; ++word) {
      float gate[2], up[2], grad[2];
      platform::unpack(T{}, inputs.first.words[word], gate);
      platform::unpack(T{}, inputs.second.words[word], up);
      platform::unpack(T{}, of_result.words[word], grad);
      EP_UNROLL
      for (int i = 0; i < 2; ++i) {
        const Point opened = of_gate<kKind>(product_.activation, gate[i]);
        const Point passed = of_up<kKind>(product_.activation, up[i]);
        gate[i] = grad[i] * passed.value * opened.slope;
        up[i] = grad[i] * opened.value * passed.slope;
      }
      result.first.words[word] = platform::pack(T{}, gate);
      result.second.words[word] = platform::pack(T{}, up);
    }
    return result;
  }

  EP_DEVICE Both separated(const Both& pieces) const {
    if (!product_.activation.interleaved) return pieces;
    Both result;
    EP_UNROLL
    for (int word = 0; word < 4; ++word) {
      const uint32_t* const pairs = (word < 2 ? pieces.first : pieces.second).words + word % 2 * 2;
      result.first.words[word] = platform::pick_bytes(pairs[0], pairs[1], 0x5410);
      result.second.words[word] = platform::pick_bytes(pairs[0], pairs[1], 0x7632);
    }
    return result;
  }

  EP_DEVICE Both woven(const Both& halves) const {
    if (!product_.activation.interleaved) return halves;
    Both result;
    EP_UNROLL
    for (int word = 0; word < 4; ++word) {
      uint32_t* const pairs = (word < 2 ? result.first : result.second).words + word % 2 * 2;
      pairs[0] = platform::pick_bytes(halves.first.words[word], halves.second.words[word], 0x5410);
      pairs[1] = platform::pick_bytes(halves.first.words[word], halves.second.words[word], 0x7632);
    }
    return result;
  }

  template <bool kGated>
  EP_DEVICE static void store(char* to, int apart, const Both& pieces) {
    platform::store_vector(to, pieces.first);
    if (kGated) platform::store_vector(to + apart, pieces.second);
  }

  // The two pieces of a preactivation.
  EP_DEVICE int bytes_apart(int gates) const {
    return product_.activation.interleaved ? sizeof(Vector) : gates * sizeof(T);
  }

  EP_DEVICE char* at(const Operand& operand, int column) const {
    return operand.data + tile_.first_row * operand.row_stride + column * sizeof(T);
  }

  EP_DEVICE Vector sums(int row, int piece) const {
    return platform::load_shared_vector(sums_ + row * kSumsRowBytes +
                                        platform::swizzled(row, piece));
  }

  const Params& params_;
  const Product& product_;
  Mailboxes& mailboxes_;
  const uint32_t sums_;
  const int thread_;
  Tile tile_;
};

}  // namespace ep::wgmma
