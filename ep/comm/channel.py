"""Collective messages between the ranks, for set-up, memory handles and error texts.

A closed socket is how a rank learns that a peer has died. A rank that leaves a channel for another
reason says so first, and names the ranks at fault.
"""

import collections
import contextlib
import itertools
import json
import math
import threading
import time
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from ep._base.errors import Error, InputError, PeerError
from ep.comm.collectives import MAX_ERROR_CHARACTERS, HostCollectives
from ep.comm.connection import MAX_MESSAGE_BYTES, Connection, Kind, Message, encode
from ep.comm.control_plane import JOIN_SECONDS, ControlPlane
from ep.comm.failures import Cause, Diagnosis, Report
from ep.comm.membership import agree_on_members
from ep.comm.nodes import renumber

if TYPE_CHECKING:
    from ep.comm.masks import RankMasks

LIVENESS_CHECK_SECONDS = 3.0
# A remote rank's data takes another way than its hang-up, and may come after it.
GRACE_SECONDS = 1.0
_WATCH_SECONDS = 0.02
_PIECE = MAX_MESSAGE_BYTES // 2 - 64  # JSON within JSON is at most twice as long
# A channel's number has its split's in the low bits, then its group's shrinks, then its branch's.
_GENERATION, _BRANCH = 1 << 24, 1 << 40


