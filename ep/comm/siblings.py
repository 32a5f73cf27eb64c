"""Sees ranks exit before they have told anybody their process, by watching the launcher's children.

A rank that is missing may be dead or not yet started. So it counts as dead only if its process has
been seen, or if its launcher is known to start all of a machine's ranks at once.
"""

import contextlib
import itertools
import math
import os
import time
from collections.abc import Iterator
from pathlib import Path

_TORCHRUN = {b"torchrun", b"torch.distributed.run", b"torch.distributed.launch"}
_SCAN_SECONDS = 0.5
_START_SECONDS = 3.0  # that a launcher may take between two ranks


class Siblings:
    """The ranks that were started by the same process as this one."""

    def __init__(self, rank: int, size: int) -> None:
        self._processes: dict[int, int] = {}  # by rank, the last one seen
        self._missing_since: dict[int, float] = {}
        self._scanned_at = -math.inf
        self._launcher: int | None = None
        self._local_ranks: set[int] = set()  # empty unless the launcher is a known one
        with contextlib.suppress(OSError, KeyError, ValueError):  # then nothing is known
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
        lineage = list(_lineage())
        kind, launcher, child = None, lineage[1:2], lineage[0]
        for below, above in itertools.pairwise(lineage):
            if kind := _kind_of_launcher(above):
                launcher, child = [above], below
                break
        own = _environment(child)
        self._rank_name, size_name = "RANK", "WORLD_SIZE"
        self._job = {name: own.get(name) for name in ("MASTER_ADDR", "MASTER_PORT")}
        if kind == "slurm":
            self._rank_name, size_name = "SLURM_PROCID", "SLURM_STEP_NUM_TASKS"
        if not launcher or (int(own[self._rank_name]), int(own[size_name])) != (rank, size):
            return  # a program in between has numbered the ranks its own way
        self._launcher = launcher[0]
        if kind == "slurm":
            self._local_ranks = set(map(int, own["SLURM_GTIDS"].split(",")))
        elif kind is not None:
            first = rank - int(own["LOCAL_RANK"])
            self._local_ranks = set(range(first, first + int(own["LOCAL_WORLD_SIZE"])))

    def _missing(self, launcher: int) -> set[int]:
        ranks = {pid: self._rank_of(pid) for pid in _children(launcher)}
        self._processes |= {rank: pid for pid, rank in ranks.items() if rank is not None}
        missing = {rank for rank, pid in self._processes.items() if not is_alive(pid)}
        # A child that does not show its rank, as after setproctitle, could be any of them.
        if set(ranks.values()) <= self._local_ranks:
            missing |= self._local_ranks - self._processes.keys()
        return missing

    def _rank_of(self, pid: int) -> int | None:
        with contextlib.suppress(OSError, KeyError, ValueError):
            found = _environment(pid)
            if all(found.get(name) == value for name, value in self._job.items()):
                return int(found[self._rank_name])
        return None


def own_process() -> int:
    """/proc has the last word on a process's number: it may be of an outer namespace."""
    return int(os.readlink("/proc/self"))


def is_alive(pid: int) -> bool:
    return _parent_of(pid) is not None


def _parent_of(pid: int) -> int | None:
    """None for a process that has ended."""
    with contextlib.suppress(FileNotFoundError, ProcessLookupError, PermissionError):
        state, parent = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[:2]
        return None if state in b"ZX" else int(parent)
    return None


def _lineage() -> Iterator[int]:
    pid: int | None = own_process()
    while pid:
        yield pid
        pid = _parent_of(pid)


def _children(parent: int) -> list[int]:
    pids = (int(name) for name in os.listdir("/proc") if name.isdecimal())
    return [pid for pid in pids if _parent_of(pid) == parent]


def _kind_of_launcher(pid: int) -> str | None:
    if os.environ.get("EP_LAUNCHER_PID") == str(pid):
        return "torchrun"
    with contextlib.suppress(OSError):
        if Path(f"/proc/{pid}/comm").read_bytes() == b"slurmstepd\n":
            return "slurm"
        words = Path(f"/proc/{pid}/cmdline").read_bytes().split(b"\0")[:3]
        if words[1:2] != [b"-c"] and _TORCHRUN & set(map(os.path.basename, words)):
            return "torchrun"
    return None


def _environment(pid: int) -> dict[str, str]:
    """As the process was started with it."""
    entries = os.fsdecode(Path(f"/proc/{pid}/environ").read_bytes()).split("\0")
    return dict(entry.partition("=")[::2] for entry in entries)
