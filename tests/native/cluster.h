// An exchange on the host platform, with threads for its ranks. Each can reach only its own node's
// memory.
#pragma once

#include "networks.h"
#include "runtime/backend.h"
#include "workload.h"

namespace ep::test {

struct Options {
  bool exact = false;
  bool is_static = false;
  int blocks = 1;
  int staging_buffers = 0;
  int64_t staging_buffer_bytes = 0;
  double timeout_seconds = 120;
  double patience_seconds = 5;
};

struct Outcome {
  Status status = Status::kOk;
  std::vector<int> blamed;
  bool is_right = true;  // as far as it got
};

class Cluster {
 public:
  Cluster(const Shape&, const Options&, const ProxyMaker&);
  ~Cluster();

  // Dispatch, experts and combine for each workload, with no barrier in between. Any write outside
  // a rank's buffers fails the test. A rank that fails tells the others, as a program would.
  std::vector<Outcome> run(const std::vector<Workload>&, Layout);
  // Fails the test unless every row is right, and as many crossed the network as had to.
  void check(const std::vector<Workload>&, Layout);

 private:
  class Rank;

  const Options options_;
  std::vector<std::unique_ptr<Rank>> ranks_;
  std::vector<std::unique_ptr<Proxy>> proxies_;
};

}  // namespace ep::test
