"""Masks ranks that are lost or late, so that the others' kernels and collectives go on.

A thread on each rank watches that rank's waits. When one is in trouble, the threads hold a vote,
agree on the ranks that are out, and then on the first handshake and the first round of messages in
which those have no part. docs/maintainers/masks.md says why that is safe.
"""

import collections
import contextlib
import itertools
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from ep import _core
from ep._base.errors import Error, PeerError
from ep.comm.channel import LIVENESS_CHECK_SECONDS, Channel
from ep.comm.connection import Kind, Message
from ep.comm.control_plane import JOIN_SECONDS
from ep.comm.membership import decide, evictors

_LOOK_SECONDS = 0.05
_LOOK_SECONDS_AFTER_A_LOSS = 0.002
_LONGEST_STEP = 1.0  # a longer one means that this process was itself stopped
_PHASE = "masking a rank"


def patience(timeout: float) -> float:
    """After which a wait fails although ranks can be masked, as when all wait for each other."""
    return 3 * timeout + 60


class Cut(NamedTuple):
    """Where a rank's part ends."""

    epoch: int
    round: int


class Ballot(NamedTuple):
    is_waiting: bool  # and so not to blame for being late
    late: Sequence[int]
    unreachable: Sequence[int]
    excluded: Sequence[int]  # by the program


