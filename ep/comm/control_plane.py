"""A group's connections to all other ranks, and the thread that reads them.

They carry the channels of the group, of its exchanges, and of the groups that it shrinks to. The
thread sorts the messages by channel, and answers liveness checks while the rank is busy.
"""

import collections
import os
import selectors
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from ep.comm.connection import Connection, Kind, Message, close_descriptors, encode

# The garbage collector can close a channel while this thread holds the lock that the other needs.
JOIN_SECONDS = 1.0
_planes: "weakref.WeakSet[ControlPlane]" = weakref.WeakSet()


class Peer:
    """What another rank has sent on one channel."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.inbox: collections.deque[Message] = collections.deque()
        self.latest: dict[Kind, Any] = {}  # the last value of each other kind

    @property
    def has_left(self) -> bool:
        return self.connection.has_ended or Kind.LEAVE in self.latest


class ControlPlane:
    """Whoever sends, or looks at a peer, holds `lock`."""

    def __init__(self, connections: Iterable[Connection]) -> None:
        self._make_lock()
        self.is_closed = False
        self._connections = list(connections)
        # By channel. A peer can send on a channel before this rank has opened it.
        self._peers: dict[int, dict[Connection, Peer]] = collections.defaultdict(dict)
        self._open, self._closed = set[int](), set[int]()
        self._selector = selectors.DefaultSelector()
        for connection in self._connections:
            self._selector.register(connection.socket, selectors.EVENT_READ, connection)
        self._thread = threading.Thread(target=self._run, name="ep-control", daemon=True)
        self._thread.start()
        _planes.add(self)

    def _make_lock(self) -> None:
        self.lock = threading.RLock()
        self.progress = threading.Condition(self.lock)  # something was sent or received
        self.departure = threading.Condition(self.lock)  # a rank has left a channel

    def open_channel(self, channel: int, connections: dict[int, Connection]) -> dict[int, Peer]:
        with self.lock:
            self._open.add(channel)
            return {rank: self._peer(channel, each) for rank, each in connections.items()}

    def close_channel(self, channel: int) -> None:
        """The connections last as long as any channel."""
        with self.lock:
            self._open.discard(channel)
            self._closed.add(channel)
            for peer in self._peers.pop(channel, {}).values():
                close_descriptors(d for message in peer.inbox for d in message.descriptors)
                peer.inbox.clear()
        if not self._open:
            self.close()

    def close(self) -> None:
        with self.lock:
            self.is_closed = True
            for connection in self._connections:
                connection.hang_up()
        if self._thread is not threading.current_thread():
            self._thread.join(JOIN_SECONDS)

    def send(self, connection: Connection, data: bytes, descriptors: Sequence[int] = ()) -> None:
        if not connection.has_ended:
            connection.send(data, descriptors)
            self._update_events(connection)

    def wait(self, is_over: Callable[[], object], seconds: float) -> bool:
        """Waits for messages until `is_over()`, and tells whether it is."""
        if not self.progress.wait_for(is_over, seconds):
            self.catch_up()  # this process may have been stopped itself
        return bool(is_over())

    def catch_up(self) -> None:
        """Waits until the thread has read all that has arrived."""
        if self._thread is not threading.current_thread():
            selector = self._selector
            self.progress.wait_for(lambda: not (selector.get_map() and selector.select(0)), 10)

    def _peer(self, channel: int, connection: Connection) -> Peer:
        peers = self._peers[channel]
        return peers.get(connection) or peers.setdefault(connection, Peer(connection))

    def _update_events(self, connection: Connection) -> None:
        events = selectors.EVENT_READ | (selectors.EVENT_WRITE if connection.unsent else 0)
        self._selector.modify(connection.socket, events, connection)

    def _run(self) -> None:
        while self._selector.get_map():
            ready = self._selector.select()
            with self.lock:
                for key, _ in ready:
                    self._serve(key.data)
                self.progress.notify_all()
        with self.lock:
            self._selector.close()

    def _serve(self, connection: Connection) -> None:
        connection.flush()
        for channel, kind, message in connection.receive():
            if channel in self._closed:
                close_descriptors(message.descriptors)
            elif kind is Kind.PING:
                connection.send(encode(channel, Kind.PONG, None))
            elif kind is Kind.DATA:
                self._peer(channel, connection).inbox.append(message)
            else:
                self._peer(channel, connection).latest[kind] = message.value
                self.departure.notify_all()
        if connection.has_ended:
            self._selector.unregister(connection.socket)
            connection.close()
            self.departure.notify_all()
        else:
            self._update_events(connection)


def _drop_inherited_sockets() -> None:
    # A forked worker's copies would keep a dead rank's sockets open.
    for plane in _planes:
        plane._make_lock()  # its holder may not have been forked
        plane.is_closed = True
        plane._selector.close()
        for connection in plane._connections:
            connection.close()


os.register_at_fork(after_in_child=_drop_inherited_sockets)
