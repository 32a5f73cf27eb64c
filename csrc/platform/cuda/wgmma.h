// Hopper's matrix instruction. Four warps compute D [64, N] += A [64, K] * B [N, K]^T, where K is
// 32 bytes. Lane 4g + c of warp w holds rows 16w + g and 16w + g + 8 of A and D. Of D it holds the
// columns 8j + 2c and 8j + 2c + 1: sums 4j and 4j + 1 in the first row, the next two in the second.
#pragma once

#include <type_traits>

#include "platform/cuda/hopper.h"

namespace ep::platform {

// A matrix in shared memory is made of lines of 128 bytes, swizzled as a bulk copy leaves them.
inline constexpr int kLineBytes = 128;

// A line runs along K, or across it. In the second case every 64 rows form a box of 64 lines.
enum class Lines { kAlong, kAcross };

// Where a line's 16-byte piece really lies.
EP_DEVICE uint32_t swizzled(uint32_t line, uint32_t piece) { return (piece ^ line % 8) * 16; }

template <Lines kLines>
struct SharedMatrix {
  uint32_t start;  // the lower half of its descriptor

  EP_DEVICE explicit SharedMatrix(uint32_t address) {
    constexpr uint32_t kNextBox = kLines == Lines::kAcross ? 64 * kLineBytes / 16 << 16 : 0;
    start = (address & 0x3ffff) / 16 + kNextBox;
  }

  EP_DEVICE SharedMatrix operator+(uint32_t bytes) const {
    SharedMatrix moved = *this;
    moved.start += bytes / 16;
    return moved;
  }

  // Its `number`th K.
  EP_DEVICE SharedMatrix slice(int number) const {
    return *this + number * (kLines == Lines::kAcross ? 16 * kLineBytes : 32);
  }

  EP_DEVICE uint64_t descriptor() const {
    constexpr uint32_t kSwizzle = 1 << 30, kEightLines = 8 * kLineBytes / 16;
    uint64_t whole;
    asm("mov.b64 %0, {%1, %2};" : "=l"(whole) : "r"(start), "n"(kSwizzle | kEightLines));
    return whole;
  }
};

// A in registers, as pairs: at k = 2c in the first and the second row, then at k = 2c + 8.
struct Fragment {
  uint32_t pairs[4];
};

EP_DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" : : : "memory"); }
EP_DEVICE void commit_products() {
  asm volatile("wgmma.commit_group.sync.aligned;" : : : "memory");
}

template <int kStillRunning>
EP_DEVICE void await_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" : : "n"(kStillRunning) : "memory");
}

// Keeps the compiler from moving a use of these registers across a wait.
template <class T, int kCount>
EP_DEVICE void pin(T (&values)[kCount]) {
  EP_UNROLL
  for (T& value : values) {
    if constexpr (std::is_same_v<T, float>) {
      asm volatile("" : "+f"(value) : : "memory");
    } else if constexpr (std::is_same_v<T, uint32_t>) {
      asm volatile("" : "+r"(value) : : "memory");
    } else {
      pin(value.pairs);
    }
  }
}

// An instruction names each of its registers, and inputs are numbered after outputs. So that the
// inputs' numbers do not depend on N, they pose as the first seven outputs.
#define EP_NAMES_16 "%7, %8, %9, %10, %11, %12, %13, %14"
#define EP_NAMES_32 EP_NAMES_16 ", %15, %16, %17, %18, %19, %20, %21, %22"
#define EP_NAMES_48 EP_NAMES_32 ", %23, %24, %25, %26, %27, %28, %29, %30"
#define EP_NAMES_64 EP_NAMES_48 ", %31, %32, %33, %34, %35, %36, %37, %38"
#define EP_NAMES_80 EP_NAMES_64 ", %39, %40, %41, %42, %43, %44, %45, %46"
#define EP_NAMES_96 EP_NAMES_80 ", %47, %48, %49, %50, %51, %52, %53, %54"
#define EP_NAMES_112 EP_NAMES_96 ", %55, %56, %57, %58, %59, %60, %61, %62"
#define EP_NAMES_128 EP_NAMES_112 ", %63, %64, %65, %66, %67, %68, %69, %70"
#define EP_NAMES_144 EP_NAMES_128 ", %71, %72, %73, %74, %75, %76, %77, %78"
#define EP_NAMES_160 EP_NAMES_144 ", %79, %80, %81, %82, %83, %84, %85, %86"
#define EP_NAMES_176 EP_NAMES_160 ", %87, %88, %89, %90, %91, %92, %93, %94"
#define EP_NAMES_192 EP_NAMES_176 ", %95, %96, %97, %98, %99, %100, %101, %102"
#define EP_NAMES_208 EP_NAMES_192 ", %103, %104, %105, %106, %107, %108, %109, %110"
#define EP_NAMES_224 EP_NAMES_208 ", %111, %112, %113, %114, %115, %116, %117, %118"
#define EP_NAMES_240 EP_NAMES_224 ", %119, %120, %121, %122, %123, %124, %125, %126"
#define EP_NAMES_256 EP_NAMES_240 ", %127, %128, %129, %130, %131, %132, %133, %134"

