"""Sockets between all the ranks of a node, for set-up, memory handles and error texts.

They are in Linux's abstract namespace, so nothing stays on disk. A closed socket is also how a
rank learns that a peer has died.
"""

import contextlib
import json
import os
import secrets
import select
import socket
import struct
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from ep.errors import Error, InputError, PeerError, name_ranks

MAX_DESCRIPTORS = 64
_MAX_MESSAGE_BYTES = 1 << 16
_MAX_PROBLEM_CHARACTERS = 4000
_channels: "weakref.WeakSet[Channel]" = weakref.WeakSet()


class Message(NamedTuple):
    value: Any
    descriptors: Sequence[int] = ()


def _new_socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def _is_own_user(peer: socket.socket) -> bool:
    credentials = peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("3i"))
    return bool(struct.unpack("3i", credentials)[1] == os.geteuid())


@contextlib.contextmanager
def listen() -> Iterator[tuple[socket.socket, str]]:
    name = f"ep-{secrets.token_hex(16)}"
    with _new_socket() as listener:
        listener.bind(f"\0{name}")
        listener.listen(socket.SOMAXCONN)
        yield listener, name


class Channel:
    """Collective messages. Once one fails, the channel is shut and its peers see that."""

    def __init__(self, rank: int, peers: dict[int, socket.socket], timeout: float) -> None:
        self.rank = rank
        self.size = len(peers) + 1
        self._peers = peers
        self._timeout = timeout
        self._watcher: threading.Thread | None = None
        _channels.add(self)

    @classmethod
    def connect(
        cls, rank: int, listener: socket.socket, names: Sequence[str], timeout: float
    ) -> "Channel":
        """Calls the lower ranks and accepts the higher ones."""
        peers = {}
        listener.settimeout(timeout)
        for lower in range(rank):
            peers[lower] = _new_socket()
            try:
                peers[lower].connect(f"\0{names[lower]}")
                peers[lower].send(str(rank).encode())
            except OSError as error:
                raise PeerError(f"rank {lower} is gone during set-up: {error}", [lower]) from error
        while len(peers) < len(names) - 1:
            try:
                caller, _ = listener.accept()
            except TimeoutError:
                late = [peer for peer in range(rank + 1, len(names)) if peer not in peers]
                raise peers_late(late, "set-up", timeout) from None
            if _is_own_user(caller) and (number := caller.recv(16)).isdigit():
                peers[int(number)] = caller
            else:
                caller.close()
        return cls(rank, peers, timeout)

    def split(self, timeout: float) -> "Channel":
        """A new channel between the same ranks, with messages and a lifetime of its own."""
        with listen() as (listener, name):
            names = [message.value for message in self.all_gather(name, "set-up", timeout=timeout)]
            return Channel.connect(self.rank, listener, names, timeout)

    def all_gather(
        self, value: Any, phase: str, descriptors: Sequence[int] = (), timeout: float | None = None
    ) -> list[Message]:
        """Every rank's value, as JSON carries it. The caller closes the descriptors."""
        payload = json.dumps(value).encode()
        try:
            for peer in self._peers.values():
                with contextlib.suppress(ConnectionError):  # receiving tells who is gone
                    socket.send_fds(peer, [payload], descriptors, socket.MSG_NOSIGNAL)
            messages = self._receive_all(phase, timeout or self._timeout)
        except BaseException:
            self.shut()
            raise
        messages[self.rank] = Message(json.loads(payload))
        return [messages[rank] for rank in range(self.size)]

    def vote(self, problem: BaseException | None, phase: str) -> None:
        """If any rank has a problem, raises on all of them and names it."""
        own = problem and (isinstance(problem, InputError), _describe(problem))
        problems = [message.value for message in self.all_gather(own, phase)]
        ranks_by_text: dict[str, list[int]] = {}
        for rank, found in enumerate(problems):
            if found:
                ranks_by_text.setdefault(found[1], []).append(rank)
        if ranks_by_text:
            texts = (f"on {name_ranks(ranks)}: {text}" for text, ranks in ranks_by_text.items())
            kind = InputError if any(found and found[0] for found in problems) else Error
            raise kind(f"{phase} failed {'; '.join(texts)}") from problem

    @contextlib.contextmanager
    def all_or_none(self, phase: str) -> Iterator[None]:
        """A step that either succeeds on all ranks or raises on all."""
        problem = None
        try:
            yield
        except Exception as error:
            problem = error
        self.vote(problem, phase)

    def watch(self, on_gone: Callable[[int], None]) -> None:
        """Calls `on_gone(rank)` from a thread when a peer exits or shuts the channel."""
        ranks = {peer.fileno(): rank for rank, peer in self._peers.items()}

        def wait_for_hang_ups() -> None:
            poller = select.poll()
            for descriptor in ranks:
                poller.register(descriptor, select.POLLRDHUP)
            while ranks:
                for descriptor, _ in poller.poll():
                    poller.unregister(descriptor)
                    on_gone(ranks.pop(descriptor))

        self._watcher = threading.Thread(target=wait_for_hang_ups, name="ep-watch", daemon=True)
        self._watcher.start()

    def shut(self) -> None:
        for peer in self._peers.values():
            with contextlib.suppress(OSError):
                peer.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.shut()
        if self._watcher not in (None, threading.current_thread()):
            self._watcher.join()
        self._drop_sockets()

    def _drop_sockets(self) -> None:
        for peer in self._peers.values():
            peer.close()

    def _receive_all(self, phase: str, timeout: float) -> dict[int, Message]:
        messages = {}
        waiting = {peer.fileno(): rank for rank, peer in self._peers.items()}
        poller = select.poll()
        for descriptor in waiting:
            poller.register(descriptor, select.POLLIN)
        deadline = time.monotonic() + timeout
        while waiting:
            left = deadline - time.monotonic()
            if left <= 0:
                raise peers_late(sorted(waiting.values()), phase, timeout)
            gone = []
            for descriptor, _ in poller.poll(1000 * min(left, 60)):
                poller.unregister(descriptor)
                rank = waiting.pop(descriptor)
                if (message := _receive(self._peers[rank])) is None:
                    gone.append(rank)
                else:
                    messages[rank] = message
            if gone:
                raise peers_gone(sorted(gone), phase)
        return messages


def _receive(peer: socket.socket) -> Message | None:
    try:
        payload, descriptors, _, _ = socket.recv_fds(peer, _MAX_MESSAGE_BYTES, MAX_DESCRIPTORS)
    except ConnectionResetError:
        return _receive(peer)  # reported once, ahead of any messages that are still queued
    return Message(json.loads(payload), descriptors) if payload else None


def _describe(problem: BaseException) -> str:
    text = str(problem) if isinstance(problem, Error) else f"{type(problem).__name__}: {problem}"
    return text[:_MAX_PROBLEM_CHARACTERS]


def peers_gone(ranks: Sequence[int], phase: str) -> PeerError:
    return PeerError(f"{name_ranks(ranks)} exited, closed or gave up during {phase}", ranks)


def peers_late(ranks: Sequence[int], phase: str, timeout: float) -> PeerError:
    return PeerError(f"{name_ranks(ranks)} did not reach {phase} within {timeout:g} s", ranks)


def _drop_inherited_sockets() -> None:
    # A forked worker's copies would keep a dead rank's sockets open.
    for channel in _channels:
        channel._drop_sockets()


os.register_at_fork(after_in_child=_drop_inherited_sockets)
