// The PTX of sm_90 that the wgmma engine uses, apart from wgmma itself: barriers, bulk copies and
// clusters. Shared memory is named by its 32-bit address.
#pragma once

#include <cuda.h>

#include "platform/cuda/intrinsics.h"
#include "types.h"

namespace ep::platform {

EP_DEVICE uint32_t shared_address(const void* pointer) {
  return uint32_t(__cvta_generic_to_shared(pointer));
}

// True in one lane. The compiler then knows that what follows runs once a warp.
EP_DEVICE bool is_elected() {
  uint32_t elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}

EP_DEVICE bool warp_any(bool condition) { return __any_sync(kAllLanes, condition); }
EP_DEVICE int warp_max(int value) { return __reduce_max_sync(kAllLanes, value); }

// The same pointer, which the compiler then keeps once for the warp.
template <class T>
EP_DEVICE T* uniform(T* pointer) {
  const auto half = [&](int shift) {
    return uint64_t{uint32_t(warp_max(int(uintptr_t(pointer) >> shift)))} << shift;
  };
  return reinterpret_cast<T*>(half(0) | half(32));
}

EP_DEVICE int warp_running_sum(int value, int lane) {
  EP_UNROLL
  for (int distance = 1; distance < 32; distance *= 2) {
    const int before = __shfl_up_sync(kAllLanes, value, distance);
    if (lane >= distance) value += before;
  }
  return value;
}

// Not an addition, which the compiler spreads over the warp and so waits for at once.
EP_DEVICE uint32_t draw_number(uint32_t& counter) { return atomicInc(&counter, INT32_MAX); }

// Whole warpgroup. To grow, it waits until others have shrunk.
template <int kFrom, int kTo>
EP_DEVICE void resize_registers() {
  if constexpr (kTo > kFrom) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" : : "n"(kTo));
  if constexpr (kTo < kFrom) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" : : "n"(kTo));
}

EP_DEVICE int place_in_cluster() {
  int place;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(place));
  return place;
}

EP_DEVICE void cluster_barrier() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" : : : "memory");
}

// Publishes nothing, and so does not wait for the thread's stores.
EP_DEVICE void relaxed_cluster_barrier() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" : : : "memory");
}

EP_DEVICE uint32_t address_in_block(uint32_t address, int block) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(block));
  return address;
}

EP_DEVICE void post_to_block(uint64_t& word, int block, uint64_t value) {
  asm volatile("st.relaxed.cluster.shared::cluster.u64 [%0], %1;"
               :
               : "r"(address_in_block(shared_address(&word), block)), "l"(value)
               : "memory");
}

EP_DEVICE void store_in_block(uint8_t& byte, int block, uint32_t value) {
  asm volatile("st.shared::cluster.u8 [%0], %1;"
               :
               : "r"(address_in_block(shared_address(&byte), block)), "r"(value)
               : "memory");
}

EP_DEVICE uint32_t read_in_block(uint32_t& word, int block) {
  uint32_t value;
  asm volatile("ld.shared::cluster.u32 %0, [%1];"
               : "=r"(value)
               : "r"(address_in_block(shared_address(&word), block))
               : "memory");
  return value;
}

EP_DEVICE uint64_t read_posted(uint64_t& word) {
  uint64_t value;
  asm volatile("ld.relaxed.cluster.shared::cta.u64 %0, [%1];"
               : "=l"(value)
               : "r"(shared_address(&word))
               : "memory");
  return value;
}

// A phase ends when all arrivals and all announced bytes have come.
struct Barrier {
  uint64_t state;

  EP_DEVICE void initialize(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" : : "r"(address()), "r"(arrivals));
  }
  EP_DEVICE void invalidate() {
    asm volatile("mbarrier.inval.shared::cta.b64 [%0];" : : "r"(address()) : "memory");
  }
  EP_DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" : : "r"(address()) : "memory");
  }
  // With a condition of its own, since a branch would hide that the warp stays together.
  EP_DEVICE void arrive_in_block(int block, bool really) {
    asm volatile(
        "{.reg .pred p; setp.ne.b32 p, %1, 0; @p mbarrier.arrive.shared::cluster.b64 _, [%0];}"
        :
        : "r"(address_in_block(address(), block)), "r"(int{really})
        : "memory");
  }
  EP_DEVICE void arrive_announcing(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                 :
                 : "r"(address()), "r"(bytes)
                 : "memory");
  }
  EP_DEVICE void arrive_after_word_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];"
                 :
                 : "r"(address())
                 : "memory");
  }
  // Until the phase of this parity has ended. A new barrier counts as having ended an odd one.
  EP_DEVICE void await(uint32_t parity) {
    asm volatile(
        "{.reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;"
        " @!p bra again;}"
        :
        : "r"(address()), "r"(parity)
        : "memory");
  }
  EP_DEVICE bool has_ended(uint32_t parity) {
    uint32_t ended;
    asm volatile(
        "{.reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2;"
        " selp.u32 %0, 1, 0, p;}"
        : "=r"(ended)
        : "r"(address()), "r"(parity)
        : "memory");
    return ended;
  }
  // These two also order stores to the other block's memory.
  EP_DEVICE void release_to_block(int block) {
    asm volatile("mbarrier.arrive.release.cluster.shared::cluster.b64 _, [%0];"
                 :
                 : "r"(address_in_block(address(), block))
                 : "memory");
  }
  EP_DEVICE void acquire_from_cluster(uint32_t parity) {
    asm volatile(
        "{.reg .pred p; again: mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 p, [%0], "
        "%1;"
        " @!p bra again;}"
        :
        : "r"(address()), "r"(parity)
        : "memory");
  }
  EP_DEVICE uint32_t address() const { return shared_address(this); }
};

