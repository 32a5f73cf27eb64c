#include "fiber.h"

#include <sys/mman.h>

#include <new>

// Saves the six registers that a call must keep, and takes those of another stack.
extern "C" void emulation_switch_stacks(void** saved, void* next);
asm(R"(
  .pushsection .text
  .globl emulation_switch_stacks
  .hidden emulation_switch_stacks
  .type emulation_switch_stacks, @function
emulation_switch_stacks:
  .irp name, rbp, rbx, r12, r13, r14, r15
  push %\name
  .endr
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  .irp name, r15, r14, r13, r12, rbx, rbp
  pop %\name
  .endr
  ret
  .popsection
)");

namespace emulation {
namespace {

constexpr size_t kStackBytes = 128 << 10;
constexpr size_t kGuardBytes = 4096;
constexpr int kSavedRegisters = 6;

}  // namespace

Fiber::Fiber(int number) {
  void* const memory = mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE,
                            MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED || mprotect(memory, kGuardBytes, PROT_NONE) != 0) throw std::bad_alloc();
  memory_ = static_cast<char*>(memory);
  top_ = reinterpret_cast<void**>(memory_ + kStackBytes - number % 64 * 64);
}

Fiber::~Fiber() { munmap(memory_, kStackBytes); }

void Fiber::restart(void (*body)()) {
  top_[-1] = nullptr;  // where `body` would return to
  top_[-2] = reinterpret_cast<void*>(body);
  own_ = top_ - 2 - kSavedRegisters;
}

void Fiber::resume() { emulation_switch_stacks(&resumer_, own_); }
void Fiber::pause() { emulation_switch_stacks(&own_, resumer_); }

}  // namespace emulation
