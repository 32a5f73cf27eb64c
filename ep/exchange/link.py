"""Keeps this rank in step with its peers: verdicts, shared memory, and failure."""

import os
import threading
import warnings
import weakref
from collections.abc import Callable
from types import TracebackType
from typing import NoReturn, Self, TypeVar

import torch

from ep import _core
from ep._base import backends
from ep._base.errors import Error, InputError, PeerError, name_ranks
from ep._core import Phase, Verdict
from ep.comm import fabric
from ep.comm.channel import GRACE_SECONDS, Channel
from ep.exchange import fp8
from ep.exchange.budget import Budget
from ep.exchange.memory.arena import Arena
from ep.exchange.refusals import PEERS_KNOW, explain_refusal
from ep.exchange.settings import Settings
from ep.exchange.sharing import share_segments
from ep.exchange.standings import PHASE_NAMES, describe_standings
from ep.exchange.tensors import pointer

COMBINE_PAYLOADS = ("rows", "rows and weights", "weights")
_DRAIN_SECONDS = 30.0
_Args = TypeVar("_Args", bound=_core.TransferArgs)


class Link:
    """A collective call runs inside `with link:`, one at a time."""

    def __init__(
        self,
        channel: Channel,
        endpoint: _core.Endpoint,
        arena: Arena,
        settings: Settings,
        device: torch.device,
        timeout: float,
    ) -> None:
        self.endpoint = endpoint
        self.arena = arena
        self.settings = settings
        self.budget = Budget(settings)
        self.device = device
        self.local_experts = settings.placement.count(channel.rank)
        self.plan_head_words = _core.plan_head_words(self.local_experts)
        self.arrival_fields = _core.arrival_fields(settings.top_k)
        self.fp8_dtype = fp8.native_dtype(device)
        self.on_gpu = device.type == "cuda"
        self._channel = channel
        self._proxy: fabric.Proxy | None = None
        self._timeout = timeout
        self._lock = threading.RLock()
        self._owner = os.getpid()
        self._closed = False
        self._watches_windows = self.budget.can_be_crowded
        self._failure: PeerError | None = None
        self._refusal_plan = torch.empty(self.plan_head_words, dtype=torch.int32, device=device)

    def __enter__(self) -> Self:
        self._lock.acquire()
        try:
            self.check()
        except BaseException:
            self._lock.release()
            raise
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        # Any other `Error` was raised by all ranks together, which leaves them in step.
        if isinstance(error, PeerError):
            self.give_up(error)
        elif error is not None and not isinstance(error, Error):
            message = f"this rank left an earlier call through {type(error).__name__}"
            self.give_up(PeerError(message, [self._channel.rank]))
        self._lock.release()

    def _require_open(self) -> None:
        if self._closed:
            raise InputError("the exchange is closed")

    def check(self) -> None:
        self._require_open()
        if self._failure is None and (failure := self.endpoint.failure()):
            self.give_up(self._explain(failure))
        if self._failure is not None:
            raise PeerError(str(self._failure), self._failure.ranks)
        if self._watches_windows and self.endpoint.windows():
            self._warn_of_windows()

    def _warn_of_windows(self) -> None:
        self._watches_windows = False
        warnings.warn(
            f"ep: a rank's {self.budget.bytes:,} bytes of scratch could not hold all that came to"
            f" it, so a call took {self.endpoint.windows()} steps, which is slower. To avoid that,"
            " raise the exchange's scratch_allowance",
            RuntimeWarning,
            stacklevel=2,
        )

    def raise_deferred(self) -> None:
        if refusal := self.endpoint.take_refusal():
            raise explain_refusal(refusal, self.settings)

    def synchronize(self) -> None:
        self.endpoint.synchronize()
        if self.endpoint.was_captured():  # a graph may be replaying on any stream
            torch.cuda.synchronize(self.device)

    def is_capturing(self) -> bool:
        return self.on_gpu and torch.cuda.is_current_stream_capturing()

    def stream(self, *, static: bool) -> int:
        if not static and self.is_capturing():
            raise InputError(
                "this call waits for its peers, so a CUDA graph cannot capture it; dispatch with"
                " static=True"
            )
        return backends.current_stream(self.device)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype | None = None) -> torch.Tensor:
        """Peer-visible where possible. Only torch's own memory can be reserved for a graph."""
        dtype = dtype or self.settings.dtype
        if self.is_capturing():
            return torch.empty(shape, dtype=dtype, device=self.device)
        with self._lock:
            self._require_open()
            return self.arena.empty(shape, dtype)

    def receive_into(
        self,
        args: _core.DispatchArgs,
        rows: torch.Tensor,
        scales: torch.Tensor | None,
        arrivals: int,
    ) -> None:
        """Says where peers are to store: in `rows` if they can see it, or else in scratch."""
        args.rows = self.arena.table.locate(rows)
        if scales is not None:
            args.result_scales = self.arena.table.locate(scales).address
        notes = self.budget.notes_bytes(arrivals, args.scales.words)
        staging = 0 if args.rows.visible else arrivals * rows.shape[-1] * rows.itemsize
        self.offer_scratch(args, notes, staging)

    def offer_scratch(self, args: _core.TransferArgs, notes: int, staging: int) -> None:
        """For a call that is not static."""
        budget, scratch = self.budget, self.arena.scratch
        if args.in_windows:
            args.scratch = scratch.for_windows(budget.bytes)
            return
        is_combine = isinstance(args, _core.CombineArgs)
        divisible = budget.can_be_crowded if is_combine else budget.spans_nodes
        args.scratch = scratch.for_call(notes, staging, budget.bytes, divisible)

    def status(self, problem: Exception | None) -> Verdict:
        if problem is not None:
            return Verdict.REFUSED
        table = self.arena.table
        return Verdict.SHARE if table.unshared or table.retired else Verdict.GO

    def launch(
        self, call: Callable[[_Args, int], Verdict], args: _Args, stream: int, phase: str
    ) -> None:
        """A call along a route, as often as it takes."""
        problem: Exception | None = None
        while True:
            if not args.is_static:
                args.status = self.status(problem)
            if (verdict := call(args, stream)) is Verdict.GO:
                return
            self.settle(verdict, phase, problem)
            if verdict is Verdict.CROWDED:
                args.in_windows = True
                try:
                    self.offer_scratch(args, 0, 0)
                except Error as error:
                    problem = error

    def settle(self, verdict: Verdict, phase: str, problem: Exception | None) -> None:
        """Acts on a verdict other than GO. If this returns, the kernel is to be launched again."""
        self.check()
        if verdict is Verdict.SHARE:
            self.share_segments(phase)
        elif verdict is Verdict.DEFERRED:  # static peers hold no vote
            if problem is None:
                self.raise_deferred()
            raise _in_step(problem or InputError(f"{phase} failed on another rank"))
        elif verdict is Verdict.REFUSED:
            try:
                self.raise_deferred()
            except InputError as earlier:
                problem = problem or earlier
            self._channel.vote(problem, phase)

    def refuse_dispatch(self, problem: Exception, static: bool) -> NoReturn:
        """Takes part with nothing but a status, so that the peers hear of it in this same call."""
        args = _core.DispatchArgs()
        args.plan = self._refusal_plan.data_ptr()
        if not static:
            self._refuse(self.endpoint.plan, args, static, "dispatch", problem)
        self._refuse(self.endpoint.dispatch, args, static, "dispatch", problem)

    def refuse_redispatch(
        self, problem: Exception, static: bool, plan: torch.Tensor | None
    ) -> NoReturn:
        args = _core.DispatchArgs()
        args.along_route = True
        args.plan = pointer(plan)
        self._refuse(self.endpoint.dispatch, args, static, "redispatch", problem)

    def refuse_combine(
        self, problem: Exception, static: bool, plan: torch.Tensor | None
    ) -> NoReturn:
        args = _core.CombineArgs()
        args.plan = pointer(plan)
        self._refuse(self.endpoint.combine, args, static, "combine", problem)

    def refuse_next_call(self, problem: Exception, static: bool, plan: torch.Tensor) -> NoReturn:
        """After a failure between calls: the peers raise too, whichever call they make next."""
        args = _core.CombineArgs()
        args.plan = pointer(plan)
        args.refusal = _core.Refusal(0, _core.Cause.MEMORY, 0, 0)
        try:
            self._refuse(self.endpoint.combine, args, static, "empty", problem)
        except Error as known:
            setattr(known, PEERS_KNOW, True)
            raise

    def _refuse(
        self,
        call: Callable[[_Args, int], Verdict],
        args: _Args,
        static: bool,
        phase: str,
        problem: Exception,
    ) -> NoReturn:
        args.status, args.is_static = Verdict.REFUSED, static
        verdict = call(args, self.stream(static=static))
        self.settle(Verdict.DEFERRED if static else verdict, phase, problem)
        raise AssertionError("a refusal always raises")

    def share_segments(self, phase: str) -> None:
        share_segments(self._channel, self.endpoint, self.arena.table, self.device, phase)
        self.arena.drop_released()

    def connect_nodes(self, network: fabric.Network, phase: str) -> None:
        with self._channel.all_or_none(phase):
            self._proxy = fabric.Proxy(network, self.endpoint.port())
            address = self._proxy.address()
        addresses = [message.value for message in self._channel.all_gather(address, phase)]
        with self._channel.all_or_none(phase):
            self._proxy.connect(addresses)

    def watch_peers(self) -> None:
        forget = self._proxy.forget if self._proxy else None
        self._channel.watch(self.endpoint.mark_gone, forget, self.endpoint.failure)

    def close(self) -> None:
        if os.getpid() != self._owner:  # a forked worker must not end its parent's exchange
            return
        with self._lock:
            if self._closed:
                return
            self._closed = True
            try:
                self.synchronize()  # peers may still need the last kernel
                self.endpoint.void_graphs()
                if self._failure is None and (failure := self.endpoint.failure()):
                    self.give_up(self._explain(failure))  # or peers would blame this rank
            finally:
                try:
                    self._close_proxy()
                finally:
                    self._channel.close()
                    del self.endpoint, self.arena

    def close_unless_captured(self) -> None:
        """A graph may outlive the exchange. To learn of its end would cost each replay 4 µs."""
        if not self._closed and self.endpoint.was_captured():
            weakref.finalize(self, self.close)  # which holds the link until the program exits
        else:
            self.close()

    def _close_proxy(self) -> None:
        """Other nodes may still need its last writes; after a failure, to learn the same cause."""
        if self._proxy is not None:
            failed = self._failure or self.endpoint.failure()
            self._proxy.close(GRACE_SECONDS if failed else min(self._timeout, _DRAIN_SECONDS))
            self._proxy = None

    def _cause(self, rank: int) -> str | None:
        return self._proxy.problem(rank) if self._proxy else None

    def give_up(self, error: PeerError) -> None:
        self._failure = self._failure or PeerError(str(error), error.ranks)
        self._channel.leave(error)  # so that peers who wait for this rank hear the cause at once

    def _explain(self, failure: _core.Failure) -> PeerError:
        phase = PHASE_NAMES[failure.at.phase]
        if failure.verdict is Verdict.LOST:
            return self._channel.explain_gone(failure.ranks, phase, self._cause)
        if failure.verdict is Verdict.TIMEOUT:
            settings = self.settings
            standings = describe_standings(failure, settings.ranks, settings.node_count > 1)
            return self._channel.explain_late(failure.ranks, phase, self._timeout, standings)
        if failure.verdict is Verdict.CORRUPT:
            cause = f"{name_ranks(failure.ranks)} sent counts or places out of bounds in {phase}"
            return PeerError(f"{cause}; the network or that rank is faulty", failure.ranks)
        if failure.verdict is Verdict.INTERRUPTED:
            return PeerError(f"this rank was interrupted in {phase}", [self._channel.rank])
        own, other = failure.calls[self._channel.rank], failure.calls[failure.ranks[0]]
        return PeerError(
            f"{name_ranks(failure.ranks)} made another call: this rank is in {_describe(own)},"
            f" and rank {failure.ranks[0]} in {_describe(other)}",
            failure.ranks,
        )


def _in_step(problem: Exception) -> Error:
    """As an `Error`, which tells the link that the peers have heard of it."""
    if isinstance(problem, Error):
        return problem
    error = Error(f"{type(problem).__name__}: {problem}")
    error.__cause__ = problem
    return error


def _describe(call: _core.Call) -> str:
    details = [f"{call.layout.name.lower()} layout", "weights" if call.weighted else "no weights"]
    if call.is_static:
        details.append("static")
    if call.payload and call.phase is Phase.COMBINE_START:
        details.append(f"returning {COMBINE_PAYLOADS[call.payload]}")
    elif call.payload:
        details.append(f"FP8 {fp8.format_of(call.payload)}")
    if call.route:
        details.append(f"route {call.route}")
    return f"{PHASE_NAMES[call.phase]} ({', '.join(details)})"
