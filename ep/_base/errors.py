"""The errors that the library raises, and helpers for their messages."""

import math
import numbers
from collections.abc import Iterable


class Error(Exception):
    """The base of all the library's errors."""


class InputError(Error, ValueError):
    """A wrong argument. In a collective call every rank raises it, and the exchange goes on."""


class PeerError(Error):
    """The peers in `ranks` died, came too late or made another call. The exchange is finished."""

    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = tuple(ranks)


for _error in (Error, InputError, PeerError):
    _error.__module__ = "ep"  # as tracebacks show them


def name_ranks(ranks: Iterable[int]) -> str:
    numbers = [str(rank) for rank in ranks]
    if not numbers:  # it came in the moment between a wait's end and its report
        return "a rank"
    return f"rank {numbers[0]}" if len(numbers) == 1 else f"ranks {', '.join(numbers)}"


def require_int(name: str, value: object, low: int, high: int) -> int:
    """Accepts whatever stands for an integer, such as numpy's, apart from a bool."""
    if type(value) is int and low <= value <= high:
        return value
    index = getattr(value, "__index__", None)
    if index is None or isinstance(value, bool) or not low <= index() <= high:
        raise InputError(f"{name} is {value!r}; it must be an integer from {low} to {high}")
    return int(index())


def require_bool(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise InputError(f"{name} is {value!r}; it must be True or False")
    return value


def require_timeout(timeout: float) -> float:
    if not isinstance(timeout, numbers.Real) or not 0 < timeout < math.inf:
        raise InputError(f"timeout is {timeout!r}; it must be a positive, finite number of seconds")
    return min(float(timeout), 1e9)  # the most that the system's timers take
