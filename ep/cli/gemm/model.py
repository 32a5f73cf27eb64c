"""The products that `ep.Experts` issues for a model, taken from the code that issues them."""

import argparse
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch

from ep import _core
from ep._base.errors import InputError, require_int
from ep.cli.gemm.arguments import TOKENS
from ep.cli.gemm.operands import Maker, Types, ragged_counts, require_room
from ep.cli.models import MODELS, Model
from ep.gemm import ffn, plans
from ep.gemm.activations import Activation
from ep.gemm.engine import Traits, Unsupported, row_bucket
from ep.gemm.problems import Gemm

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
    name: str
    model: Model
    types: Types
    ranks: int
    tokens: tuple[int, ...]
    training: tuple[bool, ...]
    static: tuple[bool, ...]

    @classmethod
    def from_options(cls, options: argparse.Namespace, ranks: int) -> Self:
        types = Types.from_options(options)
        if types.weights and options.only == "training":
            raise InputError(f"no engine supports training with {types.weights} weights")
        only = "inference" if types.weights else options.only
        return cls(
            name=options.model,
            model=MODELS[options.model],
            types=types,
            ranks=require_int("--ranks", ranks, 1, _core.MAX_RANKS),
            tokens=tuple(dict.fromkeys(options.tokens or TOKENS)),
            training=(False, True) if only is None else (only == "training",),
            static=(False, True) if options.static is None else (options.static,),
        )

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

    def require_room(self, device: torch.device) -> None:
        model, size = self.model, self.types.dtype.itemsize

        def needed(call: Call) -> float:
            weights = call.experts * model.weights_per_expert * self.types.weight_size
            row = (2 * model.hidden + 3 * model.intermediate) * size
            both = (weights + (call.rows + call.surplus) * row) * (2 if call.training else 1)
            return both + 16 * model.weights_per_expert

        largest = max(self.calls(), key=needed)
        rows = largest.rows + largest.surplus
        require_room(device, rows, needed(largest), "give more --ranks or fewer --tokens")

    def products(self, call: Call, device: torch.device) -> list[Gemm]:
        """None has run yet, and each may read the results of those before it."""
        model, maker, experts = self.model, Maker(device, self.types), call.experts
        hidden, wide = model.hidden, 2 * model.intermediate
        network = ffn.Network(
            maker.weights(experts, wide, hidden),
            maker.weights(experts, hidden, model.intermediate),
            Activation(model.activation),
            *(maker.matrix(experts, width) if model.bias else None for width in (wide, hidden)),
        )
        groups = maker.groups(ragged_counts(experts, call.rows), call.static)
        x = maker.rows(call.rows, hidden, surplus=call.surplus)
        recorder = _Recorder()
        plans.register_engine(recorder.name, recorder)
        with plans.tuning(False):
            out = maker.empty(*x.shape)
            kept, inner = ffn.feed_forward(
                x, network, groups, out, keep_preactivation=call.training, engine=recorder.name
            )
            if call.training:
                assert isinstance(x, torch.Tensor)
                grad = maker.matrix(call.rows, hidden, surplus=call.surplus)
                for_x, wanted = maker.empty(*x.shape), ffn.Wanted(True, True, False, False)
                ffn.feed_forward_gradients(
                    grad, x, kept, inner, network, groups, for_x, wanted, engine=recorder.name
                )
        return recorder.finish()


class _Recorder:
    """An engine that only notes its products. Once finished, it refuses all."""

    name = "recorder"

    def __init__(self) -> None:
        self._products: list[Gemm] = []
        self._finished = False

    def plan(self, product: Gemm, wishes: Traits) -> Traits:
        if self._finished:
            raise Unsupported(self.name, "computing anything")
        return Traits()

    def candidates(self, product: Gemm) -> list[Traits]:
        return []

    def run(self, product: Gemm, traits: Traits) -> None:
        self._products.append(product)

    def finish(self) -> list[Gemm]:
        products, self._products, self._finished = self._products, [], True
        return products
