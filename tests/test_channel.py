"""The sockets between ranks, which are threads here. Ranks 0 and 1 form a node, and 2 another."""

import contextlib
import os
import queue
import socket
import struct
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import ep
from ep.comm import channel, connection, listener
from ep.comm.collectives import HostCollectives
from ep.comm.connection import Kind

NODES = (0, 0, 1)
HOST = "127.0.0.1"
TIMEOUT = 20


def on_all(function, size=3):
    with ThreadPoolExecutor(size) as threads:
        return list(threads.map(function, range(size)))


def connect(stack, hosts=None, meddle=lambda addresses: None, nodes=NODES):
    """`meddle` gets the addresses before any rank does."""
    values = [None] * len(nodes)

    def inspect():
        if all(shared for _, shared in values):
            meddle([shared[0] for _, shared in values])

    filled, read = threading.Barrier(len(nodes), inspect), threading.Barrier(len(nodes))

    def join(rank):
        def gather(value):
            values[rank] = value
            filled.wait(TIMEOUT)
            result = list(values)
            read.wait(TIMEOUT)
            return result

        comm, host = HostCollectives(rank, len(nodes), gather), hosts[rank] if hosts else HOST
        try:
            connections = listener.connect_all(comm, nodes, host, TIMEOUT)
        except ep.Error as error:
            return error
        own = channel.Channel(rank, nodes, connections, TIMEOUT)
        stack.callback(own.close)
        return own

    return on_all(join, len(nodes))


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


def assert_they_talk(channels):
    for messages in on_all(lambda rank: channels[rank].all_gather([rank], "a test")):
        assert [message.value for message in messages] == [[0], [1], [2]]


def test_descriptors_travel_only_within_a_node(stack):
    channels = connect(stack)
    own = [os.memfd_create(f"rank {rank}") for rank in range(3)]
    rounds = on_all(lambda r: [channels[r].all_gather(0, "a test", d) for d in ([], [own[r]], [])])
    for rank, (before, messages, after) in enumerate(rounds):
        assert not any(message.descriptors for message in before + after)
        received = [descriptor for message in messages for descriptor in message.descriptors]
        names = [os.readlink(f"/proc/self/fd/{descriptor}") for descriptor in received]
        assert names == ([f"/memfd:rank {1 - rank} (deleted)"] if rank < 2 else [])
        for descriptor in (*received, own[rank]):
            os.close(descriptor)


def test_messages_larger_than_the_sockets_buffers(stack):
    channels = connect(stack)
    for each in (each for own in channels for each in own.peers.values()):
        each.connection.socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1)
    texts = [str(rank) * (connection.MAX_MESSAGE_BYTES - 2) for rank in range(3)]
    rounds = on_all(lambda rank: [channels[rank].all_gather(texts[rank], "a test") for _ in "abc"])
    assert [[m.value for m in messages] for own in rounds for messages in own] == [texts] * 9
    with pytest.raises(ep.Error, match="the limit is 65536"):
        channels[0].all_gather(texts[0] + "0", "a test")


@pytest.mark.parametrize(
    "data", [struct.pack("!QBI", 0, 0, 1 << 31), struct.pack("!QBI", 0, 0, 2) + b"{]"]
)
def test_a_corrupt_message(stack, data):
    channels = connect(stack)
    channels[2].peers[0].connection.socket.sendall(data)
    with pytest.raises(ep.PeerError, match="rank 2: a message is corrupt") as caught:
        channels[0].all_gather(None, "a test")
    assert caught.value.ranks == (2,)


def test_half_a_message_is_waited_for_no_longer_than_the_timeout(stack):
    channels = connect(stack)
    channels[1].peers[0].connection.socket.sendall(connection.encode(0, Kind.DATA, "whole"))
    channels[2].peers[0].connection.socket.sendall(connection.encode(0, Kind.DATA, "whole")[:-1])
    with pytest.raises(ep.PeerError, match=r"^rank 2 did not reach a test within 0\.2 s$"):
        channels[0].all_gather(None, "a test", timeout=0.2)


def test_strangers_are_dropped_and_hold_nobody_up(stack):
    strangers = []

    def call_first(addresses):
        address = listener.Address(*addresses[0])
        for words in (b"", b"hello", b"GET / HTTP/1.1\r\n" * 9, *[b""] * 300):
            strangers.append(stack.enter_context(socket.create_connection((HOST, address.port))))
            strangers[-1].sendall(words)
        wrong = address._replace(secret="00" * 32)
        for where, rank, remote in [(wrong, 2, True), (wrong, 1, False), (address, 7, True)]:
            strangers.append(stack.enter_context(listener.call(where, rank, 5, remote=remote)))

    assert_they_talk(connect(stack, meddle=call_first))
    assert len(strangers) == 306
    for stranger in strangers:
        stranger.settimeout(TIMEOUT)
        with contextlib.suppress(ConnectionResetError):
            assert stranger.recv(1) == b""


def test_a_listener_takes_calls_only_at_its_host():
    with listener.Listener(HOST) as own, listener.Listener(None) as local:
        assert [each.getsockname() for each in own.sockets[1:]] == [(HOST, own.address.port)]
        assert [each.family for each in local.sockets] == [socket.AF_UNIX]


def test_a_rank_that_cannot_listen_is_named_by_all(stack):
    for error in connect(stack, hosts=(HOST, "192.0.2.1", HOST)):  # no interface has this one
        assert str(error).startswith("set-up failed on rank 1: cannot listen on 192.0.2.1")


def test_a_rank_that_cannot_be_reached_is_named_by_all(stack):
    deaf = stack.enter_context(socket.socket())
    deaf.bind((HOST, 0))

    def misdirect(addresses):
        addresses[1][-1] = deaf.getsockname()[1]

    for error in connect(stack, meddle=misdirect):
        assert str(error).startswith(f"set-up failed on rank 2: cannot reach rank 1 at {HOST}")


def test_channels_share_the_sockets_and_keep_their_messages_apart(stack):
    channels = connect(stack)
    before = len(os.listdir("/proc/self/fd"))
    splits = on_all(lambda rank: channels[rank].split(TIMEOUT))
    assert len(os.listdir("/proc/self/fd")) == before
    for own in splits:
        stack.callback(own.close)
    channels[0].send([1, 2], Kind.DATA, "for the group")
    assert_they_talk(splits)
    on_all(lambda rank: channels[rank].close())  # as when a group is collected first
    assert_they_talk(splits)
    on_all(lambda rank: splits[rank].close())
    assert len(os.listdir("/proc/self/fd")) < before


def test_the_collectives_take_values_of_any_length(stack):
    channels, texts = connect(stack), ["", '"' * 99_999, "é" * 20_000]
    found = on_all(lambda rank: channels[rank].collectives("a test").gather(texts[rank]))
    assert found == [texts] * 3


def test_a_remote_hang_up_counts_only_after_the_grace(stack, monkeypatch):
    monkeypatch.setattr(channel, "GRACE_SECONDS", 0.2)
    channels, events = connect(stack), queue.Queue()
    channels[0].watch(lambda r: events.put(("gone", r)), lambda r: events.put(("hung up", r)))
    start = time.monotonic()
    channels[2].close()
    assert events.get(timeout=TIMEOUT) == ("hung up", 2)
    assert events.get(timeout=TIMEOUT) == ("gone", 2)
    assert time.monotonic() - start >= channel.GRACE_SECONDS
    channels[1].close()
    assert events.get(timeout=TIMEOUT) == ("gone", 1)
    assert channels[0].peers[2].connection.problem is None
