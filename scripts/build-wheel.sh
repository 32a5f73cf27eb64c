#!/usr/bin/env bash
# Builds a wheel for other machines, with libfabric's transport and the CUDA back end. Needs no GPU
# and no torch. EP_CUDA, EP_CUDA_ARCHITECTURES and EP_FABRIC change what goes into it.
#
# Usage: build-wheel.sh PYTHON FOLDER
set -euo pipefail
cd "$(dirname "$0")/.."
readonly WORK=$PWD/build/wheel
rm -rf "$WORK"
"$1" -m venv "$WORK/tools"
source scripts/common.sh
source scripts/cuda-toolchain.sh
PATH=$WORK/tools/bin:$PATH

export EP_CUDA=${EP_CUDA:-ON} EP_CUDA_ARCHITECTURES=${EP_CUDA_ARCHITECTURES:-80;90;100}
export EP_FABRIC=${EP_FABRIC:-ON} EP_HIP=OFF

pip install --quiet 'pip>=23.1' 'auditwheel>=6.4' patchelf 'cmake>=3.26' ninja
if [[ $EP_CUDA != OFF ]]; then
  configure_cuda "$WORK/cuda" "-DEP_CUDA_ARCHITECTURES=$EP_CUDA_ARCHITECTURES"
fi
pip wheel --no-deps --wheel-dir "$WORK/raw" . -Cbuild-dir=build/wheel/cmake \
  -Ccmake.define.EP_PORTABLE=ON "-Ccmake.define.EP_WHEEL_FOLDERS=$CUBLAS_WHEELS"
# It works out the oldest systems that the wheel runs on. cuBLASLt comes with torch.
auditwheel repair --exclude 'libcublasLt.so.*' --wheel-dir "$2" "$WORK"/raw/*.whl
cat "$WORK/cmake/backends.txt"
