"""Warnings about slower paths and ignored plans."""

import warnings

_given: dict[str, object] = {}


def note(message: str) -> None:
    warnings.warn(f"ep: {message}", RuntimeWarning, stacklevel=2)


def note_once(message: str) -> None:
    mine = object()
    if _given.setdefault(message, mine) is mine:  # one step, so one of many threads wins
        note(message)


def clear() -> None:
    _given.clear()
