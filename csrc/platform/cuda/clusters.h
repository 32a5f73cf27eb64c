// The host's part of sm_90 kernels: tensor maps, and launches in clusters.
#pragma once

#include <array>

#include "platform/cuda/driver.h"
#include "platform/gpu/vendor.h"
#include "types.h"

namespace ep::platform {

// Matrices of 1-byte or 2-byte elements. They may overlap.
struct MatrixStack {
  char* data;
  int element_bytes;
  uint64_t columns;
  uint64_t rows;
  uint64_t matrices;
  uint64_t row_stride;  // bytes
  uint64_t matrix_stride;
};

// For boxes of 128 bytes by `box_rows`.
inline CUtensorMap map_tensor(const MatrixStack& stack, uint32_t box_rows) {
  static const auto encode = EP_DRIVER(cuTensorMapEncodeTiled);
  const std::array<cuuint64_t, 3> sizes{stack.columns, stack.rows, stack.matrices};
  const std::array<cuuint64_t, 2> strides{stack.row_stride, stack.matrix_stride};
  const std::array<cuuint32_t, 3> box{128u / stack.element_bytes, box_rows, 1};
  const std::array<cuuint32_t, 3> steps{1, 1, 1};
  const auto type =
      stack.element_bytes == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16;
  CUtensorMap map;
  check_driver(encode(&map, type, 3, stack.data, sizes.data(), strides.data(), box.data(),
                      steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                      CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
               "describing a matrix for bulk copies");
  return map;
}

struct ClusterLaunch {
  const void* entry;
  int clusters;
  int cluster_blocks;
  int threads;
  int shared_bytes;
  bool starts_early;  // by programmatic dependent launch
};

inline void launch_clusters(const ClusterLaunch& launch, void* params, Stream stream) {
  cudaLaunchAttribute attributes[2]{};
  attributes[0].id = cudaLaunchAttributeClusterDimension;
  attributes[0].val.clusterDim = {unsigned(launch.cluster_blocks), 1, 1};
  attributes[1].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[1].val.programmaticStreamSerializationAllowed = launch.starts_early;
  const cudaLaunchConfig_t config{dim3(launch.clusters * launch.cluster_blocks),
                                  dim3(launch.threads),
                                  size_t(launch.shared_bytes),
                                  reinterpret_cast<cudaStream_t>(stream),
                                  attributes,
                                  2};
  check(cudaLaunchKernelExC(&config, launch.entry, &params), "launching a grouped GEMM");
}

}  // namespace ep::platform
