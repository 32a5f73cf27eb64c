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
from ep.comm import fabric, launchers, listener, nodes, nvlink, peers
from ep.comm.channel import Channel
from ep.comm.collectives import HostCollectives
from ep.comm.devices import DeviceLike, choose_device, device_identity, device_kind

_groups: "weakref.WeakKeyDictionary[Group, None]" = weakref.WeakKeyDictionary()  # the oldest first


class Group:
    """Wraps a torch.distributed group or an mpi4py communicator. Collective.

    `comm` is used here and never again. With no `device`, a process that already uses a GPU keeps
    it; otherwise the choice is that of `ep.init`.
    """

    _is_new = False  # from `ep.rejoin`, and so without a connection to any other rank

    def __init__(self, comm: Any, device: DeviceLike = None) -> None:
        is_ours = isinstance(comm, HostCollectives)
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
            self._join(bootstrap, device, keep_current=not is_ours)
        except Error as error:
            if not isinstance(error, PeerError):
                # All ranks raise. Rank 0 may serve the others' store, so it must not leave first.
                with contextlib.suppress(RuntimeError, PeerError):
                    bootstrap.gather(None)
            raise
        self._register()
        if self._network is not None and self.rank == 0 and max(self._nodes) > 0:
            _announce(self._network.summary)

    def _join(self, comm: HostCollectives, device: DeviceLike, *, keep_current: bool) -> None:
        with comm.all_or_none("finding the nodes") as places:
            places.append(list(place := nodes.own_place()))
        self._places = [nodes.Place(*each) for each in places]
        self._nodes = nodes.number_nodes(self._places)

        with comm.all_or_none("choosing a device") as self._devices:
            position = sum(each.machine == place.machine for each in self._places[: self.rank])
            self.device = choose_device(device, position, keep_current=keep_current)
            self._devices.append([device_kind(self.device), device_identity(self.device)])
        if len(set(kinds := [kind for kind, _ in self._devices])) > 1:
            raise InputError(f"the ranks disagree on device: {kinds}; all must be of one type")

        with contextlib.ExitStack() as stack:
            self._connect(comm)
            stack.callback(self._channel.close)
            self._obstacles = peers.find_obstacles(self._channel, self.device)
            if not self._obstacles:
                stack.pop_all()
        if self._obstacles:
            self._part_nodes(comm)
        # The nodes as they are without NVLink between machines. Only these pass descriptors.
        self._machines = self._nodes
        if not self._has_one_loopback:
            with contextlib.ExitStack() as stack:
                stack.callback(self._channel.close)
                self._join_domains()
                stack.pop_all()

    def _join_domains(self) -> None:
        cause = nvlink.join_domains(self._channel, self._places, self.device)
        self._nodes = self._channel.nodes
        if self.rank == 0 and cause:
            _announce(f"machines of one NVLink domain stay separate nodes, since {cause}")
        elif self.rank == 0 and self._nodes != self._machines:
            before, count = max(self._machines) + 1, max(self._nodes) + 1
            _announce(f"NVLink joins {before} machines into {count} node{'s' * (count > 1)}")

    def _nodes_for(self, on_failure: object) -> tuple[int, ...]:
        """A machine that fails takes its memory along, and with it the kernels that read that."""
        return self._machines if on_failure == "mask" else self._nodes

    def _part_nodes(self, comm: HostCollectives) -> None:
        self._nodes = nodes.part_nodes(self._nodes, self._obstacles)
        cause = peers.describe(self._obstacles)
        try:
            self._connect(comm)
        except PeerError:
            raise
        except Error as error:
            raise type(error)(f"{cause}, so they need a network, but {error}") from error
        self._channel.all_gather(None, "set-up")  # from here on, nobody needs rank 0's store
        if self.rank == 0:
            count = max(self._nodes) + 1
            _announce(f"{cause}, so the ranks form {count} nodes, joined by a slower network")

    def _connect(self, comm: HostCollectives) -> None:
        self._network = None
        if max(self._nodes) > 0:
            self._network = _choose_network(comm, self.device, self._has_one_loopback)
        host, timeout = self._network.host if self._network else None, launchers.SET_UP_TIMEOUT
        connections = listener.connect_all(comm, self._nodes, host, timeout)
        self._channel = Channel(self.rank, self._nodes, connections, timeout)

    def _register(self) -> None:
        _groups[self] = None
        weakref.finalize(self, self._channel.close)

    @property
    def _ranks_on_device(self) -> int:
        return self._devices.count(self._devices[self.rank])

    @property
    def _has_one_loopback(self) -> bool:
        """Whether the ranks are on one machine, in one network namespace."""
        return nodes.share_a_namespace(self._places)

    def shrink(self, timeout: float = 60.0) -> "Group":
        """The group of the ranks that are left. Collective among them, after a `PeerError`.

        Ranks keep their order, and the new group's `old_ranks` has each one's number in this group,
        which is finished, as are its exchanges. A rank that has not come within `timeout` seconds
        is left out, and its own call raises `ep.Error`.
        """
        group = copy.copy(self)
        group._channel, group.old_ranks = self._channel.shrink(require_timeout(timeout))
        group._register()
        group.rank, group.size = group._channel.rank, group._channel.size
        group._nodes, group._torch_ranks = group._channel.nodes, []
        group._places = [self._places[rank] for rank in group.old_ranks]
        group._devices = [self._devices[rank] for rank in group.old_ranks]
        group._machines = nodes.renumber(self._machines[rank] for rank in group.old_ranks)
        group._network = self._network if max(group._machines) > 0 else None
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


def widest_group() -> Group | None:
    """This process's largest, and of several such the newest."""
    live = [g for g in _groups if not (g._channel.refusal or g._channel.plane.is_closed)]
    return max(reversed(live), key=lambda group: group.size, default=None)


def _choose_network(comm: HostCollectives, device: torch.device, loopback: bool) -> fabric.Network:
    with comm.all_or_none("choosing a network between the nodes") as providers:
        network = fabric.choose_network(device, loopback=loopback)
        providers.append(network.provider)
    if others := [rank for rank, provider in enumerate(providers) if provider != providers[0]]:
        raise Error(
            f"rank 0 chose the provider {providers[0]}, but {name_ranks(others)} another"
            f" ({providers[others[0]]}); set FI_PROVIDER to one that all nodes have"
        )
    return network.beside(comm.gather(network.obstacle))


@functools.cache
def _announce(line: str) -> None:
    sys.stderr.write(f"ep: {line}\n")
