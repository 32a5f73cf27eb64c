"""Chooses the stream that a call runs on, and keeps its tensors' memory safe there."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch.cuda import Stream

from ep._base import streams
from ep.compat.deepep.events import Event, EventHandle, EventOverlap, handle_of

_Result = TypeVar("_Result")


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


class Completion(EventHandle):
    """Of a call on `stream`. The inputs are held until their own stream has waited for it."""

    def __init__(self, stream: Stream, origin: Stream, inputs: list[torch.Tensor]) -> None:
        self._stream, self._origin, self._inputs = stream, origin, inputs
        self._event = stream.record_event()
        self._joined = False

    def current_stream_wait(self) -> None:
        super().current_stream_wait()
        if streams.current() == self._origin:
            self._inputs, self._joined = [], True

    def before_reading(self, results: list[torch.Tensor]) -> None:
        """Readies the current stream for results that the caller does not know it is reading."""
        stream = streams.current()
        if not (self._joined and stream == self._origin):
            self.current_stream_wait()
        for tensor in results:
            tensor.record_stream(stream)

    def __del__(self) -> None:
        for tensor in self._inputs:
            tensor.record_stream(self._stream)


class Streams:
    """A buffer's calls run one after another, or the kernels of two exchanges could each hold
    SMs while waiting for a peer that has started the other."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.comm = self._new_stream() if device.type == "cuda" else None
        self._followers: dict[Stream, Stream] = {}
        self._last: Stream | None = None

    def _new_stream(self) -> Stream:
        return Stream(self._device, priority=-1)

    def run(
        self,
        work: Callable[[], _Result],
        inputs: tuple[object, ...],
        overlap: bool,
        after: Event = None,
        *,
        collective: bool = True,
        large_results: bool = False,
    ) -> tuple[_Result, EventOverlap]:
        """Runs `work` on the current stream or, with `overlap`, beside it. Autograd sees nothing.

        Args:
            after: with `overlap`, all that `work` waits for. The default is the current stream.
            large_results: spares them `record_stream`, with which a graph never reuses memory.
        """
        if torch.is_grad_enabled():  # `no_grad` costs microseconds, and most clients have it
            with torch.no_grad():
                options = {"collective": collective, "large_results": large_results}
                return self.run(work, inputs, overlap, after, **options)
        previous = None if after is None else handle_of(after)
        if self.comm is None:
            return work(), EventOverlap(EventHandle() if overlap else None)
        if not overlap:
            if previous is not None:
                previous.current_stream_wait()
            if collective:
                self._follow_last_call()
            return work(), EventOverlap()

        origin = streams.current(self._device.index)
        follows = large_results and previous is None
        stream = self._follower(origin) if follows else self.comm
        held = self._protect(inputs, stream)
        with streams.Using(stream):
            if previous is None:
                stream.wait_stream(origin)
            else:
                previous.current_stream_wait()
            if collective:
                self._follow_last_call()
            result = work()
        if not follows:
            for tensor in streams.tensors_on_gpu([result]):
                tensor.record_stream(origin)
        return result, EventOverlap(Completion(stream, origin, held))

    def _follower(self, origin: Stream) -> Stream:
        """It waits for `origin` before each call, so it can reuse memory freed there at once."""
        if origin not in self._followers:
            self._followers[origin] = self._new_stream()
        return self._followers[origin]

    def _protect(self, inputs: tuple[object, ...], stream: Stream) -> list[torch.Tensor]:
        if is_capturing(self._device):
            # As aliases, since SGLang frees a tensor's memory with `set_`.
            return [tensor.detach() for tensor in streams.tensors_on_gpu(inputs)]
        for tensor in streams.tensors_on_gpu(inputs):
            tensor.record_stream(stream)
        return []

    def _follow_last_call(self) -> None:
        last, self._last = self._last, streams.current(self._device.index)
        if last is not None and last is not self._last:
            with streams.Using(last):
                was_captured = is_capturing(self._device)
            if was_captured == is_capturing(self._device):  # no wait may enter or leave a graph
                self._last.wait_stream(last)
