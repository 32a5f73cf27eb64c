// An exchange and a sequence of calls on it, drawn from one seed.
#pragma once

#include "runtime/endpoint.h"
#include "workload.h"

namespace ep::test {

class Dice {
 public:
  explicit Dice(uint32_t seed) : engine_(seed) {}

  int between(int least, int most) { return least + int(engine_() % (most - least + 1)); }
  bool one_in(int count) { return between(1, count) == 1; }
  template <class T>
  T pick(std::initializer_list<T> values) {
    return values.begin()[between(0, int(values.size()) - 1)];
  }

 private:
  std::mt19937 engine_;
};

enum class Kind { kDispatch, kRedispatch, kWeightedRedispatch, kCombine };

enum class Fault {
  kNone,
  kArgument,  // the culprit takes part with nothing but a status
  kNoRoute,   // and does not know which route was meant, or whether it is static
  kExpert,    // one of its ids is out of range
  kCapacity,  // it has too small a capacity, or no memory for its result
  kOwed,      // an earlier static call's refusal has not been taken
  // These end the exchange.
  kLeaves,
  kLate,       // it comes only when the others have given up
  kOtherCall,  // it makes a combine in place of a dispatch
};

struct Trip {
  Workload work;
  Layout layout;
  int align;
  bool is_static;
  Fault fault = Fault::kNone;  // of its dispatch
};

struct Step {
  Kind kind = Kind::kDispatch;
  int trip = 0;
  int seed = 0;  // of the rows
  bool weighted = false;
  bool bias = false;
  bool sums_rows = true;
  bool returns_values = false;
  Scales scales;  // without its pointers
  Fault fault = Fault::kNone;
  int culprit = 0;
  bool takes_refusals = true;  // or else the hosts run on without looking
};

enum class Setting { kOneNode, kListedShape, kSeveralNodes };

struct Script {
  Script(Setting, int seed, Fault ending);
  // A planned round trip and a static one.
  Script(Setting, const Shape&);

  // The tokens of each rank that a short scratch holds, or 0 if it holds any call.
  int chunk() const { return seed % 2 == 1 ? shape.most_tokens / 16 + 1 : 0; }

  int seed;
  Shape shape;
  DType dtype;
  EndpointConfig config;  // of rank 0
  std::vector<Trip> trips;
  std::vector<Step> steps;
};

// What a rank's result holds, row by row.
struct Rows {
  static constexpr Origin kPadding{-1, -1, -1};

  Rows(const Shape&, const Trip&, int rank, int least_expert_rows = 0);

  int size() const { return int(origins.size()); }

  std::vector<Origin> origins;
  std::vector<int32_t> counts;
  std::vector<int32_t> offsets;
  int expert_rows = 0;  // in padded layout
  int arrivals = 0;
};

}  // namespace ep::test
