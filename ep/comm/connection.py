"""Messages on one socket: JSON behind a header, and within a node file descriptors too."""

import array
import collections
import contextlib
import enum
import fcntl
import json
import os
import socket
import struct
import termios
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from ep._base.errors import Error

MAX_DESCRIPTORS = 64
MAX_MESSAGE_BYTES = 1 << 16
_HEADER = struct.Struct("!QBI")  # the channel's number, the kind and the length


class Kind(enum.IntEnum):
    DATA = 0  # a rank's part in an all-gather
    LEAVE = 1
    PING = 2  # the liveness check
    PONG = 3
    PROPOSAL = 4  # this and the next two serve ep.comm.membership
    DECISION = 5
    EVICTION = 6
    NOTICE = 7  # see `Channel.swap_notices`


class Message(NamedTuple):
    value: Any
    descriptors: Sequence[int] = ()
    is_stand_in: bool = False  # for a masked rank's: the value is that of the lowest other rank


def encode(channel: int, kind: Kind, value: Any) -> bytes:
    payload = json.dumps(value).encode()
    if len(payload) > MAX_MESSAGE_BYTES:
        raise Error(f"a message has {len(payload)} bytes; the limit is {MAX_MESSAGE_BYTES}")
    return _HEADER.pack(channel, kind, len(payload)) + payload


def close_descriptors(descriptors: Iterable[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)


class Connection:
    """Never blocks: `flush` and `receive` do what the socket allows, and are called again."""

    def __init__(self, connected: socket.socket) -> None:
        connected.setblocking(False)
        self.socket = connected
        self.is_remote = connected.family != socket.AF_UNIX
        self.has_ended = False
        self.problem: str | None = None  # why it broke, if the peer did not just hang up
        self.unsent: collections.deque[tuple[bytes, list[int]]] = collections.deque()
        self._flushing = threading.Lock()
        self._received, self._descriptors = bytearray(), list[int]()

    def is_delivered(self) -> bool:
        """Whether the peer's kernel holds all that was sent, even if the peer itself is stopped."""
        return not self.unsent and not (
            self.is_remote and any(fcntl.ioctl(self.socket, termios.TIOCOUTQ, bytes(4)))
        )

    def send(self, data: bytes, descriptors: Sequence[int] = ()) -> None:
        self.unsent.append((data, [] if self.is_remote else [*map(os.dup, descriptors)]))
        self.flush()

    def flush(self) -> None:
        # The garbage collector can close an exchange in the midst of this, which sends too.
        if self._flushing.locked():
            return
        with self._flushing:
            while self.unsent:
                data, descriptors = self.unsent.popleft()
                rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", descriptors))]
                try:
                    extra = rights if descriptors else []
                    sent = self.socket.sendmsg([data], extra, socket.MSG_NOSIGNAL)
                except BlockingIOError:
                    return self.unsent.appendleft((data, descriptors))
                except OSError as error:  # the peer's last messages can still be read
                    sent = len(data)
                    self.hang_up(error)
                close_descriptors(descriptors)
                if sent < len(data):
                    self.unsent.appendleft((data[sent:], []))

    def receive(self) -> Iterator[tuple[int, Kind, Message]]:
        """The messages that are whole, each with its channel's number."""
        try:
            while True:
                channel, kind, length = _HEADER.unpack_from(self._fill(_HEADER.size))
                if length > MAX_MESSAGE_BYTES:
                    raise ValueError(f"it has {length} bytes")
                value = json.loads(self._fill(_HEADER.size + length)[_HEADER.size :])
                whole = channel, Kind(kind), Message(value, self._descriptors)
                self._received, self._descriptors = bytearray(), []
                yield whole
        except BlockingIOError:
            return
        except (OSError, ValueError, RecursionError) as error:
            self.hang_up(error)
            self.has_ended = True

    def hang_up(self, error: Exception | None = None) -> None:
        if (
            error
            and not self.problem
            and not isinstance(error, BrokenPipeError | ConnectionResetError)
        ):
            what = "the connection broke" if isinstance(error, OSError) else "a message is corrupt"
            self.problem = f"{what}: {getattr(error, 'strerror', error)}"
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.has_ended = True
        self.socket.close()
        close_descriptors([*self._descriptors, *(d for _, own in self.unsent for d in own)])
        self.unsent.clear()
        self._descriptors = []

    def _fill(self, size: int) -> bytearray:
        # Reading no further leaves the next message's descriptors with that message.
        while (missing := size - len(self._received)) > 0:
            part, descriptors, _, _ = socket.recv_fds(self.socket, missing, MAX_DESCRIPTORS)
            self._received += part
            self._descriptors += descriptors
            if not part:
                raise BrokenPipeError
        return self._received
