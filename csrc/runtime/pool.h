// The allocator behind a torch.cuda.MemPool: each block that torch asks for is a segment.
#pragma once

#include <memory>

#include "platform/qualifiers.h"
#include "runtime/segment.h"

namespace ep {

// For this thread. Otherwise a request for a new segment throws, which is how to ask torch whether
// a block fits: a null would make it flush its caches, and take 30 ms to describe its memory.
inline constexpr char kSegmentIsFull[] = "ep: the segment is full";
void let_pool_grow(bool);
std::shared_ptr<Segment> find_pool_segment(uintptr_t pointer);

}  // namespace ep

extern "C" EP_EXPORT void* ep_pool_allocate(size_t bytes, int device, void* stream);
extern "C" EP_EXPORT void ep_pool_release(void* pointer, size_t bytes, int device, void* stream);
