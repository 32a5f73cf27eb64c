"""This rank's sockets to all the others, and what each of them has said so far."""

import collections
import contextlib
import os
import select
import socket
import threading
from collections.abc import Iterable
from typing import Any, NamedTuple

from ep.comm.wire import Kind, Message, Wire, frame


class Farewell(NamedTuple):
    """A rank's last words. Without `ranks` it has merely closed."""

    ranks: tuple[int, ...] = ()  # those at fault
    reporter: int = 0  # the rank whose error `text` is
    text: str = ""


class Peer(Wire):
    def __init__(self, connection: socket.socket) -> None:
        super().__init__(connection)
        self.has_ended = False
        self.decisions: list[frozenset[int]] = []  # one for each time that the group has shrunk
        self.inbox: collections.deque[Message] = collections.deque()
        self.notices_sent = 0
        self.notice: tuple[int, Any] = (0, None)  # how many it has sent, and the last
        self._begin_era()

    def _begin_era(self) -> None:
        self.farewell: Farewell | None = None
        self.is_present = False
        self.vote: frozenset[int] | None = None
        self.has_dismissed_us = False
        while self.inbox:
            for descriptor in self.inbox.pop().descriptors:
                os.close(descriptor)

    def read(self) -> None:
        try:
            while (message := self.receive()) is not None:
                self._take(message)
        except EOFError:
            self.has_ended = True

    def _take(self, message: Message) -> None:
        match message.kind:
            case Kind.DATA:
                self.inbox.append(message)
            case Kind.FAREWELL:
                ranks, reporter, text = message.value
                self.farewell = Farewell(tuple(ranks), reporter, text)
            case Kind.ROLL_CALL:
                self.start(frame(None, Kind.PRESENT))
            case Kind.PRESENT:
                self.is_present = True
            case Kind.VOTE:
                self.vote = frozenset(message.value)
            case Kind.DECISION:
                self.decisions.append(frozenset(message.value))
                self._begin_era()
            case Kind.DISMISSAL:
                self.has_dismissed_us = True
            case Kind.NOTICE:
                self.notice = (message.value[0], message.value[1])

    def close(self) -> None:
        super().close()
        self._begin_era()


class Mesh:
    """Whoever reads or sends holds `lock`.

    The sockets outlast a group that shrinks. `era` counts how often it has, and a peer's words
    count only once it has announced as many decisions.
    """

    def __init__(self, rank: int) -> None:
        self.rank = rank
        self.era = 0
        self.peers: dict[int, Peer] = {}
        self.lock = threading.RLock()
        self.is_shut = False

    def is_current(self, rank: int) -> bool:
        return len(self.peers[rank].decisions) == self.era

    def farewell(self, rank: int) -> Farewell | None:
        return self.peers[rank].farewell if self.is_current(rank) else None

    def has_left(self, rank: int) -> bool:
        return self.peers[rank].has_ended or self.farewell(rank) is not None

    def tell(self, ranks: Iterable[int], kind: Kind, value: Any = None) -> None:
        framed = frame(value, kind)
        for rank in ranks:
            if not self.peers[rank].has_ended:
                self.peers[rank].start(framed)

    def pump(self, seconds: float = 0) -> None:
        """Sends and receives all that it can, after waiting at most that long for something."""
        if self.is_shut:  # all peers would seem to have died
            return
        peers = {p.socket.fileno(): p for p in self.peers.values() if not p.has_ended}
        poller = select.poll()
        for descriptor, peer in peers.items():
            poller.register(descriptor, select.POLLIN | select.POLLOUT * peer.is_sending)
        for descriptor, _ in poller.poll(1000 * min(max(seconds, 0), 60)):
            if peers[descriptor].is_sending:
                peers[descriptor].send()
            peers[descriptor].read()

    def shut(self) -> None:
        self.is_shut = True
        for peer in self.peers.values():
            with contextlib.suppress(OSError):
                peer.socket.shutdown(socket.SHUT_RDWR)

    def drop_sockets(self) -> None:
        self.is_shut = True
        for peer in self.peers.values():
            peer.close()
