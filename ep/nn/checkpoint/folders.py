"""Replaces the checkpoint in a folder in one step, however many files it has.

The ranks write into a hidden folder. One rename of that folder commits the save, and its files
then move up. Until all have, readers look for each file there first.
"""

import contextlib
import fcntl
import os
import re
import shutil
import time
import uuid
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch.distributed as dist

from ep._base.errors import Error, InputError, name_ranks
from ep.comm.collectives import HostCollectives
from ep.comm.group import Group, widest_group
from ep.nn import numbering

_COMMITTED = ".ep-saved"
_STAGING = re.compile(r"\.ep-saving-[0-9a-f]{32}")
# What the first release left behind when it was killed. The first are safetensors' own.
_OLD_LEFTOVERS = re.compile(r"\.tmp[0-9A-Za-z]{6}|([0-9a-f]{32}|index\.json)\.partial")
_LOCK_SECONDS = 900.0
_PEER_SECONDS = 1800.0  # for a live peer's disk; that of torch's gloo groups
_loaded: set[str] = set()


class Origin(NamedTuple):
    """Who saved a checkpoint."""

    ranks: list[int]  # their numbers in the job
    job_size: int
    digest: str  # of the contents


def ranks_of_job(process_group: dist.ProcessGroup | None = None) -> HostCollectives:
    """By default torch's ranks, or without a process group those of `ep.init`."""
    if process_group is None and not dist.is_initialized():
        return ranks_of_group(group) if (group := widest_group()) else HostCollectives()
    if dist.get_rank(process_group) < 0:
        raise InputError("this rank is not in process_group; it must be")
    return HostCollectives.of_process_groups([process_group])


def ranks_of_group(group: Group) -> HostCollectives:
    """They hold the group, whose channel would close if it were collected during a save."""

    def gather(own: Any) -> list[Any]:
        return group._channel.collectives("saving a checkpoint", _PEER_SECONDS).gather(own)

    return HostCollectives(group.rank, group.size, gather)


def list_files(folder: Path) -> dict[str, Path]:
    """Where each file of the folder's last save is, by name. A missing folder has none."""
    files: dict[str, Path] = {}
    for place in (folder, folder / _COMMITTED):
        with contextlib.suppress(FileNotFoundError):
            files |= {path.name: path for path in place.iterdir()}
    return files


def note_loaded(folder: Path) -> None:
    _loaded.add(os.path.realpath(folder))


def _require_successor(
    folder: Path, old_keys: Collection[str], old: Origin | None, keys: Collection[str], new: Origin
) -> Origin:
    """Refuses to replace what other ranks or another program saved. Gives the origin to store."""
    remedy = "each save needs a folder of its own. To replace this checkpoint, delete it first"
    lost = [
        key
        for key in old_keys
        if key not in keys
        and not key.rpartition(".")[2].isdecimal()  # lists may shrink
        and not any(other in keys for other in numbering.other_forms(key))
    ]
    has_resumed = os.path.realpath(folder) in _loaded and len(lost) < len(old_keys)
    if lost and not has_resumed:
        raise InputError(f"it holds {min(lost)}, which this save lacks; {remedy}")
    if old is None or old.job_size != new.job_size:
        return new
    if old.digest == new.digest:  # copies of one model
        return new._replace(ranks=sorted({*old.ranks, *new.ranks}))
    if not set(old.ranks) & set(new.ranks):
        raise InputError(f"it holds what {name_ranks(old.ranks)} saved; {remedy}")
    return new


@contextlib.contextmanager
def replacing(
    folder: Path,
    ranks: HostCollectives,
    keys: Collection[str],
    digest: str,
    last_save: Callable[[], tuple[Collection[str], Origin | None]],
    tidy: Callable[[Path], None] = lambda folder: None,
) -> Iterator[tuple[Path, Origin]]:
    """Collective. Gives the folder to write in, and on rank 0 the origin to store.

    Args:
        keys, digest: of the tensors that all ranks save.
        last_save: reads the keys and the origin of the checkpoint that is replaced.
        tidy: removes the files that the folder's checkpoint does not need.
    """
    job, start, phase = ranks_of_job(), time.time(), f"saving in {folder}"
    numbers, names = zip(*ranks.gather([job.rank, uuid.uuid4().hex]), strict=True)
    staging, origin = folder / f".ep-saving-{names[0]}", Origin(sorted(numbers), job.size, digest)
    with contextlib.ExitStack() as stack:
        with ranks.all_or_none(phase):
            if ranks.rank == 0:
                folder.mkdir(parents=True, exist_ok=True)
                stack.enter_context(_locked(folder))
                _move_up(folder)
                origin = _require_successor(folder, *last_save(), keys, origin)
                tidy(folder)
                _remove_leftovers(folder, start)
                stack.callback(shutil.rmtree, staging, ignore_errors=True)
                staging.mkdir()
        with ranks.all_or_none(phase):
            if not staging.is_dir():
                raise InputError(
                    "it is not the folder that rank 0 writes in; all ranks must name one folder,"
                    " on a file system that they share"
                )
        with ranks.all_or_none(phase):
            yield staging, origin
        with ranks.all_or_none(phase):
            if ranks.rank == 0:
                sync(staging)
                staging.rename(folder / _COMMITTED)
                sync(folder)
                _move_up(folder)
                tidy(folder)


def _move_up(folder: Path) -> None:
    committed = folder / _COMMITTED
    if committed.is_dir():
        for path in sorted(committed.iterdir(), reverse=True):  # an index follows its files
            path.replace(folder / path.name)
        sync(folder)
        shutil.rmtree(committed)


def _remove_leftovers(folder: Path, before: float) -> None:
    for path in folder.iterdir():
        if _STAGING.fullmatch(path.name):
            shutil.rmtree(path, ignore_errors=True)
        elif _OLD_LEFTOVERS.fullmatch(path.name) and path.is_file():
            with contextlib.suppress(FileNotFoundError):
                if path.stat().st_mtime <= before:  # else another program is writing it
                    path.unlink()


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Saves take turns. Where the file system has no locks, the later one removes the earlier
    one's hidden folder, which fails that save."""
    descriptor, deadline = os.open(folder, os.O_RDONLY), time.monotonic() + _LOCK_SECONDS
    try:
        while not _try_lock(descriptor, fcntl.LOCK_EX):
            if time.monotonic() > deadline:
                raise Error(f"another save has been using it for {_LOCK_SECONDS:g} s")
            time.sleep(0.02)
        yield
    finally:
        _try_lock(descriptor, fcntl.LOCK_UN)  # a forked worker may hold the descriptor too
        os.close(descriptor)


def _try_lock(descriptor: int, operation: int) -> bool:
    try:
        fcntl.flock(descriptor, operation | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
