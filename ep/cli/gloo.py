"""The gloo group through which a command's ranks share times and findings."""

import contextlib
import datetime
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch.distributed as dist

import ep
from ep.comm import launchers
from ep.nn.parallel.process_group import has_one_loopback, init_process_group

_TIMEOUT = datetime.timedelta(seconds=launchers.SET_UP_TIMEOUT)
_subgroup: dist.ProcessGroup | None = None


def gather(value: Any) -> list[Any]:
    values: list[Any] = [None] * dist.get_world_size(_subgroup)
    dist.all_gather_object(values, value, group=_subgroup)
    return values


def barrier() -> None:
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


def meet_in_folder(folder: str, rank: int, ranks: int) -> None:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    store = Path(folder, "store").as_uri()
    dist.init_process_group(
        "gloo", init_method=store, rank=rank, world_size=ranks, timeout=_TIMEOUT
    )


@contextlib.contextmanager
def meeting(group: ep.Group) -> Iterator[None]:
    """Makes the default process group from the ranks of a launcher, wherever they are."""

    def all_gather(value: Any) -> list[Any]:
        return [message.value for message in group._channel.all_gather(value, "set-up")]

    with contextlib.ExitStack() as stack:
        if has_one_loopback(group):
            own = stack.enter_context(tempfile.TemporaryDirectory()) if group.rank == 0 else None
            meet_in_folder(all_gather(own)[0], group.rank, group.size)
        else:
            init_process_group(group, "gloo")
        yield
        group._channel.all_gather(None, "the end")  # rank 0's store is in use until here
