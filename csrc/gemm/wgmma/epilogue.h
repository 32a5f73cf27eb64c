// The warps that finish a tile while the next one is summed. A thread keeps to one piece of eight
// columns, and takes every few rows.
#pragma once

#include "gemm/wgmma/activations.h"
#include "gemm/wgmma/block.h"
#include "gemm/wgmma/cast.h"
#include "kernels/ready_counters.h"

namespace ep::wgmma {

template <Form kForm, class T>
class Epilogue {
 public:
  EP_DEVICE Epilogue(const Params& params, SharedStorage& shared, int thread)
      : params_(params),
        problem_(params.problem),
        shared_(shared),
        sums_(platform::shared_address(&shared + 1)),
        thread_(thread) {}

  EP_DEVICE void run() {
    const Team team;
    const ReadyCounters counters(team, problem_.transfer);
    for (;; ++turn_) {
      shared_.epilogue_full.await(turn_ % 2);
      tile_ = shared_.finished;
      if (tile_.rows == 0) return;
      finish<sums_over_rows(kForm) ? ActivationKind::kNone : ActivationKind{}>();
      platform::warp_barrier();
      if (thread_ % 32 == 0) shared_.epilogue_empty.arrive();
      if (problem_.signals_rows()) counters.signal(tile_.first_row, tile_.first_row + tile_.rows);
    }
  }

 private:
  using Vector = platform::Vector;
  static constexpr int kEpilogueThreads = 32 * kEpilogueWarps;
  static constexpr int kPieces = kTileColumns / 8;
  static constexpr bool kDifferentiates = !is_quantized(kForm) || kForm == Form::kFp8;

  // Eight gates and their partners; or, in memory, the two pieces that hold them.
  struct VectorPair {
    Vector first;
    Vector second;
  };

  // What the backward pass reads of a row, and what it makes of that.
  struct Row {
    VectorPair pieces;
    float weight;
  };
  struct Gradients {
    VectorPair pieces;
    Vector activated;
    float dot;
  };

  template <ActivationKind kKind>
  EP_DEVICE void finish() const {
    if constexpr (kKind == ActivationKind::kNone) {
      copy();
    } else if (problem_.activation.kind != kKind) {
      finish<ActivationKind(int(kKind) + 1)>();
    } else if (kForm == Form::kFp8 && problem_.cast.data != nullptr) {
      if constexpr (kForm == Form::kFp8 && kKind != ActivationKind::kRelu2)
        activate_and_cast<kKind>();
    } else if (!kDifferentiates || !problem_.activation.backward) {
      activate<kKind>();
    } else if constexpr (kDifferentiates) {
      differentiate<kKind>();
    }
  }

  EP_DEVICE void copy() const {
    const int piece = thread_ % kPieces;
    const int column = tile_.first_column + 8 * piece;
    if (column >= params_.columns) return;
    char* const out = at(problem_.out, column) + tile_.expert * problem_.out.other_stride;
#pragma unroll 4
    for (int row = thread_ / kPieces; row < tile_.rows; row += kEpilogueThreads / kPieces) {
      platform::store_vector(out + row * problem_.out.row_stride, sums(row, piece));
    }
  }

  // Which pieces of a row a thread activates, and where their results go.
  struct Share {
    int piece;
    int partner;
    bool exists;
    int column;  // of the activation's result
    char* kept;
  };

  template <bool kGated>
  EP_DEVICE Share share(int own) const {
    const bool interleaved = problem_.activation.interleaved;
    const int piece = interleaved ? 2 * own : own;
    const int column = tile_.first_column + 8 * piece;
    return {piece, piece + (interleaved ? 1 : kPieces / 2), column < params_.columns,
            interleaved ? column / 2 : column, at(problem_.preactivation, column)};
  }

  template <ActivationKind kKind>
  EP_DEVICE void activate() const {
    constexpr bool kGated = kKind != ActivationKind::kRelu2;
    constexpr int kOwners = kGated ? kPieces / 2 : kPieces;
    const Share own = share<kGated>(thread_ % kOwners);
    if (!own.exists) return;
    char* const out = at(problem_.out, own.column);
#pragma unroll 2
    for (int row = thread_ / kOwners; row < tile_.rows; row += kEpilogueThreads / kOwners) {
      const VectorPair pieces = preactivation<kGated>(own, row);
      if (keeps()) keep<kGated>(own, row, pieces);
      platform::store_vector(out + row * problem_.out.row_stride,
                             activated<kKind>(deinterleaved(pieces)));
    }
  }

