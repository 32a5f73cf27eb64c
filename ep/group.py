"""The ranks that work together, and the device of this one."""

import os
import weakref
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from ep import _core, backends, channel, launchers
from ep.errors import Error, InputError

DeviceLike = torch.device | str | int | None


class Group:
    """Wraps a torch.distributed group or an mpi4py communicator. Collective.

    `comm` is used here and never again. With no `device`, a process that already uses a GPU keeps
    it; otherwise the choice is that of `ep.init`.
    """

    def __init__(self, comm: Any, device: DeviceLike = None) -> None:
        is_ours = isinstance(comm, launchers.Bootstrap)
        bootstrap = comm if is_ours else launchers.wrap_communicator(comm)
        self.rank: int = bootstrap.rank
        self.size: int = bootstrap.size
        if self.size > _core.MAX_RANKS:
            raise InputError(f"the group has {self.size} ranks; the limit is {_core.MAX_RANKS}")

        with channel.listen() as (listener, name):
            peers = bootstrap.all_gather([_node_identity(self.rank), name])
            _require_one_node([node for node, _ in peers])
            names = [name for _, name in peers]
            self._channel = channel.Channel.connect(
                self.rank, listener, names, launchers.SET_UP_TIMEOUT
            )
        weakref.finalize(self, self._channel.close)

        with self._channel.all_or_none("choosing a device"):
            self.device = _choose_device(device, self.rank, keep_current=not is_ours)
        own = [self.device.type, device_identity(self.device)]
        devices = [message.value for message in self._channel.all_gather(own, "set-up")]
        kinds = [kind for kind, _ in devices]
        if len(set(kinds)) > 1:
            raise InputError(f"the ranks disagree on device: {kinds}; all must be of one type")
        self._ranks_on_device = devices.count(own)

    def __repr__(self) -> str:
        return f"Group(rank={self.rank}, size={self.size}, device={self.device})"


def init(device: DeviceLike = None) -> Group:
    """Joins the ranks of torchrun, mpirun or srun, or runs alone. Collective.

    This rank's device is a GPU if there is one, by local rank, and becomes torch's current one.
    """
    group = Group(launchers.join_launcher(), device)
    if group.device.type == "cuda":
        torch.cuda.set_device(group.device)
    return group


def _choose_device(wanted: DeviceLike, rank: int, *, keep_current: bool) -> torch.device:
    if wanted is None:
        wanted = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device("cuda", wanted) if isinstance(wanted, int) else torch.device(wanted)
    except (RuntimeError, TypeError):
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise InputError(f"device is {wanted!r}; it must be 'cpu', 'cuda' or 'cuda:N'")
    backends.load_backend(backends.platform_of(device))
    if device.type == "cpu":
        return torch.device("cpu")

    count = torch.cuda.device_count()
    if (device.index or 0) >= count:
        raise InputError(
            f"device is {wanted!r}, but torch {torch.__version__} sees {count} GPUs; check the"
            " driver, CUDA_VISIBLE_DEVICES and that torch is a GPU build, or use 'cpu'"
        )
    if device.index is not None:
        return device
    if keep_current and torch.cuda.is_initialized():
        return torch.device("cuda", torch.cuda.current_device())
    local_rank = launchers.local_rank()
    if local_rank is None:
        local_rank = dist.get_rank() if dist.is_initialized() else rank
    return torch.device("cuda", local_rank % count)


def device_identity(device: torch.device) -> str:
    return "cpu" if device.type == "cpu" else str(torch.cuda.get_device_properties(device).uuid)


def _node_identity(rank: int) -> str:
    """Equal for ranks that can reach each other's sockets, and so map each other's memory."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    part = 0
    if os.environ.get("EP_RANKS_PER_NODE"):
        part = rank // max(launchers.environment_int("EP_RANKS_PER_NODE"), 1)
    return f"{boot} {os.readlink('/proc/self/ns/net')} {part}"


def _require_one_node(nodes: list[str]) -> None:
    if len(set(nodes)) > 1:
        raise Error(
            f"the ranks are on {len(set(nodes))} nodes (machines, network namespaces or parts made"
            " by EP_RANKS_PER_NODE), and this version of ep works within one. Give ep.Group a"
            " subgroup for each node"
        )
