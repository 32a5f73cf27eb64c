"""Helpers for work on several streams. torch's own cost as much as several launches."""

from collections.abc import Iterable

import torch
from torch.cuda import Stream

from ep._base import torch_private

_known: dict[tuple[int, int], Stream] = {}


def current(index: int | None = None) -> Stream:
    """The stream of that device, or of the current one."""
    index = torch_private.current_gpu() if index is None else index
    key = index, torch_private.raw_stream(index)
    if (stream := _known.get(key)) is None:
        stream = _known[key] = torch.cuda.current_stream(index)
    return stream


def tensors_on_gpu(values: Iterable[object], holders: tuple[type, ...] = ()) -> list[torch.Tensor]:
    """Also those within tuples and lists, and in the attributes of `holders`."""
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            if value.is_cuda:
                found.append(value)
        elif isinstance(value, (tuple, list)):
            found += tensors_on_gpu(value, holders)
        elif isinstance(value, holders):
            found += tensors_on_gpu(vars(value).values(), holders)
    return found


class Using:
    """Like `torch.cuda.stream`."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream

    def __enter__(self) -> None:
        self._outer = current()
        self._replaced = current(self._stream.device_index)
        torch.cuda.set_stream(self._stream)

    def __exit__(self, *exception: object) -> None:
        torch.cuda.set_stream(self._replaced)
        if self._outer is not self._replaced:  # setting a stream has changed the device too
            torch.cuda.set_stream(self._outer)