  // The results wait in their gates' places until the scales are known.
  template <ActivationKind kKind>
  EP_DEVICE void activate_and_cast() const {
    constexpr int kOwners = PairedCast<T>::kThreadsToARow, kRowStep = kEpilogueThreads / kOwners;
    const int first_piece = 2 * (thread_ % kOwners);
    const Share own[] = {share<true>(first_piece), share<true>(first_piece + 1)};
    const PairedCast<T> cast(problem_, shared_, tile_, turn_, thread_);
    EP_NO_UNROLL
    for (int first = 0; first < tile_.rows; first += kRowStep) {
      const int row = first + thread_ / kOwners, real = smaller(row, tile_.rows - 1);
      VectorPair pieces[] = {preactivation<true>(own[0], real), preactivation<true>(own[1], real)};
      EP_UNROLL
      for (int i = 0; i < 2 && keeps(); ++i) {
        if (own[i].exists && row == real) keep<true>(own[i], row, pieces[i]);
      }
      if (problem_.activation.interleaved)
        pieces[0] = deinterleaved(pieces[0]), pieces[1] = deinterleaved(pieces[1]);
      Vector results[] = {activated<kKind>(pieces[0]), activated<kKind>(pieces[1])};
      EP_UNROLL
      for (int i = 0; i < 2; ++i) {
        if (!own[i].exists) results[i] = {};
        if (row == real) platform::store_shared_vector(address_of(row, own[i].piece), results[i]);
      }
      cast.measure(row, results);
    }
    cast.exchange();
#pragma unroll 2
    for (int row = thread_ / kOwners; own[0].exists && row < tile_.rows; row += kRowStep)
      cast.store(row, own[0].column, {sums(row, own[0].piece), sums(row, own[1].piece)},
                 own[1].exists);
  }

  template <bool kGated>
  EP_DEVICE VectorPair preactivation(const Share& own, int row) const {
    return {sums(row, own.piece), kGated ? sums(row, own.partner) : Vector{}};
  }

  EP_DEVICE bool keeps() const { return problem_.preactivation.data != nullptr; }
  template <bool kGated>
  EP_DEVICE void keep(const Share& own, int row, const VectorPair& pieces) const {
    store<kGated>(own.kept + row * problem_.preactivation.row_stride,
                  bytes_apart(problem_.outputs / 2), pieces);
  }

  template <ActivationKind kKind>
  EP_DEVICE Vector activated(const VectorPair& halves) const {
    const Activation& activation = problem_.activation;
    const auto [gates, ups] = halves;
    Vector result;
    EP_UNROLL
    for (int word = 0; word < 4; ++word) {
      float gate[2], up[2];
      platform::unpack(T{}, gates.words[word], gate);
      platform::unpack(T{}, ups.words[word], up);
      EP_UNROLL
      for (int i = 0; i < 2; ++i) {
        gate[i] = of_gate<kKind>(activation, gate[i]).value * of_up<kKind>(activation, up[i]).value;
      }
      result.words[word] = platform::pack(T{}, gate);
    }
    return result;
  }

  // So few threads hide the memory's latency only by loading a batch of rows ahead. All of them
  // stay to the end, since a row's dot product is added up across its threads.
  template <ActivationKind kKind>
  EP_DEVICE void differentiate() const {
    constexpr bool kGated = kKind != ActivationKind::kRelu2;
    constexpr int kAhead = kForm == Form::kFp8 ? 2 : 3;  // as the registers allow
    constexpr int kRowStep = kEpilogueThreads / kPieces;
    if (tile_.first_column >= params_.columns) return;
    const int piece = thread_ % kPieces;
    const bool has_column = tile_.first_column + 8 * piece < params_.columns;
    const int column = tile_.first_column + (has_column ? 8 * piece : 0);
    const int wide_column = problem_.activation.interleaved ? 2 * column : column;
    const char* const kept = at(problem_.preactivation, wide_column);
    char* const out = at(problem_.out, wide_column);
    char* const activated = at(problem_.activated, column);
    const Operand& dots = problem_.dots;
    float* const own_dots =
        reinterpret_cast<float*>(dots.data + tile_.first_column / kTileColumns * dots.row_stride) +
        tile_.first_row;
    const int apart = bytes_apart(problem_.outputs);
    const auto row_of = [&](int first, int i) { return first + thread_ / kPieces + i * kRowStep; };
    Row coming[kAhead];
    const auto fetch = [&](int first) {
      EP_UNROLL
      for (int i = 0; i < kAhead; ++i) {
        const int row = smaller(row_of(first, i), tile_.rows - 1);
        const char* const from = kept + row * problem_.preactivation.row_stride;
        const float* const weights = problem_.row_weights;
        coming[i] = {
            {platform::load_vector(from), kGated ? platform::load_vector(from + apart) : Vector{}},
            weights != nullptr ? weights[tile_.first_row + row] : 1.0f};
      }
    };
    fetch(0);
    EP_NO_UNROLL
    for (int first = 0; first < tile_.rows; first += kAhead * kRowStep) {
      Row inputs[kAhead];
      EP_UNROLL
      for (int i = 0; i < kAhead; ++i)
        inputs[i] = {deinterleaved(coming[i].pieces), coming[i].weight};
      fetch(first + kAhead * kRowStep);
      EP_UNROLL
      for (int i = 0; i < kAhead; ++i) {
        const int row = smaller(row_of(first, i), tile_.rows - 1);
        const bool is_real = has_column && row == row_of(first, i);
        const Gradients result = gradients<kKind>(inputs[i], sums(row, piece));
        if (is_real)
          store<kGated>(out + row * problem_.out.row_stride, apart, interleaved(result.pieces));
        if (is_real && problem_.activated.data != nullptr)
          platform::store_vector(activated + row * problem_.activated.row_stride, result.activated);
        float dot = has_column ? result.dot : 0;
        EP_UNROLL
        for (int distance = 1; distance < kPieces; distance *= 2) dot += Team{}.swap(dot, distance);
        if (is_real && piece == 0 && dots.data != nullptr) own_dots[row] = dot;
      }
    }
  }

