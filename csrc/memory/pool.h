// The allocator behind a torch.cuda.MemPool: each block that torch asks for is a segment.
#pragma once

#include <memory>

#include "memory/segment.h"
#include "platform/qualifiers.h"

namespace ep {

std::shared_ptr<Segment> find_pool_segment(uintptr_t pointer);

}  // namespace ep

extern "C" EP_EXPORT void* ep_pool_allocate(size_t bytes, int device, void* stream);
extern "C" EP_EXPORT void ep_pool_release(void* pointer, size_t bytes, int device, void* stream);
