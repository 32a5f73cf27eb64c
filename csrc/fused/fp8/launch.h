// Picks the kernel for a cast.
#pragma once

#include "fused/fp8/columns.h"
#include "fused/fp8/rows.h"
#include "fused/fp8/weights.h"
#include "platform/launch.h"

namespace ep::fp8 {

inline bool has_whole_chunks(const Args& args) {
  uint64_t places = 0;
  for (const Matrix& each : {args.from, args.to})
    places |= uintptr_t(each.data) | each.row_stride | each.matrix_stride;
  return places % 16 == 0 && args.columns % kChunk == 0;
}

// Calls `use(Body{})`.
template <class T, bool kWhole, class Use>
void with_kernel(Cast cast, Use use) {
  switch (cast) {
    case Cast::kToRows:
      return use(CastRows<T, kWhole, true>{});
    case Cast::kFromRows:
      return use(CastRows<T, kWhole, false>{});
    case Cast::kToColumns:
      return use(CastColumns<T, kWhole>{});
    case Cast::kRowsToColumns:
      return use(CastColumns<Fp8, kWhole>{});
    case Cast::kToWeights:
      return use(CastWeights<T, kWhole, false>{});
    case Cast::kTransposedToWeights:
      return use(CastWeights<T, kWhole, true>{});
    case Cast::kSample:
      return use(SampleWeights<T>{});
  }
}

template <class Use>
void with_kernel(Cast cast, DType dtype, bool is_whole, Use use) {
  const auto of = [&]<class T>(T) {
    is_whole ? with_kernel<T, true>(cast, use) : with_kernel<T, false>(cast, use);
  };
  dtype == DType::kBFloat16 ? of(BFloat16{}) : dtype == DType::kFloat16 ? of(Float16{}) : of(0.0f);
}

inline void launch(const Args& args, int device, Stream stream) {
  // Blocks that find only surplus rows, or unchanged weights, should be few.
  const int64_t most_blocks = args.changed != nullptr ? 1 << 11 : 1 << 13;
  with_kernel(args.cast, args.dtype, has_whole_chunks(args), [&]<class Body>(Body) {
    const int64_t blocks = ceil_div<int64_t>(Body::tasks(args, args.rows), Body::kWarps);
    if (blocks != 0)
      platform::launch<Body>(
          {device, stream, int(smaller(blocks, most_blocks)), Body::kWarps * sizeof(int)}, args);
  });
}

}  // namespace ep::fp8
