"""How ranks reach each other: Unix sockets within a node, and TCP between nodes.

The Unix sockets are in Linux's abstract namespace, so nothing stays on disk. A caller proves that
it is a rank by naming the listener's secret, which only the group has been told.
"""

import contextlib
import hmac
import os
import secrets
import selectors
import socket
import struct
import time
from collections.abc import Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from ep._base.errors import Error
from ep.comm.collectives import HostCollectives
from ep.comm.connection import Connection
from ep.comm.failures import peers_late

SILENCE_SECONDS = 10  # after which a connection between nodes counts as cut
_SECRET_BYTES = 32
_GREETING = struct.Struct(f"!{_SECRET_BYTES}sI")
_MOST_UNKNOWN_CALLERS = 256
_STOP_CHECK_SECONDS = 0.05


class Address(NamedTuple):
    name: str
    secret: str
    host: str | None
    port: int


def _close_all(sockets: Iterable[socket.socket]) -> None:
    for each in sockets:
        each.close()


def connect_all(
    comm: HostCollectives, nodes: Sequence[int], host: str | None, timeout: float
) -> dict[int, Connection]:
    """Calls the lower ranks and answers the higher ones. Collective."""
    higher, peers = range(comm.rank + 1, comm.size), dict[int, socket.socket]()
    with contextlib.ExitStack() as on_failure, contextlib.ExitStack() as stack:
        on_failure.callback(_close_all, peers.values())
        with comm.all_or_none("set-up") as addresses:
            listener = stack.enter_context(Listener(host))
            addresses.append(list(listener.address))
        thread = stack.enter_context(ThreadPoolExecutor(1, "ep-answer"))
        stack.callback(setattr, listener, "is_stopped", True)
        answering = thread.submit(listener.answer, higher, peers, timeout)
        with comm.all_or_none("set-up"):
            for rank in range(comm.rank):
                address, remote = Address(*addresses[rank]), nodes[rank] != nodes[comm.rank]
                try:
                    peers[rank] = call(address, comm.rank, timeout, remote=remote)
                except OSError as error:
                    text = f"cannot reach rank {rank}: {error}"
                    if remote:
                        text = (
                            f"cannot reach rank {rank} at {address.host}: {error}. Set EP_INTERFACE"
                            " to an interface that joins the nodes, and let TCP through on it"
                        )
                    raise Error(text) from error
        answering.result()
        if late := [rank for rank in higher if rank not in peers]:
            raise peers_late(late, "set-up", timeout)
        on_failure.pop_all()
    return {rank: Connection(peers[rank]) for rank in sorted(peers)}


class Listener(contextlib.ExitStack):
    """With a `host`, ranks on other nodes can call too, at that IP address and no other."""

    def __init__(self, host: str | None) -> None:
        super().__init__()
        name = f"ep-{secrets.token_hex(16)}"
        try:
            self.sockets = [self.enter_context(socket.socket(socket.AF_UNIX))]
            self.sockets[0].bind(f"\0{name}")
            self.sockets[0].listen(socket.SOMAXCONN)
            if host is not None:
                self.sockets.append(self.enter_context(listen_on_host(host)))
        except OSError as error:
            self.close()
            raise Error(f"cannot listen on {host or 'a Unix socket'}: {error}") from error
        port = self.sockets[1].getsockname()[1] if host else 0
        self.address = Address(name, secrets.token_hex(_SECRET_BYTES), host, port)
        self.is_stopped = False

    def answer(
        self, ranks: Collection[int], peers: dict[int, socket.socket], seconds: float
    ) -> None:
        """Adds callers to `peers` until all `ranks` are there, time is up, or it is stopped."""
        deadline, unknown = time.monotonic() + seconds, list[socket.socket]()  # the oldest first
        self.callback(_close_all, unknown)
        while not (
            all(r in peers for r in ranks) or self.is_stopped or time.monotonic() > deadline
        ):
            with selectors.PollSelector() as selector:
                for each in (*unknown, *self.sockets):
                    each.setblocking(False)
                    selector.register(each, selectors.EVENT_READ, each)
                ready = [key.data for key, _ in selector.select(_STOP_CHECK_SECONDS)]
            for each in ready:
                if each in self.sockets:
                    with contextlib.suppress(BlockingIOError, ConnectionError):
                        unknown.append(each.accept()[0])
                    continue
                unknown.remove(each)
                if (rank := self._identify(each)) in ranks and rank not in peers:
                    peers[rank] = each
                else:
                    each.close()
            while len(unknown) > _MOST_UNKNOWN_CALLERS:
                unknown.pop(0).close()

    def _identify(self, caller: socket.socket) -> int:
        """The caller's rank, or -1. A greeting is far too short to arrive in parts."""
        with contextlib.suppress(OSError, struct.error):
            secret, rank = _GREETING.unpack(caller.recv(_GREETING.size))
            if hmac.compare_digest(secret, bytes.fromhex(self.address.secret)):
                _prepare(caller)
                return int(rank)
        return -1


def listen_on_host(host: str) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, 0), family=family, backlog=socket.SOMAXCONN)


def call(address: Address, rank: int, seconds: float, *, remote: bool) -> socket.socket:
    """Connects to a listener as `rank`."""
    with contextlib.ExitStack() as on_failure:
        if remote:
            connected = socket.create_connection((address.host, address.port), seconds)
            on_failure.enter_context(connected)
        else:  # with Python's own timeout, a full backlog would be an error rather than a wait
            connected = on_failure.enter_context(socket.socket(socket.AF_UNIX))
            limit = struct.pack("2l", int(seconds) + 1, 0)
            connected.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, limit)
            connected.connect(f"\0{address.name}")
        _prepare(connected)
        connected.sendall(_GREETING.pack(bytes.fromhex(address.secret), rank), socket.MSG_NOSIGNAL)
        on_failure.pop_all()
    return connected


def _prepare(connected: socket.socket) -> None:
    if connected.family == socket.AF_UNIX:
        # Anyone can see a listener's name, and take it once the listener has gone.
        credentials = connected.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        if struct.unpack("3i", credentials)[1] != os.geteuid():
            raise PermissionError("its socket belongs to another user")
        return
    # The peer's kernel answers the probes, so a rank that is merely busy is not taken for lost.
    connected.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in (
        (socket.TCP_NODELAY, 1),
        (socket.TCP_KEEPIDLE, max(SILENCE_SECONDS // 3, 1)),
        (socket.TCP_KEEPINTVL, 1),
        (socket.TCP_USER_TIMEOUT, 1000 * SILENCE_SECONDS),
    ):
        connected.setsockopt(socket.IPPROTO_TCP, option, value)
