#!/usr/bin/env bash
# Starts ranks on this machine with MPICH or Open MPI: mpirun.sh [RANKS [PROGRAM.py] [ARGUMENT...]]
# Needs mpi4py. Without a system MPI, `pip install mpi4py mpich` brings everything.
set -euo pipefail
source "$(dirname "$0")/common.sh"
find_mpirun

if is_open_mpi; then
  # By default Open MPI refuses more ranks than cores, and may pin all of a rank's threads to one.
  options=(--host "localhost:$ranks" --oversubscribe --bind-to none
    --mca oob_tcp_if_include lo --mca btl_tcp_if_include lo)
  ((EUID != 0)) || options+=(--allow-run-as-root)
else
  options=(-launcher fork -hosts 127.0.0.1 -localhost 127.0.0.1)
fi
# MPI only introduces the ranks to each other, so it needs no network device.
export FI_PROVIDER=${FI_PROVIDER:-tcp} FI_TCP_IFACE=${FI_TCP_IFACE:-lo}
export UCX_NET_DEVICES=${UCX_NET_DEVICES:-lo}
exec "$MPIRUN" "${options[@]}" -n "$ranks" "$PYTHON" "${program[@]}"
