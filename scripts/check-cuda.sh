#!/usr/bin/env bash
# Compiles the CUDA back end and GEMM engines with warnings as errors. Needs no GPU.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/common.sh
source scripts/cuda-toolchain.sh

readonly FOLDER=build/check-cuda

configure_cuda "$FOLDER" -DEP_WERROR=ON
targets=(ep_cuda ep_cuda_lt)
# It exists only where sm_90 is among the architectures.
if grep -qw wgmma "$FOLDER/backends.txt"; then targets+=(ep_cuda_wgmma); fi
cmake --build "$FOLDER" --target "${targets[@]}"
echo "check-cuda: these compile: ${targets[*]}"
