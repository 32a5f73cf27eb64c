"""Sees ranks exit before they have told anybody their process, by watching the launcher's children.

A rank that is missing may be dead or not yet started. So it counts as dead only if its process has
been seen, or if its launcher is known to start all of a machine's ranks at once.
"""

import contextlib
import itertools
import math
import os
import time

import psutil

_TORCHRUN = {"torchrun", "torch.distributed.run", "torch.distributed.launch"}
_SCAN_SECONDS = 0.5
_START_SECONDS = 3.0  # that a launcher may take between two ranks


class LocalRanks:
    """The ranks that were started by the same process as this one."""

    def __init__(self, rank: int, size: int) -> None:
        self._processes: dict[int, int] = {}  # by rank, the last one seen
        self._missing_since: dict[int, float] = {}
        self._scanned_at = -math.inf
        self._launcher: psutil.Process | None = None
        self._expected: set[int] = set()  # empty unless the launcher is a known one
        with contextlib.suppress(psutil.Error, KeyError, ValueError):  # then nothing is known
            self._find_launcher(rank, size)

    def exited(self) -> list[int]:
        now = time.monotonic()
        if self._launcher is not None and now - self._scanned_at > _SCAN_SECONDS:
            missing = self._missing(self._launcher)
            self._missing_since = {rank: self._missing_since.get(rank, now) for rank in missing}
            self._scanned_at = now
        earlier = self._scanned_at - _START_SECONDS
        return sorted(rank for rank, since in self._missing_since.items() if since < earlier)

    def _find_launcher(self, rank: int, size: int) -> None:
        process = psutil.Process(own_pid())
        pairs = list(itertools.pairwise([process, *process.parents()]))
        child, launcher = next((pair for pair in pairs if _kind_of(pair[1])), (process, None))
        kind, own = launcher and _kind_of(launcher), child.environ()
        self._rank_name, size_name = "RANK", "WORLD_SIZE"
        self._job = {name: own.get(name) for name in ("MASTER_ADDR", "MASTER_PORT")}
        if kind == "slurm":
            self._rank_name, size_name = "SLURM_PROCID", "SLURM_STEP_NUM_TASKS"
        if (int(own[self._rank_name]), int(own[size_name])) != (rank, size):
            return  # a program in between has numbered the ranks its own way
        self._launcher = launcher or process.parent()
        if kind == "slurm":
            self._expected = set(map(int, own["SLURM_GTIDS"].split(",")))
        elif kind:
            first = rank - int(own["LOCAL_RANK"])
            self._expected = set(range(first, first + int(own["LOCAL_WORLD_SIZE"])))

    def _missing(self, launcher: psutil.Process) -> set[int]:
        ranks = {}
        with contextlib.suppress(psutil.Error):
            ranks = {c.pid: self._rank_of(c) for c in launcher.children() if is_alive(c.pid)}
        self._processes |= {rank: pid for pid, rank in ranks.items() if rank is not None}
        missing = {rank for rank, pid in self._processes.items() if not is_alive(pid)}
        # A child that does not show its rank, as after setproctitle, could be any of them.
        if ranks and set(ranks.values()) <= self._expected:
            missing |= self._expected - self._processes.keys()
        return missing

    def _rank_of(self, process: psutil.Process) -> int | None:
        with contextlib.suppress(psutil.Error, KeyError, ValueError):
            found = process.environ()
            if all(found.get(name) == value for name, value in self._job.items()):
                return int(found[self._rank_name])
        return None


def own_pid() -> int:
    """/proc has the last word on a process's number: it may be of an outer namespace."""
    return int(os.readlink("/proc/self"))


def is_alive(pid: int) -> bool:
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).status() not in (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD)
    return False


def _kind_of(launcher: psutil.Process) -> str | None:
    if os.environ.get("EP_LAUNCHER_PID") == str(launcher.pid):
        return "torchrun"
    with contextlib.suppress(psutil.Error):
        if launcher.name() == "slurmstepd":
            return "slurm"
        words = launcher.cmdline()[:3]
        if words[1:2] != ["-c"] and _TORCHRUN & set(map(os.path.basename, words)):
            return "torchrun"
    return None
