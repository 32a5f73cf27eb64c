"""Gathers a value from each rank before ep has sockets of its own, which would show a death."""

import contextlib
import itertools
import json
import math
import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from typing import Any, TypeVar

import torch.distributed as dist

from ep._base.errors import PeerError, name_ranks
from ep.comm.collectives import HostCollectives
from ep.comm.failures import peers_late
from ep.comm.nodes import machine_identity
from ep.comm.processes import LocalRanks, is_alive, own_pid

_T = TypeVar("_T")
_PHASE = "making the group"
_LONGEST_PAUSE = 0.02
# Before a rank raises, so that the others see the death before they see this rank exit.
_LINGER_SECONDS = 1.0


class _Gather:
    """Each value travels with its process's number, so that the machine's ranks can watch it."""

    def __init__(self, what: str, server: Sequence[int] = ()) -> None:
        self._what, self._server = what, server
        self._home = f"{machine_identity()} {os.readlink('/proc/self/ns/pid')} {os.geteuid()}"
        self._pids: dict[int, int] = {}

    def __call__(self, value: Any) -> list[Any]:
        try:
            entries = [
                json.loads(e) for e in self._swap(json.dumps([self._home, own_pid(), value]))
            ]
        except PeerError:
            time.sleep(_LINGER_SECONDS)
            raise
        except RuntimeError as error:
            time.sleep(10 * _LONGEST_PAUSE)  # a process's sockets close just before it has ended
            dead = self._dead()
            time.sleep(_LINGER_SECONDS)
            text = f"{self._what} failed during {_PHASE}: {error}"
            raise (_exited(dead) if dead else PeerError(text, self._server)) from error
        self._pids = {
            rank: pid for rank, (home, pid, _) in enumerate(entries) if home == self._home
        }
        return [entry[2] for entry in entries]

    def _swap(self, own: str) -> list[Any]:
        raise NotImplementedError

    def _dead(self) -> list[int]:
        return [rank for rank, pid in self._pids.items() if not is_alive(pid)]


class ProcessGroupGather(_Gather):
    """gloo itself tells only a dead rank's neighbours, and names no rank."""

    def __init__(self, comm: dist.ProcessGroup) -> None:
        super().__init__("the process group")
        self._gather = HostCollectives.of_process_groups([comm]).gather

    def _swap(self, own: str) -> list[Any]:
        return call_torch(lambda: self._gather(own), self._dead)


class StoreGather(_Gather):
    """Through torch's store. A rank that sees a failure leaves word of it there.

    `server` lists the rank that serves the store, unless the launcher does.
    """

    def __init__(
        self, store: Any, rank: int, size: int, server: Sequence[int], timeout: float
    ) -> None:
        super().__init__(name_store(server), server)
        self._store, self._rank, self._size, self._timeout = store, rank, size, timeout
        self._rounds, self._local_ranks = itertools.count(), LocalRanks(rank, size)

    def _dead(self) -> list[int]:
        """Until the first round has ended, only the launcher's children tell of a death."""
        return super()._dead() if self._pids else self._local_ranks.exited()

    def _swap(self, own: str) -> list[Any]:
        try:
            return self._poll(own)
        except KeyboardInterrupt:
            error = PeerError(f"rank {self._rank} was interrupted during {_PHASE}", [self._rank])
            with contextlib.suppress(PeerError, RuntimeError):
                call_torch(lambda: self._first_failure(error), list, _LINGER_SECONDS)
            raise

    def _poll(self, own: str) -> list[Any]:
        number, store, pause = next(self._rounds), self._store, 1e-4
        keys = [f"{number}/{rank}" for rank in range(self._size)]
        deadline = time.monotonic() + self._timeout

        def look() -> list[Any] | None:
            # In this order: a rank that gave its value and then left is no fault.
            dead, is_late = self._dead(), time.monotonic() > deadline
            if store.check(keys):
                return list(store.multi_get(keys))
            if pause == _LONGEST_PAUSE and store.check(["failure"]):
                raise PeerError(*json.loads(store.get("failure")))
            suspects = range(self._size) if is_late else dead
            if missing := [rank for rank in suspects if not store.check([keys[rank]])]:
                died = [rank for rank in missing if rank in dead]
                late = peers_late(missing, _PHASE, self._timeout)
                raise self._first_failure(_exited(died) if died else late)
            return None

        call_torch(lambda: store.set(keys[self._rank], own), list, self._timeout, self._server)
        while (values := call_torch(look, list, self._timeout, self._server)) is None:
            time.sleep(pause := min(1.5 * pause, _LONGEST_PAUSE))
        return values

    def _first_failure(self, error: PeerError) -> PeerError:
        first = self._store.compare_set("failure", "", json.dumps([str(error), error.ranks]))
        return PeerError(*json.loads(first))


def call_torch(
    call: Callable[[], _T],
    exited: Callable[[], list[int]],
    timeout: float = math.inf,
    server: Sequence[int] = (),
) -> _T:
    """In a thread, since torch's calls ignore Ctrl-C, and wait for ever for a stopped store."""
    outcome: Future[_T] = Future()

    def run() -> None:
        try:
            outcome.set_result(call())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="ep-bootstrap", daemon=True).start()
    deadline = time.monotonic() + timeout
    while not wait([outcome], _LONGEST_PAUSE).done:
        if dead := exited():
            raise _exited(dead)
        if time.monotonic() > deadline:
            text = f"{name_store(server)} did not answer within {timeout:g} s during {_PHASE}"
            raise PeerError(text, server)
    return outcome.result()


def name_store(server: Sequence[int]) -> str:
    return f"the store of {name_ranks(server)}" if server else "the launcher's store"


def _exited(ranks: list[int]) -> PeerError:
    return PeerError(f"{name_ranks(ranks)} exited during {_PHASE}", ranks)
