# Sourced by the launch scripts. Reads `[RANKS [PROGRAM] [ARGUMENT...]]` into `ranks` and `program`.

here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)

ranks=${1:-2}
if [[ ! $ranks =~ ^[1-9][0-9]*$ ]]; then
  echo "usage: $0 [RANKS [PROGRAM.py] [ARGUMENT...]]   (default: 2 ranks of example.py)" >&2
  exit 2
fi
program=("${@:2}")
[[ ${2:-} && $2 != -* ]] || program=("$here/example.py" "${program[@]}")

# PYTHON if it is set, else the active environment's, else the one that `make build` made.
if [[ ! ${PYTHON:-} ]]; then
  PYTHON=python3
  if [[ ! ${VIRTUAL_ENV:-} && -x $here/../.venv/bin/python ]]; then
    PYTHON=$here/../.venv/bin/python
  fi
fi

# Ranks that each start a thread for every core slow each other down.
if [[ ! ${OMP_NUM_THREADS:-} ]]; then
  cores=$(nproc)
  export OMP_NUM_THREADS=$((cores > ranks ? cores / ranks : 1))
fi
