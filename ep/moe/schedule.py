"""Runs a pass of the experts, which is a generator: it launches GEMMs, and yields each exchange.

Between nodes a call moves its rows itself. A large batch then goes in two halves, and one half's
call runs on the side stream while the other's GEMMs do.
"""

from collections.abc import Callable, Generator
from typing import Any, NamedTuple

from torch import Tensor

from ep._core import Phase
from ep.exchange.layer import Layer


class Call(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    phase: Phase
    plan: Tensor | None
    beside: Callable[[], None] | None = None  # GEMMs that can run at the same time


Pass = Generator[Call, Any, None]


def run_whole(layer: Layer, steps: Pass, static: bool, plan: Tensor) -> None:
    result = None
    while True:
        try:
            call = _advance(steps, result)
            if call is None:
                return
            forked = False
            if call.beside is not None:
                forked = layer.communicator.side_stream.fork()
                call.beside()
        except Exception as error:  # GEMMs are always followed by a combine
            layer.refuse(Phase.COMBINE_START, error, static, plan)
        result = _beside_gemms(layer, call) if forked else call.function(*call.arguments)


def run_halves(layer: Layer, first: Pass, second: Pass) -> None:
    """`first` begins with GEMMs, and `second` with a call."""
    computing, calling, result = first, second, None
    call: Call | None = next(second)
    while call is not None:
        forked = layer.communicator.side_stream.fork()
        try:
            following = _advance(computing, result)
            if call.beside is not None:
                call.beside()
        except Exception as error:
            layer.refuse(call.phase, error, False, call.plan)
        forked &= following is not None or call.beside is not None
        result = _beside_gemms(layer, call) if forked else call.function(*call.arguments)
        computing, calling, call = calling, computing, following
    _advance(computing, result)


def _advance(steps: Pass, result: Any) -> Call | None:
    try:
        return steps.send(result)
    except StopIteration:
        return None


def _beside_gemms(layer: Layer, call: Call) -> Any:
    with layer.communicator.beside_gemms():
        return layer.communicator.side_stream.join(call.function, call.arguments)
