// Hands out rows to blocks in rounds. A block first looks up all of a round's rows at once, a
// thread to each slot, and only then moves them, so no warp waits for a table while memory is busy.
// Which warp moves a range has no effect on any result.
//
// A job is one token or arrival. Its `Work` has:
//   find(index)                 something with the job's `head`, and whatever `term` needs
//   Term term(found, k)         an entry for slot k, if its row is not null
//   bool settle(found, Job&)    one thread, with the entries in place; false if nothing is to move
//   void move(Job&, Range)      one warp
//   int pass_bytes()            how much of a job a warp has in flight at once
//   kInHalves                   whether rows are always cut in the same two ranges
#pragma once

#include "kernels/warp.h"

namespace ep {

struct Term {
  const char* row = nullptr;
  float weight = 1.0f;
  int32_t number = 0;  // whatever the work needs
};

struct JobSummary {
  int32_t index;
  int16_t terms;
  bool weighted;  // whether any weight is not 1
};

// Entry 0 is the head, and the terms follow.
struct Job {
  char** rows;
  float* weights;
  int32_t* numbers;
  float* spare;  // K floats, private to the warp
  JobSummary& summary;
};

class Rounds {
 public:
  // Whole block. Made early, since it syncs.
  EP_DEVICE Rounds(const Team& team, const Context& context)
      : team_(team), context_(context), board_(*reinterpret_cast<Board*>(team.block_memory())) {
    clear();
  }

  // `taken` must be zero. A round has `size` jobs.
  template <class Work>
  EP_DEVICE void run(uint32_t& taken, int count, int size, const Work& work) const {
    const int blocks = team_.blocks();
    const bool once = count <= size * blocks;
    // A round takes every nth job of a stretch, so that the blocks go through the jobs together.
    int64_t first = team_.block();
    while (first < count) {
      if (!once && team_.thread_in_block() == team_.block_threads() - 1) {
        const int round = blocks + platform::atomic_increment(taken);
        board_.next_first = int64_t{round / blocks} * size * blocks + round % blocks;
      }
      look_up(work, int(first), int(smaller<int64_t>(count, first + size * blocks)), blocks);
      team_.sync_block();
      move(work);
      if (once) return;
      first = board_.next_first;
      team_.sync_block();
      clear();
    }
  }

  // One round of neighbouring jobs, on this block.
  template <class Work>
  EP_DEVICE void run_alone(int first, int count, const Work& work) const {
    if (count == 0) return;
    look_up(work, first, first + count, 1);
    team_.sync_block();
    move(work);
    team_.sync_block();
    clear();
  }

 private:
  struct Board {
    char* rows[kRoundEntries];
    float weights[kRoundEntries];
    int32_t numbers[kRoundEntries];
    float spare[platform::kBlockWarps][kMaxTopK];
    JobSummary summaries[kRoundJobs];
    int32_t busy[kRoundJobs];
    uint32_t busy_jobs;
    uint32_t taken;
    int64_t next_first;
  };
  static_assert(sizeof(Board) <= kBlockBytes);

  EP_DEVICE void clear() const {
    if (team_.thread_in_block() == 0) board_.busy_jobs = board_.taken = 0;
    team_.sync_block();
  }

  EP_DEVICE Job job_at(int place) const {
    const int first = place * (context_.top_k + 1);
    return {board_.rows + first, board_.weights + first, board_.numbers + first,
            board_.spare[team_.warp_in_block()], board_.summaries[place]};
  }

  EP_DEVICE static void put(Job& job, int entry, const Term& term) {
    job.rows[entry] = const_cast<char*>(term.row);
    job.weights[entry] = term.weight;
    job.numbers[entry] = term.number;
  }

  // A group of neighbouring lanes takes each job.
  template <class Work>
  EP_DEVICE void look_up(const Work& work, int first, int end, int stride) const {
    const int group_bits = platform::highest_lane(2 * smaller(context_.top_k, kLanes) - 1);
    const int group = 1 << group_bits;
    const int in_group = team_.lane() & (group - 1);
    const LaneMask own_lanes = ~LaneMask{0} >> (sizeof(LaneMask) * 8 - group)
                                                   << (team_.lane() - in_group);
    EP_NO_UNROLL
    for (int place = team_.thread_in_block() >> group_bits;;
         place += team_.block_threads() >> group_bits) {
      const int64_t index = int64_t{place} * stride + first;
      const bool real = index < end;
      if (!any_lane(team_, real)) return;
      const auto found = work.find(real ? int(index) : first);
      Job job = job_at(real ? place : 0);
      int terms = 0;
      bool weighted = false;
      each(in_group, round_up_to_group(group), group, [&](int k) {
        const Term term = real && k < context_.top_k ? work.term(found, k) : Term{};
        const LaneMask lanes = team_.ballot(term.row != nullptr) & own_lanes;
        if (term.row != nullptr) put(job, 1 + terms + count_before(team_, lanes), term);
        terms += platform::count_lanes(lanes);
        weighted |= (team_.ballot(term.weight != 1.0f) & own_lanes) != 0;
      });
      team_.sync_warp();
      if (!real || in_group != 0) continue;
      put(job, 0, found.head);
      job.summary = {int(index), int16_t(terms), weighted};
      if (work.settle(found, job))
        board_.busy[platform::atomic_increment(board_.busy_jobs)] = place;
    }
  }

  EP_DEVICE int round_up_to_group(int group) const { return (context_.top_k + group - 1) & -group; }

  // Rows are cut until every warp has a piece, and on to one pass a piece if that makes not too
  // many.
  EP_DEVICE int count_halvings(int jobs, int pass_bytes) const {
    constexpr int kMostPerWarp = 8;
    const int unit = platform::range_unit(context_.row_bytes);
    int halvings = 0;
    EP_NO_UNROLL
    for (;; ++halvings) {
      const int bytes = platform::range_bytes(context_.row_bytes, halvings);
      const int most = team_.block_warps() * (bytes > pass_bytes ? kMostPerWarp : 1);
      if (bytes <= unit || jobs << (halvings + 1) > most) return halvings;
    }
  }

  template <class Work>
  EP_DEVICE void move(const Work& work) const {
    const int jobs = board_.busy_jobs;
    if (jobs == 0) return;
    const int halvings = Work::kInHalves ? 1 : count_halvings(jobs, work.pass_bytes());
    const int bytes = platform::range_bytes(context_.row_bytes, halvings);
    for (int item = team_.warp_in_block(); item < jobs << halvings;) {
      const int begin = (item & ((1 << halvings) - 1)) * bytes;
      Job job = job_at(board_.busy[item >> halvings]);
      if (begin < context_.row_bytes)
        work.move(job, {begin, smaller(begin + bytes, context_.row_bytes)});
      if (jobs << halvings <= team_.block_warps()) return;
      const int next = team_.lane() == 0 ? int(platform::atomic_increment(board_.taken)) : 0;
      item = team_.block_warps() + team_.shuffle(next, 0);
    }
  }

  const Team& team_;
  const Context& context_;
  Board& board_;
};

}  // namespace ep
