"""The gloo group through which ranks share their times and findings."""

import contextlib
import datetime
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

import torch.distributed as dist

from ep.comm.launchers import SET_UP_TIMEOUT

_Value = TypeVar("_Value")
_subgroup: dist.ProcessGroup | None = None


def join(folder: str, rank: int, size: int) -> None:
    """Makes the default process group on one machine. Unlike a port, a folder can be private."""
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    store, timeout = Path(folder, "store").as_uri(), datetime.timedelta(seconds=SET_UP_TIMEOUT)
    dist.init_process_group("gloo", store, timeout, size, rank)


def gather(value: _Value) -> list[_Value]:
    if not dist.is_initialized():
        return [value]
    values: list[Any] = [None] * dist.get_world_size(_subgroup)
    dist.all_gather_object(values, value, group=_subgroup)
    return values


def barrier() -> None:
    if dist.is_initialized():
        dist.barrier(_subgroup)


@contextlib.contextmanager
def among(subgroup: dist.ProcessGroup) -> Iterator[None]:
    """Inside, `gather` and `barrier` span only these ranks."""
    global _subgroup
    outer, _subgroup = _subgroup, subgroup
    try:
        yield
    finally:
        _subgroup = outer
