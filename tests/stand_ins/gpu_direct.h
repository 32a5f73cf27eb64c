// The memory of a made-up GPU, which gpu.cpp allocates and hmem.cpp's NIC reads and writes.
//
// Kernels use `data`. Everything else on the host is given another address, at which any access
// faults. What the NIC writes stays out of the kernels' sight until a flush.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <set>
#include <string_view>
#include <vector>

#include "transport/device_buffers.h"

namespace stand_in {

inline constexpr uint64_t kDmabufOffset = 4096;

// $STAND_IN_FAULT names what is wrong with this process's GPU or NIC.
inline bool has_fault(std::string_view name) {
  const char* const fault = std::getenv("STAND_IN_FAULT");
  return fault != nullptr && name == fault;
}

inline void require(bool holds, const char* rule) {
  if (holds) return;
  std::fprintf(stderr, "a rule is broken: %s\n", rule);
  std::abort();
}

class GpuMemory final : public ep::DeviceBuffers {
 public:
  struct All {
    std::mutex mutex;
    std::set<GpuMemory*> living;
  };
  static All& all() {
    static All* const instance = new All;
    return *instance;
  }
  static inline thread_local bool is_device_selected = false;

  // The NIC has each write here with its length in front, so offsets are stretched to make room.
  static constexpr size_t kStretch = 1 + sizeof(uint64_t);

  explicit GpuMemory(size_t bytes)
      : bytes_(bytes),
        visible_(map(bytes, PROT_READ | PROT_WRITE)),
        refused_(map(bytes, PROT_NONE)),
        incoming_(map(kStretch * bytes, PROT_READ | PROT_WRITE)),
        outgoing_(map(kStretch * bytes, PROT_READ | PROT_WRITE)),
        dmabuf_(memfd_create("dmabuf", MFD_CLOEXEC)) {
    const std::lock_guard lock(all().mutex);
    all().living.insert(this);
  }

  ~GpuMemory() override {
    require(registrations == 0, "memory outlives its registrations");
    for (char* each : {visible_, refused_}) munmap(each, bytes_);
    for (char* each : {incoming_, outgoing_}) munmap(each, kStretch * bytes_);
    close(dmabuf_);
    const std::lock_guard lock(all().mutex);
    all().living.erase(this);
  }

  char* data() const override { return visible_; }
  ep::Region region() const override {
    return {{refused_, bytes_}, ep::MemoryKind::kCuda, 0, dmabuf_, kDmabufOffset};
  }
  void copy(void* to, const void* from, size_t bytes) const override {
    std::memcpy(to, from, bytes);
  }
  void select_device() const override { is_device_selected = true; }

  void flush_writes() const override {
    require(is_device_selected, "a thread selects the device before it flushes");
    if (has_fault("no flush")) return;
    for (const size_t offset : unflushed) {
      uint64_t bytes;
      std::memcpy(&bytes, incoming_ + kStretch * offset, sizeof bytes);
      std::memcpy(visible_ + offset, incoming_ + kStretch * offset + sizeof bytes, bytes);
    }
    unflushed.clear();
  }

  // The rest is for the NIC.
  std::span<char> incoming() const { return {incoming_, kStretch * bytes_}; }
  std::span<char> read(size_t offset, uint64_t bytes) const {
    char* const packet = outgoing_ + kStretch * offset;
    std::memcpy(packet, &bytes, sizeof bytes);
    std::memcpy(packet + sizeof bytes, visible_ + offset, bytes);
    return {packet, sizeof bytes + bytes};
  }

  mutable std::vector<size_t> unflushed;
  int registrations = 0;

 private:
  static char* map(size_t bytes, int access) {
    void* const memory =
        mmap(nullptr, bytes, access, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    require(memory != MAP_FAILED, "there is address space");
    return static_cast<char*>(memory);
  }

  const size_t bytes_;
  char *const visible_, *const refused_, *const incoming_, *const outgoing_;
  const int dmabuf_;
};

}  // namespace stand_in
