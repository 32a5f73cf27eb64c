"""Another user of the machine reaches neither an exchange's memory nor its sockets."""

import contextlib
import os
import socket
import subprocess
from unittest import mock

import pytest

from ep._base import backends
from ep.comm import listener

STRANGER = 65534
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")


@contextlib.contextmanager
def as_stranger():
    os.seteuid(STRANGER)
    try:
        yield
    finally:
        os.seteuid(0)


@pytest.fixture
def descriptor():
    segment = backends.load_backend("host").create_segment(0, 1 << 16)
    descriptor = segment.share().descriptor
    yield descriptor
    os.close(descriptor)


def test_a_segment_has_no_name_and_is_not_inherited(descriptor):
    status = os.fstat(descriptor)
    assert (status.st_nlink, status.st_mode & 0o777) == (0, 0o600)
    assert not os.get_inheritable(descriptor)


@needs_root
def test_only_its_user_can_open_a_segment_through_proc(descriptor):
    command = ["head", "-c", "4", f"/proc/{os.getpid()}/fd/{descriptor}"]
    assert subprocess.run(command, capture_output=True).stdout == bytes(4)
    stranger = {"user": STRANGER, "group": STRANGER, "extra_groups": [], "cwd": "/"}
    refused = subprocess.run(command, capture_output=True, env={"LC_ALL": "C"}, **stranger)
    assert refused.stdout == b""
    assert b"Permission denied" in refused.stderr


@needs_root
def test_a_listener_drops_another_user_who_knows_the_secret():
    with listener.Listener(None) as own, contextlib.ExitStack() as stack:
        # The caller's own check would stop it first.
        with as_stranger(), mock.patch.object(listener, "_prepare"):
            stranger = stack.enter_context(listener.call(own.address, 1, 20, remote=False))
        rank = stack.enter_context(listener.call(own.address, 1, 20, remote=False))
        rank.sendall(b"rank")
        peers = {}
        own.answer([1], peers, 20)
        assert stack.enter_context(peers[1]).recv(4) == b"rank"
        with contextlib.suppress(ConnectionResetError):
            assert stranger.recv(1) == b""


@needs_root
def test_a_caller_tells_nothing_to_another_user_who_has_taken_the_name():
    with listener.Listener(None) as gone:
        address = gone.address
    with as_stranger():
        stranger = socket.socket(socket.AF_UNIX)
        stranger.bind(f"\0{address.name}")
        stranger.listen()
    with stranger:
        with pytest.raises(PermissionError, match="belongs to another user"):
            listener.call(address, 1, 20, remote=False)
        with stranger.accept()[0] as connection:
            assert connection.recv(1) == b""
