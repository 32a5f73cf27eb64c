// Dispatch and combine between nodes, without Python. The cases whose names end in "over_network"
// run on each provider.
#include <atomic>

#include "cluster.h"
#include "harness.h"
#include "unruly_network.h"

namespace ep::test {
namespace {

// Few and small staging buffers make every call take many rounds.
constexpr Options kCramped{.staging_buffers = 2, .staging_buffer_bytes = 2048};

void check_calls(const Shape& shape, const Options& options, const ProxyMaker& proxies, int calls) {
  Cluster cluster(shape, options, proxies);
  int seed = 0;
  for (const Layout layout : {Layout::kExpert, Layout::kRank}) {
    if (layout == Layout::kRank && options.exact) continue;
    std::vector<Workload> workloads;
    for (int call = 0; call < calls; ++call) workloads.emplace_back(shape, ++seed);
    cluster.check(workloads, layout);
  }
}

void check_out_of_order(const Shape& shape, const Options& options, int calls) {
  UnrulyNetwork network({});
  check_calls(shape, options, network.proxies(), calls);
  EP_CHECK(network.overtaken() > 0);
}

const Shape kTwentyByEight{even_nodes(20, 8), 384, 8, 96, 16};
const Shape kUneven{kUnevenNodes, 21, 5, 70, 60};

EP_TEST(twenty_nodes_of_eight_out_of_order) { check_out_of_order(kTwentyByEight, kCramped, 2); }

EP_TEST(twenty_nodes_of_eight_over_network) {
  check_calls(kTwentyByEight, {.staging_buffers = 4, .staging_buffer_bytes = 8192}, over_network(),
              1);
}

EP_TEST(uneven_nodes_out_of_order) {
  check_out_of_order(kUneven, kCramped, 5);
  check_out_of_order(kUneven, {.blocks = 3, .staging_buffers = 8, .staging_buffer_bytes = 1024}, 5);
  check_out_of_order(kUneven, {.staging_buffers = 1, .staging_buffer_bytes = 1}, 2);
}

EP_TEST(exact_sums_out_of_order) {
  check_out_of_order(
      kUneven, {.exact = true, .blocks = 2, .staging_buffers = 4, .staging_buffer_bytes = 4096}, 5);
}

// With buffers of 8 KiB, some ranks' tokens go inline and others' do not.
EP_TEST(static_calls_out_of_order) {
  for (const int staging_buffers : {1, 2, 16}) {
    check_out_of_order(kUneven,
                       {.is_static = true,
                        .blocks = staging_buffers == 2 ? 4 : 2,
                        .staging_buffers = staging_buffers,
                        .staging_buffer_bytes = 8192},
                       5);
  }
  check_out_of_order(kUneven, {.exact = true, .is_static = true}, 5);
  // With little patience, only some ranks send sums with their headers.
  for (const double seconds : {5.0, 3e-4}) {
    check_out_of_order(
        {even_nodes(3, 2), 12, 4, 33, 20},
        {.is_static = true, .blocks = 2, .staging_buffers = 4, .patience_seconds = seconds}, 10);
  }
}

// In one round trip, on each link, leaving out those that only return a staging buffer.
int count_writes(int tokens, Options options, int nodes = 2) {
  const Shape shape{even_nodes(nodes, 8 / nodes), 64, 8, 3584, tokens};
  std::atomic<int> writes = 0;
  const auto count = [&](int, const Write&, std::span<char> bytes) { writes += !bytes.empty(); };
  UnrulyNetwork network({.largest_write = INT32_MAX, .tamper = count});
  Cluster(shape, options, network.proxies()).check({Workload(shape, 1, true)}, Layout::kExpert);
  const int links = shape.ranks() * (nodes - 1);
  EP_CHECK(writes % links == 0);
  return writes / links;
}

EP_TEST(small_static_calls_send_their_tokens_with_their_headers) {
  EP_CHECK(count_writes(4, {}) == 6);
  EP_CHECK(count_writes(4, {.is_static = true}) == 2);
  EP_CHECK(count_writes(72, {.is_static = true}) == 2);
  EP_CHECK(count_writes(18, {.is_static = true, .blocks = 4}, 4) == 2);
  // These wait for the answer to a request.
  EP_CHECK(count_writes(4, {.is_static = true, .patience_seconds = 0}) == 3);
  EP_CHECK(count_writes(2, {.exact = true, .is_static = true}) == 3);
  EP_CHECK(count_writes(80, {.is_static = true}) == 2 + 3 * 16);  // in rounds of 5
  // Only the dispatch is small enough, and the combine has a round for each token.
  EP_CHECK(count_writes(3, {.exact = true, .is_static = true}) == 1 + 1 + 2 * 3);
}

// Those with a kernel of their own, and two without. Some ranks have no expert.
EP_TEST(every_node_count_out_of_order) {
  for (const int nodes : {2, 3, 4, 5, 8, 16, 18, 20, 33}) {
    check_out_of_order({even_nodes(nodes, 2), 2 * nodes - 1, 4, 33, 20}, kCramped, 2);
  }
}

EP_TEST(two_nodes_of_two_over_network) {
  const Shape shape{even_nodes(2, 2), 16, 4, 1024, 200};
  check_calls(shape, {}, over_network(), 2);
  check_calls(shape, {.is_static = true}, over_network(), 2);
  check_calls(shape, {.exact = true, .blocks = 2}, over_network(), 2);
}

EP_TEST(two_nics_a_rank_over_network) {
  check_calls({even_nodes(2, 2), 16, 4, 4096, 400}, {.staging_buffers = 2}, over_network(2), 2);
}

EP_TEST(uneven_nodes_over_network) { check_calls(kUneven, kCramped, over_network(), 2); }

}  // namespace
}  // namespace ep::test
