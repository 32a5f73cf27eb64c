#!/usr/bin/env bash
# Compiles the HIP back end and the hipBLASLt engine with warnings as errors. Needs no GPU.
# Uses ROCm if it is installed; otherwise Debian's clang, with ROCm's headers from Debian sid.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/common.sh

readonly CLANG=22
readonly ROCM=${ROCM_PATH:-/opt/rocm}
readonly UNPACKED=$PWD/build/toolchains/rocm

# A stable Debian's HIP is too old for gfx942. Sid's packages are only unpacked, through an apt
# state of their own, so the system is left as it is.
unpack_from_sid() {
  local release mirror state=$UNPACKED.apt
  release=$(source /etc/os-release && echo "$VERSION_CODENAME")
  mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' \
    "Release: $release" "Component: main" | sed -n 1p)
  [[ $mirror ]] || fail "apt's sources have no mirror for $release"

  rm -rf "$state" "$UNPACKED"
  mkdir -p "$state/lists/partial"
  echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror sid main" \
    >"$state/sources.list"
  local options=(-o "Dir::Etc::SourceList=$state/sources.list" -o Dir::Etc::SourceParts=-
    -o "Dir::State::Lists=$state/lists" -o "Dir::Cache=$state" -o Dir::State::status=/dev/null
    -o Acquire::Languages=none -o Acquire::Retries=3 -o "APT::Sandbox::User=$(id -un)")
  apt-get "${options[@]}" -qq update --error-on=any

  # The package is named after its LLVM release. Clang reads older bitcode, but not newer.
  local device_libs
  device_libs=$(apt-cache "${options[@]}" pkgnames rocm-device-libs- |
    awk -F- -v clang=$CLANG '$4 ~ /^[0-9]+$/ && $4 <= clang' | sort -V | tail -1)
  [[ $device_libs ]] || fail "sid has no rocm-device-libs for clang $CLANG or older"

  (cd "$state" && apt-get "${options[@]}" -qq download "$device_libs" \
    libamdhip64-dev libhipblaslt-dev libhipblas-common-dev)
  for package in "$state"/*.deb; do dpkg-deb -x "$package" "$state/root"; done
  mv "$state/root" "$UNPACKED"
  rm -rf "$state"
}

if [[ -x $ROCM/bin/amdclang++ || -x $ROCM/bin/hipcc ]]; then
  folder=build/check-hip-rocm
  toolchain=("-DEP_ROCM=$ROCM")
  headers=$ROCM/include
  objdump=$ROCM/llvm/bin/llvm-objdump
else
  grep -qx ID=debian /etc/os-release || fail "this check needs Debian, or ROCm (set ROCM_PATH)"
  apt_install clang-$CLANG clang-tools-$CLANG lld-$CLANG llvm-$CLANG
  [[ -d $UNPACKED ]] || unpack_from_sid
  bitcode=$(find "$UNPACKED" -name ocml.bc -printf %h -quit)
  # These headers rely on a macro that clang no longer defines.
  flags="--rocm-path=$UNPACKED/usr;-isystem;$UNPACKED/usr/include;--rocm-device-lib-path=$bitcode"
  flags+=";-D__AMDGCN_WAVEFRONT_SIZE=64"
  folder=build/check-hip
  headers=$UNPACKED/usr/include
  objdump=$(command -v llvm-objdump-$CLANG)
  toolchain=("-DEP_ROCM=$UNPACKED/usr" "-DEP_HIP_COMPILER=$(command -v clang++-$CLANG)"
    "-DEP_HIP_FLAGS=$flags")
fi

cmake -S . -B $folder -G Ninja -DEP_PYTHON=OFF -DEP_CUDA=OFF -DEP_HIP=ON -DEP_WERROR=ON \
  "-DEP_HIP_ARCHITECTURES=gfx90a;gfx942;gfx950" "${toolchain[@]}"
cmake --build $folder --target ep_hip ep_hip_lt
python3 scripts/check_amd_code.py "$objdump" $folder/hip_{,network_}kernels.o
echo "check-hip: ep_hip and ep_hip_lt compile for gfx90a, gfx942 and gfx950"

# The lt engine's tests, with its stand-in for hipBLASLt built against the real headers.
EP_TEST_ROCM_INCLUDE=$headers python -m pytest tests/gemm/test_lt_engine.py
