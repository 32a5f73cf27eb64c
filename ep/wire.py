"""Messages on one socket: JSON behind its length, and within a node descriptors too."""

import errno
import json
import os
import socket
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

from ep.errors import Error

MAX_DESCRIPTORS = 64
MAX_MESSAGE_BYTES = 1 << 16
_LENGTH = struct.Struct("!I")
_HANG_UPS = (0, errno.EPIPE, errno.ECONNRESET)


class Message(NamedTuple):
    value: Any
    descriptors: Sequence[int] = ()


def frame(value: Any) -> bytes:
    payload = json.dumps(value).encode()
    if len(payload) > MAX_MESSAGE_BYTES:
        raise Error(f"a message has {len(payload)} bytes; the limit is {MAX_MESSAGE_BYTES}")
    return _LENGTH.pack(len(payload)) + payload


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

    def start(self, framed: bytes, descriptors: Sequence[int]) -> None:
        self._unsent = framed
        self._unsent_descriptors = () if self.is_remote else descriptors
        self.send()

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
            self._fill(_LENGTH.size)
            (length,) = _LENGTH.unpack_from(self._received)
            if length > MAX_MESSAGE_BYTES:
                raise ValueError(f"it has {length} bytes")
            self._fill(_LENGTH.size + length)
            message = Message(
                json.loads(self._received[_LENGTH.size :]), self._received_descriptors
            )
        except BlockingIOError:
            return None
        except OSError as error:
            self.note_error(error.errno)
            raise EOFError from error
        except (ValueError, RecursionError) as error:
            self.problem = f"a message is corrupt: {error}"
            raise EOFError from error
        self._received, self._received_descriptors = bytearray(), []
        return message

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
