"""Named ranges for torch's profiler, which cost next to nothing while it is off."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from torch.profiler import record_function

from ep._base.torch_private import is_profiling

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def in_range(name: str, call: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """For calling at once. Not for code that torch.compile traces."""
    return record_function(f"ep.{name}")(call) if is_profiling() else call


def profiled(name: str) -> Callable[[Callable[_Arguments, _Result]], Callable[_Arguments, _Result]]:
    def decorate(call: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
        @functools.wraps(call)
        def maybe_in_range(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
            return in_range(name, call)(*args, **kwargs)

        return maybe_in_range

    return decorate
