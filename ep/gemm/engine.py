"""What every engine offers to the plan cache."""

from dataclasses import dataclass
from typing import Any, Protocol

from ep._base.errors import InputError
from ep.gemm.problems import Gemm


class Unsupported(InputError):
    """An engine lacks a combination. The message names both."""

    def __init__(self, engine: str, lacks: str) -> None:
        super().__init__(f"the {engine} engine does not support {lacks}")
        self.engine, self.lacks = engine, lacks

    def __reduce__(self) -> tuple[type, tuple[str, str]]:
        return type(self), (self.engine, self.lacks)


@dataclass(frozen=True)
class Traits:
    """How an engine runs a GEMM. None leaves the choice to it, or means that it has none."""

    tile: tuple[int, int, int] | None = None  # the result's rows and columns, and terms a step
    warps: int | None = None
    stages: int | None = None  # the pipeline's depth
    # "tiles": a block for each tile. "persistent": resident blocks take tiles in turn.
    # "dynamic": they draw them from a counter.
    scheduler: str | None = None
    padding: bool | None = None  # whether a tile may hang over the weights' edges
    split_k: int | None = None  # parts of each sum, which are added in f32 and in order
    cluster: int | None = None  # blocks that share their loads of rows
    batched: bool | None = None  # one library call for experts with equal row counts

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}

    def require_only(self, engine: str, *names: str) -> None:
        for name, value in self.given().items():
            if name not in names:
                raise Unsupported(engine, f"{name}={value}")


def typical_rows(problem: Gemm) -> int:
    """An expert's mean rows, to the nearest power of two: 768 to 1,535 give 1,024.

    Batch sizes are often powers of two, so a bucket's edge there would split like batches. Where
    the counts are on the device, all that the host knows is the capacity.
    """
    counts = problem.groups.host_counts
    return row_bucket(problem.x.shape[0] if counts is None else sum(counts), problem.shape[0])


def row_bucket(rows: int, experts: int) -> int:
    return 1 << (2 * rows // (3 * experts)).bit_length()


class Engine(Protocol):
    """Engines see no GEMM without experts, rows, inputs or outputs.

    The methods that have a body here suit an engine without traits to choose among. An engine that
    sets `is_fused` gets weightings and transfers to run, though never to plan. One that sets
    `takes_any_offsets` gets offsets that do not start at 0, and one that has `fuses_cast(problem,
    traits)` gets the casts that it says yes to.
    """

    name: str

    def plan(self, problem: Gemm, requested: Traits) -> Traits:
        """Completes the requested traits, from shapes alone and alike in every process.

        The answer serves a whole bucket, so rows may matter only through `typical_rows`.

        Raises:
            Unsupported: if it cannot run this GEMM, or not in that way.
        """
        requested.require_only(self.name)
        return Traits()

    def candidates(self, problem: Gemm) -> list[Traits]:
        """Complete traits that are worth timing, for a GEMM that it supports."""
        return []

    def run(self, problem: Gemm, traits: Traits) -> None:
        """On the current stream. The traits may come from a GEMM with other row counts."""