class Channel:
    """Once a call fails, all later ones do, and the peers hear why.

    Ranks without a connection are masked. With `masks`, so are those that fail later.
    """

    def __init__(
        self,
        rank: int,
        nodes: Sequence[int],
        connections: dict[int, Connection],
        timeout: float,
        plane: ControlPlane | None = None,
        number: int = 0,
    ) -> None:
        self.rank, self.size, self.nodes = rank, len(nodes), tuple(nodes)
        self.plane = plane or ControlPlane(connections.values())
        self.peers = self.plane.open_channel(number, connections)
        self._connections, self._timeout, self._number = connections, timeout, number
        self._numbers = itertools.count(number + 1)
        self._splits: weakref.WeakSet[Channel] = weakref.WeakSet()
        self._notices: collections.Counter[int] = collections.Counter()  # sent to each rank
        self._has_left = False
        self._failure: PeerError | None = None
        self._relayed: Report | None = None  # the peer's that explains the failure
        self._watcher: threading.Thread | None = None
        self.refusal: Error | None = None  # set by `shrink`
        self.masks: RankMasks | None = None

    @property
    def has_left(self) -> bool:
        return self._has_left or self.plane.is_closed

    @property
    def has_lost_a_peer(self) -> bool:
        with self.plane.lock:
            return any(peer.has_left for peer in self.peers.values())

    def is_remote(self, rank: int) -> bool:
        return self.nodes[rank] != self.nodes[self.rank]

    def is_masked(self, rank: int) -> bool:
        if self.masks is not None:
            return rank in self.masks.cuts
        return rank != self.rank and rank not in self.peers

    def branch(self, number: int, ranks: Iterable[int], timeout: float | None = None) -> "Channel":
        """A channel with some of the peers, which make it with the same `number`, from 1."""
        connections = {rank: self._connections[rank] for rank in ranks}
        number = self._number + number * _BRANCH
        return Channel(
            self.rank, self.nodes, connections, timeout or self._timeout, self.plane, number
        )

    def split(self, timeout: float) -> "Channel":
        """A new channel between the same ranks, with messages and a lifetime of its own."""
        self._require_unshrunk()
        number = next(self._numbers)
        channel = Channel(self.rank, self.nodes, self._connections, timeout, self.plane, number)
        channel._numbers, channel._splits = self._numbers, self._splits
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(channel.close)
            with channel._leaving_on_failure("set-up"):
                # After this, any rank that fails says so on the new channel.
                self.all_gather(None, "set-up", timeout=timeout)
            on_failure.pop_all()
        self._splits.add(channel)
        return channel

    def shrink(self, timeout: float) -> tuple["Channel", tuple[int, ...]]:
        """A channel of the ranks that are left, and their old numbers. It ends all others."""
        self._require_unshrunk()
        self.refusal = Error("this rank has left the group, since its shrink was interrupted")
        try:
            with self.plane.lock:
                for channel in (*self._splits, self):  # peers may be waiting on any of them
                    channel.leave()
                    channel._failure = channel._failure or PeerError(
                        "this rank has shrunk the group, which ends its exchanges", [self.rank]
                    )
                members = agree_on_members(self, timeout)
                for rank in self._connections.keys() - set(members):
                    self._connections[rank].hang_up()
        except BaseException as error:
            self.refusal = Error(str(error)) if isinstance(error, Error) else self.refusal
            self.plane.close()
            raise
        nodes = renumber(self.nodes[old] for old in members)
        kept = {new: self._connections[old] for new, old in enumerate(members) if old != self.rank}
        rank, number = members.index(self.rank), self._number + _GENERATION
        successor = Channel(rank, nodes, kept, self._timeout, self.plane, number)
        self.refusal = InputError("this group has shrunk; use the one that shrink() returned")
        self.close()
        return successor, members

    def send(
        self, ranks: Iterable[int], kind: Kind, value: Any = None, descriptors: Sequence[int] = ()
    ) -> None:
        data = encode(self._number, kind, value)
        with self.plane.lock:
            for rank in ranks:
                self.plane.send(self._connections[rank], data, descriptors)

    def all_gather(
        self, value: Any, phase: str, descriptors: Sequence[int] = (), timeout: float | None = None
    ) -> list[Message]:
        """Every rank's value, as JSON carries it.

        Descriptors reach only this node's ranks on this machine. The caller closes them.
        """
        self._require_unshrunk()
        with self.plane.lock, self._leaving_on_failure(phase):
            if self.has_left:
                raise self.explain_gone(sorted(self.peers), phase)
            try:
                if self.masks is not None:
                    messages = self.masks.all_gather(value, phase, descriptors)
                else:
                    self.send(self.peers, Kind.DATA, value, descriptors)
                    messages = self._receive(phase, timeout or self._timeout)
            except PeerError:
                raise
            except Error as error:
                raise PeerError(str(error), [self.rank]) from None
        messages[self.rank] = Message(json.loads(json.dumps(value)))
        stand_in = Message(messages[min(messages)].value, is_stand_in=True)
        return [messages.get(rank, stand_in) for rank in range(self.size)]

    def _receive(self, phase: str, timeout: float) -> dict[int, Message]:
        peers = self.peers

        def gone() -> list[int]:
            return sorted(
                r for r, p in peers.items() if self.has_left or (p.has_left and not p.inbox)
            )

        def awaited() -> list[int]:
            return sorted(
                r
                for r, p in peers.items()
                if not p.inbox or (p.connection.unsent and not p.has_left)
            )

        self.plane.wait(lambda: gone() or not awaited(), timeout)
        if ranks := gone():
            raise self.explain_gone(ranks, phase)
        if ranks := awaited():
            # A rank that holds up another in the last round is itself missing from this one.
            raise self._explain_late(ranks, ranks if len(ranks) > 1 else [], phase, timeout)
        return {rank: peer.inbox.popleft() for rank, peer in peers.items()}

    def collectives(self, phase: str, timeout: float | None = None) -> HostCollectives:
        """Its values may be of any length."""

        def gather(own: Any) -> list[Any]:
            rest, rounds = json.dumps(own), list[list[Message]]()
            while not rounds or any(message.value[1] for message in rounds[-1]):
                piece, rest = rest[:_PIECE], rest[_PIECE:]
                rounds.append(self.all_gather([piece, bool(rest)], phase, timeout=timeout))
            # A rank that is masked between two pieces has given nothing.
            by_rank = [None if m[-1].is_stand_in else m for m in zip(*rounds, strict=True)]
            first = next(filter(None, by_rank))
            return [json.loads("".join(m.value[0] for m in each or first)) for each in by_rank]

        return HostCollectives(self.rank, self.size, gather)

    def vote(self, problem: BaseException | None, phase: str) -> None:
        """If any rank has a problem, raises on all of them and names it."""
        self.collectives(phase).vote(problem, phase)

    def all_or_none(self, phase: str) -> contextlib.AbstractContextManager[list[Any]]:
        return self.collectives(phase).all_or_none(phase)

    def swap_notices(self, ranks: Sequence[int], value: Any, timeout: float) -> dict[int, Any]:
        """Gives the values of those `ranks` that make the same call in time.

        It is no collective round: if one does not, this call is withdrawn and the channel goes on.
        A rank that has left the channel, or was forked, hears None from all.
        """
        if self.has_left:
            return dict.fromkeys(ranks)
        heard: dict[int, Any] = {}

        def post(step: int, value: Any) -> None:
            for rank in ranks:
                self._notices[rank] += step
                self.send([rank], Kind.NOTICE, [self._notices[rank], value])

        def is_over() -> bool:
            for rank in ranks:
                count, theirs = self.peers[rank].latest.get(Kind.NOTICE, (0, None))
                if count >= self._notices[rank]:
                    heard.setdefault(rank, theirs)
            absent = [self.peers[rank] for rank in ranks if rank not in heard]
            return not absent or any(peer.has_left for peer in absent)

        with self.plane.lock:
            post(1, value)
            try:
                self.plane.wait(is_over, timeout)
            finally:
                if len(heard) < len(ranks):
                    post(-1, None)
        return heard

    def explain_gone(
        self, ranks: Sequence[int], phase: str, cause: Cause = lambda rank: None
    ) -> PeerError:
        """The error of a wait for ranks that have left."""
        return self._explain(ranks, phase, lambda diagnosis: diagnosis.gone(cause))

    def explain_late(
        self, ranks: Sequence[int], phase: str, timeout: float, details: str = ""
    ) -> PeerError:
        """The error of a kernel's wait that ran out. Any rank may be what holds those up."""
        return self._explain_late(ranks, self.peers, phase, timeout, details)

    def note_departures(self, due: dict[int, float], now: float) -> list[int]:
        """Gives the peers that have newly left, and puts the end of each one's grace in `due`."""
        ranks = [rank for rank, peer in self.peers.items() if peer.has_left and rank not in due]
        due.update((rank, now + GRACE_SECONDS * self.is_remote(rank)) for rank in ranks)
        return ranks

    def watch(
        self,
        on_gone: Callable[[int], None],
        on_hang_up: Callable[[int], None] | None = None,
        has_failed: Callable[[], object] = bool,
    ) -> None:
        """From now on a thread calls `on_gone(rank)` when a peer exits, leaves or is cut off.

        For a rank on another node `on_hang_up(rank)` comes first, and `on_gone` after the grace.
        Once this rank has left, all peers are gone. If one has gone, a kernel `has_failed`, and
        nobody asks why, this rank leaves, which releases the peers that wait for it.
        """

        def run() -> None:
            present, due, failed_at = set(self.peers), dict[int, float](), None
            with self.plane.lock:
                while present:
                    now = time.monotonic()
                    for rank in self.note_departures(due, now):
                        if on_hang_up is not None and self.is_remote(rank):
                            on_hang_up(rank)
                    failed_at = (failed_at or now) if due and has_failed() else None
                    if failed_at and now - failed_at > GRACE_SECONDS:
                        self.leave()
                    for rank in sorted(present):
                        if self.has_left or due.get(rank, math.inf) <= now:
                            present.remove(rank)
                            on_gone(rank)
                    if present:
                        self.plane.departure.wait(_WATCH_SECONDS if due else None)

        self._watcher = threading.Thread(target=run, name="ep-watch", daemon=True)
        self._watcher.start()

    def leave(self, error: PeerError | None = None) -> None:
        """Tells the peers, so that none waits for this rank or takes it for dead."""
        with self.plane.lock:
            if self.has_left:
                return
            self._has_left, report = True, Report()
            if error is not None:
                self._failure = PeerError(str(error), error.ranks)
                own = Report(error.ranks, self.rank, str(error)[:MAX_ERROR_CHARACTERS])
                report = self._relayed or own
            self.send(self.peers, Kind.LEAVE, report)
            self.plane.departure.notify_all()
            self.plane.progress.notify_all()

    def close(self) -> None:
        try:
            self.leave()
        finally:
            if self.masks is not None:
                self.masks.stop()
            if self._watcher not in (None, threading.current_thread()):
                self._watcher.join(JOIN_SECONDS)  # its callbacks hold the exchange's memory
            self.plane.close_channel(self._number)

    def _require_unshrunk(self) -> None:
        if self.refusal is not None:
            raise type(self.refusal)(str(self.refusal))

    @contextlib.contextmanager
    def _leaving_on_failure(self, phase: str) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            text = f"this rank left {phase} through {type(error).__name__}"
            self.leave(error if isinstance(error, PeerError) else PeerError(text, [self.rank]))
            raise

    def _explain(
        self, ranks: Sequence[int], phase: str, find: Callable[[Diagnosis], PeerError]
    ) -> PeerError:
        with self.plane.lock:
            if self._failure is not None:
                return PeerError(str(self._failure), self._failure.ranks)
            self.plane.catch_up()
            diagnosis = Diagnosis(self.peers, ranks, phase)
            error, self._relayed = find(diagnosis), diagnosis.relayed
            return error

    def _explain_late(
        self,
        ranks: Sequence[int],
        ask: Collection[int],
        phase: str,
        timeout: float,
        details: str = "",
    ) -> PeerError:
        """First checks that the ranks of `ask` are alive."""
        asked = {} if self.has_left else {rank: self.peers[rank] for rank in ask}

        def silent() -> list[int]:
            return [
                r for r, peer in asked.items() if not (Kind.PONG in peer.latest or peer.has_left)
            ]

        def is_clear() -> bool:
            diagnosis = Diagnosis(self.peers, ranks, phase)
            return bool(diagnosis.dead or diagnosis.reports or not silent())

        with self.plane.lock:
            self.send(asked, Kind.PING)
            self.plane.wait(is_clear, LIVENESS_CHECK_SECONDS)
            return self._explain(ranks, phase, lambda found: found.late(timeout, silent(), details))
