"""The GEMMs that `ep.Experts` issues for a model, taken from the code that issues them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ep.bench.experts_alone import ExpertsAlone
from ep.gemm import casts, plans
from ep.gemm.engine import Engine, Traits, Unsupported, row_bucket
from ep.gemm.fp8_ffn import Recipe
from ep.gemm.problems import Gemm
from ep.testing.models import Model
from ep.testing.operands import Maker, Types, ragged_counts

# With real routing, a rank's rows lie between about these multiples of the mean.
_LOADS = (1, 0.65, 1.6)


class Call(NamedTuple):
    """One call of the layer, as one rank sees it."""

    tokens: int
    training: bool
    static: bool
    experts: int
    rows: int
    surplus: int


@dataclass(frozen=True)
class Layer:
    REMEDY = "give more --ranks or fewer --tokens"  # if it is too large

    name: str
    model: Model
    types: Types
    ranks: int
    tokens: tuple[int, ...]
    training: tuple[bool, ...]
    static: tuple[bool, ...]
    precision: str | None = None

    def summary(self) -> dict[str, Any]:
        shape = self.model._asdict()
        types = f"{self.types}{', multiplied in fp8' * bool(self.precision)}"
        return {"model": self.name, **shape, "types": types, "ranks": self.ranks}

    def calls(self) -> list[Call]:
        """The first ranks have one expert more where they do not divide evenly."""
        total = self.model.experts
        shares = sorted({total // self.ranks, -(-total // self.ranks)} - {0})
        return [
            Call(tokens, training, static, experts, rows, surplus)
            for experts in shares
            for tokens in self.tokens
            for static in self.static
            for rows, surplus in self._rows(experts, tokens, static)
            for training in self.training
        ]

    def _rows(self, experts: int, tokens: int, static: bool) -> Iterator[tuple[int, int]]:
        """The real and the surplus ones, once for each bucket that a rank is likely to meet."""
        capacity = self.ranks * tokens * self.model.top_k
        mean = capacity * experts / self.model.experts
        buckets: dict[int, int] = {}
        for load in _LOADS[: 1 if static or self.ranks == 1 else None]:
            rows = min(max(round(mean * load), 1), capacity)
            buckets.setdefault(row_bucket(rows, experts), rows)
        return ((rows, capacity - rows if static else 0) for rows in sorted(buckets.values()))

    def size(self) -> tuple[int, float]:
        """The rows and the bytes of the largest call."""
        model, call = self.model, max(self.calls(), key=lambda c: (c.experts, c.rows + c.surplus))
        weights = call.experts * model.weights_per_expert * self.types.weight_size
        rows, width = call.rows + call.surplus, 2 * model.hidden + 3 * model.intermediate
        operands = (weights + rows * width * self.types.dtype.itemsize) * (1 + any(self.training))
        return rows, operands + 16 * model.weights_per_expert

    def gemms(self, call: Call, device: torch.device) -> list[Gemm]:
        """Each may read the results of those before it."""
        maker, hidden = Maker(device, self.types), self.model.hidden
        network, recipe = maker.network(self.model, call.experts), None
        groups = maker.groups(ragged_counts(call.experts, call.rows), call.static)
        x, grad = (maker.matrix(call.rows, hidden, surplus=call.surplus) for _ in range(2))
        out, plain_grad = maker.empty(*x.shape), grad
        if self.precision:
            recipe = Recipe(maker.fp8(), self.types.dtype)
            x, grad = (casts.cast_to_packed(each, groups, recipe.fp8) for each in (x, grad))
        rows = maker.rows(call.rows, hidden, surplus=call.surplus) if self.types.fp8_rows else x
        recorder = _Recorder(runs=recipe is not None)
        plans.register_engine(recorder.name, recorder)
        alone = ExpertsAlone(network, groups, recipe, recorder.name)
        with plans.tuning(False):
            if not call.training:
                alone.forward(rows, out)
            else:
                inner = maker.matrix(call.rows, self.model.intermediate, surplus=call.surplus)
                alone.both_passes(x, grad, out, inner)
            if call.training and network.down_bias is not None:
                steps = alone.steps()
                steps.weights, steps.bias_engine = plain_grad[:, 0].float(), recorder.name
                steps.dots_with_bias(plain_grad, network.down_bias)
                steps.of_down_bias(grad)
        gemms, recorder.gemms = recorder.gemms, None
        return gemms or []


class _Recorder(Engine):
    """An engine that notes its GEMMs. Without a list it refuses all, so it is never tuned."""

    name = "recorder"

    def __init__(self, runs: bool) -> None:
        self.runs = runs
        self.gemms: list[Gemm] | None = []

    def plan(self, problem: Gemm, requested: Traits) -> Traits:
        if self.gemms is None:
            raise Unsupported(self.name, "computing anything")
        return Traits()

    def run(self, problem: Gemm, traits: Traits) -> None:
        assert self.gemms is not None
        self.gemms.append(problem)
        # A pass may read the result before the next GEMM, so it must hold numbers.
        if self.runs:
            plans.run(problem)
