"""Messages on one socket: JSON behind its kind and length, and within a node descriptors too."""

import enum
import errno
import fcntl
import json
import os
import socket
import struct
import termios
from collections.abc import Sequence
from typing import Any, NamedTuple

from ep._base.errors import Error

MAX_DESCRIPTORS = 64
MAX_MESSAGE_BYTES = 1 << 16
_HEAD = struct.Struct("!I")
_KIND_PLACE = 1 << 24  # the length takes the bits below
_HANG_UPS = (0, errno.EPIPE, errno.ECONNRESET)


class Kind(enum.IntEnum):
    DATA = 0  # a rank's part in a collective round
    FAREWELL = 1
    ROLL_CALL = 2
    PRESENT = 3
    VOTE = 4  # this and the next two serve ep.comm.agreement
    DECISION = 5
    DISMISSAL = 6
    NOTICE = 7  # outside the rounds: see `Channel.swap_notices`


class Message(NamedTuple):
    value: Any
    descriptors: Sequence[int] = ()
    kind: Kind = Kind.DATA


def frame(value: Any, kind: Kind = Kind.DATA) -> bytes:
    payload = json.dumps(value).encode()
    if len(payload) > MAX_MESSAGE_BYTES:
        raise Error(f"a message has {len(payload)} bytes; the limit is {MAX_MESSAGE_BYTES}")
    return _HEAD.pack(kind * _KIND_PLACE + len(payload)) + payload


class Wire:
    """Never blocks: `send` and `receive` do what the socket allows, and are called again."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self.socket = connection
        self.is_remote = connection.family != socket.AF_UNIX
        self.problem: str | None = None  # why it broke, if the peer did not just hang up
        self._unsent = b""
        self._unsent_descriptors: Sequence[int] = ()
        self._received = bytearray()
        self._received_descriptors: list[int] = []

    @property
    def is_sending(self) -> bool:
        return bool(self._unsent)

    def is_delivered(self) -> bool:
        """Whether the peer's kernel holds all that was sent, even if the peer itself is stopped."""
        if self._unsent or not self.is_remote:
            return not self._unsent
        return not any(fcntl.ioctl(self.socket, termios.TIOCOUTQ, bytes(4)))

    def start(self, framed: bytes, descriptors: Sequence[int] = ()) -> None:
        self._unsent += framed
        if descriptors and not self.is_remote:
            self._unsent_descriptors = descriptors
        self.send()

    def withdraw_descriptors(self) -> None:
        """Their owner is about to close them."""
        self._unsent_descriptors = ()

    def send(self) -> None:
        try:
            if self._unsent_descriptors:
                rights = struct.pack(f"{len(self._unsent_descriptors)}i", *self._unsent_descriptors)
                extra = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, rights)]
                sent = self.socket.sendmsg([self._unsent], extra, socket.MSG_NOSIGNAL)
            else:
                sent = self.socket.send(self._unsent, socket.MSG_NOSIGNAL)
        except BlockingIOError:
            return
        except OSError as error:
            if not (self.is_remote or isinstance(error, ConnectionError)):
                raise
            self.note_error(error.errno)
            sent = len(self._unsent)  # receiving tells that the peer is gone
        self._unsent, self._unsent_descriptors = self._unsent[sent:], ()

    def receive(self) -> Message | None:
        """The next message, once it is whole. Raises EOFError if it never will be."""
        try:
            self._fill(_HEAD.size)
            number, length = divmod(_HEAD.unpack_from(self._received)[0], _KIND_PLACE)
            kind = Kind(number)
            if length > MAX_MESSAGE_BYTES:
                raise ValueError(f"it has {length} bytes")
            self._fill(_HEAD.size + length)
            value = json.loads(self._received[_HEAD.size :])
        except BlockingIOError:
            return None
        except OSError as error:
            self.note_error(error.errno)
            raise EOFError from error
        except (ValueError, RecursionError) as error:
            self.problem = f"a message is corrupt: {error}"
            raise EOFError from error
        self._received = bytearray()
        if kind is not Kind.DATA:
            return Message(value, (), kind)
        descriptors, self._received_descriptors = self._received_descriptors, []
        return Message(value, descriptors)

    def note_error(self, number: int | None) -> None:
        if number is not None and number not in _HANG_UPS:
            self.problem = f"the network connection broke: {os.strerror(number)}"

    def close(self) -> None:
        self.socket.close()
        while self._received_descriptors:
            os.close(self._received_descriptors.pop())

    def _fill(self, size: int) -> None:
        # Reading no further leaves the next message's descriptors with that message.
        while (missing := size - len(self._received)) > 0:
            part, descriptors, _, _ = socket.recv_fds(self.socket, missing, MAX_DESCRIPTORS)
            self._received += part
            self._received_descriptors += descriptors
            if not part:
                raise EOFError
