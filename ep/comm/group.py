"""The ranks that work together, and the device of this one."""

import contextlib
import copy
import functools
import sys
import weakref
from typing import Any

import torch
import torch.distributed as dist

from ep import _core
from ep._base.errors import Error, InputError, PeerError, name_ranks, require_timeout
from ep.comm import fabric, launchers, nodes, peers, votes
from ep.comm.channel import Channel
from ep.comm.devices import DeviceLike, choose_device, device_identity, device_kind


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
        self.old_ranks = tuple(range(self.size))
        self._torch_ranks = _torch_ranks(comm)
        if self.size > _core.MAX_RANKS:
            raise InputError(f"the group has {self.size} ranks; the limit is {_core.MAX_RANKS}")

        if device is None:  # torch binds a group to a GPU without making that the current one
            device = getattr(comm, "bound_device_id", None)
        try:
            self._join(bootstrap.all_gather, device, keep_current=not is_ours)
        except Error as error:
            if not isinstance(error, PeerError):
                # All ranks raise. Rank 0 may serve the others' store, so it must not leave first.
                with contextlib.suppress(RuntimeError, PeerError):
                    bootstrap.all_gather(None)
            raise
        weakref.finalize(self, self._channel.close)
        if self._network is not None and self.rank == 0:
            _announce(self._network.description)

    def _join(self, gather: votes.Gather, device: DeviceLike, *, keep_current: bool) -> None:
        with votes.all_or_none(gather, "finding the nodes"):
            place = nodes.own_place()
        places = [nodes.Place(*each) for each in gather(list(place))]
        self._nodes = nodes.number_nodes(places)

        with votes.all_or_none(gather, "choosing a device"):
            position = sum(each.machine == place.machine for each in places[: self.rank])
            self.device = choose_device(device, position, keep_current=keep_current)
            own = [device_kind(self.device), device_identity(self.device)]
        devices = gather(own)
        kinds = [kind for kind, _ in devices]
        if len(set(kinds)) > 1:
            raise InputError(f"the ranks disagree on device: {kinds}; all must be of one type")
        self._shares_device = [each == own for each in devices]

        loopback = nodes.share_a_namespace(places)
        self._connect(gather, loopback)
        try:
            self._obstacles = peers.find_obstacles(self._channel, self.device)
        except BaseException:
            self._channel.close()
            raise
        if self._obstacles:
            self._channel.close()
            self._part_nodes(gather, loopback)

    @property
    def _ranks_on_device(self) -> int:
        return sum(self._shares_device)

    def _part_nodes(self, gather: votes.Gather, loopback: bool) -> None:
        self._nodes = nodes.part_nodes(self._nodes, self._obstacles)
        cause = peers.describe(self._obstacles)
        try:
            self._connect(gather, loopback)
        except PeerError:
            raise
        except Error as error:
            raise type(error)(f"{cause}, so they need a network, but {error}") from error
        if self.rank == 0:
            count = max(self._nodes) + 1
            _announce(f"{cause}, so the ranks form {count} nodes, joined by a slower network")

    def _connect(self, gather: votes.Gather, loopback: bool) -> None:
        self._network = None
        if max(self._nodes) > 0:
            self._network = _choose_network(gather, self.device, loopback)
        host = None if self._network is None else self._network.host
        self._channel = Channel(self.rank, self._nodes, host, launchers.SET_UP_TIMEOUT)
        self._channel.connect(gather)
        self._channel.all_gather(None, "set-up")  # from here on, nobody needs rank 0's store

    def shrink(self, timeout: float = 60.0) -> "Group":
        """The group of the ranks that are left. Collective among them, after a `PeerError`.

        Ranks keep their order, and the new group's `old_ranks` has each one's number in this group,
        which is finished, as are its exchanges. A rank that has not come within `timeout` seconds
        is left out, and its own call raises `ep.Error`.
        """
        group = copy.copy(self)
        group._channel, group.old_ranks = self._channel.shrink(require_timeout(timeout))
        weakref.finalize(group, group._channel.close)
        group.rank, group.size = group._channel.rank, group._channel.size
        group._nodes, group._torch_ranks = group._channel.nodes, []
        group._shares_device = [self._shares_device[rank] for rank in group.old_ranks]
        group._network = self._network if max(group._nodes) > 0 else None
        return group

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


def _torch_ranks(comm: Any) -> list[int]:
    """The ranks as torch.distributed numbers them, if that is known."""
    with contextlib.suppress(KeyError, ValueError):  # it was made without torch's functions
        if isinstance(comm, dist.ProcessGroup):
            return dist.get_process_group_ranks(comm)
    return []


def _choose_network(gather: votes.Gather, device: torch.device, loopback: bool) -> fabric.Network:
    with votes.all_or_none(gather, "choosing a network between the nodes"):
        network = fabric.choose_network(device, loopback=loopback)
    providers = gather(network.provider)
    if others := [rank for rank, provider in enumerate(providers) if provider != providers[0]]:
        raise Error(
            f"rank 0 chose the libfabric provider {providers[0]}, but {name_ranks(others)} another"
            f" ({providers[others[0]]}); set FI_PROVIDER to one that all nodes have"
        )
    return network


@functools.cache
def _announce(line: str) -> None:
    sys.stderr.write(f"ep: {line}\n")
