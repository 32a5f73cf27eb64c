"""Runs a command's job on every rank: those of a launcher, or ones started here."""

import argparse
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess

import torch
import torch.distributed as dist

import ep
from ep import _core
from ep._base import backends
from ep._base.errors import require_int
from ep.cli import gloo
from ep.cli.gloo import gather as gather
from ep.cli.mps import private_mps
from ep.comm import launchers

EXIT_WRONG = 1
EXIT_ERROR = 2
EXIT_INTERRUPTED = 130
_GRACE_SECONDS = 20

# Says whether its results were right.
Job = Callable[[ep.Group], bool]


def print_error(error: BaseException) -> None:
    sys.stderr.write(f"ep: error: {error}\n")


def choose_device(options: argparse.Namespace) -> str:
    # Counting, unlike is_available(), leaves the driver alone until MPS has been started.
    return str(options.device or ("cuda" if torch.cuda.device_count() else "cpu"))


def default_ranks(device: str, on_one_device: int) -> int:
    gpus = torch.cuda.device_count() if device == "cuda" else 0
    return gpus if gpus > 1 else on_one_device


def run_on_ranks(job: Job, device: str, ranks: int | None, default: int) -> int:
    """Gives the exit status. The job finds a gloo process group of the same ranks."""
    backends.library_path(backends.platform_of(torch.device(device)))
    if launchers.find_launcher() is not None:
        return _join_launcher(job, device, ranks)
    ranks = require_int("--ranks", ranks or default, 1, _core.MAX_RANKS)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["ep.cli.main"])
    with (
        private_mps(ranks if device == "cuda" else 0),
        tempfile.TemporaryDirectory(prefix="ep-") as folder,
    ):
        processes: list[BaseProcess] = [
            context.Process(target=_rank_main, args=(job, device, rank, ranks, folder))
            for rank in range(ranks)
        ]
        return _supervise(processes)


def _supervise(processes: list[BaseProcess]) -> int:
    # As an exception, SIGTERM still stops the ranks and the MPS daemon.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        for process in processes:
            process.start()
        while (alive := [p for p in processes if p.exitcode is None]) and not any(
            p.exitcode for p in processes
        ):
            wait([process.sentinel for process in alive])
    except KeyboardInterrupt:
        for process in processes:
            if process.pid is not None and process.is_alive():
                process.terminate()
        raise
    finally:
        # The others notice a failed peer and leave by themselves, with no kernel cut short.
        deadline = time.monotonic() + _GRACE_SECONDS
        for process in processes:
            if process.pid is not None:
                process.join(max(deadline - time.monotonic(), 0))
                process.kill()
    for rank, process in enumerate(processes):
        if (process.exitcode or 0) < 0:
            name = signal.Signals(-(process.exitcode or 0)).name
            hint = ", which often means too little memory" if name == "SIGKILL" else ""
            raise ep.Error(f"rank {rank} was ended by {name}{hint}")
    return max(EXIT_ERROR if p.exitcode is None else p.exitcode for p in processes)


def _rank_main(job: Job, device: str, rank: int, ranks: int, folder: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent passes Ctrl-C on, once
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    torch.set_num_threads(max(len(os.sched_getaffinity(0)) // ranks, 1))
    try:
        gloo.meet_in_folder(folder, rank, ranks)
        status = _run_job(job, ep.init(device))
    except (ep.Error, torch.OutOfMemoryError) as error:
        if rank == 0 or not isinstance(error, ep.InputError | ep.PeerError):
            print_error(error)
        status = EXIT_ERROR
    except KeyboardInterrupt:
        status = EXIT_INTERRUPTED
    sys.exit(status)


def _join_launcher(job: Job, device: str, ranks: int | None) -> int:
    group = ep.init(device)
    if ranks not in (None, group.size):
        raise ep.InputError(f"--ranks is {ranks}, but the launcher started {group.size}")
    with gloo.meeting(group):
        return _run_job(job, group)


def _run_job(job: Job, group: ep.Group) -> int:
    with torch.no_grad():
        right = all(gather(job(group)))
    dist.destroy_process_group()
    return 0 if right else EXIT_WRONG
