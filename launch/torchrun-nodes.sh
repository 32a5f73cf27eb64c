#!/usr/bin/env bash
# Starts one machine's ranks with torchrun. Run it on each, with NODE from 0 to NODES - 1:
#   torchrun-nodes.sh HOST[:PORT] NODES NODE [RANKS [PROGRAM.py] [ARGUMENT...]]
# HOST is the name or IPv4 address of node 0, and RANKS counts this machine's ranks.
set -euo pipefail
leading="HOST[:PORT] NODES NODE"
source "$(dirname "$0")/common.sh" "${4:-}" "${@:5}"

[[ ${1:-} =~ ^([[:alnum:]][[:alnum:]._-]*)(:([0-9]{1,5}))?$ ]] ||
  usage "HOST[:PORT] is '${1:-}'; it must name node 0, as in gpu01 or 10.0.0.1:29500"
host=${BASH_REMATCH[1]} port=${BASH_REMATCH[3]:-29500}
require_count NODES "${2:-}"
[[ ${3:-} =~ ^(0|[1-9][0-9]*)$ ]] && (($3 < $2)) ||
  usage "NODE is '${3:-}'; it must be from 0 to $(($2 - 1))"

# With fixed numbers the ranks have the same order in every run, and no machine needs a name.
exec "$PYTHON" -m torch.distributed.run --nnodes "$2" --node-rank "$3" --nproc-per-node "$ranks" \
  --master-addr "$host" --master-port "$port" --no-python -- "$PYTHON" "${program[@]}"
