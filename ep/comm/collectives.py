"""Ranks that can gather small values, and steps that succeed on all of them or raise on all."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch.distributed as dist

from ep._base.errors import Error, InputError, PeerError, name_ranks

MAX_ERROR_CHARACTERS = 4000


@dataclass(frozen=True)
class HostCollectives:
    """By default this rank alone. `gather` gives every rank's value, which JSON must carry."""

    rank: int = 0
    size: int = 1
    gather: Callable[[Any], list[Any]] = lambda value: [value]

    @classmethod
    def of_process_groups(cls, groups: Sequence[dist.ProcessGroup | None]) -> Self:
        """Several groups are the dimensions of a mesh, whose ranks count row by row."""

        def gather(own: Any) -> list[Any]:
            values = [own]
            for group in reversed(groups):
                parts: list[Any] = [None] * dist.get_world_size(group)
                dist.all_gather_object(parts, values, group)
                values = [value for part in parts for value in part]
            return values

        rank, size = 0, 1
        for group in groups:
            length = dist.get_world_size(group)
            rank, size = rank * length + dist.get_rank(group), size * length
        return cls(rank, size, gather)

    def vote(self, problem: BaseException | None, phase: str, value: Any = None) -> list[Any]:
        """Gives every rank's value. If any rank has a problem, raises on all and names it."""
        text = (
            str(problem) if isinstance(problem, Error) else f"{type(problem).__name__}: {problem}"
        )
        own = problem and (isinstance(problem, InputError), text[:MAX_ERROR_CHARACTERS], self.rank)
        problems, values = zip(*self.gather([own, value]), strict=True)
        ranks_by_text: dict[str, list[int]] = {}
        for rank, found in enumerate(problems):
            if found and found[2] == rank:  # or else it stands in for a masked rank's
                ranks_by_text.setdefault(found[1], []).append(rank)
        if ranks_by_text:
            texts = (f"on {name_ranks(ranks)}: {text}" for text, ranks in ranks_by_text.items())
            kind = InputError if any(found and found[0] for found in problems) else Error
            raise kind(f"{phase} failed {'; '.join(texts)}") from problem
        return list(values)

    @contextlib.contextmanager
    def all_or_none(self, phase: str) -> Iterator[list[Any]]:
        """A step that succeeds on all ranks or raises on all.

        The list that it gives then holds what all ranks have appended to it, in their order.
        """
        problem, shared = None, list[Any]()
        try:
            yield shared
        except PeerError:  # not all ranks would come to the vote
            raise
        except Exception as error:
            problem = error
        shared[:] = (value for values in self.vote(problem, phase, [*shared]) for value in values)
