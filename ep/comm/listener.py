"""How ranks reach each other: Unix sockets within a node, and TCP between nodes.

The Unix sockets are in Linux's abstract namespace, so nothing stays on disk. A caller proves that
it is a rank by naming the listener's secret, which only the group has been told.
"""

import hmac
import os
import secrets
import select
import socket
import struct
import time
from collections.abc import Collection
from typing import NamedTuple, Self

from ep._base.errors import Error

SILENCE_SECONDS = 10  # after which a connection between nodes counts as cut
_SECRET_BYTES = 32
_GREETING = struct.Struct(f"!{_SECRET_BYTES}sI")
_MOST_UNKNOWN_CALLERS = 256
_STOP_CHECK_MILLISECONDS = 50


class Address(NamedTuple):
    name: str
    secret: str
    host: str | None = None
    port: int = 0


class Listener:
    """With a `host`, ranks on other nodes can call too, at that IP address and no other."""

    def __init__(self, host: str | None) -> None:
        self._sockets = [socket.socket(socket.AF_UNIX)]
        self._unknown: dict[socket.socket, bytes] = {}  # with their greetings so far, oldest first
        self._stopped = False
        name, port = f"ep-{secrets.token_hex(16)}", 0
        try:
            self._sockets[0].bind(f"\0{name}")
            if host is not None:
                family, _, _, _, where = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0]
                self._sockets.append(socket.socket(family))
                self._sockets[1].bind(where)
                port = self._sockets[1].getsockname()[1]
            for listening in self._sockets:
                listening.listen(socket.SOMAXCONN)
                listening.setblocking(False)
        except OSError as error:
            self.close()
            raise Error(f"cannot listen on {host or 'a Unix socket'}: {error}") from error
        self.address = Address(name, secrets.token_hex(_SECRET_BYTES), host, port)

    def answer(
        self, ranks: Collection[int], peers: dict[int, socket.socket], seconds: float
    ) -> None:
        """Adds callers to `peers` until all `ranks` are there, time is up, or `stop` is called."""
        deadline = time.monotonic() + seconds
        while len(peers) < len(ranks) and time.monotonic() < deadline and not self._stopped:
            watched = {each.fileno(): each for each in (*self._unknown, *self._sockets)}
            poller = select.poll()
            for descriptor in watched:
                poller.register(descriptor, select.POLLIN)
            for ready in [watched[number] for number, _ in poller.poll(_STOP_CHECK_MILLISECONDS)]:
                if ready in self._sockets:
                    self._accept(ready)
                elif ready in self._unknown and (rank := self._hear(ready)) is not None:
                    if rank in ranks and rank not in peers:
                        peers[rank] = ready
                    else:
                        ready.close()

    def stop(self) -> None:
        self._stopped = True

    def close(self) -> None:
        for each in (*self._sockets, *self._unknown):
            each.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _accept(self, listening: socket.socket) -> None:
        try:
            caller, _ = listening.accept()
        except (BlockingIOError, ConnectionError):
            return
        if caller.family != socket.AF_UNIX:
            _keep_alive(caller)
        elif not _is_own_user(caller):
            caller.close()
            return
        caller.setblocking(False)
        self._unknown[caller] = b""
        if len(self._unknown) > _MOST_UNKNOWN_CALLERS:
            self._drop(next(iter(self._unknown)))

    def _hear(self, caller: socket.socket) -> int | None:
        """The caller's rank, once it has given the secret."""
        try:
            part = caller.recv(_GREETING.size - len(self._unknown[caller]))
        except OSError:
            part = b""
        self._unknown[caller] += part
        if len(self._unknown[caller]) == _GREETING.size:
            secret, rank = _GREETING.unpack(self._unknown[caller])
            if hmac.compare_digest(secret, bytes.fromhex(self.address.secret)):
                del self._unknown[caller]
                return int(rank)
        elif part:
            return None
        self._drop(caller)
        return None

    def _drop(self, caller: socket.socket) -> None:
        del self._unknown[caller]
        caller.close()


def call(address: Address, rank: int, seconds: float, *, remote: bool) -> socket.socket:
    """Connects to a listener as `rank`."""
    if remote:
        found = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
        connection = socket.socket(found[0][0])
        _keep_alive(connection)
    else:
        connection = socket.socket(socket.AF_UNIX)
    try:
        if remote:
            connection.settimeout(seconds)
            connection.connect(found[0][4])
        else:  # with Python's own timeout, a full backlog would be an error rather than a wait
            limit = struct.pack("2l", int(seconds) + 1, 0)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, limit)
            connection.connect(f"\0{address.name}")
            # Anyone can see the name, and take it once its listener has gone.
            if not _is_own_user(connection):
                raise PermissionError("its socket belongs to another user")
        greeting = _GREETING.pack(bytes.fromhex(address.secret), rank)
        connection.sendall(greeting, socket.MSG_NOSIGNAL)
    except BaseException:
        connection.close()
        raise
    return connection


def _is_own_user(peer: socket.socket) -> bool:
    credentials = peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("3i"))
    return bool(struct.unpack("3i", credentials)[1] == os.geteuid())


def _keep_alive(connection: socket.socket) -> None:
    """The peer's kernel answers the probes, so a rank that is merely busy is not taken for lost."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in (
        (socket.TCP_NODELAY, 1),
        (socket.TCP_KEEPIDLE, max(SILENCE_SECONDS // 3, 1)),
        (socket.TCP_KEEPINTVL, 1),
        (socket.TCP_USER_TIMEOUT, 1000 * SILENCE_SECONDS),
    ):
        connection.setsockopt(socket.IPPROTO_TCP, option, value)
