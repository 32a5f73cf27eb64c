// Stands in for GEMMs that move rows. Threads are the warps, and only ready counters order them.
#pragma once

#include <functional>
#include <thread>

#include "kernels/row_mover.h"

namespace ep::test {

// `out` has no state if nothing is to be sent.
template <class T>
void run_gemm(RowTransfer in, RowTransfer out, const std::function<void(int)>& multiply) {
  constexpr int kThreadsEach = 2, kTileRows = 21;
  in.signals_per_row = out.signals_per_row = 1;
  std::atomic<int> drawn = 0;
  const auto move = [](const Team& team, const RowTransfer& transfer) {
    if (transfer.state != nullptr) RowTransferKernel<T>::run(team, transfer);
  };
  const auto make_tiles = [&](const Team& team) {
    ReadyCounters arrived(team, in);
    for (int first;
         (first = drawn.fetch_add(kTileRows, std::memory_order_relaxed)) < arrived.rows();) {
      const int end = smaller(first + kTileRows, arrived.rows());
      arrived.await(end);
      for (int row = first; row < end; ++row) multiply(row);
      if (out.state != nullptr) ReadyCounters(team, out).signal(first, end);
    }
  };
  std::vector<std::jthread> threads;
  for (int number = 0; number < 3 * kThreadsEach; ++number) {
    threads.emplace_back([&, number] {
      std::barrier<> barrier(1);
      std::vector<char> memory(kBlockBytes);
      const Team team(0, 1, barrier, memory.data(), nullptr);
      number % 3 == 1 ? make_tiles(team) : move(team, number % 3 == 0 ? out : in);
    });
  }
}

}  // namespace ep::test