EP_DEVICE void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" : : : "memory");
}

using TensorMap = CUtensorMap;

struct Corner {
  int column;
  int row;
  int matrix;
};

EP_DEVICE void prefetch(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" : : "l"(&map));
}

EP_DEVICE uint64_t evict_normally() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

// What lies outside the tensor arrives as zeros, at negative coordinates too.
EP_DEVICE void load_box(const TensorMap& map, Corner at, uint32_t to, Barrier& barrier,
                        uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4}], [%5], %6;"
      :
      : "r"(to), "l"(&map), "r"(at.column), "r"(at.row), "r"(at.matrix), "r"(barrier.address()),
        "l"(policy)
      : "memory");
}

EP_DEVICE void prefetch_box(const TensorMap& map, Corner at) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];"
               :
               : "l"(&map), "r"(at.column), "r"(at.row), "r"(at.matrix)
               : "memory");
}

// Into the same place of each block in the mask, and counted on each one's barrier.
EP_DEVICE void load_box_for_blocks(const TensorMap& map, Corner at, uint32_t to, Barrier& barrier,
                                   uint16_t blocks) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2, %3, %4}], [%5], %6;"
      :
      : "r"(to), "l"(&map), "r"(at.column), "r"(at.row), "r"(at.matrix), "r"(barrier.address()),
        "h"(blocks)
      : "memory");
}

// A word that is not `real` is not read, and arrives as zero.
EP_DEVICE void copy_word_async(const void* from, bool real, uint32_t to) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;"
               :
               : "r"(to), "l"(from), "r"(real ? 4 : 0)
               : "memory");
}

// These order later bulk copies after the ordinary accesses that this thread has synced with.
EP_DEVICE void fence_global_for_copies() {
  asm volatile("fence.proxy.async.global;" : : : "memory");
}
EP_DEVICE void fence_shared_for_copies() {
  asm volatile("fence.proxy.async.shared::cta;" : : : "memory");
}

template <class T>
EP_DEVICE T& shared_at(uint32_t address) {
  return *static_cast<T*>(__cvta_shared_to_generic(address));
}

// Four 8 by 8 matrices of 16-bit values. Lane 8m + r names row r of matrix m.
EP_DEVICE void store_matrices(uint32_t to, const Vector& v) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               :
               : "r"(to), "r"(v.words[0]), "r"(v.words[1]), "r"(v.words[2]), "r"(v.words[3])
               : "memory");
}

EP_DEVICE void store_transposed(uint32_t to, const Vector& v) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
               :
               : "r"(to), "r"(v.words[0]), "r"(v.words[1]), "r"(v.words[2]), "r"(v.words[3])
               : "memory");
}

EP_DEVICE Vector load_shared_vector(uint32_t from) {
  const uint4 v = shared_at<uint4>(from);
  return {{v.x, v.y, v.z, v.w}};
}

EP_DEVICE void store_shared_vector(uint32_t to, const Vector& v) {
  shared_at<uint4>(to) = {v.words[0], v.words[1], v.words[2], v.words[3]};
}

// Each digit of `choice` picks a byte of (high, low); with 8 added, that byte's sign, spread.
EP_DEVICE uint32_t pick_bytes(uint32_t low, uint32_t high, uint32_t choice) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(choice));
  return low;
}

// In a form that the instruction which uses it takes for nothing.
EP_DEVICE uint32_t half_twice(uint32_t word, bool high) {
  if (high) {
    asm("{.reg .b16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {high, high};}" : "+r"(word));
  } else {
    asm("{.reg .b16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {low, low};}" : "+r"(word));
  }
  return word;
}

// One instruction, which the compiler does not make of two constants.
EP_DEVICE uint32_t mask_and_set(uint32_t value, uint32_t kept, uint32_t set) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(value) : "r"(kept), "r"(set));
  return value;
}

EP_DEVICE uint32_t larger_halves(uint32_t a, uint32_t b) { return __vmaxu2(a, b); }

EP_DEVICE uint32_t multiply_pairs(BFloat16, uint32_t a, uint32_t b) {
  asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}
EP_DEVICE uint32_t multiply_pairs(Float16, uint32_t a, uint32_t b) {
  asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}
EP_DEVICE uint32_t multiply_add_pairs(BFloat16, uint32_t a, uint32_t b, uint32_t c) {
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}
EP_DEVICE uint32_t multiply_add_pairs(Float16, uint32_t a, uint32_t b, uint32_t c) {
  asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

// `__expf` takes three more instructions, for results below 2^-126.
EP_DEVICE float fast_exp(float value) {
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(value) : "f"(value * 1.44269504f));
  return value;
}
EP_DEVICE float fast_reciprocal(float value) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

}  // namespace ep::platform
