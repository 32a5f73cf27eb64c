// The logits of a small batch, on NVIDIA's tensor cores. cuBLAS takes several times as long for so
// little work, on the host and on the device.
#pragma once

#include "fused/scores.h"

namespace ep::router {

// A block makes a tile. Its warps share out the terms, and their sums are added in order.
template <class T>
struct Logits {
  using Params = LogitsArgs;
  static constexpr int kWarps = kBlockWarps;
  static constexpr int kBlocksPerSm = 1;
  static constexpr int kGroups = kLogitsTile / 8;  // of rows, on either side

  EP_DEVICE static void run(const Team& team, const Params& args) {
    platform::admit_next_kernel();
    const int tiles_across = ceil_div(args.experts, kLogitsTile);
    const int token = team.block() / tiles_across * kLogitsTile;
    const int expert = team.block() % tiles_across * kLogitsTile;
    auto* const parts = reinterpret_cast<float (*)[kLogitsTile][kLogitsTile]>(team.block_memory());
#if __CUDA_ARCH__ >= 800
    multiply(team, args, token, expert, parts[team.warp_in_block()]);
#endif
    team.sync_block();
    const int column = team.lane();
    for (int row = team.warp_in_block(); row < kLogitsTile; row += kWarps) {
      float sum = 0;
      for (int warp = 0; warp < kWarps; ++warp) sum += parts[warp][row][column];
      if (token + row < args.tokens && expert + column < args.experts) {
        args.logits[(token + row) * args.experts + expert + column] = sum;
      }
    }
  }

  // Any order of the terms gives the same product if both sides have it, so a lane takes eight
  // neighbouring ones, for two instructions.
  EP_DEVICE static void multiply(const Team& team, const Params& args, int token, int expert,
                                 float (&part)[kLogitsTile][kLogitsTile]) {
    const int own_row = team.lane() / 4, piece = team.lane() % 4;
    const auto load = [&](const char* matrix, int row, int rows, int at) {
      return platform::load_input_vector(
          matrix + int64_t{smaller(row + own_row, rows - 1)} * args.row_bytes + at);
    };
    float sums[kGroups / 2][kGroups][4] = {};
#pragma unroll 4
    for (int at = (4 * team.warp_in_block() + piece) * 16; at < args.row_bytes;
         at += kWarps * kLogitsStepBytes) {
      platform::Vector x[kGroups], weights[kGroups];
      for (int i = 0; i < kGroups; ++i) {
        x[i] = load(args.x, token + 8 * i, args.tokens, at);
        weights[i] = load(args.weight, expert + 8 * i, args.experts, at);
      }
      for (int word = 0; word < 4; word += 2) {
        for (int i = 0; i < kGroups / 2; ++i) {
          const uint32_t *upper = x[2 * i].words + word, *lower = x[2 * i + 1].words + word;
          for (int j = 0; j < kGroups; ++j) {
            platform::multiply_16x8x16(T{}, sums[i][j], {upper[0], lower[0], upper[1], lower[1]},
                                       {weights[j].words[word], weights[j].words[word + 1]});
          }
        }
      }
    }
    for (int i = 0; i < kGroups / 2; ++i) {
      for (int j = 0; j < kGroups; ++j) {
        for (int k = 0; k < 4; ++k) {
          part[16 * i + k / 2 * 8 + own_row][8 * j + 2 * piece + k % 2] = sums[i][j][k];
        }
      }
    }
  }
};

}  // namespace ep::router