class RankMasks:
    """Ranks that the channel has no connection to are masked from the start.

    `epoch` is the last before this channel. `on_change()` follows each new mask, and this rank's
    eviction. `on_gone(rank)` says that nothing need be sent to that rank any more.
    """

    def __init__(
        self,
        channel: Channel,
        kernels: _core.Masks,
        epoch: int,
        timeout: float,
        on_change: Callable[[], None],
        on_gone: Callable[[int], None],
    ) -> None:
        self._channel, self._plane, self._kernels = channel, channel.plane, kernels
        self._timeout, self._on_change, self._on_gone = timeout, on_change, on_gone
        self._epoch = epoch
        absent = set(range(channel.size)) - channel.peers.keys() - {channel.rank}
        self.cuts = dict.fromkeys(absent, Cut(1, 0))
        self.eviction: PeerError | None = None
        self._out = absent  # agreed on, though perhaps still without a cut
        self._due: dict[int, float] = {}  # when each rank that has left counts as lost
        self._rounds, self._is_gathering = 0, False
        self._last_values: dict[int, Any] = {}  # of the last round
        self._supplied: dict[int, Any] = {}  # by other ranks, for this round
        self._excluded: set[int] = set()
        self._stall: object = None
        self._stalled_seconds = 0.0
        self._is_stopped = self._is_excused = False
        self._numbers = itertools.count(1)
        self._vote = self._open_vote()
        for rank in absent:
            kernels.mask(rank, 1)
            on_gone(rank)
        self._thread = threading.Thread(target=self._run, name="ep-masks", daemon=True)
        self._thread.start()

    def stop(self, seconds: float | None = JOIN_SECONDS) -> None:
        with self._plane.lock:
            self._is_stopped = True
            self._plane.departure.notify_all()
        if self._thread is not threading.current_thread():
            self._thread.join(seconds)  # it holds the exchange's memory

    @contextlib.contextmanager
    def excused(self) -> Iterator[None]:
        """For a wait that has a limit of its own. The peers do not take this rank for late."""
        self._is_excused = True
        try:
            yield
        finally:
            self._is_excused = False

    def exclude(self, rank: int) -> None:
        """Masks a peer on all ranks, whatever it is doing."""
        with self._plane.lock:
            self._excluded.add(rank)
            self._plane.departure.notify_all()
            self._plane.wait(lambda: rank in self.cuts or self.eviction, patience(self._timeout))

    def catch_up(self) -> None:
        """Finds an eviction that has arrived, without waiting for the thread to see it."""
        with self._plane.lock:
            if evictors(self._vote):
                self._evict(None)

    def all_gather(self, value: Any, phase: str, descriptors: Sequence[int]) -> dict[int, Message]:
        """The messages of the peers that have a part in this round. The caller holds the lock."""
        channel = self._channel
        channel.send(channel.peers.keys() - self._out, Kind.DATA, value, descriptors)
        self._is_gathering = True
        try:
            seconds = patience(self._timeout)
            self._plane.wait(lambda: self.eviction or not self._awaited_messages(), seconds)
            if self.eviction is not None:
                raise PeerError(str(self.eviction), self.eviction.ranks)
            if ranks := self._awaited_messages():
                raise channel.explain_late(ranks, phase, seconds)
        finally:
            self._is_gathering = False
        messages = {r: p.inbox.popleft() for r, p in channel.peers.items() if r not in self._out}
        messages |= {rank: Message(value) for rank, value in self._supplied.items()}
        self._last_values = {rank: message.value for rank, message in messages.items()}
        self._rounds, self._supplied = self._rounds + 1, {}
        return messages

    def _awaited_messages(self) -> list[int]:
        return [
            rank
            for rank, peer in self._channel.peers.items()
            if rank not in self.cuts
            and (
                rank in self._out
                or not peer.inbox
                or (peer.connection.unsent and not peer.has_left)
            )
        ]

    def _run(self) -> None:
        with self._plane.lock:
            try:
                while self._await_trouble():
                    self._recover()
            except Exception as error:
                self._evict(None if isinstance(error, Error) else error)
            finally:
                self._vote.close()
                if not self._is_stopped:  # this rank has given up, and no peer will come
                    self._kernels.interrupt()

    def _evict(self, cause: Exception | None) -> None:
        rank = self._channel.rank
        text = (
            f"this rank, {rank}, has been masked: it was stopped, cut off, or late by"
            f" {self._timeout:g} s. Let it exit, so that a new process can take its place"
            if cause is None
            else f"{_PHASE} failed on this rank: {cause}"
        )
        self.eviction = self.eviction or PeerError(text, [rank])
        self._on_change()
        self._plane.progress.notify_all()

    def _open_vote(self) -> Channel:
        return self._channel.branch(next(self._numbers), self._channel.peers.keys() - self._out)

    def _await_trouble(self) -> bool:
        """False once this rank is done. Trouble is this rank's own, or a peer's call to vote."""
        before = time.monotonic()
        while not (self._is_stopped or self._channel.has_left):
            now = time.monotonic()
            # A rank that has left may have finished, so it is masked only once a wait misses it.
            for rank in set(self._channel.note_departures(self._due, now)) - self._out:
                self._kernels.avoid(rank)
                self._on_gone(rank)
            stall = self._kernels.stall()
            found = stall.since, self._is_gathering and self._rounds + 1, len(self.cuts)
            self._stalled_seconds += min(now - before, _LONGEST_STEP)
            if found != self._stall:
                self._stall, self._stalled_seconds = found, 0.0
            ballot, before = self._ballot(), now
            if (
                ballot.late
                or ballot.unreachable
                or ballot.excluded
                or len(self._out) > len(self.cuts)
                or any(self._due.get(rank, math.inf) <= now for rank in self._awaited(stall))
                or any(Kind.NOTICE in peer.latest for peer in self._vote.peers.values())
            ):
                return True
            has_loss = self._due.keys() - self._out
            self._plane.departure.wait(_LOOK_SECONDS_AFTER_A_LOSS if has_loss else _LOOK_SECONDS)
        return False

    def _awaited(self, stall: _core.Stall) -> list[int]:
        awaited = {*stall.ranks, *(self._awaited_messages() if self._is_gathering else ())}
        return sorted(awaited - self._out - {self._channel.rank})

    def _ballot(self) -> Ballot:
        stall = self._kernels.stall()
        awaited, is_late = self._awaited(stall), self._stalled_seconds > self._timeout
        unreachable = [rank for rank in stall.unreachable if rank in awaited]
        is_waiting = bool(stall.since or self._is_gathering or self._is_excused)
        return Ballot(is_waiting, awaited * is_late, unreachable, [*self._excluded - self._out])

    def _recover(self) -> None:
        vote, peers = self._vote, self._channel.peers
        blamed = self._hold_vote() - {vote.rank}
        out = decide(
            vote,
            max(self._timeout, LIVENESS_CHECK_SECONDS),
            lambda: blamed | {rank for rank in vote.peers if peers[rank].has_left},
        )
        vote.send(out, Kind.EVICTION)
        for rank in out:
            self._kernels.suspect(rank)
            self._on_gone(rank)
        self._out |= out
        # If nobody was to blame yet, it asks again in a moment.
        self._stalled_seconds = min(self._stalled_seconds, max(self._timeout - 1, 0))
        with self._members() as members:
            self._vote = self._open_vote()
            vote.close()
            try:
                reports = members.collectives(_PHASE).gather(self._report())
            except PeerError:  # another rank has failed, so they vote again
                return
        self._apply(reports)

    def _hold_vote(self) -> set[int]:
        """Gives the ranks to blame. Those that only wait for a silent rank are not."""
        vote, own = self._vote, self._ballot()
        vote.send(vote.peers, Kind.NOTICE, own)

        def ballots() -> dict[int, Ballot]:
            cast = {
                r: p.latest[Kind.NOTICE] for r, p in vote.peers.items() if Kind.NOTICE in p.latest
            }
            return {vote.rank: own} | {rank: Ballot(*each) for rank, each in cast.items()}

        def late() -> set[int]:
            return {rank for ballot in ballots().values() for rank in ballot.late}

        def gone() -> set[int]:
            return {rank for rank in vote.peers if self._channel.peers[rank].has_left}

        def silent() -> set[int]:
            return vote.peers.keys() - ballots().keys() - gone()

        self._plane.wait(lambda: not silent(), LIVENESS_CHECK_SECONDS)
        self._plane.wait(lambda: silent() <= late(), self._timeout)
        cast = ballots()
        if absent := silent().union(gone(), *(each.excluded for each in cast.values())):
            return absent
        # A rank whose own network has failed is in more broken pairs than any other.
        broken = collections.Counter(
            end
            for rank, each in cast.items()
            for other in each.unreachable
            for end in (rank, other)
        )
        if broken:
            return {max(broken, key=lambda rank: (broken[rank], rank))}
        return {rank for rank in late() if rank in cast and not cast[rank].is_waiting}

    @contextlib.contextmanager
    def _members(self) -> Iterator[Channel]:
        others = self._channel.peers.keys() - self._out
        seconds = max(self._timeout, LIVENESS_CHECK_SECONDS)
        with contextlib.closing(self._channel.branch(next(self._numbers), others, seconds)) as made:
            yield made

    def _report(self) -> dict[str, Any]:
        """All that this rank has taken from the ranks that are out. It takes no more of theirs."""
        ranks = self._out & self._channel.peers.keys()
        return {
            "cuts": [*self.cuts.items()],
            "rounds": self._rounds,
            "values": [(r, value) for r, value in self._last_values.items() if r in ranks],
            "headers": [
                (rank, header.epoch, header.bytes.hex())
                for rank in ranks
                for header in self._kernels.last_headers(rank)
            ],
        }

    def _apply(self, reports: list[dict[str, Any]]) -> None:
        """A rank keeps its part in whatever any rank has taken from it."""
        rounds = max(report["rounds"] for report in reports)
        applied = {rank: Cut(*cut) for report in reports for rank, cut in report["cuts"]}
        for rank in sorted(self._out - self.cuts.keys()):
            headers = {e: text for each in reports for r, e, text in each["headers"] if r == rank}
            cut = applied.get(rank) or Cut(max(headers, default=self._epoch) + 1, rounds)
            for epoch in sorted(headers.keys() & {cut.epoch - 2, cut.epoch - 1}):
                self._kernels.supply(rank, epoch, bytes.fromhex(headers[epoch]))
            if self._rounds < cut.round:
                ahead = (each["values"] for each in reports if each["rounds"] == cut.round)
                self._supplied |= {r: value for values in ahead for r, value in values if r == rank}
            self.cuts[rank] = cut
            self._on_change()
            self._kernels.mask(rank, cut.epoch)
        self._plane.progress.notify_all()
