#!/usr/bin/env bash
# Starts RANKS ranks on each of several machines, with MPICH or Open MPI. Run it once:
#   mpirun-nodes.sh HOST,HOST... [RANKS [PROGRAM.py] [ARGUMENT...]]
# mpirun must reach the hosts, by ssh or in a job's allocation, and find the same paths on all.
set -euo pipefail
leading="HOST,HOST..."
source "$(dirname "$0")/common.sh" "${2:-}" "${@:3}"

name='[[:alnum:]][[:alnum:]._-]*'
[[ ${1:-} =~ ^$name(,$name)*$ ]] ||
  usage "the hosts are '${1:-}'; they must be names or IPv4 addresses, as in gpu01,gpu02"
IFS=, read -ra hosts <<<"$1"
slots=$(IFS=, && echo "${hosts[*]/%/:$ranks}")
find_python
find_mpirun

# A rank that is pinned to one core starves its proxy thread.
if is_open_mpi; then
  options=(--host "$slots" --map-by slot --oversubscribe --bind-to none)
  ((EUID != 0)) || options+=(--allow-run-as-root)
  # Unlike MPICH, it passes on only the variables that are named.
  for variable in $(compgen -e); do
    case $variable in
      EP_* | FI_* | UCX_* | GLOO_* | NCCL_* | CUDA_* | HIP_* | ROCR_* | TORCH* | PYTORCH_* | OMP_* | \
        MPI4PY_* | PATH | LD_LIBRARY_PATH | PYTHONPATH) options+=(-x "$variable") ;;
    esac
  done
else
  options=(-hosts "$slots" -bind-to none)
fi
exec "$MPIRUN" "${options[@]}" -n $((${#hosts[@]} * ranks)) "$PYTHON" "${program[@]}"
