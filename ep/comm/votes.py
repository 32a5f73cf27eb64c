"""Steps that succeed on all ranks or raise on all."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from ep._base.errors import Error, InputError, name_ranks

_MAX_PROBLEM_CHARACTERS = 4000

# Gives every rank's value, as JSON carries it.
Gather = Callable[[Any], list[Any]]


def vote(gather: Gather, problem: BaseException | None, phase: str) -> None:
    """If any rank has a problem, raises on all of them and names it."""
    own = problem and (isinstance(problem, InputError), _describe(problem))
    problems = gather(own)
    ranks_by_text: dict[str, list[int]] = {}
    for rank, found in enumerate(problems):
        if found:
            ranks_by_text.setdefault(found[1], []).append(rank)
    if ranks_by_text:
        texts = (f"on {name_ranks(ranks)}: {text}" for text, ranks in ranks_by_text.items())
        kind = InputError if any(found and found[0] for found in problems) else Error
        raise kind(f"{phase} failed {'; '.join(texts)}") from problem


@contextlib.contextmanager
def all_or_none(gather: Gather, phase: str) -> Iterator[None]:
    problem = None
    try:
        yield
    except Exception as error:
        problem = error
    vote(gather, problem, phase)


def _describe(problem: BaseException) -> str:
    text = str(problem) if isinstance(problem, Error) else f"{type(problem).__name__}: {problem}"
    return text[:_MAX_PROBLEM_CHARACTERS]
