#include "platform/runtime.h"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <stdexcept>

#include "platform/host/rows.h"

namespace ep::platform {
namespace {

struct InstructionSet {
  std::string name;
  const RowSums& (*sums)();
};

// The widest first.
std::vector<InstructionSet> supported_instruction_sets() {
#ifdef __x86_64__
  std::vector<InstructionSet> sets;
  if (__builtin_cpu_supports("avx512f")) sets.push_back({"avx512", row_sums_of_width<64>});
  if (__builtin_cpu_supports("avx2")) sets.push_back({"avx2", row_sums_of_width<32>});
  sets.push_back({"sse2", row_sums_of_width<16>});
  return sets;
#else
  return {{"neon", row_sums_of_width<16>}};
#endif
}

InstructionSet choose_instruction_set() {
  const auto sets = supported_instruction_sets();
  const char* const wanted = std::getenv("EP_CPU_ISA");
  if (wanted == nullptr || *wanted == '\0') return sets.front();
  std::string names;
  for (const InstructionSet& set : sets) {
    if (set.name == wanted) return set;
    names += (names.empty() ? "" : ", ") + set.name;
  }
  throw std::runtime_error("EP_CPU_ISA is '" + std::string(wanted) + "'; this processor has " +
                           names);
}

}  // namespace

const RowSums& row_sums() {
  static const RowSums& sums = choose_instruction_set().sums();
  return sums;
}

std::string architectures() { return choose_instruction_set().name; }
bool overlaps_processes(int) { return true; }
double ticks_per_second(int) { return 1e9; }

std::shared_ptr<CodeObject> load_code_object(int, std::string_view) {
  throw std::runtime_error("a code object needs a GPU");
}

std::optional<std::string> rdma_obstacle(int) { return "the CPU has no device memory"; }

std::shared_ptr<DeviceBuffers> create_device_buffers(int device, size_t) {
  throw std::runtime_error(*rdma_obstacle(device));
}

std::shared_ptr<void> allocate_on_device(int, size_t bytes) {
  void* const memory = std::calloc(std::max<size_t>(bytes, 1), 1);
  if (memory == nullptr) throw std::bad_alloc();
  return {memory, std::free};
}

std::shared_ptr<void> allocate_shared_with_host(int device, size_t bytes) {
  return allocate_on_device(device, bytes);
}

void copy_now(int, void* to, const void* from, size_t bytes) {
  if (bytes == sizeof(uint64_t) && (uintptr_t(to) | uintptr_t(from)) % bytes == 0) {
    auto* const word = static_cast<uint64_t*>(const_cast<void*>(from));
    std::atomic_ref(*static_cast<uint64_t*>(to)).store(std::atomic_ref(*word).load());
  } else {
    std::memcpy(to, from, bytes);
  }
}

}  // namespace ep::platform
