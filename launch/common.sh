# Sourced by the launch scripts. Reads `[RANKS [PROGRAM] [ARGUMENT...]]` into `ranks` and `program`.
# PROGRAM is a file, or `-m MODULE`. A script with arguments before these names them in `leading`.

here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)

usage() {
  echo "$0: $1" >&2
  echo "usage: $0 ${leading:+$leading }[RANKS [PROGRAM.py | -m MODULE] [ARGUMENT...]]" >&2
  echo "The default is 2 ranks of example.py${leading:+ on each node}." >&2
  exit 2
}

require_count() {
  [[ $2 =~ ^[1-9][0-9]*$ ]] || usage "$1 is '$2'; it must be a whole number from 1"
}

ranks=${1:-2}
require_count RANKS "$ranks"
program=("${@:2}")
[[ ${2:-} && ($2 != -* || $2 == -m) ]] || program=("$here/example.py" "${program[@]}")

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

# mpi4py prefers an MPI library in its own environment, and mpirun must be of the same MPI.
find_mpirun() {
  if [[ ! ${MPIRUN:-} ]]; then
    MPIRUN=$("$PYTHON" -c 'import sysconfig; print(sysconfig.get_path("scripts"))')/mpirun
    [[ -x $MPIRUN ]] || MPIRUN=mpirun
  fi
  if ! command -v "$MPIRUN" >/dev/null; then
    echo "$0: $MPIRUN was not found: pip install mpi4py mpich, or set MPIRUN" >&2
    exit 1
  fi
}

is_open_mpi() {
  [[ $("$MPIRUN" --version 2>&1) =~ Open\ ?(MPI|RTE) ]]
}

# For other machines, whose PATH may lack this environment. A link stays one: it marks a venv.
find_python() {
  local found
  found=$(type -P "$PYTHON") || usage "PYTHON is '$PYTHON', which is not a program"
  PYTHON=$(realpath --no-symlinks "$found")
}
