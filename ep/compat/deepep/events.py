"""Points on a stream that other streams can wait for. On the CPU, waiting does nothing."""

from collections.abc import Callable, Sequence
from typing import Self

import torch

from ep._base import streams


class EventHandle:
    """Stands for the work so far on the current stream."""

    def __init__(self) -> None:
        on_gpu = torch.cuda.is_initialized()
        self._event = streams.current().record_event() if on_gpu else None

    def current_stream_wait(self) -> None:
        if self._event is not None:
            streams.current().wait_event(self._event)


class EventOverlap:
    """What calls return. `event` is None if the current stream has nothing to wait for.

    As a context, it waits at the end of the block.
    """

    def __init__(
        self,
        event: EventHandle | None = None,
        extra_tensors: Sequence[torch.Tensor | None] | None = None,
    ) -> None:
        self.event = event
        self.extra_tensors = extra_tensors
        self.hook_after_wait: Callable[[], object] | None = None
        self._release_on_exit = False

    def current_stream_wait(self, release_handle: bool = False) -> None:
        if self.event is not None:
            self.event.current_stream_wait()
        hook, self.hook_after_wait = self.hook_after_wait, None
        if hook is not None:
            hook()
        if release_handle:
            self.event = None

    def register_hook_after_wait(self, hook_after_wait: Callable[[], object]) -> None:
        if self.hook_after_wait is not None:
            raise ValueError("this event has a hook already; it can have only one")
        self.hook_after_wait = hook_after_wait

    def __call__(self, release_handle: bool = False) -> Self:
        self._release_on_exit = release_handle
        return self

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        release, self._release_on_exit = self._release_on_exit, False
        self.current_stream_wait(release)


Event = EventHandle | EventOverlap | None


def handle_of(event: Event) -> EventHandle | None:
    return event.event if isinstance(event, EventOverlap) else event
