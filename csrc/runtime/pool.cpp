#include "runtime/pool.h"

#include <map>
#include <mutex>
#include <stdexcept>

#include "platform/runtime.h"

namespace ep {
namespace {

struct Registry {
  std::mutex mutex;
  std::map<uintptr_t, std::shared_ptr<Segment>> segments;
};

// Never destroyed: torch may release blocks after static destructors have run.
Registry& registry() {
  static auto* const instance = new Registry;
  return *instance;
}

thread_local bool may_grow = false;

}  // namespace

void let_pool_grow(bool allowed) { may_grow = allowed; }

std::shared_ptr<Segment> find_pool_segment(uintptr_t pointer) {
  const std::lock_guard lock(registry().mutex);
  auto found = registry().segments.upper_bound(pointer);
  if (found == registry().segments.begin()) return nullptr;
  --found;
  return pointer - found->first < found->second->bytes() ? found->second : nullptr;
}

}  // namespace ep

void* ep_pool_allocate(size_t bytes, int device, void*) {
  if (!ep::may_grow) throw std::runtime_error(ep::kSegmentIsFull);
  try {
    const auto segment = ep::platform::create_segment(device, bytes, ep::SegmentUse::kRows);
    const std::lock_guard lock(ep::registry().mutex);
    ep::registry().segments.emplace(reinterpret_cast<uintptr_t>(segment->data()), segment);
    return segment->data();
  } catch (const std::exception&) {
    return nullptr;  // torch raises OutOfMemoryError
  }
}

void ep_pool_release(void* pointer, size_t, int, void*) {
  const std::lock_guard lock(ep::registry().mutex);
  ep::registry().segments.erase(reinterpret_cast<uintptr_t>(pointer));
}
