"""Sockets between all the ranks, for set-up, memory handles and error texts.

A closed socket is also how a rank learns that a peer has died. A rank that leaves for another
reason says farewell first, and names the ranks at fault.
"""

import contextlib
import json
import os
import socket
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ep._base.errors import Error, InputError, PeerError
from ep.comm import votes
from ep.comm.agreement import agree_on_members
from ep.comm.blame import Cause, Inquiry, peers_late
from ep.comm.listener import Address, Listener, call
from ep.comm.mesh import Farewell, Mesh, Peer
from ep.comm.watcher import GRACE_SECONDS, Watcher
from ep.comm.wire import Kind, Message, frame

_MAX_FAREWELL_CHARACTERS = 4000
_channels: "weakref.WeakSet[Channel]" = weakref.WeakSet()


class Channel:
    """Collective messages. Once one fails, all later ones do, and the peers hear why."""

    def __init__(self, rank: int, nodes: Sequence[int], host: str | None, timeout: float) -> None:
        self.rank = rank
        self.size = len(nodes)
        self.nodes = tuple(nodes)
        self._made_at = time.monotonic_ns()
        self._host = host
        self._timeout = timeout
        self._mesh = Mesh(rank)
        self._can_shrink = True  # if so, a failure leaves the sockets open
        self._splits: weakref.WeakSet[Channel] = weakref.WeakSet()
        self._has_left = False
        self._failure: PeerError | None = None
        self._report: Farewell | None = None  # the peer's that explains the failure
        self._refusal: Error | None = None  # set by `shrink`
        self._watcher: Watcher | None = None
        _channels.add(self)

    def connect(self, gather: votes.Gather) -> None:
        """Calls the lower ranks and answers the higher ones. Addresses go through `gather`."""
        higher = range(self.rank + 1, self.size)
        callers: dict[int, socket.socket] = {}
        try:
            with contextlib.ExitStack() as stack:
                with votes.all_or_none(gather, "set-up"):
                    listener = stack.enter_context(Listener(self._host))
                addresses = [Address(*address) for address in gather(list(listener.address))]
                thread = stack.enter_context(ThreadPoolExecutor(1, "ep-answer"))
                stack.callback(listener.stop)
                answering = thread.submit(listener.answer, higher, callers, self._timeout)
                with votes.all_or_none(gather, "set-up"):
                    for lower in range(self.rank):
                        self._call(lower, addresses[lower])
                answering.result()
            self._mesh.peers |= {rank: Peer(caller) for rank, caller in callers.items()}
            if late := [rank for rank in higher if rank not in callers]:
                raise peers_late(late, "set-up", self._timeout)
        except BaseException as error:
            self.leave(error if isinstance(error, PeerError) else None)
            self.close()
            for caller in callers.values():
                caller.close()
            raise

    def split(self, timeout: float) -> "Channel":
        """A new channel between the same ranks, with messages and a lifetime of its own."""
        channel = Channel(self.rank, self.nodes, self._host, timeout)
        channel._can_shrink = False
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(channel.close)
            with channel._leaving_on_failure("set-up"), self._leaving_on_failure("set-up"):
                channel.connect(self._gather("set-up", timeout))
                # After this, any rank that fails can say so on the new channel.
                self.all_gather(None, "set-up", timeout=timeout)
            on_failure.pop_all()
        self._splits.add(channel)
        return channel

    def shrink(self, timeout: float) -> tuple["Channel", tuple[int, ...]]:
        """Hands the sockets on to a channel of the ranks that are left, whose numbers it gives."""
        with self._mesh.lock:
            self._require_sockets()
            self._refusal = Error("this rank has left the group, since its shrink was interrupted")
            try:
                for channel in (*self._splits, self):  # peers may be waiting on any of them
                    channel.leave()
                    channel._failure = channel._failure or PeerError(
                        "this rank has shrunk the group, which ends its exchanges", [self.rank]
                    )
                members = agree_on_members(self._mesh, timeout)
            except BaseException as error:
                self._refusal = Error(str(error)) if isinstance(error, Error) else self._refusal
                self.close()
                raise
            successor = self._hand_over(members)
            self._refusal = InputError("this group has shrunk; use the one that shrink() returned")
            self.close()
        return successor, members

    def all_gather(
        self, value: Any, phase: str, descriptors: Sequence[int] = (), timeout: float | None = None
    ) -> list[Message]:
        """Every rank's value, as JSON carries it.

        Descriptors reach only the ranks of this node. The caller closes them.
        """
        with self._mesh.lock, self._leaving_on_failure(phase):
            self._require_sockets()
            if self._has_left:
                raise self.explain_gone(sorted(self._mesh.peers), phase)
            try:
                framed = frame(value)
            except Error as error:
                self.leave(PeerError(str(error), [self.rank]))
                raise
            for peer in self._mesh.peers.values():
                peer.start(framed, descriptors)
            self._finish_round(phase, timeout or self._timeout)
            messages = {rank: peer.inbox.popleft() for rank, peer in self._mesh.peers.items()}
        messages[self.rank] = Message(json.loads(json.dumps(value)))
        return [messages[rank] for rank in range(self.size)]

    def vote(self, problem: BaseException | None, phase: str) -> None:
        """If any rank has a problem, raises on all of them and names it."""
        votes.vote(self._gather(phase), problem, phase)

    def all_or_none(self, phase: str) -> contextlib.AbstractContextManager[None]:
        """A step that either succeeds on all ranks or raises on all."""
        return votes.all_or_none(self._gather(phase), phase)

    def swap_notices(self, ranks: Sequence[int], value: Any, timeout: float) -> dict[int, Any]:
        """Gives the values of those `ranks` that make the same call in time.

        It is no collective round: if one does not, this call is withdrawn and the channel goes on.
        A rank that has left the channel, or was forked, hears None from all.
        """
        mesh, deadline = self._mesh, time.monotonic() + timeout
        with mesh.lock:
            if self._has_left:
                return dict.fromkeys(ranks)
            peers = {rank: mesh.peers[rank] for rank in ranks}

            def post(step: int, value: Any) -> None:
                for rank, peer in peers.items():
                    peer.notices_sent += step
                    mesh.tell([rank], Kind.NOTICE, [peer.notices_sent, value])

            post(1, value)
            absent, left = list(peers), 0.0
            try:
                while True:
                    mesh.pump(left)
                    absent = [r for r in absent if peers[r].notice[0] < peers[r].notices_sent]
                    left = deadline - time.monotonic()
                    if not absent or left <= 0 or any(map(mesh.has_left, absent)):
                        return {r: peer.notice[1] for r, peer in peers.items() if r not in absent}
            finally:
                if absent:
                    post(-1, None)

    def is_remote(self, rank: int) -> bool:
        return self.nodes[rank] != self.nodes[self.rank]

    def explain_gone(
        self, ranks: Sequence[int], phase: str, cause: Cause = lambda rank: None
    ) -> PeerError:
        """The error of a wait for ranks that have left."""
        return self._inquire(ranks, phase, lambda inquiry: inquiry.gone(cause))

    def explain_late(
        self, ranks: Sequence[int], phase: str, timeout: float, details: str = ""
    ) -> PeerError:
        """The error of a kernel's wait that ran out. Any rank may be what holds those up."""
        return self._inquire(
            ranks, phase, lambda inquiry: inquiry.late(timeout, self._mesh.peers, details)
        )

    def watch(
        self,
        on_gone: Callable[[int], None],
        on_hang_up: Callable[[int], None] | None = None,
        has_failed: Callable[[], object] = bool,
    ) -> None:
        """Starts a `Watcher`. If a kernel `has_failed` and nobody asks, it leaves the channel."""
        sound_at: float | None = None

        def release_peers() -> None:
            nonlocal sound_at
            if sound_at is None or not has_failed():
                sound_at = time.monotonic()
            elif time.monotonic() - sound_at > GRACE_SECONDS:
                self.leave()

        self._watcher = Watcher(self._mesh, on_gone, on_hang_up, release_peers)
        self._watcher.start()

    def leave(self, error: PeerError | None = None) -> None:
        """Tells the peers, so that none waits for this rank or takes it for dead."""
        with self._mesh.lock:
            if self._has_left:
                return
            self._has_left = True
            farewell = Farewell()
            if error is not None:
                self._failure = PeerError(str(error), error.ranks)
                text = str(error)[:_MAX_FAREWELL_CHARACTERS]
                farewell = self._report or Farewell(error.ranks, self.rank, text)
            for peer in self._mesh.peers.values():
                peer.withdraw_descriptors()
            self._mesh.tell(self._mesh.peers, Kind.FAREWELL, farewell)
            if not self._can_shrink:
                self._mesh.pump()
                self._mesh.shut()

    def close(self) -> None:
        try:
            self.leave()
        finally:
            self._mesh.shut()
            if self._watcher not in (None, threading.current_thread()):
                self._watcher.join()
            self._mesh.drop_sockets()

    def _require_sockets(self) -> None:
        if self._refusal is not None:
            raise type(self._refusal)(str(self._refusal))

    def _hand_over(self, members: Sequence[int]) -> "Channel":
        numbers: dict[int, int] = {}
        nodes = [numbers.setdefault(self.nodes[old], len(numbers)) for old in members]
        host = self._host if len(numbers) > 1 else None
        successor = Channel(members.index(self.rank), nodes, host, self._timeout)
        successor._mesh.era = self._mesh.era + 1
        for new, old in enumerate(members):
            if old != self.rank:
                successor._mesh.peers[new] = self._mesh.peers.pop(old)
        return successor

    @contextlib.contextmanager
    def _leaving_on_failure(self, phase: str) -> Iterator[None]:
        try:
            yield
        except PeerError as error:
            self.leave(error)
            raise
        except Error:  # all ranks raise it together, which leaves them in step
            raise
        except BaseException as error:
            text = f"this rank left {phase} through {type(error).__name__}"
            self.leave(PeerError(text, [self.rank]))
            raise

    def _inquire(
        self, ranks: Sequence[int], phase: str, find: Callable[[Inquiry], PeerError]
    ) -> PeerError:
        with self._mesh.lock:
            if self._failure is not None:
                return PeerError(str(self._failure), self._failure.ranks)
            inquiry = Inquiry(self._mesh, ranks, phase)
            error = find(inquiry)
            self._report = inquiry.report
            return error

    def _gather(self, phase: str, timeout: float | None = None) -> votes.Gather:
        return lambda own: [each.value for each in self.all_gather(own, phase, timeout=timeout)]

    def _call(self, rank: int, address: Address) -> None:
        remote = self.is_remote(rank)
        try:
            self._mesh.peers[rank] = Peer(call(address, self.rank, self._timeout, remote=remote))
        except OSError as error:
            if not remote:
                raise Error(f"cannot reach rank {rank}: {error}") from error
            raise Error(
                f"cannot reach rank {rank} at {address.host}: {error}. Set EP_INTERFACE to an"
                " interface that joins the nodes, and let TCP through on it"
            ) from error

    def _finish_round(self, phase: str, timeout: float) -> None:
        """Sends and receives at once, since two ranks that both only sent could block."""
        mesh, deadline = self._mesh, time.monotonic() + timeout
        left = timeout
        while True:
            unheard = {r for r, p in mesh.peers.items() if not (p.inbox and mesh.is_current(r))}
            if gone := sorted(filter(mesh.has_left, unheard)):
                raise self.explain_gone(gone, phase)
            deaf = {r for r, peer in mesh.peers.items() if peer.is_sending and not mesh.has_left(r)}
            if not (busy := sorted(unheard | deaf)):
                return
            if left <= 0:
                break
            left = deadline - time.monotonic()
            mesh.pump(left)
        # A rank that holds up another in the last round is itself missing from this one.
        ask = busy if len(busy) > 1 else []
        raise self._inquire(busy, phase, lambda inquiry: inquiry.late(timeout, ask))


def widest_channel() -> Channel | None:
    """That of this process's largest group, and of several such the newest."""
    groups = (channel for channel in _channels if channel._can_shrink and not channel._refusal)
    live = [channel for channel in groups if not channel._mesh.is_shut]
    return max(live, key=lambda channel: (channel.size, channel._made_at), default=None)


def _drop_inherited_sockets() -> None:
    # A forked worker's copies would keep a dead rank's sockets open.
    for channel in _channels:
        channel._has_left = True
        channel._mesh.lock = threading.RLock()  # its holder may not have been forked
        channel._mesh.drop_sockets()


os.register_at_fork(after_in_child=_drop_inherited_sockets)
