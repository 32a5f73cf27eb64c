#!/usr/bin/env bash
# Starts ranks on this machine with torchrun: torchrun.sh [RANKS [PROGRAM.py] [ARGUMENT...]]
set -euo pipefail
source "$(dirname "$0")/common.sh"

# This module is torchrun. Port 0 is any free port, so several jobs can share the machine.
export GLOO_SOCKET_IFNAME=${GLOO_SOCKET_IFNAME:-lo}
exec "$PYTHON" -m torch.distributed.run --nnodes 1 --nproc-per-node "$ranks" \
  --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 \
  --no-python -- "$PYTHON" "${program[@]}"
