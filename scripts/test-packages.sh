#!/usr/bin/env bash
# Gets what the tests between nodes need from the system, or else says what to install.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/common.sh

readonly PACKAGES=(libfabric-dev iproute2)

if ! command -v apt-get >/dev/null; then
  [[ -f ${LIBFABRIC_ROOT:-/usr}/include/rdma/fabric.h ]] ||
    echo "The tests between nodes need libfabric's headers (libfabric-devel) and iproute."
elif ! (apt_install "${PACKAGES[@]}"); then
  echo "Going on without them. The tests that need them will be skipped."
fi
