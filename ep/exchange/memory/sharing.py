"""Lets the ranks of a node map each other's segments. Other nodes' ranks only vote."""

import contextlib
import os

import torch

from ep import _core
from ep._base import backends
from ep._base.profiling import profiled
from ep.comm.channel import Channel
from ep.comm.connection import MAX_DESCRIPTORS, Message
from ep.exchange.memory.segments import SegmentTable


@profiled("share_memory")
def share_segments(
    channel: Channel,
    endpoint: _core.Endpoint,
    table: SegmentTable,
    device: torch.device,
    phase: str,
) -> None:
    """All ranks map their neighbours' new segments and drop the retired ones, or all raise."""
    numbers = list(table.unshared)[:MAX_DESCRIPTORS]
    handles: list[_core.SegmentHandle] = []
    messages: list[Message] = []
    try:
        with channel.all_or_none(phase):
            handles.extend(table.unshared[number].share() for number in numbers)
        new = [(n, h.size, h.token.hex()) for n, h in zip(numbers, handles, strict=True)]
        messages = channel.all_gather(
            {"new": new, "retired": list(table.retired)},
            phase,
            [handle.descriptor for handle in handles if handle.descriptor >= 0],
        )
        with channel.all_or_none(phase):
            for rank, message in enumerate(messages):
                if rank != channel.rank and not (
                    channel.is_remote(rank) or channel.is_masked(rank)
                ):
                    _map_segments(endpoint, device, rank, message)
    finally:
        own = (handle.descriptor for handle in handles if handle.descriptor >= 0)
        for descriptor in (*own, *(d for message in messages for d in message.descriptors)):
            os.close(descriptor)
    for number in numbers:
        endpoint.attach(channel.rank, number, table.unshared.pop(number))
    for number in table.retired:
        endpoint.attach(channel.rank, number, None)
    table.forget_retired()


def share_host_memory(channel: Channel, size: int, phase: str) -> _core.Segment:
    """Zeros that all ranks map. They must be on one node, and the channel without `masks`."""
    backend, token, descriptors = backends.load_backend("host"), None, []
    owner = min([channel.rank, *channel.peers])
    with contextlib.ExitStack() as closing:
        with channel.all_or_none(phase):
            if channel.rank == owner:
                own = (segment := backend.create_segment(0, size)).share()
                token = own.size, own.token.hex()
                if own.descriptor >= 0:
                    closing.callback(os.close, own.descriptor)
                    descriptors.append(own.descriptor)
        first = channel.all_gather(token, phase, descriptors)[owner]
        for descriptor in first.descriptors:
            closing.callback(os.close, descriptor)
        with channel.all_or_none(phase):
            if channel.rank != owner:
                (size, text), descriptor = first.value, next(iter(first.descriptors), -1)
                handle = _core.SegmentHandle(size, descriptor, bytes.fromhex(text))
                segment = backend.open_segment(0, handle)
    return segment


def _map_segments(
    endpoint: _core.Endpoint, device: torch.device, rank: int, message: Message
) -> None:
    backend = backends.load_backend(backends.platform_of(device))
    for number in message.value["retired"]:
        endpoint.attach(rank, number, None)
    descriptors = iter(message.descriptors)
    for number, size, token in message.value["new"]:
        handle = _core.SegmentHandle(size, next(descriptors, -1), bytes.fromhex(token))
        endpoint.attach(rank, number, backend.open_segment(device.index or 0, handle))
