"""Sockets between all the ranks, for set-up, memory handles and error texts.

A closed socket is also how a rank learns that a peer has died.
"""

import collections
import contextlib
import json
import os
import select
import socket
import threading
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ep import votes
from ep.errors import Error, PeerError, name_ranks
from ep.listener import Address, Listener, call
from ep.wire import Message, Wire, frame

# A remote rank's data takes another way than its hang-up, and may come after it.
GRACE_SECONDS = 1.0
_GRACE_CHECK_MILLISECONDS = 20
_channels: "weakref.WeakSet[Channel]" = weakref.WeakSet()


class Channel:
    """Collective messages. Once one fails, the channel is shut and its peers see that."""

    def __init__(self, rank: int, nodes: Sequence[int], host: str | None, timeout: float) -> None:
        self.rank = rank
        self.size = len(nodes)
        self._nodes = nodes
        self._host = host
        self._timeout = timeout
        self._wires: dict[int, Wire] = {}
        self._is_shut = False
        self._watcher: threading.Thread | None = None
        _channels.add(self)

    def connect(self, gather: votes.Gather) -> None:
        """Calls the lower ranks and answers the higher ones. Addresses go through `gather`."""
        higher = range(self.rank + 1, self.size)
        callers: dict[int, socket.socket] = {}
        try:
            with contextlib.ExitStack() as stack:
                with votes.all_or_none(gather, "set-up"):
                    listener = stack.enter_context(Listener(self._host))
                addresses = [Address(*address) for address in gather(list(listener.address))]
                thread = stack.enter_context(ThreadPoolExecutor(1, "ep-answer"))
                stack.callback(listener.stop)
                answering = thread.submit(listener.answer, higher, callers, self._timeout)
                with votes.all_or_none(gather, "set-up"):
                    for lower in range(self.rank):
                        self._call(lower, addresses[lower])
                answering.result()
            self._wires |= {rank: Wire(caller) for rank, caller in callers.items()}
            if late := [rank for rank in higher if rank not in callers]:
                raise peers_late(late, "set-up", self._timeout)
        except BaseException:
            for caller in callers.values():
                caller.close()
            self.close()
            raise

    def split(self, timeout: float) -> "Channel":
        """A new channel between the same ranks, with messages and a lifetime of its own."""
        channel = Channel(self.rank, self._nodes, self._host, timeout)
        channel.connect(self._gather("set-up", timeout))
        return channel

    def all_gather(
        self, value: Any, phase: str, descriptors: Sequence[int] = (), timeout: float | None = None
    ) -> list[Message]:
        """Every rank's value, as JSON carries it.

        Descriptors reach only the ranks of this node. The caller closes them.
        """
        messages = {self.rank: Message(json.loads(json.dumps(value)))}
        try:
            framed = frame(value)
            for wire in self._wires.values():
                wire.start(framed, descriptors)
            self._finish_round(messages, phase, timeout or self._timeout)
        except BaseException:
            self.shut()
            for message in messages.values():
                for descriptor in message.descriptors:
                    os.close(descriptor)
            raise
        return [messages[rank] for rank in range(self.size)]

    def vote(self, problem: BaseException | None, phase: str) -> None:
        """If any rank has a problem, raises on all of them and names it."""
        votes.vote(self._gather(phase), problem, phase)

    def all_or_none(self, phase: str) -> contextlib.AbstractContextManager[None]:
        """A step that either succeeds on all ranks or raises on all."""
        return votes.all_or_none(self._gather(phase), phase)

    def is_remote(self, rank: int) -> bool:
        return self._nodes[rank] != self._nodes[self.rank]

    def problem(self, rank: int) -> str | None:
        """Why the connection to that rank broke, unless the rank just hung up."""
        return self._wires[rank].problem if rank in self._wires else None

    def watch(
        self, on_gone: Callable[[int], None], on_hang_up: Callable[[int], None] | None = None
    ) -> None:
        """Calls `on_gone(rank)` from a thread when a peer exits, shuts the channel or is cut off.

        For a rank on another node `on_hang_up(rank)` comes first, and `on_gone` after the grace.
        Once this rank has shut the channel, all peers are gone.
        """
        ranks = {wire.socket.fileno(): rank for rank, wire in self._wires.items()}

        def wait_for_hang_ups() -> None:
            poller = select.poll()
            for descriptor in ranks:
                poller.register(descriptor, select.POLLRDHUP)
            in_grace: collections.deque[tuple[float, int]] = collections.deque()
            while ranks or in_grace:
                for descriptor, _ in poller.poll(_GRACE_CHECK_MILLISECONDS if in_grace else None):
                    poller.unregister(descriptor)
                    rank = ranks.pop(descriptor)
                    wire = self._wires[rank]
                    if self._is_shut or not wire.is_remote:
                        on_gone(rank)
                        continue
                    with contextlib.suppress(OSError):
                        wire.note_error(wire.socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR))
                    in_grace.append((time.monotonic() + GRACE_SECONDS, rank))
                    if on_hang_up is not None:
                        on_hang_up(rank)
                while in_grace and (self._is_shut or in_grace[0][0] <= time.monotonic()):
                    on_gone(in_grace.popleft()[1])

        self._watcher = threading.Thread(target=wait_for_hang_ups, name="ep-watch", daemon=True)
        self._watcher.start()

    def shut(self) -> None:
        self._is_shut = True
        for wire in self._wires.values():
            with contextlib.suppress(OSError):
                wire.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.shut()
        if self._watcher not in (None, threading.current_thread()):
            self._watcher.join()
        self._drop_sockets()

    def _drop_sockets(self) -> None:
        for wire in self._wires.values():
            wire.close()

    def _gather(self, phase: str, timeout: float | None = None) -> votes.Gather:
        return lambda own: [each.value for each in self.all_gather(own, phase, timeout=timeout)]

    def _call(self, rank: int, address: Address) -> None:
        remote = self.is_remote(rank)
        try:
            self._wires[rank] = Wire(call(address, self.rank, self._timeout, remote=remote))
        except OSError as error:
            if not remote:
                raise Error(f"cannot reach rank {rank}: {error}") from error
            raise Error(
                f"cannot reach rank {rank} at {address.host}: {error}. Set EP_INTERFACE to an"
                " interface that joins the nodes, and let TCP through on it"
            ) from error

    def _finish_round(self, messages: dict[int, Message], phase: str, timeout: float) -> None:
        """Sends and receives at once, since two ranks that both only sent could block."""
        busy = {wire.socket.fileno(): rank for rank, wire in self._wires.items()}
        poller = select.poll()

        def await_more(descriptor: int, rank: int) -> None:
            events = select.POLLOUT * self._wires[rank].is_sending
            events |= select.POLLIN * (rank not in messages)
            if events:
                poller.register(descriptor, events)
            else:
                poller.unregister(descriptor)
                del busy[descriptor]

        for descriptor, rank in busy.items():
            await_more(descriptor, rank)
        deadline = time.monotonic() + timeout
        while busy:
            left = deadline - time.monotonic()
            if left <= 0:
                raise peers_late(sorted(busy.values()), phase, timeout)
            gone = []
            for descriptor, _ in poller.poll(1000 * min(left, 60)):
                rank = busy[descriptor]
                wire = self._wires[rank]
                if wire.is_sending:
                    wire.send()
                try:
                    if rank not in messages and (message := wire.receive()) is not None:
                        messages[rank] = message
                except EOFError:
                    gone.append(rank)
                await_more(descriptor, rank)
            if gone:
                raise peers_gone(sorted(gone), phase, {rank: self.problem(rank) for rank in gone})


def peers_gone(ranks: Sequence[int], phase: str, causes: Mapping[int, str | None]) -> PeerError:
    text = f"{name_ranks(ranks)} exited, closed or gave up during {phase}"
    if known := [rank for rank in ranks if causes[rank]]:
        text += f", or cannot be reached (rank {known[0]}: {causes[known[0]]})"
    return PeerError(text, ranks)


def peers_late(ranks: Sequence[int], phase: str, timeout: float) -> PeerError:
    return PeerError(f"{name_ranks(ranks)} did not reach {phase} within {timeout:g} s", ranks)


def _drop_inherited_sockets() -> None:
    # A forked worker's copies would keep a dead rank's sockets open.
    for channel in _channels:
        channel._drop_sockets()


os.register_at_fork(after_in_child=_drop_inherited_sockets)