#define EP_EIGHT_SUMS(i)                                                                     \
  "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3]), "+f"(sums[i + 4]), \
      "+f"(sums[i + 5]), "+f"(sums[i + 6]), "+f"(sums[i + 7])
#define EP_SUMS_16 EP_EIGHT_SUMS(0)
#define EP_SUMS_32 EP_SUMS_16, EP_EIGHT_SUMS(8)
#define EP_SUMS_48 EP_SUMS_32, EP_EIGHT_SUMS(16)
#define EP_SUMS_64 EP_SUMS_48, EP_EIGHT_SUMS(24)
#define EP_SUMS_80 EP_SUMS_64, EP_EIGHT_SUMS(32)
#define EP_SUMS_96 EP_SUMS_80, EP_EIGHT_SUMS(40)
#define EP_SUMS_112 EP_SUMS_96, EP_EIGHT_SUMS(48)
#define EP_SUMS_128 EP_SUMS_112, EP_EIGHT_SUMS(56)
#define EP_SUMS_144 EP_SUMS_128, EP_EIGHT_SUMS(64)
#define EP_SUMS_160 EP_SUMS_144, EP_EIGHT_SUMS(72)
#define EP_SUMS_176 EP_SUMS_160, EP_EIGHT_SUMS(80)
#define EP_SUMS_192 EP_SUMS_176, EP_EIGHT_SUMS(88)
#define EP_SUMS_208 EP_SUMS_192, EP_EIGHT_SUMS(96)
#define EP_SUMS_224 EP_SUMS_208, EP_EIGHT_SUMS(104)
#define EP_SUMS_240 EP_SUMS_224, EP_EIGHT_SUMS(112)
#define EP_SUMS_256 EP_SUMS_240, EP_EIGHT_SUMS(120)

#define EP_WGMMA(N, KIND, A, TRANSPOSES)                                                        \
  asm volatile("{.reg .pred p; setp.ne.b32 p, %0, 0; wgmma.mma_async.sync.aligned.m64n" #N KIND \
               " {" EP_NAMES_##N "}, " A ", %1, p, 1, 1" TRANSPOSES ";}"                        \
               : "+r"(adds), "+l"(of_b), "+l"(of_a), "+r"(held.pairs[0]), "+r"(held.pairs[1]),  \
                 "+r"(held.pairs[2]), "+r"(held.pairs[3]), EP_SUMS_##N)

#define EP_WGMMA_16_BITS(N, KIND)                                     \
  if constexpr (kHeld)                                                \
    EP_WGMMA(N, KIND, "{%3, %4, %5, %6}", ", 0");                     \
  else if constexpr (kLinesOfB == Lines::kAcross)                     \
    EP_WGMMA(N, KIND, "%2", ", 1, 1");                                \
  else if constexpr (std::is_same_v<A, SharedMatrix<Lines::kAcross>>) \
    EP_WGMMA(N, KIND, "%2", ", 1, 0");                                \
  else                                                                \
    EP_WGMMA(N, KIND, "%2", ", 0, 0")

#define EP_WGMMA_OF(N)                                 \
  if constexpr (2 * kSums == N) {                      \
    if constexpr (std::is_same_v<T, BFloat16>) {       \
      EP_WGMMA_16_BITS(N, "k16.f32.bf16.bf16");        \
    } else if constexpr (std::is_same_v<T, Float16>) { \
      EP_WGMMA_16_BITS(N, "k16.f32.f16.f16");          \
    } else {                                           \
      EP_WGMMA(N, "k32.f32.e4m3.e4m3", "%2", "");      \
    }                                                  \
  }

// `a` is a Fragment or a SharedMatrix. Unless it `adds`, the product replaces the sums.
template <class T, int kSums, class A, Lines kLinesOfB>
EP_DEVICE void start_product(float (&sums)[kSums], A a, SharedMatrix<kLinesOfB> b, uint32_t adds) {
  static_assert(kSums % 8 == 0 && kSums <= 128);
  static_assert(kLinesOfB == Lines::kAlong || std::is_same_v<A, SharedMatrix<Lines::kAcross>>);
  constexpr bool kHeld = std::is_same_v<A, Fragment>;
  uint64_t of_a = 0, of_b = b.descriptor();
  Fragment held{};
  if constexpr (kHeld) {
    held = a;
  } else {
    of_a = a.descriptor();
  }
  // clang-format off
  EP_WGMMA_OF(16) EP_WGMMA_OF(32) EP_WGMMA_OF(48) EP_WGMMA_OF(64)
  EP_WGMMA_OF(80) EP_WGMMA_OF(96) EP_WGMMA_OF(112) EP_WGMMA_OF(128)
  EP_WGMMA_OF(144) EP_WGMMA_OF(160) EP_WGMMA_OF(176) EP_WGMMA_OF(192)
  EP_WGMMA_OF(208) EP_WGMMA_OF(224) EP_WGMMA_OF(240) EP_WGMMA_OF(256)
  // clang-format on
}

}  // namespace ep::platform
