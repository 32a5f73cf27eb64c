"""How the ranks that are left agree on who they are. No rank leads, so any may die meanwhile.

A rank proposes the set of ranks that it holds to be out: those that have hung up, have kept it
waiting too long, or are in another's proposal. It proposes again whenever the set grows. Once all
the others' proposals equal its own it announces that decision, and a rank that hears one adopts and
repeats it, since a proposal that the first rank got may never reach the second.

A rank that is evicted is told so, and gives up when it reads that. Each side reads once more after
its own message has arrived, so of two that evict each other at most one goes on. Where the message
cannot be delivered, only the larger side goes on.
"""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from ep._base.errors import Error, name_ranks
from ep.comm.connection import Kind
from ep.comm.listener import SILENCE_SECONDS

if TYPE_CHECKING:
    from ep.comm.channel import Channel

_SLICE_SECONDS = 0.5
_DELIVERY_CHECK_SECONDS = 0.005


def agree_on_members(channel: "Channel", timeout: float) -> tuple[int, ...]:
    """Raises if this rank is not one of them. The caller holds the control plane's lock."""
    out = decide(channel, timeout)
    members = sorted({channel.rank, *channel.peers} - out)
    unreached = _await_delivery(channel, out)
    if unreached and (len(unreached), -unreached[0]) > (len(members), -members[0]):
        raise Error(
            f"{name_ranks(members)} cannot reach {name_ranks(unreached)}, which may be going on as"
            " the group; only the larger side may, or of equal ones that with the lowest rank"
        )
    return tuple(members)


def decide(channel: "Channel", timeout: float, known: Callable[[], set[int]] = set) -> set[int]:
    """Gives the ranks that are out, with any `known` to be. Both sides of a partition decide."""
    out = _propose(channel, timeout, known)
    channel.send(channel.peers.keys() - out, Kind.DECISION, sorted(out))
    return out


def _propose(channel: "Channel", timeout: float, known: Callable[[], set[int]]) -> set[int]:
    out = set[int]()
    patience: float | None = None  # until the first proposal
    while True:
        _read(channel)
        rest = {rank: peer for rank, peer in channel.peers.items() if rank not in out}
        for peer in rest.values():
            if Kind.DECISION in peer.latest:
                return set(peer.latest[Kind.DECISION])
        proposals = {rank: peer.latest.get(Kind.PROPOSAL) for rank, peer in rest.items()}
        ended = (rank for rank, peer in rest.items() if peer.connection.has_ended)
        found = out.union(ended, known(), *filter(None, proposals.values()))
        if found == out and patience is not None:
            if not (awaited := [rank for rank in rest if proposals[rank] != sorted(out)]):
                return out
            if patience > 0:
                start = time.monotonic()
                channel.plane.progress.wait(min(patience, _SLICE_SECONDS))
                # The time for which this rank was itself stopped is not held against the others.
                patience -= min(time.monotonic() - start, 2 * _SLICE_SECONDS)
                continue
            found = out.union(awaited)
        channel.send(found - out, Kind.EVICTION)
        out, patience = found, timeout
        channel.send(channel.peers.keys() - out, Kind.PROPOSAL, sorted(out))


def _await_delivery(channel: "Channel", out: set[int]) -> list[int]:
    """Gives the ranks that may be alive without knowing that they are out."""
    deadline = time.monotonic() + 2 * SILENCE_SECONDS  # a cut connection breaks before that
    evicted = {rank: channel.peers[rank].connection for rank in sorted(out)}
    while True:
        pending = [r for r, each in evicted.items() if not (each.has_ended or each.is_delivered())]
        _read(channel)
        if not pending or time.monotonic() > deadline:
            return [rank for rank, each in evicted.items() if rank in pending or each.problem]
        channel.plane.progress.wait(_DELIVERY_CHECK_SECONDS)


def evictors(channel: "Channel") -> list[int]:
    """Without those that have since adopted a decision, which may keep this rank."""
    channel.plane.catch_up()
    heard = {rank: peer.latest for rank, peer in channel.peers.items()}
    return [r for r in sorted(heard) if Kind.EVICTION in heard[r] and Kind.DECISION not in heard[r]]


def _read(channel: "Channel") -> None:
    if ranks := evictors(channel):
        raise Error(
            f"this rank, {channel.rank}, was left out when {name_ranks(ranks)} shrank the group: it"
            " was stopped, cut off or later than shrink's timeout. It cannot join again, so let it"
            " exit"
        )
