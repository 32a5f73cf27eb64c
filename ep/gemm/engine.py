"""What every engine offers to the plan cache."""

import dataclasses
from dataclasses import dataclass
from typing import Protocol

from ep.errors import InputError
from ep.gemm.products import Product


class Unsupported(InputError):
    """An engine lacks a combination. The message names both."""

    def __init__(self, engine: str, lacks: str) -> None:
        super().__init__(f"the {engine} engine does not support {lacks}")
        self.engine, self.lacks = engine, lacks

    def __reduce__(self) -> tuple[type, tuple[str, str]]:
        return type(self), (self.engine, self.lacks)


@dataclass(frozen=True)
class Traits:
    """How an engine runs a product. None leaves the choice to it, or means that it has none."""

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

    def given(self) -> dict[str, object]:
        return {k: v for k, v in dataclasses.asdict(self).items() if v is not None}

    def require_only(self, engine: str, *names: str) -> None:
        for name, value in self.given().items():
            if name not in names:
                raise Unsupported(engine, f"{name}={value}")


class Engine(Protocol):
    """Engines see no product with an empty result, and no row product without inputs."""

    name: str

    def plan(self, product: Product, wishes: Traits) -> Traits:
        """Completes the wishes, from shapes alone and alike in every process.

        Raises:
            Unsupported: if it cannot run this product, or not in that way.
        """

    def candidates(self, product: Product) -> list[Traits]:
        """Complete traits that are worth timing, for a product that it supports."""

    def run(self, product: Product, traits: Traits) -> None:
        """On the current stream. The traits may come from a product with other row counts."""
