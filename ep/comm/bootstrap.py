"""Gathers a value from each rank before ep has sockets of its own, which would show a death."""

import functools
import itertools
import json
import os
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from typing import Any, NoReturn, TypeVar

import torch
import torch.distributed as dist

from ep._base.errors import PeerError, name_ranks
from ep.comm.blame import peers_late
from ep.comm.nodes import machine_identity
from ep.comm.siblings import Siblings, is_alive, own_process

_T = TypeVar("_T")
_PHASE = "making the group"
_LONGEST_PAUSE = 0.02
# Before a rank raises, so that the others see the death before they see this rank exit.
_LINGER_SECONDS = 1.0
_STORE_SLACK_SECONDS = 5.0


class _Gather:
    """Each value travels with its process's number, so that the machine's ranks can watch it."""

    def __init__(self) -> None:
        self._home = f"{machine_identity()} {os.readlink('/proc/self/ns/pid')} {os.geteuid()}"
        self._processes: dict[int, int] = {}

    def __call__(self, value: Any) -> list[Any]:
        own = json.dumps([self._home, own_process(), value])
        try:
            entries = [json.loads(text) for text in self._swap(own)]
        except PeerError:
            time.sleep(_LINGER_SECONDS)
            raise
        self._processes = {r: pid for r, (home, pid, _) in enumerate(entries) if home == self._home}
        return [entry[2] for entry in entries]

    def _swap(self, own: str) -> Iterable[bytes]:
        raise NotImplementedError

    def _dead(self) -> list[int]:
        return [rank for rank, pid in self._processes.items() if not is_alive(pid)]

    def _raise_for(self, error: RuntimeError, culprits: list[int], what: str) -> NoReturn:
        time.sleep(10 * _LONGEST_PAUSE)  # a process's sockets close just before it has ended
        if dead := self._dead():
            raise _exited(dead) from error
        raise PeerError(f"{what} failed during {_PHASE}: {error}", culprits) from error


class StoreGather(_Gather):
    """Through torch's store. A rank that sees a failure leaves word of it there."""

    def __init__(
        self, store: Any, rank: int, size: int, server: int | None, timeout: float
    ) -> None:
        super().__init__()
        self._store, self._rank, self._size, self._timeout = store, rank, size, timeout
        self._server = server
        self._rounds = itertools.count()
        self._siblings = Siblings(rank, size)

    def _dead(self) -> list[int]:
        """Until the first round has ended, only the launcher's children tell of a death."""
        return super()._dead() if self._processes else self._siblings.exited()

    def _swap(self, own: str) -> Iterable[bytes]:
        try:
            return await_store(functools.partial(self._poll, own), self._server, self._timeout)
        except RuntimeError as error:
            self._raise_for(error, _listed(self._server), name_store(self._server))

    def _poll(self, own: str, interrupted: threading.Event) -> list[bytes]:
        number, store = next(self._rounds), self._store
        keys = [f"{number}/{rank}" for rank in range(self._size)]
        store.set(keys[self._rank], own)
        deadline = time.monotonic() + self._timeout
        for pause in _pauses():
            # In this order: a rank that gave its value and then left is no fault.
            dead, is_late = self._dead(), time.monotonic() > deadline
            if store.check(keys):
                break
            if pause == _LONGEST_PAUSE and store.check(["failure"]):
                raise PeerError(*json.loads(store.get("failure")))
            suspects = range(self._size) if is_late else dead
            if missing := [rank for rank in suspects if not store.check([keys[rank]])]:
                died = [rank for rank in missing if rank in dead]
                self._fail(_exited(died) if died else peers_late(missing, _PHASE, self._timeout))
            if interrupted.wait(pause):
                text = f"rank {self._rank} was interrupted during {_PHASE}"
                self._fail(PeerError(text, [self._rank]))
        return list(store.multi_get(keys))

    def _fail(self, error: PeerError) -> NoReturn:
        first = self._store.compare_set("failure", "", json.dumps([str(error), error.ranks]))
        raise PeerError(*json.loads(first))


class GlooGather(_Gather):
    """gloo itself tells only a dead rank's neighbours, names no rank, and ignores Ctrl-C."""

    def __init__(self, comm: dist.ProcessGroup) -> None:
        super().__init__()
        self._comm = comm

    def _swap(self, own: str) -> Iterable[bytes]:
        try:
            longest = int(max(self._all_gather(torch.tensor([len(own)], device="cpu"))))
            padded = torch.frombuffer(bytearray(own.ljust(longest).encode()), dtype=torch.uint8)
            return [part.numpy().tobytes() for part in self._all_gather(padded)]
        except RuntimeError as error:
            self._raise_for(error, [], "the process group")

    def _all_gather(self, own: torch.Tensor) -> list[torch.Tensor]:
        parts = [torch.empty_like(own) for _ in range(self._comm.size())]
        work = dist.all_gather(parts, own, group=self._comm, async_op=True)
        for pause in _pauses():
            if work.is_completed():
                break
            if pause == _LONGEST_PAUSE and (dead := self._dead()):
                raise _exited(dead)
            time.sleep(pause)
        work.wait()
        return parts


def await_store(
    call: Callable[[threading.Event], _T],
    server: int | None,
    timeout: float,
    exited: Callable[[], list[int]] = list,
) -> _T:
    """torch's calls ignore Ctrl-C, and wait for ever for a server that is stopped.

    So `call` runs in a thread, and gets an event that is set when nobody waits for it any more.
    """
    outcome: Future[_T] = Future()
    abandoned = threading.Event()

    def run() -> None:
        try:
            outcome.set_result(call(abandoned))
        except Exception as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=run, name="ep-store", daemon=True)
    thread.start()
    deadline = time.monotonic() + timeout + _STORE_SLACK_SECONDS
    try:
        while not wait([outcome], _LONGEST_PAUSE).done:
            if server in exited():
                raise _exited(_listed(server))
            if time.monotonic() > deadline:
                text = f"{name_store(server)} did not answer within {timeout:g} s during {_PHASE}"
                raise PeerError(text, _listed(server))
    finally:
        abandoned.set()
        thread.join(_LINGER_SECONDS)
    return outcome.result()


def name_store(server: int | None) -> str:
    return "the launcher's store" if server is None else f"the store of rank {server}"


def _listed(rank: int | None) -> list[int]:
    return [] if rank is None else [rank]


def _pauses() -> Iterable[float]:
    pause = 1e-4
    while True:
        yield pause
        pause = min(1.5 * pause, _LONGEST_PAUSE)


def _exited(ranks: list[int]) -> PeerError:
    return PeerError(f"{name_ranks(ranks)} exited during {_PHASE}", ranks)
