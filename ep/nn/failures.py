"""When a layer's own work fails on one rank, its peers must raise too, not wait for it."""

import contextlib
from collections.abc import Callable, Iterator
from typing import NoReturn

import torch
from torch.utils.checkpoint import _StopRecomputationError

from ep._base.errors import Error
from ep.exchange.batch import Batch
from ep.exchange.exchange import Exchange
from ep.exchange.link import Link
from ep.exchange.refusals import PEERS_KNOW
from ep.nn.arguments import static_by_default

_Guard = contextlib.AbstractContextManager[None]


def refusing_dispatch(exchange: Exchange, static: bool | None) -> _Guard:
    """For work that a dispatch will follow."""
    if torch.compiler.is_compiling():
        return contextlib.nullcontext()

    def refuse(error: Exception) -> NoReturn:
        is_static = static_by_default(exchange) if static is None else bool(static)
        if is_static and exchange.max_tokens is None:  # the peers make no call either
            raise error
        with exchange._link as link:
            link.refuse_dispatch(error, is_static)

    return _on_failure(refuse)


def refusing_combine(exchange: Exchange, arrival: Callable[[], Batch]) -> _Guard:
    """For work between a dispatch, whose batch `arrival` gives, and its combine."""
    if torch.compiler.is_compiling():
        return contextlib.nullcontext()
    return _on_failure(lambda error: exchange._abandon(arrival().route, error))


def refuse_from_op(link: Link, plan: torch.Tensor, static: bool, error: Exception) -> NoReturn:
    """For an op that a combine will follow. The backward pass of a dispatch is one too."""
    try:
        with link:
            link.refuse_combine(error, static, plan)
    except Error as known:
        setattr(known, PEERS_KNOW, True)
        raise


@contextlib.contextmanager
def _on_failure(refuse: Callable[[Exception], NoReturn]) -> Iterator[None]:
    try:
        yield
    except _StopRecomputationError:  # how checkpointing ends a recomputation, on all ranks alike
        raise
    except Exception as error:
        if hasattr(error, PEERS_KNOW):
            raise
        refuse(error)
