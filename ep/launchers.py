"""Finds the launcher that started this process, and gathers one value from each of its ranks."""

import datetime
import functools
import itertools
import json
import os
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch.distributed.rendezvous import rendezvous

from ep.errors import Error, InputError

SET_UP_TIMEOUT = 600.0
_LOCAL_RANK_VARIABLES = (
    "LOCAL_RANK",
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "MPI_LOCALRANKID",
    "MV2_COMM_WORLD_LOCAL_RANK",
    "SLURM_LOCALID",
)
_store_rounds = itertools.count()


@dataclass(frozen=True)
class Bootstrap:
    rank: int
    size: int
    all_gather: Callable[[Any], list[Any]]


def environment_int(name: str) -> int:
    text = os.environ.get(name, "")
    if not text.strip().isdecimal():
        raise InputError(f"the environment variable {name} is {text!r}; it must be a whole number")
    return int(text)


def find_launcher() -> str | None:
    """The innermost one: torchrun and mpirun are often started by srun."""
    environment = os.environ
    if "RANK" in environment and "WORLD_SIZE" in environment:
        return "torchrun"
    if "OMPI_COMM_WORLD_SIZE" in environment or "MPI_LOCALRANKID" in environment:
        return "mpirun"
    if "SLURM_STEP_NUM_TASKS" in environment:
        return "srun"
    return "mpirun" if "PMI_RANK" in environment or "PMIX_RANK" in environment else None


def local_rank() -> int | None:
    return next(
        (environment_int(name) for name in _LOCAL_RANK_VARIABLES if name in os.environ), None
    )


def join_launcher() -> Bootstrap:
    launcher = find_launcher()
    if launcher == "torchrun":
        return _through_store("env://", environment_int("RANK"), environment_int("WORLD_SIZE"))
    if launcher == "srun":
        rank, size = environment_int("SLURM_PROCID"), environment_int("SLURM_STEP_NUM_TASKS")
        return _through_store(_slurm_address(), rank, size)
    if launcher == "mpirun":
        return wrap_communicator(_mpi_world())
    if dist.is_initialized():
        return wrap_communicator(dist.group.WORLD)
    return Bootstrap(0, 1, lambda value: [value])


def wrap_communicator(comm: Any) -> Bootstrap:
    if isinstance(comm, dist.ProcessGroup):

        def all_gather(value: Any) -> list[Any]:
            values: list[Any] = [None] * comm.size()
            dist.all_gather_object(values, value, group=comm)
            return values

        return Bootstrap(comm.rank(), comm.size(), all_gather)
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is not None and isinstance(comm, mpi.Intracomm) and comm != mpi.COMM_NULL:
        return Bootstrap(comm.Get_rank(), comm.Get_size(), comm.allgather)
    raise InputError(
        f"comm is {comm!r}; it must be a torch.distributed group or an mpi4py communicator"
        " that this process belongs to"
    )


def _mpi_world() -> Any:
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise Error(f"under mpirun ep needs mpi4py (pip install mpi4py): {error}") from error
    # Under another MPI's mpirun, every rank would silently run alone.
    name = "OMPI_COMM_WORLD_SIZE" if "OMPI_COMM_WORLD_SIZE" in os.environ else "PMI_SIZE"
    if name in os.environ and environment_int(name) != MPI.COMM_WORLD.Get_size():
        raise Error(
            f"mpirun started {environment_int(name)} ranks ({name}), but mpi4py sees"
            f" {MPI.COMM_WORLD.Get_size()}. It uses {MPI.get_vendor()[0]}: start the program with"
            " that library's mpirun, or set MPI4PY_LIBMPI to this mpirun's libmpi"
        )
    return MPI.COMM_WORLD


@functools.cache
def _open_store(address: str, rank: int, size: int) -> Any:
    """Kept for good: rank 0 may be the server, which a peer's `init_process_group` then shares."""
    timeout = datetime.timedelta(seconds=SET_UP_TIMEOUT)
    try:
        store, _, _ = next(rendezvous(address, rank, size, timeout=timeout))
    except (ValueError, dist.DistError) as error:
        raise Error(f"the ranks could not meet: {error}") from error
    return store


def _through_store(address: str, rank: int, size: int) -> Bootstrap:
    """Uses only torch's store, which leaves the default process group to the program."""
    if size == 1:
        return Bootstrap(0, 1, lambda value: [value])
    store = _open_store(address, rank, size)
    restart = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")

    def all_gather(value: Any) -> list[Any]:
        prefix = f"ep/{restart}/{next(_store_rounds)}"
        store.set(f"{prefix}/{rank}", json.dumps(value))
        return [json.loads(store.get(f"{prefix}/{peer}")) for peer in range(size)]

    return Bootstrap(rank, size, all_gather)


def _slurm_address() -> str:
    environment = os.environ
    nodes = environment.get("SLURM_STEP_NODELIST", "localhost")
    first_node = re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).split(",")[0]
    step = 97 * environment_int("SLURM_JOB_ID") + environment_int("SLURM_STEP_ID")
    host = environment.get("MASTER_ADDR", first_node)
    return f"tcp://{host}:{environment.get('MASTER_PORT', 20000 + step % 10000)}"
