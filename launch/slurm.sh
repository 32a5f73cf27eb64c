#!/usr/bin/env bash
# Starts RANKS ranks on each of NODES machines with srun:
#   slurm.sh NODES [RANKS [PROGRAM.py] [ARGUMENT...]]
# Outside an allocation it submits itself with sbatch, which takes its settings from variables:
#   SBATCH_PARTITION=gpu SBATCH_GPUS_PER_NODE=8 SBATCH_TIMELIMIT=30 launch/slurm.sh 4 8 train.py
set -euo pipefail
leading=NODES

# sbatch runs a copy of a script that is given to it, in a folder of its own.
folder=$(dirname "$0")
for other in "${SLURM_SUBMIT_DIR:-.}"{/launch,}; do
  [[ -f $folder/common.sh ]] || folder=$other
done
if [[ ! -f $folder/common.sh ]]; then
  echo "$0: launch/common.sh was not found; run slurm.sh itself, and it calls sbatch" >&2
  exit 2
fi
given_threads=${OMP_NUM_THREADS:-}
source "$folder/common.sh" "${2:-}" "${@:3}"
require_count NODES "${1:-}"
find_python

launcher=sbatch
[[ ! ${SLURM_JOB_ID:-} ]] || launcher=srun
if ! command -v $launcher >/dev/null; then
  echo "$0: $launcher was not found: run this on a machine of a Slurm cluster" >&2
  exit 1
fi

shape=(--nodes "$1" --ntasks-per-node "$ranks")
if [[ $launcher == sbatch ]]; then
  export PYTHON
  [[ $given_threads ]] || unset OMP_NUM_THREADS # it follows from the job's cores, not from these
  printf -v again ' %q' "$here/slurm.sh" "$1" "$ranks" "${program[@]}"
  exec sbatch "${shape[@]}" --exclusive --job-name "${SBATCH_JOB_NAME:-ep}" \
    <<<$'#!/usr/bin/env bash\n'"exec$again"
fi
# A rank that is pinned to one core starves its proxy thread. ep.init picks each rank's GPU.
exec srun "${shape[@]}" --ntasks $(($1 * ranks)) --cpu-bind none --kill-on-bad-exit=1 \
  "$PYTHON" "${program[@]}"
