# Sourced after common.sh. What the machine lacks of the CUDA toolkit comes from NVIDIA's wheels,
# into build/toolchains.

readonly NVCC_WHEELS=$PWD/build/toolchains/nvcc
readonly CUBLAS_WHEELS=$PWD/build/toolchains/cublas

has_nvcc() {
  local PATH=${CUDA_HOME:+$CUDA_HOME/bin:}${CUDA_PATH:+$CUDA_PATH/bin:}$PATH:/usr/local/cuda/bin
  [[ -x $(command -v "${CUDACXX:-nvcc}") ]]
}

fetch_nvcc() {
  local toolkit=$NVCC_WHEELS/nvidia/cu13
  if [[ ! -e $toolkit/lib64 ]]; then
    pip install --quiet --no-deps --upgrade --target "$NVCC_WHEELS" \
      nvidia-{cuda-nvcc,cuda-crt,cuda-runtime,cuda-cccl,nvvm}'==13.0.*'
    # Wheels cannot hold the links that nvcc and CMake expect.
    ln -sf libcudart.so.13 "$toolkit/lib/libcudart.so"
    ln -s lib "$toolkit/lib64"
  fi
  export CUDACXX=$toolkit/bin/nvcc
}

# Usage: configure_cuda FOLDER OPTION...
configure_cuda() {
  local folder=$1 site
  has_nvcc || fetch_nvcc
  site=$(python3 -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
  local options=(-S . -B "$@" -G Ninja -DEP_PYTHON=OFF -DEP_HIP=OFF
    "-DEP_WHEEL_FOLDERS=$site;$CUBLAS_WHEELS")
  # The first pass only finds out whether cuBLASLt is missing, and for which toolkit.
  cmake "${options[@]}" -DEP_CUDA=AUTO --log-level=WARNING
  if [[ -f $folder/missing-wheels.txt ]]; then
    pip install --quiet --no-deps --upgrade --target "$CUBLAS_WHEELS" -r "$folder/missing-wheels.txt"
  fi
  cmake "${options[@]}" -DEP_CUDA=ON
}
