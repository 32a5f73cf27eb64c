"""The GEMMs that `ep.Experts` issues for a model, taken from the code that issues them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ep.gemm import ffn, plans
from ep.gemm.engine import Engine, Traits, Unsupported, row_bucket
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

    def summary(self) -> dict[str, Any]:
        shape = self.model._asdict()
        return {"model": self.name, **shape, "types": str(self.types), "ranks": self.ranks}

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
        """None has run yet, and each may read the results of those before it."""
        maker, hidden = Maker(device, self.types), self.model.hidden
        network = maker.network(self.model, call.experts)
        groups = maker.groups(ragged_counts(call.experts, call.rows), call.static)
        x = maker.rows(call.rows, hidden, surplus=call.surplus)
        recorder = _Recorder()
        plans.register_engine(recorder.name, recorder)
        with plans.tuning(False):
            out = maker.empty(*x.shape)
            kept = ffn.feed_forward(
                x, network, groups, out, keep_preactivation=call.training, engine=recorder.name
            )
            if call.training:
                up, down, activation, *_ = network
                assert isinstance(x, Tensor) and isinstance(up, Tensor) and isinstance(down, Tensor)
                assert kept is not None
                grad = maker.matrix(call.rows, hidden, surplus=call.surplus)
                inner = maker.matrix(call.rows, down.shape[2], surplus=call.surplus)
                steps = ffn.Backward(up, down, activation, groups, engine=recorder.name)
                steps.of_down(grad, inner)
                before = steps.through_down(grad, kept, None, for_down=False, for_weights=False)[0]
                steps.of_up(before, x)
                if network.down_bias is not None:
                    steps.weights, steps.bias_engine = grad[:, 0].float(), recorder.name
                    steps.dots_with_bias(grad, network.down_bias)
                    steps.of_down_bias(grad)
                steps.through_up(before, maker.empty(*x.shape))
        gemms, recorder.gemms = recorder.gemms, None
        return gemms or []


class _Recorder(Engine):
    """An engine that only notes its GEMMs. Without a list it refuses all, so it is never tuned."""

    name = "recorder"

    def __init__(self) -> None:
        self.gemms: list[Gemm] | None = []

    def plan(self, problem: Gemm, requested: Traits) -> Traits:
        if self.gemms is None:
            raise Unsupported(self.name, "computing anything")
        return Traits()

    def run(self, problem: Gemm, traits: Traits) -> None:
        assert self.gemms is not None
        self.gemms.append(problem)
