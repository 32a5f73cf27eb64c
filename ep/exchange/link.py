"""Keeps this rank in step with its peers: verdicts, shared memory, and failure."""

import os
import threading
import uuid
from types import TracebackType
from typing import NoReturn, Self

import torch

from ep import _core, backends
from ep._core import Phase, Verdict
from ep.channel import MAX_DESCRIPTORS, Channel, Message, peers_gone, peers_late
from ep.errors import Error, InputError, PeerError, name_ranks
from ep.exchange.settings import Settings
from ep.memory.arena import Arena

_PHASE_NAMES = {
    Phase.PLAN: "dispatch",
    Phase.DISPATCH_START: "dispatch's transfer",
    Phase.DISPATCH_END: "the end of dispatch",
    Phase.COMBINE_START: "combine",
    Phase.COMBINE_END: "the end of combine",
}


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
        self.id = uuid.uuid4().hex
        self.endpoint = endpoint
        self.arena = arena
        self.settings = settings
        self.device = device
        self.local_experts = settings.placement.count(channel.rank)
        self._channel = channel
        self._timeout = timeout
        self._lock = threading.RLock()
        self._owner = os.getpid()
        self._closed = False
        self._failure: PeerError | None = None
        self._refusal_plan = torch.empty(_core.PLAN_BYTES, dtype=torch.uint8, device=device)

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
            self._give_up(error)
        elif error is not None and not isinstance(error, Error):
            message = f"this rank left an earlier call through {type(error).__name__}"
            self._give_up(PeerError(message, [self._channel.rank]))
        self._lock.release()

    def check(self) -> None:
        if self._closed:
            raise InputError("the exchange is closed")
        if self._failure is None and (failure := self.endpoint.failure()):
            self._give_up(self._explain(failure))
        if self._failure is not None:
            raise PeerError(str(self._failure), self._failure.ranks)

    def stream(self) -> int:
        if self.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise InputError("this call waits for its peers, so a CUDA graph cannot capture it")
        return backends.current_stream(self.device)

    def status(self, problem: Exception | None) -> Verdict:
        if problem is not None:
            return Verdict.REFUSED
        return Verdict.SHARE if self.arena.table.unshared else Verdict.GO

    def settle(self, verdict: Verdict, phase: str, problem: Exception | None) -> None:
        """Acts on a verdict other than GO. If this returns, the kernel is to be launched again."""
        self.check()
        if verdict is Verdict.REFUSED:
            self._channel.vote(problem, phase)
        elif verdict is Verdict.SHARE:
            self.share_segments(phase)

    def refuse_dispatch(self, problem: Exception) -> NoReturn:
        """Takes part with nothing but a status, so that all ranks raise in this same call."""
        plan, dispatch = _core.PlanArgs(), _core.DispatchArgs()
        plan.status = Verdict.REFUSED
        plan.plan = dispatch.plan = self._refusal_plan.data_ptr()
        self.endpoint.plan(plan, self.stream())
        self.settle(self.endpoint.dispatch(dispatch, self.stream()), "dispatch", problem)
        raise AssertionError("a refusal always raises")

    def refuse_combine(self, problem: Exception) -> NoReturn:
        combine = _core.CombineArgs()
        combine.status = Verdict.REFUSED
        self.settle(self.endpoint.combine(combine, self.stream()), "combine", problem)
        raise AssertionError("a refusal always raises")

    def share_segments(self, phase: str) -> None:
        """All ranks map each other's new segments and drop the retired ones, or all raise."""
        table = self.arena.table
        numbers = list(table.unshared)[:MAX_DESCRIPTORS]
        handles: list[_core.SegmentHandle] = []
        messages: list[Message] = []
        try:
            with self._channel.all_or_none(phase):
                handles.extend(table.unshared[number].share() for number in numbers)
            new = [(n, h.size, h.token.hex()) for n, h in zip(numbers, handles, strict=True)]
            messages = self._channel.all_gather(
                {"new": new, "retired": list(table.retired)},
                phase,
                [handle.descriptor for handle in handles if handle.descriptor >= 0],
            )
            with self._channel.all_or_none(phase):
                for rank, message in enumerate(messages):
                    if rank != self._channel.rank:
                        self._map_segments(rank, message)
        finally:
            own = (handle.descriptor for handle in handles if handle.descriptor >= 0)
            for descriptor in (*own, *(d for message in messages for d in message.descriptors)):
                os.close(descriptor)
        for number in numbers:
            del table.unshared[number]
        table.retired.clear()

    def watch_peers(self) -> None:
        self._channel.watch(self.endpoint.mark_gone)

    def close(self) -> None:
        if os.getpid() != self._owner:  # a forked worker must not end its parent's exchange
            return
        with self._lock:
            if self._closed:
                return
            self._closed = True
            try:
                self.endpoint.synchronize()  # peers may still need the last kernel
            finally:
                self._channel.close()
                del self.endpoint, self.arena

    def _map_segments(self, rank: int, message: Message) -> None:
        backend = backends.load_backend(backends.platform_of(self.device))
        for number in message.value["retired"]:
            self.endpoint.attach(rank, number, None)
        descriptors = iter(message.descriptors)
        for number, size, token in message.value["new"]:
            handle = _core.SegmentHandle(size, next(descriptors, -1), bytes.fromhex(token))
            self.endpoint.attach(rank, number, backend.open_segment(self.device.index or 0, handle))

    def _give_up(self, error: PeerError) -> None:
        self._failure = self._failure or PeerError(str(error), error.ranks)
        self._channel.shut()  # so that peers who wait for this rank need not sit out their timeout

    def _explain(self, failure: _core.Failure) -> PeerError:
        phase = _PHASE_NAMES[failure.phase]
        if failure.verdict is Verdict.LOST:
            return peers_gone(failure.ranks, phase)
        if failure.verdict is Verdict.TIMEOUT:
            return peers_late(failure.ranks, phase, self._timeout)
        if failure.verdict is Verdict.INTERRUPTED:
            return PeerError(f"this rank was interrupted in {phase}", [self._channel.rank])
        own, other = failure.calls[self._channel.rank], failure.calls[failure.ranks[0]]
        return PeerError(
            f"{name_ranks(failure.ranks)} made another call: this rank is in {_describe(own)},"
            f" and rank {failure.ranks[0]} in {_describe(other)}",
            failure.ranks,
        )


def _describe(call: _core.Call) -> str:
    details = [f"{call.layout.name.lower()} layout", "weights" if call.weighted else "no weights"]
    if call.route:
        details.append(f"route {call.route}")
    return f"{_PHASE_NAMES[call.phase]} ({', '.join(details)})"
