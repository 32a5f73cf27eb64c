#!/usr/bin/env bash
# Compiles the CUDA back end and GEMM engines with warnings as errors. Needs no GPU.
# What the machine lacks of the toolkit comes from NVIDIA's wheels, into build/toolchains.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/common.sh

readonly FOLDER=build/check-cuda
readonly NVCC_WHEELS=$PWD/build/toolchains/nvcc
readonly CUBLAS_WHEELS=$PWD/build/toolchains/cublas

has_nvcc() {
  local PATH=${CUDA_HOME:+$CUDA_HOME/bin:}${CUDA_PATH:+$CUDA_PATH/bin:}$PATH:/usr/local/cuda/bin
  [[ -x $(command -v "${CUDACXX:-nvcc}") ]]
}

if ! has_nvcc; then
  toolkit=$NVCC_WHEELS/nvidia/cu13
  if [[ ! -e $toolkit/lib64 ]]; then
    pip install --quiet --no-deps --upgrade --target "$NVCC_WHEELS" \
      nvidia-{cuda-nvcc,cuda-crt,cuda-runtime,cuda-cccl,nvvm}'==13.0.*'
    # Wheels cannot hold the links that nvcc and CMake expect.
    ln -sf libcudart.so.13 "$toolkit/lib/libcudart.so"
    ln -s lib "$toolkit/lib64"
  fi
  export CUDACXX=$toolkit/bin/nvcc
fi

options=(-S . -B "$FOLDER" -G Ninja -DEP_WERROR=ON -DEP_PYTHON=OFF -DEP_HIP=OFF)
site=$(python3 -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
options+=("-DEP_WHEEL_FOLDERS=$site;$CUBLAS_WHEELS")

# The first pass only finds out whether cuBLASLt is missing, and for which toolkit.
cmake "${options[@]}" -DEP_CUDA=AUTO --log-level=WARNING
if [[ -f $FOLDER/missing-wheels.txt ]]; then
  pip install --quiet --no-deps --upgrade --target "$CUBLAS_WHEELS" -r "$FOLDER/missing-wheels.txt"
fi
cmake "${options[@]}" -DEP_CUDA=ON
targets=(ep_cuda ep_cuda_lt)
# It exists only where sm_90 is among the architectures.
if grep -qw wgmma "$FOLDER/backends.txt"; then targets+=(ep_cuda_wgmma); fi
cmake --build "$FOLDER" --target "${targets[@]}"
echo "check-cuda: these compile: ${targets[*]}"
