"""How the ranks that are left agree on who they are. No rank leads, so any may die meanwhile.

A rank's vote is the set of ranks that it holds to be out: those that have hung up, have kept it
waiting too long, or are in another's vote. It votes again whenever the set grows. Once all the
others' votes equal its own it announces that decision, and a rank that hears one adopts and repeats
it, since a vote that the first rank got may never reach the second.

A rank that is voted out is told so, and gives up when it reads that. Each side reads once more
after its own word has arrived, so of two that dismiss each other at most one goes on. Where the
word cannot be delivered, only the larger side goes on.
"""

import time

from ep._base.errors import Error, name_ranks
from ep.comm.listener import SILENCE_SECONDS
from ep.comm.mesh import Mesh
from ep.comm.wire import Kind

_SLICE_SECONDS = 0.5
_DELIVERY_CHECK_SECONDS = 0.005


def agree_on_members(mesh: Mesh, timeout: float) -> tuple[int, ...]:
    """Raises if this rank is not one of them."""
    out = _vote(mesh, timeout)
    others = mesh.peers.keys() - out
    mesh.tell(others, Kind.DECISION, sorted(out))
    members = sorted({mesh.rank, *others})
    unreached = _await_delivery(mesh, out)
    if unreached and (len(unreached), -unreached[0]) > (len(members), -members[0]):
        raise Error(
            f"{name_ranks(members)} cannot reach {name_ranks(unreached)}, which may be going on as"
            " the group; only the larger side may, or of equal ones that with the lowest rank"
        )
    return tuple(members)


def _vote(mesh: Mesh, timeout: float) -> frozenset[int]:
    out: frozenset[int] = frozenset()
    patience: float | None = None  # until the first vote
    while True:
        _read(mesh)
        rest = {rank: peer for rank, peer in mesh.peers.items() if rank not in out}
        for peer in rest.values():
            if len(peer.decisions) > mesh.era:
                return peer.decisions[mesh.era]
        votes = {rank: peer.vote for rank, peer in rest.items() if mesh.is_current(rank)}
        ended = (rank for rank, peer in rest.items() if peer.has_ended)
        found = out.union(ended, *filter(None, votes.values()))
        if found == out and patience is not None:
            awaited = [rank for rank in rest if votes.get(rank) != out]
            if not awaited:
                return out
            if patience > 0:
                start = time.monotonic()
                mesh.pump(min(patience, _SLICE_SECONDS))
                # The time for which this rank was itself stopped is not held against the others.
                patience -= min(time.monotonic() - start, 2 * _SLICE_SECONDS)
                continue
            found = out.union(awaited)
        mesh.tell(found - out, Kind.DISMISSAL)
        out, patience = found, timeout
        mesh.tell(mesh.peers.keys() - out, Kind.VOTE, sorted(out))


def _await_delivery(mesh: Mesh, out: frozenset[int]) -> list[int]:
    """Gives the ranks that may be alive without knowing that they are out."""
    deadline = time.monotonic() + 2 * SILENCE_SECONDS  # a cut connection breaks before that
    peers = {rank: mesh.peers[rank] for rank in sorted(out)}
    while True:
        pending = [r for r, peer in peers.items() if not (peer.has_ended or peer.is_delivered())]
        _read(mesh)
        if not pending or time.monotonic() > deadline:
            return [rank for rank, peer in peers.items() if rank in pending or peer.problem]
        mesh.pump(_DELIVERY_CHECK_SECONDS)


def _read(mesh: Mesh) -> None:
    mesh.pump()
    if ranks := sorted(rank for rank, peer in mesh.peers.items() if peer.has_dismissed_us):
        raise Error(
            f"this rank, {mesh.rank}, was left out when {name_ranks(ranks)} shrank the group: it"
            " was stopped, cut off or later than shrink's timeout. It cannot join again, so let it"
            " exit"
        )
