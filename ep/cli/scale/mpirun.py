"""Starts a command again, on this machine, under MPICH's or Open MPI's mpirun."""

import importlib.util
import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
from collections.abc import Sequence

import ep
from ep.cli.mps import private_mps
from ep.cli.ranks import EXIT_ERROR, EXIT_WRONG

_INSTALL = "pip install mpi4py mpich"
_GRACE_SECONDS = 20
# All ranks are here, so MPI needs no network device.
_LOOPBACK = {"FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo", "UCX_NET_DEVICES": "lo"}


def obstacle() -> str | None:
    if importlib.util.find_spec("mpi4py") is None:
        return f"mpi4py is not installed ({_INSTALL})"
    return None if _find() else f"mpirun is not on PATH ({_INSTALL}, or set MPIRUN)"


def _find() -> str | None:
    if named := os.environ.get("MPIRUN"):
        if shutil.which(named) is None:
            raise ep.InputError(f"MPIRUN is {named!r}; it must name a program, such as mpirun")
        return named
    # mpi4py prefers an MPI library in its own environment, and mpirun must be of the same MPI.
    return shutil.which("mpirun", path=sysconfig.get_path("scripts")) or shutil.which("mpirun")


def _options(mpirun: str, ranks: int, cores: int) -> list[str]:
    """Ranks are not pinned: on one core, a rank's proxy thread would starve."""
    shown = subprocess.run([mpirun, "--version"], capture_output=True, text=True, errors="replace")
    version = shown.stdout + shown.stderr
    if re.search("Open ?(MPI|RTE)", version):
        options = f"--host localhost:{ranks} --oversubscribe --bind-to none --quiet"
        options += " --mca oob_tcp_if_include lo --mca btl_tcp_if_include lo"
        options += " --mca mpi_yield_when_idle 1" * (ranks > cores)
        return (options + " --allow-run-as-root" * (os.geteuid() == 0)).split()
    if re.search("HYDRA|Intel", version):
        return ["-launcher", "fork", "-hosts", "127.0.0.1", "-localhost", "127.0.0.1"]
    raise ep.Error(
        f"{mpirun} is neither MPICH's nor Open MPI's. Start the ranks with it yourself, as in:"
        f" mpirun -n {ranks} ep scale"
    )


def run_under_mpirun(arguments: Sequence[str], device: str, ranks: int) -> int:
    """Gives the exit status."""
    mpirun, cores = _find(), len(os.sched_getaffinity(0))
    assert mpirun is not None
    # The ranks must find the same ep as this process, not one that lies in the current folder.
    python = [sys.executable] if {"", os.getcwd()} & set(sys.path) else [sys.executable, "-P"]
    command = [mpirun, *_options(mpirun, ranks, cores), "-n", str(ranks), *python, "-m", "ep"]
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the ranks are stopped
    with private_mps(ranks if device == "cuda" else 0):
        threads = {"OMP_NUM_THREADS": str(max(cores // ranks, 1))}
        # In a session of its own it hears of Ctrl-C once, from here.
        process = subprocess.Popen(
            [*command, *arguments],
            env=_LOOPBACK | threads | dict(os.environ),
            stdin=subprocess.DEVNULL,
            start_new_session=True,
        )
        signal.signal(signal.SIGHUP, signal.default_int_handler)
        try:
            status = process.wait()
        except KeyboardInterrupt:
            process.terminate()
            try:
                process.wait(_GRACE_SECONDS)
            finally:
                process.kill()
            raise
    return status if status in (0, EXIT_WRONG) else EXIT_ERROR
