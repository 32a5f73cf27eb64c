"""Calls that run on the exchange's own stream, beside the caller's work."""

from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

import torch

from ep import streams
from ep.exchange.batch import Batch, Route

Result = TypeVar("Result")


def _tensors_on_gpu(values: Iterable[object]) -> list[torch.Tensor]:
    return streams.tensors_on_gpu(values, (Batch, Route))


def _record(tensors: Iterable[torch.Tensor], stream: torch.cuda.Stream) -> None:
    for tensor in tensors:
        tensor.record_stream(stream)


class Pending(Generic[Result]):
    """A call that may still be running. Its inputs must not be written before `wait()`."""

    def __init__(self, result: Result) -> None:
        self._result = result

    def wait(self) -> Result:
        """Makes the current stream, but not the host, wait for the call."""
        return self._result


class _OnSideStream(Pending[Result]):
    def __init__(
        self,
        call: Callable[..., Result],
        inputs: tuple[object, ...],
        side_stream: torch.cuda.Stream,
    ) -> None:
        # Held until `wait`, since `record_stream` would keep their memory from reuse for longer.
        self._inputs = _tensors_on_gpu(inputs)
        self._side_stream = side_stream
        self._origin = streams.current(side_stream.device_index)
        side_stream.wait_stream(self._origin)
        with streams.Using(side_stream):
            super().__init__(call(*inputs))
        self._end = side_stream.record_event()

    def wait(self) -> Result:
        stream = streams.current(self._side_stream.device_index)
        stream.wait_event(self._end)
        _record(_tensors_on_gpu([self._result]), stream)
        if stream == self._origin:
            self._inputs = []
        return self._result

    def __del__(self) -> None:
        _record(self._inputs, self._side_stream)


class SideStream:
    def __init__(self, device: torch.device) -> None:
        # With priority, the exchange's few blocks start ahead of the many that a GEMM has queued.
        self._stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None

    def start(self, call: Callable[..., Result], inputs: tuple[object, ...]) -> Pending[Result]:
        """The CPU has no streams, and a compiler orders its own: there the call runs in place."""
        if torch.compiler.is_compiling() or self._stream is None:
            return Pending(call(*inputs))
        return _OnSideStream(call, inputs, self._stream)
