// A function with a stack of its own, which runs until it pauses. x86-64 only: ucontext would make
// a system call at each of the millions of switches.
#pragma once

#include <cstddef>

namespace emulation {

class Fiber {
 public:
  // `number` staggers the stacks, whose tops would otherwise share a few lines of the cache.
  explicit Fiber(int number);
  Fiber(const Fiber&) = delete;
  Fiber& operator=(const Fiber&) = delete;
  ~Fiber();

  // Drops whatever was running. `body` must not return.
  void restart(void (*body)());
  void resume();
  // From within: goes back to whoever resumed it.
  void pause();

 private:
  char* memory_;
  void** top_;
  void* own_ = nullptr;
  void* resumer_ = nullptr;
};

}  // namespace emulation
