// Host segments are anonymous files: they need no room in /dev/shm, have no name that another
// user could open, and vanish with their last process, however it ends.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#include <algorithm>
#include <system_error>

#include "platform/host/memory_limit.h"
#include "platform/runtime.h"

namespace ep::platform {
namespace {

constexpr size_t kPieceBytes = size_t{16} << 20;
constexpr size_t kSpareBytes = 4 * kPieceBytes;  // for the others' pieces, and to go on living

[[noreturn]] void fail(const char* call) {
  if (errno == ENOMEM || errno == ENOSPC || errno == EFBIG) throw std::bad_alloc();
  throw std::system_error(errno, std::generic_category(), call);
}

class HostSegment final : public Segment {
 public:
  ~HostSegment() override {
    if (data_ != nullptr) munmap(data_, bytes_);
    if (descriptor_ >= 0) close(descriptor_);
  }

  void create(size_t bytes) {
    // The kernel would answer a hopeless request by killing a process.
    struct sysinfo machine{};
    if (sysinfo(&machine) == 0 && bytes / machine.mem_unit > machine.totalram) {
      throw std::bad_alloc();
    }
    descriptor_ = memfd_create("ep", MFD_CLOEXEC);
    if (descriptor_ < 0) fail("memfd_create");
    if (fchmod(descriptor_, S_IRUSR | S_IWUSR) != 0) fail("fchmod");  // it starts open to all
    // Taking the pages now turns a later SIGBUS into an error here. It goes in pieces, since the
    // container's other ranks are taking theirs.
    for (size_t taken = 0; taken < bytes; taken += kPieceBytes) {
      if (!fits_in_cgroups(bytes - taken + kSpareBytes)) throw std::bad_alloc();
      const size_t piece = std::min(kPieceBytes, bytes - taken);
      while (fallocate(descriptor_, 0, off_t(taken), off_t(piece)) != 0) {
        if (errno != EINTR) fail("fallocate");
      }
    }
    map(descriptor_, bytes);
  }

  void map(int descriptor, size_t bytes) {
    void* const memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    if (memory == MAP_FAILED) fail("mmap");
    data_ = static_cast<char*>(memory);
    bytes_ = bytes;
  }

  SegmentHandle share() const override {
    const int copy = fcntl(descriptor_, F_DUPFD_CLOEXEC, 0);
    if (copy < 0) fail("duplicating a segment's descriptor");
    return {bytes_, copy, {}};
  }

 private:
  int descriptor_ = -1;
};

}  // namespace

std::shared_ptr<Segment> create_segment(int, size_t bytes, SegmentUse) {
  auto segment = std::make_shared<HostSegment>();
  segment->create(round_up(bytes, kSegmentGranularity));
  return segment;
}

std::shared_ptr<Segment> open_segment(int, const SegmentHandle& handle) {
  auto segment = std::make_shared<HostSegment>();
  segment->map(handle.descriptor, handle.bytes);
  return segment;
}

std::optional<std::string> use_fabric_handles(int) { return "the CPU has no fabric handles"; }

}  // namespace ep::platform
