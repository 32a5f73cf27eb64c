"""The gloo group through which a command's ranks share times and findings."""

import contextlib
import datetime
import os
import socket
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch._C._distributed_c10d import TCPStore

import ep
from ep import fabric, launchers, nodes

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


def has_one_loopback(group: ep.Group) -> bool:
    """Whether the ranks are on one machine, in one network namespace. Collective."""
    places = group._channel.all_gather(nodes.own_place(), "set-up")
    return nodes.share_a_namespace([nodes.Place(*message.value) for message in places])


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
            assert group._network is not None
            host = group._network.host
            # gloo's own choice is the host name's address, which is often a loopback one.
            os.environ.setdefault("GLOO_SOCKET_IFNAME", fabric.survey().interfaces[host])
            store = _serve_store(host) if group.rank == 0 else None
            host, port = all_gather([host, store.port if store else None])[0]
            store = store or TCPStore(host, port, timeout=_TIMEOUT)
            dist.init_process_group(
                "gloo", store=store, rank=group.rank, world_size=group.size, timeout=_TIMEOUT
            )
        yield
        group._channel.all_gather(None, "the end")  # rank 0's store is in use until here


def _serve_store(host: str) -> TCPStore:
    """On a socket of our own, since torch's would listen on every interface."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, 0), family=family)
    return TCPStore(
        host,
        listener.getsockname()[1],
        is_master=True,
        timeout=_TIMEOUT,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )
