"""Makes torch's default process group from an `ep.Group`, whatever has launched its ranks."""

import atexit
import datetime
import os
import socket
import sys
from typing import Any

import torch.distributed as dist

from ep._base.errors import InputError, require_timeout
from ep.comm import fabric, launchers, listener
from ep.comm.group import Group

_PHASE = "making the process group"


def init_process_group(
    group: Group, backend: str | None = None, *, timeout: float = launchers.SET_UP_TIMEOUT
) -> None:
    """Makes torch's default process group of these ranks, unless there is one. Collective.

    Args:
        backend: by default NCCL on GPUs, and gloo on the CPU.
    """
    if not isinstance(group, Group):
        raise InputError(f"group is a {type(group).__name__}; it must be an ep.Group")
    if dist.is_initialized():
        return
    patience = datetime.timedelta(seconds=require_timeout(timeout))
    backend = backend or ("nccl" if group.device.type == "cuda" else "gloo")
    host, interface = "127.0.0.1", "lo"
    if not group._has_one_loopback:
        assert group._network is not None
        host = group._network.host
        interface = fabric.survey().interfaces[host]
    # gloo's own choice is the host name's address, which is often a loopback one.
    os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    if "nccl" in backend and group._ranks_on_device > 1:
        # NCCL shares a GPU only between ranks that it takes for different machines. gloo would
        # not mind, but torch 2.11 crashes when it gathers a GPU's DTensor over gloo.
        os.environ["NCCL_HOSTID"] = f"{socket.gethostname()}-{group.rank}"
        os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)
    with group._channel.all_or_none(_PHASE) as address:
        store = _serve_store(host, patience) if group.rank == 0 else None
        address += [host, store.port] if store else []
    dist.init_process_group(
        backend,
        store=store or dist.TCPStore(address[0], address[1], timeout=patience),  # type: ignore[attr-defined]
        rank=group.rank,
        world_size=group.size,
        timeout=patience,
    )
    group._channel.all_gather(None, _PHASE)  # rank 0 serves the store, so it must not leave first
    atexit.unregister(_destroy)
    atexit.register(_destroy)


def _destroy() -> None:
    """The program has not made the group, so it will not end it. After an error that could hang."""
    if dist.is_initialized() and not hasattr(sys, "last_value"):
        dist.destroy_process_group()


def _serve_store(host: str, timeout: datetime.timedelta) -> Any:
    """On a socket of our own, since torch's would listen on every interface."""
    server = listener.listen_on_host(host)
    return dist.TCPStore(  # type: ignore[attr-defined]
        host,
        server.getsockname()[1],
        is_master=True,
        timeout=timeout,
        wait_for_workers=False,
        master_listen_fd=server.detach(),
    )
