"""Calls that run on the exchange's own stream, beside the caller's work."""

from collections.abc import Callable, Iterable
from typing import Generic, TypeGuard, TypeVar

import torch

from ep._base import streams, torch_private
from ep._base.errors import InputError
from ep.exchange.batch import Batch, Route

Result = TypeVar("Result")


def _tensors_on_gpu(values: Iterable[object]) -> list[torch.Tensor]:
    return streams.tensors_on_gpu(values, (Batch, Route))


def _record(tensors: Iterable[torch.Tensor], stream: torch.cuda.Stream) -> None:
    for tensor in tensors:
        tensor.record_stream(stream)


def _shows_writes(value: object) -> TypeGuard[torch.Tensor]:
    """A view shares its base's version, so a write beside it would pass for one into it."""
    if not isinstance(value, torch.Tensor) or value.is_inference():
        return False
    base = torch_private.base_of(value)
    return base is None or value.numel() == base.numel()


class Pending(Generic[Result]):
    """A call that may still be running."""

    def __init__(self, result: Result, inputs: tuple[object, ...] = ()) -> None:
        self._result = result
        self._versions = [
            (each, torch_private.version_of(each)) for each in inputs if _shows_writes(each)
        ]

    def wait(self) -> Result:
        """Makes the current stream, but not the host, wait for the call."""
        for tensor, version in self._versions:
            if torch_private.version_of(tensor) != version:
                raise InputError(
                    f"a tensor of shape {list(tensor.shape)} was written while a call with"
                    " async_op=True could still use it; call wait() first, or pass a clone"
                )
        self._versions = []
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
            super().__init__(call(*inputs), inputs)
        self._end = side_stream.record_event()

    def wait(self) -> Result:
        stream = streams.current(self._side_stream.device_index)
        stream.wait_event(self._end)
        _record(_tensors_on_gpu([self._result]), stream)
        if stream == self._origin:
            self._inputs = []
        return super().wait()

    def __del__(self) -> None:
        _record(self._inputs, self._side_stream)


class SideStream:
    def __init__(self, device: torch.device) -> None:
        # With priority, the exchange's few blocks start ahead of the many that a GEMM has queued.
        self._stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None

    def start(self, call: Callable[..., Result], inputs: tuple[object, ...]) -> Pending[Result]:
        """The CPU has no streams, and a compiler orders its own: there the call runs in place."""
        if torch.compiler.is_compiling():
            return Pending(call(*inputs))
        if self._stream is None:
            return Pending(call(*inputs), inputs)
        return _OnSideStream(call, inputs, self._stream)

    def fork(self) -> bool:
        """Lets the next `join` overlap what the current stream is given from now on, if it can."""
        if self._stream is not None:
            self._stream.wait_stream(streams.current(self._stream.device_index))
        return self._stream is not None

    def join(self, call: Callable[..., Result], inputs: tuple[object, ...]) -> Result:
        """Runs the call on this stream, and makes the current one wait for it."""
        assert self._stream is not None
        with streams.Using(self._stream):
            result = call(*inputs)
        current = streams.current(self._stream.device_index)
        current.wait_stream(self._stream)
        _record(_tensors_on_gpu([result]), current)
        return result
