"""Runs a job on every rank: those of a launcher, ones started here, or ones that mpirun starts."""

import contextlib
import importlib.util
import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
import traceback
from collections.abc import Callable, Iterator, Sequence

import torch
import torch.distributed as dist

import ep
from ep import _core
from ep._base import backends
from ep._base.errors import require_int
from ep.comm.launchers import find_launcher
from ep.testing import gloo
from ep.testing.mps import private_mps
from ep.testing.ranks import Rank, Ranks

EXIT_WRONG, EXIT_ERROR, EXIT_INTERRUPTED = 1, 2, 130
# All ranks are here, so MPI needs no network device.
_LOOPBACK = {"FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo", "UCX_NET_DEVICES": "lo"}

Job = Callable[[ep.Group], int]  # gives an exit status, and finds a gloo group of the same ranks


def print_error(error: Exception) -> None:
    if isinstance(error, ep.Error | torch.OutOfMemoryError):
        print(f"ep: error: {error}\n", end="", file=sys.stderr, flush=True)  # in one write
    else:
        traceback.print_exception(error)


@contextlib.contextmanager
def supervising(device: str, size: int) -> Iterator[None]:
    """Around the life of ranks. As exceptions, signals still stop them and the MPS daemon."""
    require_int("--ranks", size, 1, _core.MAX_RANKS)
    with contextlib.ExitStack() as stack:
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) is signal.SIG_DFL:  # nohup's choice stands
                signal.signal(number, signal.default_int_handler)
                stack.callback(signal.signal, number, signal.SIG_DFL)
        with private_mps(size if device == "cuda" else 0):
            yield


def run_on_ranks(job: Job, device: str, size: int | None, default: int) -> int:
    """Gives the exit status."""
    backends.library_path(backends.platform_of(torch.device(device)))
    if find_launcher() is not None:
        return _join_launcher(job, device, size)
    size = size or default
    with supervising(device, size), Ranks(size, _rank_main, job, device) as ranks:
        try:
            # After a failure the others notice, and leave by themselves with no kernel cut short.
            while (message := ranks.receive()) and message[1].code == 0:
                pass
        except KeyboardInterrupt:
            for process in ranks.processes:
                process.terminate()
            raise
    if message is None:
        return 0
    number, ending = message
    if ending.code < 0:
        hint = ", which often means too little memory" * (ending.code == -signal.SIGKILL)
        raise ep.Error(f"rank {number} {ending}{hint}")
    return int(ending.code)


def _rank_main(rank: Rank, job: Job, device: str) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        gloo.join(rank.folder, rank.number, rank.size)
        status = _run(job, ep.init(device))
    except Exception as error:
        # All ranks raise these two, so the first that is not at fault speaks for them.
        at_fault = error.ranks if isinstance(error, ep.PeerError) else ()
        is_first = all(number in at_fault for number in range(rank.number))
        if is_first or not isinstance(error, ep.InputError | ep.PeerError):
            print_error(error)
        status = EXIT_ERROR
    except KeyboardInterrupt:
        status = EXIT_INTERRUPTED
    sys.exit(status)


def _join_launcher(job: Job, device: str, size: int | None) -> int:
    group = ep.init(device)
    if size not in (None, group.size):
        raise ep.InputError(f"--ranks is {size}, but the launcher started {group.size}")
    with tempfile.TemporaryDirectory(prefix="ep-") as folder:
        if group._has_one_loopback:
            gloo.join(group._channel.all_gather(folder, "set-up")[0].value, group.rank, group.size)
        else:
            ep.init_process_group(group, "gloo")
        try:
            status = _run(job, group)
            group._channel.all_gather(None, "the end")  # rank 0's store is in use until here
            return status
        except Exception as error:
            if find_launcher() != "mpirun":
                raise
            print_error(error)
    # A rank that merely exits would wait in MPI_Finalize, and its peers in their collectives.
    sys.modules["mpi4py.MPI"].COMM_WORLD.Abort(EXIT_ERROR)
    return EXIT_ERROR


def _run(job: Job, group: ep.Group) -> int:
    with torch.no_grad():
        status = max(gloo.gather(job(group)))
    dist.destroy_process_group()
    return status


def why_no_mpirun() -> str | None:
    install = "pip install mpi4py mpich"
    if importlib.util.find_spec("mpi4py") is None:
        return f"mpi4py is not installed ({install})"
    return None if _find_mpirun() else f"mpirun is not on PATH ({install}, or set MPIRUN)"


def _find_mpirun() -> str | None:
    if (named := os.environ.get("MPIRUN")) and shutil.which(named) is None:
        raise ep.InputError(f"MPIRUN is {named!r}; it must name a program, such as mpirun")
    # mpi4py prefers an MPI library in its own environment, and mpirun must be of the same MPI.
    return (
        named
        or shutil.which("mpirun", path=sysconfig.get_path("scripts"))
        or shutil.which("mpirun")
    )


def _mpirun_options(mpirun: str, size: int, cores: int) -> list[str]:
    """Ranks are not pinned: on one core, a rank's proxy thread would starve."""
    shown = subprocess.run([mpirun, "--version"], capture_output=True, text=True, errors="replace")
    if re.search("Open ?(MPI|RTE)", shown.stdout + shown.stderr):
        options = f"--host localhost:{size} --oversubscribe --bind-to none --quiet"
        options += " --mca oob_tcp_if_include lo --mca btl_tcp_if_include lo"
        options += " --mca mpi_yield_when_idle 1" * (size > cores)
        return (options + " --allow-run-as-root" * (os.geteuid() == 0)).split()
    if re.search("HYDRA|Intel", shown.stdout + shown.stderr):
        return ["-launcher", "fork", "-hosts", "127.0.0.1", "-localhost", "127.0.0.1"]
    raise ep.Error(
        f"{mpirun} is neither MPICH's nor Open MPI's. Start the ranks with it yourself, as in:"
        f" mpirun -n {size} ep scale"
    )


def run_under_mpirun(arguments: Sequence[str], device: str, size: int) -> int:
    """Starts `ep` with these arguments on this machine, and gives the exit status."""
    backends.library_path(backends.platform_of(torch.device(device)))
    mpirun, cores = str(_find_mpirun()), len(os.sched_getaffinity(0))
    # The ranks must find the same ep as this process, not one that lies in the current folder.
    python = [sys.executable] if {"", os.getcwd()} & set(sys.path) else [sys.executable, "-P"]
    command = [mpirun, *_mpirun_options(mpirun, size, cores), "-n", str(size), *python, "-m", "ep"]
    with supervising(device, size):
        process = subprocess.Popen(
            [*command, *arguments],
            env={**_LOOPBACK, "OMP_NUM_THREADS": str(max(cores // size, 1)), **os.environ},
            stdin=subprocess.DEVNULL,
            start_new_session=True,  # so that it hears of Ctrl-C once, from here
        )
        try:
            status = process.wait()
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(20)
            process.kill()
    return status if status in (0, EXIT_WRONG) else EXIT_ERROR
