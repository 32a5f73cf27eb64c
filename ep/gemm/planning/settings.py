"""What the environment and `tuning()` ask for, and warnings about what cannot be had."""

import contextlib
import os
import threading
import warnings
from collections.abc import Iterator
from pathlib import Path

from ep._base.errors import InputError, require_bool

_SWITCH = {"": False, "0": False, "false": False, "off": False, "1": True, "true": True, "on": True}

# Held while plans are made, stored or dropped, so that a key is tuned once. Hits never wait for it.
lock = threading.RLock()
is_read = False
engine: str | None = None
file: Path | None = None
# Whether to tune, by the environment and then by each open block. The newest holds.
_tuning: list[tuple[object, bool]] = [(None, False)]
_warned: dict[str, object] = {}


def read() -> None:
    global engine, file
    tune = os.environ.get("EP_GEMM_TUNE", "")
    if (on := _SWITCH.get(tune.strip().lower())) is None:
        raise InputError(f"EP_GEMM_TUNE is {tune!r}; it must be 0 or 1")
    _tuning[0] = None, on
    engine = os.environ.get("EP_GEMM_ENGINE", "").strip() or None
    path = os.environ.get("EP_GEMM_PLANS")
    file = Path(os.path.expanduser(path)).absolute() if path else None


def clear() -> None:
    global is_read
    is_read = False
    _warned.clear()


def is_tuning() -> bool:
    return _tuning[-1][1]


@contextlib.contextmanager
def tuning(on: bool = True) -> Iterator[None]:
    """Within it, each new kind of GEMM is timed on all engines, and the fastest is kept.

    It holds for every thread, since autograd runs backward passes on threads of its own.
    """
    block = object(), require_bool("on", on)  # threads may end theirs in any order
    _tuning.append(block)
    try:
        yield
    finally:
        _tuning.remove(block)


def warn(message: str) -> None:
    warnings.warn(f"ep: {message}", RuntimeWarning, stacklevel=2)


def warn_once(message: str) -> None:
    mine = object()
    if _warned.setdefault(message, mine) is mine:  # one step, so one of many threads wins
        warn(message)
