"""How a new process and the ranks that serve find each other: through a store, with no launcher."""

import itertools
import json
import secrets
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias, TypeVar

import torch
import torch.distributed as dist

from ep._base.errors import Error, InputError, require_int, require_timeout
from ep.comm import fabric, listener, nodes
from ep.comm.bootstrap import call_torch
from ep.comm.channel import Channel
from ep.comm.collectives import HostCollectives
from ep.comm.devices import DeviceLike, choose_device, device_identity, device_kind
from ep.comm.group import Group

_T = TypeVar("_T")
# torch does not export its stores to type checkers.
_dist: Any = dist
Store: TypeAlias = Any
# The most that the serving ranks wait for a store or a new process, in each of a few steps.
STEP_SECONDS = 10.0
_PAUSE_SECONDS = 0.002


class Rendezvous:
    """A new process asks for a rank's place. The lowest active rank answers."""

    def __init__(self, store: Store) -> None:
        if not isinstance(store, _dist.Store):
            raise InputError(
                f"store is a {type(store).__name__}; it must be a torch.distributed.Store, such as"
                " a TCPStore or a FileStore"
            )
        self._store = _dist.PrefixStore("ep/rejoin", store)

    def describe(self, group: Group) -> None:
        self._set("group", [group._nodes, group._machines, group._places, group._devices])

    def description(self, seconds: float) -> Any:
        cause = (
            "the ranks that serve have not called ep.admit with this store since a rank was masked"
        )
        return self._await(["group"], seconds, cause)[0]

    def ask(self, rank: int, terms: Any, seconds: float) -> tuple[str, list[int]]:
        """Gives the request's name and the ranks that are to connect."""
        name, key = secrets.token_hex(16), f"request/{rank}"
        cause = (
            f"rank {rank} was not admitted. It must be masked, the old processes must have ended,"
            " and the other ranks must call ep.admit"
        )
        self._set(key, [name, terms])
        try:
            refusal, members = self._await([f"{name}/answer"], seconds, cause)[0]
        finally:
            self._use(lambda: self._store.delete_key(key))
        if refusal is not None:
            raise InputError(f"rank {rank} was not admitted: {refusal}")
        return name, members

    def take_request(self, ranks: Iterable[int]) -> tuple[int, str, Any] | None:
        """The first one for any of those ranks: its rank, name and terms."""

        def take() -> tuple[int, str, Any] | None:
            for rank in ranks:
                if self._store.check([key := f"request/{rank}"]):
                    name, terms = json.loads(self._store.get(key))
                    self._store.delete_key(key)
                    return rank, name, terms
            return None

        return self._use(take)

    def answer(self, name: str, refusal: str | None, members: Sequence[int] = ()) -> None:
        self._set(f"{name}/answer", [refusal, members])

    def connect(self, name: str, members: list[int], old: Channel, host: str | None) -> Channel:
        """New connections between all `members`, who make this call."""
        rounds, own = itertools.count(), members.index(old.rank)

        def gather(value: Any) -> list[Any]:
            number = next(rounds)
            keys = [f"{name}/{number}/{rank}" for rank in members]
            self._set(keys[own], value)
            return self._await(keys, STEP_SECONDS, "a rank did not come to connect")

        comm, places = HostCollectives(own, len(members), gather), [old.nodes[r] for r in members]
        made = listener.connect_all(comm, places, host, STEP_SECONDS)
        connections = {members[index]: connection for index, connection in made.items()}
        return Channel(old.rank, old.nodes, connections, STEP_SECONDS)

    def _set(self, key: str, value: Any) -> None:
        self._use(lambda: self._store.set(key, json.dumps(value)))

    def _await(self, keys: list[str], seconds: float, cause: str) -> list[Any]:
        deadline = time.monotonic() + seconds
        while not self._use(lambda: self._store.check(keys)):
            if time.monotonic() > deadline:
                raise Error(f"after {seconds:g} s, {cause}")
            time.sleep(_PAUSE_SECONDS)
        return [json.loads(value) for value in self._use(lambda: self._store.multi_get(keys))]

    @staticmethod
    def _use(call: Callable[[], _T]) -> _T:
        """A store's failure is no peer's, and must not end an exchange."""
        try:
            return call_torch(call, list, STEP_SECONDS)
        except Error:
            raise Error(f"the store did not answer within {STEP_SECONDS:g} s") from None
        except RuntimeError as error:
            raise Error(f"the store failed: {error}") from error


def rejoin(store: Store, rank: int, device: DeviceLike = None, timeout: float = 600.0) -> Group:
    """In place of `ep.init`, for a process that is to take a masked rank's place.

    It waits only for the group's description. Its exchange runs alone until `ep.admit`.
    """
    old_nodes, machines, places, devices = Rendezvous(store).description(require_timeout(timeout))
    group = Group.__new__(Group)
    group.rank, group.size = require_int("rank", rank, 0, len(old_nodes) - 1), len(old_nodes)
    group.old_ranks, group._torch_ranks, group._is_new = tuple(range(group.size)), [], True
    group._nodes, group._places = tuple(old_nodes), [nodes.Place(*each) for each in places]
    group._machines = tuple(machines)
    is_local, old = group._has_one_loopback, group._places[rank]
    if is_local and not nodes.share_a_namespace([old, nodes.own_place()]):
        raise InputError(
            "the other ranks are all on one machine and in one network namespace, so the new one"
            " must be there too"
        )
    position = sum(each.machine == old.machine for each in group._places[:rank])
    group.device = choose_device(device, position, keep_current=False)
    if (kind := device_kind(group.device)) != devices[rank][0]:
        raise InputError(f"device is of type {kind}; the other ranks' is {devices[rank][0]}")
    if group.device.type == "cuda":
        torch.cuda.set_device(group.device)
    devices[rank], group._devices = [kind, device_identity(group.device)], devices
    group._network = fabric.choose_network(group.device, is_local) if any(machines) else None
    group._channel = Channel(rank, group._nodes, {}, timeout)
    group._register()
    return group
