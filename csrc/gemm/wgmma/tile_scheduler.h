// Numbers the tiles, and hands them to clusters as these become free. With fixed shares, a block
// that starts late because another kernel holds its SM would double the time.
// Which block makes a tile does not affect its bits.
#pragma once

#include "gemm/wgmma/movers.h"

namespace ep::wgmma {

struct WorkTile {
  Tile tile;
  int32_t start;  // the expert's first row
  int32_t count;
};

// One warp, in which each lane looks at an expert.
template <Form kForm>
class TileScheduler {
 public:
  EP_DEVICE TileScheduler(const Params& params, SharedStorage& shared, int lane, bool may_pause)
      : params_(params),
        shared_(shared),
        lane_(lane),
        place_(platform::place_in_cluster()),
        may_pause_(may_pause) {
    draw();
    look_at(0, 0);
    post();
    find_expert();
    find_tile();
  }

  // Shows the compiler that all lanes agree, so that bulk copies take fewer instructions.
  EP_DEVICE WorkTile next() const {
    using platform::warp_max;
    const Tile& tile = next_.tile;
    return {{warp_max(tile.expert), warp_max(tile.first_row), warp_max(tile.rows),
             warp_max(tile.first_column), warp_max(tile.steps)},
            warp_max(next_.start),
            warp_max(next_.count)};
  }

  // Finding the next tile at one go would drain the pipeline, so it is spread over the last steps
  // of this one. Drawn sooner, a tile could wait here while other blocks are idle.
  EP_DEVICE void prepare_next(int step, int steps) {
    if (step < steps - 6) return;
    if (step == larger(steps - 6, 0)) draw();
    if (step == larger(steps - 4, 0)) post();
    if (step == larger(steps - 3, 0)) find_expert();
    if (step == larger(steps - 2, 0)) find_tile();
  }

 private:
  static constexpr bool kSumsOverRows = sums_over_rows(kForm);
  static constexpr int kNoTile = -1;
  static constexpr int kPause = -1;  // in place of a number

  // A sender pauses only between tiles, so no rows that it waits for are its own to make.
  EP_DEVICE void draw() {
    if (place_ != 0) return;
    if (may_pause_ && has_rows_to_send(params_)) {
      drawn_ = kPause;
    } else if (lane_ == 0) {
      drawn_ = platform::draw_number(*params_.counter);
    }
  }

  EP_DEVICE void post() {
    ++turn_;
    if (lane_ == 0 && place_ == 0 && params_.traits.cluster > 1) {
      platform::post_to_block(slot(), 1, uint64_t{turn_} << 32 | uint32_t(drawn_));
    }
  }

  EP_DEVICE int receive() const {
    if (place_ == 0) return platform::warp_shuffle(drawn_, 0);
    for (;;) {
      const uint64_t posted = platform::read_posted(slot());
      if (posted >> 32 == turn_) return int(posted);
    }
  }

  EP_DEVICE uint64_t& slot() const { return shared_.drawn[turn_ % (sizeof(shared_.drawn) / 8)]; }

  // Numbers only rise, so the search goes on where the last one ended.
  EP_DEVICE void find_expert() {
    const int number = receive();
    if (number == kPause) {
      shared_.has_paused = true;
      within_expert_ = kNoTile;
      return;
    }
    for (int end; number >= (end = platform::warp_shuffle(end_, 31));) {
      if (first_expert_ + 32 >= params_.problem.experts) {
        // Each cluster draws one number too many, so this is the launch's last use of the counter.
        if (number == end + int(gridDim.x) / params_.traits.cluster - 1 && place_ == 0) {
          *params_.counter = 0;
        }
        within_expert_ = kNoTile;
        return;
      }
      look_at(first_expert_ + 32, end);
    }
    const int owner = platform::count_lanes(platform::warp_ballot(end_ <= number));
    next_.tile.expert = first_expert_ + owner;
    next_.start = platform::warp_shuffle(start_, owner);
    next_.count = platform::warp_shuffle(count_, owner);
    within_expert_ = number - platform::warp_shuffle(end_ - tiles_, owner);
  }

  // An expert's rows are shared evenly: a low tile would wait for its weights.
  EP_DEVICE void find_tile() {
    constexpr uint32_t kUnit = kRowUnit<kForm>;
    Tile& tile = next_.tile;
    tile.rows = 0;
    if (within_expert_ == kNoTile) return;
    const uint32_t height = height_of(next_.count);
    const uint32_t row_tiles = row_tiles_of(next_.count);
    const uint32_t band = params_.band_tiles.divide(within_expert_);
    const uint32_t within_band = within_expert_ - band * params_.band_tiles.value;
    const uint32_t band_height = smaller<uint32_t>(row_tiles - band * params_.band, params_.band);
    const uint32_t row_tile = band * params_.band + within_band % band_height;
    tile.first_column =
        (within_band / band_height * params_.traits.cluster + place_) * params_.tile_step;

    const uint32_t each = ceil_div(height, kUnit) / row_tiles;
    const uint32_t taller = ceil_div(height, kUnit) % row_tiles;
    const uint32_t first = (row_tile * each + smaller(row_tile, taller)) * kUnit;
    tile.first_row = kSumsOverRows ? first : next_.start + first;
    tile.rows = smaller((each + (row_tile < taller)) * kUnit, height - first);
    // An empty expert's gradient is one step over zeros.
    const int terms = kSumsOverRows ? larger(next_.count, 1) : params_.problem.inputs;
    tile.steps = ceil_div<uint32_t>(terms, step_terms(kForm));
  }

  EP_DEVICE void look_at(int first_expert, int tiles_before) {
    const Problem& problem = params_.problem;
    const int expert = first_expert + lane_;
    first_expert_ = first_expert;
    start_ = count_ = tiles_ = 0;
    if (expert < problem.experts) {
      start_ = problem.offsets[expert];
      count_ = problem.offsets[expert + 1] - start_;
      tiles_ = row_tiles_of(count_) * params_.column_tiles;
    }
    end_ = tiles_before + platform::warp_running_sum(tiles_, lane_);
  }

  EP_DEVICE int height_of(int count) const {
    return kSumsOverRows ? params_.problem.inputs : count;
  }
  EP_DEVICE int row_tiles_of(int count) const {
    return params_.tile_rows.divide(height_of(count) + params_.tile_rows.value - 1);
  }

  const Params& params_;
  SharedStorage& shared_;
  const int lane_;
  const int place_;
  const bool may_pause_;
  int drawn_ = 0;
  uint32_t turn_ = 0;
  int within_expert_ = kNoTile;
  WorkTile next_{};
  int first_expert_;
  // Of the lane's expert.
  int start_;
  int count_;
  int tiles_;
  int end_;  // the number after its last tile
};

}  // namespace ep::wgmma
