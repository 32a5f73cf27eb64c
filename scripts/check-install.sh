#!/usr/bin/env bash
# Installs ep from a git URL and from a wheel, each into a new environment, and joins two nodes where
# libfabric is hidden. It builds for the CPU alone, and borrows the dependencies from .venv.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/common.sh

readonly WORK=$PWD/build/check-install
export EP_CUDA=OFF EP_HIP=OFF

# Only the command, in a mount namespace of its own, misses the headers and the library.
without_libfabric() {
  local user=()
  ((EUID == 0)) || user=(--map-root-user)
  env -u EP_FABRIC -u LIBFABRIC_ROOT -u CONDA_PREFIX -u FI_PROVIDER -u PYTHONPATH \
    unshare "${user[@]}" --mount bash -ec '
      mount -t tmpfs tmpfs /usr/include/rdma
      mount --bind /dev/null /usr/lib/*/libfabric.so.1
      exec "$@"' - "$@"
}

# Usage: check NAME REQUIREMENT WORDS, where `ep doctor` must say WORDS of the transport
check() (
  local bin=$WORK/$1/bin
  python3 -m venv "$WORK/$1"
  python3 -c 'import torch; print(torch.__path__[0] + "/..")' \
    >"$(echo "$WORK/$1"/lib/*/site-packages)/dependencies.pth"
  cd "$WORK/$1"
  without_libfabric "$bin/pip" install --quiet --no-deps --ignore-installed "$2"
  without_libfabric env PATH="$bin" EP_RANKS_PER_NODE=1 ep run --ranks 2 --device cpu 2>&1 | tee run.txt
  grep -q '^ep: TCP on lo' run.txt || fail "$1: the ranks were not joined over TCP"
  without_libfabric "$bin/ep" doctor --device cpu --json doctor.json >/dev/null
  grep -q "with TCP alone: $3" doctor.json || fail "$1: libfabric was not missed as '$3'"
)

apt_install git libfabric-dev
rm -rf "$WORK"
mkdir -p "$WORK/source"
# The working tree, and not its last commit, is what is checked.
git ls-files -z --cached --others --exclude-standard |
  tar --null --files-from - --ignore-failed-read -c | tar -x -C "$WORK/source"
git -C "$WORK/source" init --quiet
git -C "$WORK/source" add --all
git -C "$WORK/source" -c user.name=ep -c user.email=ep@localhost commit --quiet -m "The working tree"

check git "git+file://$WORK/source" "this build of ep lacks libfabric"
scripts/build-wheel.sh python3 "$WORK/dist"
CXX=false check wheel "$(echo "$WORK"/dist/*manylinux*.whl)" "libfabric does not load"
"$WORK/wheel/bin/python" -P -m ep doctor --device cpu --json "$WORK/doctor.json" >/dev/null
grep -q "with TCP and libfabric" "$WORK/doctor.json" || fail "the wheel does not load libfabric"
echo "check-install: without libfabric, both installs join two nodes"
