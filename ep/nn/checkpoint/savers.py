"""The ranks that write one checkpoint together."""

import contextlib
import functools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from ep._base.errors import Error, InputError, PeerError
from ep.comm.channel import Channel, widest_channel
from ep.comm.votes import Gather
from ep.comm.wire import MAX_MESSAGE_BYTES

_PHASE = "saving a checkpoint"
_TIMEOUT = 1800.0  # for a live peer's disk; that of torch's gloo groups
_PIECE = MAX_MESSAGE_BYTES // 2 - 64  # JSON within JSON is at most twice as long


@dataclass(frozen=True)
class Savers:
    rank: int
    size: int
    gather: Gather

    @contextlib.contextmanager
    def all_or_none(self, failure: str) -> Iterator[None]:
        """A step that succeeds on all ranks, or raises on all with the first one's cause."""
        problem = None
        try:
            yield
        except PeerError:
            raise
        except Exception as error:
            problem = error
        own = problem and [isinstance(problem, InputError), str(problem) or repr(problem)]
        for rank, found in enumerate(self.gather(own)):
            if found:
                where = f" (on rank {rank})" if self.size > 1 else ""
                kind = InputError if found[0] else Error
                raise kind(f"{failure}: {found[1]}{where}") from problem


def of_job(process_group: dist.ProcessGroup | None = None) -> Savers:
    """By default torch's ranks, or without a process group those of `ep.init`."""
    if process_group is None and not dist.is_initialized():
        channel = widest_channel()
        return Savers(0, 1, lambda own: [own]) if channel is None else of_channel(channel)
    rank, size = dist.get_rank(process_group), dist.get_world_size(process_group)
    if rank < 0:
        raise InputError("this rank is not in process_group; it must be")
    return Savers(rank, size, functools.partial(_gather_objects, [process_group]))


def of_channel(channel: Channel) -> Savers:
    return Savers(channel.rank, channel.size, functools.partial(_gather_in_pieces, channel))


def of_mesh(mesh: Any) -> Savers:
    rank = mesh.mesh.flatten().tolist().index(dist.get_rank())
    groups = mesh.get_all_groups()[::-1]
    return Savers(rank, mesh.size(), functools.partial(_gather_objects, groups))


def _gather_objects(groups: Sequence[dist.ProcessGroup | None], own: Any) -> list[Any]:
    values = [own]
    for group in groups:
        parts: list[Any] = [None] * dist.get_world_size(group)
        dist.all_gather_object(parts, values, group)
        values = [value for part in parts for value in part]
    return values


def _gather_in_pieces(channel: Channel, own: Any) -> list[Any]:
    rest, texts, has_more = json.dumps(own), [""] * channel.size, True
    while has_more:
        piece, rest = rest[:_PIECE], rest[_PIECE:]
        messages = channel.all_gather([piece, bool(rest)], _PHASE, timeout=_TIMEOUT)
        texts = [text + message.value[0] for text, message in zip(texts, messages, strict=True)]
        has_more = any(message.value[1] for message in messages)
    return [json.loads(text) for text in texts]
