"""Finds the launcher that started this process, and gathers one value from each of its ranks."""

import datetime
import functools
import itertools
import os
import re
import sys
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch.distributed import PrefixStore, TCPStore  # type: ignore[attr-defined]

from ep._base.errors import Error, InputError, PeerError, require_int
from ep.comm.bootstrap import ProcessGroupGather, StoreGather, call_torch, name_store
from ep.comm.collectives import HostCollectives
from ep.comm.processes import LocalRanks

SET_UP_TIMEOUT = 600.0
_LOCAL_RANK_VARIABLES = (
    "LOCAL_RANK",
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "MPI_LOCALRANKID",
    "MV2_COMM_WORLD_LOCAL_RANK",
    "SLURM_LOCALID",
)
_store_joins = itertools.count()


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


def join_launcher() -> HostCollectives:
    launcher = find_launcher()
    if launcher == "torchrun":
        return _through_store(_given_address, *map(environment_int, ("RANK", "WORLD_SIZE")))
    if launcher == "srun":
        rank, size = environment_int("SLURM_PROCID"), environment_int("SLURM_STEP_NUM_TASKS")
        return _through_store(_slurm_address, rank, size)
    if launcher == "mpirun":
        return wrap_communicator(_mpi_world())
    if dist.is_initialized():
        return wrap_communicator(dist.group.WORLD)
    return HostCollectives()


def wrap_communicator(comm: Any) -> HostCollectives:
    if isinstance(comm, dist.ProcessGroup):
        rank, size = comm.rank(), comm.size()
        # Only torch's MPI back end has no store. It gathers on the CPU, as gloo does.
        if "cpu:gloo" in _backends_of(comm) or (store := comm.get_group_store()) is None:
            return HostCollectives(rank, size, ProcessGroupGather(comm))
        # NCCL's collectives would run on the current GPU, which may not be this rank's yet.
        prefix = f"ep/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}/of {size}"
        store = PrefixStore(f"{prefix}/{store.add(f'{prefix}/joins of {rank}', 1)}", store)
        return HostCollectives(rank, size, StoreGather(store, rank, size, (), SET_UP_TIMEOUT))
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is not None and isinstance(comm, mpi.Intracomm) and comm != mpi.COMM_NULL:
        return HostCollectives(comm.Get_rank(), comm.Get_size(), comm.allgather)
    raise InputError(
        f"comm is {comm!r}; it must be a torch.distributed group or an mpi4py communicator"
        " that this process belongs to"
    )


def _backends_of(comm: dist.ProcessGroup) -> str:
    try:
        return dist.get_backend_config(comm)
    except (KeyError, ValueError):  # it was made without torch.distributed's functions
        return ""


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
def _open_store(host: str, port: int, rank: int, size: int, server: tuple[int, ...]) -> Any:
    """Kept for good: rank 0 may be the server, which a peer's `init_process_group` then shares."""
    connect = functools.partial(
        TCPStore,
        host,
        port,
        size,
        is_master=rank in server,
        timeout=datetime.timedelta(seconds=SET_UP_TIMEOUT),
        wait_for_workers=False,  # that wait could not name a rank that never comes
        multi_tenant=True,
        use_libuv=os.environ.get("USE_LIBUV", "1") == "1",
    )
    exited = LocalRanks(rank, size).exited
    try:
        return call_torch(connect, lambda: [*{*exited()} & {*server}], SET_UP_TIMEOUT, server)
    except RuntimeError as error:
        text = f"the ranks could not meet at {host}:{port}, {name_store(server)}: {error}"
        raise (PeerError(text, server) if server and rank not in server else Error(text)) from error


def _through_store(address: Callable[[], tuple[str, int]], rank: int, size: int) -> HostCollectives:
    """Uses only torch's store, which leaves the default process group to the program."""
    if rank >= size:
        raise InputError(f"the launcher calls this rank {rank} of {size}; it must be below that")
    if size == 1:
        return HostCollectives()
    server = () if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True" else (0,)
    restart = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    store = _open_store(*address(), rank, size, server)
    store = PrefixStore(f"ep/{restart}/{next(_store_joins)}", store)
    return HostCollectives(rank, size, StoreGather(store, rank, size, server, SET_UP_TIMEOUT))


def _given_address() -> tuple[str, int]:
    if not (host := os.environ.get("MASTER_ADDR")):
        raise InputError(
            "the environment variable MASTER_ADDR is unset; it must name rank 0's host"
        )
    return host, _given_port()


def _given_port() -> int:
    return require_int("MASTER_PORT", environment_int("MASTER_PORT"), 1, 65535)


def _slurm_address() -> tuple[str, int]:
    environment = os.environ
    nodes = environment.get("SLURM_STEP_NODELIST", "localhost")
    first_node = re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).split(",")[0]
    step = 97 * environment_int("SLURM_JOB_ID") + environment_int("SLURM_STEP_ID")
    port = _given_port() if "MASTER_PORT" in environment else 20000 + step % 10000
    return environment.get("MASTER_ADDR", first_node), port