  template <ActivationKind kKind>
  EP_DEVICE Gradients gradients(const Row& row, const Vector& of_result) const {
    Gradients result{};
    EP_UNROLL
    for (int word = 0; word < 4; ++word) {
      float gate[2], up[2], grad[2], value[2];
      platform::unpack(T{}, row.pieces.first.words[word], gate);
      platform::unpack(T{}, row.pieces.second.words[word], up);
      platform::unpack(T{}, of_result.words[word], grad);
      EP_UNROLL
      for (int i = 0; i < 2; ++i) {
        const Point from_gate = of_gate<kKind>(problem_.activation, gate[i]);
        const Point from_up = of_up<kKind>(problem_.activation, up[i]);
        const float activated = from_gate.value * from_up.value, weighted = grad[i] * row.weight;
        result.dot = fmaf(grad[i], activated, result.dot);
        value[i] = activated * row.weight;
        gate[i] = weighted * from_up.value * from_gate.slope;
        up[i] = weighted * from_gate.value * from_up.slope;
      }
      result.pieces.first.words[word] = platform::pack(T{}, gate);
      result.pieces.second.words[word] = platform::pack(T{}, up);
      result.activated.words[word] = platform::pack(T{}, value);
    }
    return result;
  }

  EP_DEVICE VectorPair deinterleaved(const VectorPair& pieces) const {
    if (!problem_.activation.interleaved) return pieces;
    VectorPair result;
    EP_UNROLL
    for (int word = 0; word < 4; ++word) {
      const uint32_t* const pairs = (word < 2 ? pieces.first : pieces.second).words + word % 2 * 2;
      result.first.words[word] = platform::pick_bytes(pairs[0], pairs[1], 0x5410);
      result.second.words[word] = platform::pick_bytes(pairs[0], pairs[1], 0x7632);
    }
    return result;
  }

  EP_DEVICE VectorPair interleaved(const VectorPair& halves) const {
    if (!problem_.activation.interleaved) return halves;
    VectorPair result;
    EP_UNROLL
    for (int word = 0; word < 4; ++word) {
      uint32_t* const pairs = (word < 2 ? result.first : result.second).words + word % 2 * 2;
      pairs[0] = platform::pick_bytes(halves.first.words[word], halves.second.words[word], 0x5410);
      pairs[1] = platform::pick_bytes(halves.first.words[word], halves.second.words[word], 0x7632);
    }
    return result;
  }

  template <bool kGated>
  EP_DEVICE static void store(char* to, int apart, const VectorPair& pieces) {
    platform::store_vector(to, pieces.first);
    if (kGated) platform::store_vector(to + apart, pieces.second);
  }

  // The two pieces of a preactivation.
  EP_DEVICE int bytes_apart(int gates) const {
    return problem_.activation.interleaved ? sizeof(Vector) : gates * sizeof(T);
  }

  EP_DEVICE char* at(const Operand& operand, int column) const {
    return operand.data + tile_.first_row * operand.row_stride + column * sizeof(T);
  }

  EP_DEVICE uint32_t address_of(int row, int piece) const {
    return sums_ + row * kSumsRowBytes + platform::swizzled(row, piece);
  }
  EP_DEVICE Vector sums(int row, int piece) const {
    return platform::load_shared_vector(address_of(row, piece));
  }

  const Params& params_;
  const Problem& problem_;
  SharedStorage& shared_;
  const uint32_t sums_;
  const int thread_;
  Tile tile_;
  uint32_t turn_ = 0;  // tiles so far
};

}  // namespace ep::wgmma
