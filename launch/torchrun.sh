#!/usr/bin/env bash
# Starts ranks on this machine with torchrun: torchrun.sh [RANKS [PROGRAM.py] [ARGUMENT...]]
# With MAX_RESTARTS=N it starts them all again after a failure, at most N times.
set -euo pipefail
source "$(dirname "$0")/common.sh"

# This module is torchrun. Port 0 is any free port, so several jobs can share the machine.
export GLOO_SOCKET_IFNAME=${GLOO_SOCKET_IFNAME:-lo}
# A store that outlived the ranks would give their successors the old addresses.
[[ ${MAX_RESTARTS:-0} == 0 ]] || export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1
exec "$PYTHON" -m torch.distributed.run --nnodes 1 --nproc-per-node "$ranks" \
  --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 \
  --max-restarts "${MAX_RESTARTS:-0}" --no-python -- "$PYTHON" "${program[@]}"
