"""Seeded inputs, and round trips through an exchange that are checked against the reference."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

import ep
from ep.exchange.fp8 import native_dtype
from ep.testing import reference
from ep.testing.reference import Case

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_INPUTS = ("x", "ids", "weights", "bias", "y", "y_weights")


def make_case(
    exchange: ep.Exchange,
    tokens: int | Sequence[int] = 9,
    *,
    seed: int = 0,
    ids: Sequence[Any] | None = None,
    skip: float = 0.1,
    weighted: bool = True,
    bias: bool = True,
) -> Case:
    """The same on every rank. `tokens` is one count or a list by rank; `ids` is a list by rank."""
    random, top_k = torch.Generator().manual_seed(seed), exchange.top_k
    if ids is None:
        sizes = [tokens] * exchange.group.size if isinstance(tokens, int) else list(tokens)
        drawn = torch.randint(exchange.num_experts, (sum(sizes), top_k), generator=random)
        drawn[torch.rand(drawn.shape, generator=random) < skip] = -1
        ids = drawn.split(sizes)
    ids = [torch.as_tensor(part, dtype=torch.int64).reshape(-1, top_k) for part in ids]
    sizes = [len(part) for part in ids]

    def normal(columns: int, dtype: torch.dtype) -> list[Tensor]:
        return list(torch.randn(sum(sizes), columns, generator=random).to(dtype).split(sizes))

    return Case(
        placement=torch.tensor(exchange.placement),
        x=normal(exchange.hidden, exchange.dtype),
        ids=ids,
        weights=normal(top_k, torch.float32) if weighted else None,
        bias=normal(exchange.hidden, exchange.dtype) if bias else None,
        exact=exchange.exact,
        nodes=exchange._nodes,
    )


def difference(found: Tensor | None, expected: Tensor | None) -> str | None:
    """How they differ, unless they have the same bits. Any NaN stands for any other."""
    if found is None or expected is None:
        return None if found is expected else f"is {found}, not {expected}"
    found, expected = found.detach().cpu(), expected.detach().cpu()
    kinds = [(tensor.dtype, list(tensor.shape)) for tensor in (found, expected)]
    if kinds[0] != kinds[1]:
        return f"is {kinds[0]}, not {kinds[1]}"
    bits = _INTEGERS[found.itemsize]
    if torch.equal(found.view(bits), expected.view(bits)):
        return None
    wrong = (found.view(bits) != expected.view(bits)) & ~(found.isnan() & expected.isnan())
    if not wrong.any():
        return None
    first = tuple(wrong.nonzero()[0].tolist())
    return (
        f"differs in {int(wrong.sum())} of {wrong.numel()} values; at {list(first)} it is"
        f" {found[first].item()!r}, not {expected[first].item()!r}"
    )


def tracked(tensor: Tensor | None) -> Any:
    return None if tensor is None else tensor.detach().clone().requires_grad_()


def _raise(text: str) -> NoReturn:
    raise AssertionError(text)


class Trip:
    """This rank's part in a case. Its inputs are on the device, so only the checks synchronize.

    `fail` gets the text of each wrong result.
    """

    def __init__(
        self,
        exchange: ep.Exchange,
        case: Case,
        layout: str = "expert",
        align: int = 1,
        static: bool = False,
        max_tokens: int | None = None,
        capacity: int | None = None,
        fail: Callable[[str], None] = _raise,
    ) -> None:
        rank, self.device = exchange.group.rank, exchange.group.device
        self.exchange, self.case, self.layout, self._fail = exchange, case, layout, fail
        self.options: dict[str, Any] = {"layout": layout, "align": align, "static": static}
        self.options |= {"max_tokens": max_tokens, "capacity": capacity}
        if static and capacity is None:
            most = exchange.max_tokens if max_tokens is None else max_tokens
            tokens, padding = exchange.group.size * (most or 0), align - 1
            capacity = (tokens + padding) // align * align
            if layout == "expert":
                capacity = tokens * exchange.top_k + len(exchange.local_experts) * padding
        self.arrival = reference.dispatch(case, rank, layout, align, capacity, static)
        self.result = reference.combine(case, rank, layout)
        own = [parts and parts[rank] for parts in (case.x, case.ids, case.weights, case.bias)]
        self.x, self.ids, self.weights, self.bias, self.y, self.y_weights = map(
            self._on_device, (*own, self.arrival.y, self.arrival.y_weights)
        )

    def _on_device(self, tensor: Any) -> Any:
        return None if tensor is None else tensor.to(self.device, copy=True)

    def load(self, other: "Trip") -> None:
        """Puts another trip's inputs into this one's tensors, which a graph may have captured."""
        for name in _INPUTS:
            getattr(self, name).copy_(getattr(other, name))

    def dispatch(self, **changes: Any) -> Any:
        arguments = {"x": self.x, "topk_idx": self.ids, "topk_weights": self.weights}
        return self.exchange.dispatch(**arguments | self.options | changes)

    def combine(self, batch: ep.Batch, **changes: Any) -> Any:
        arguments = {"y": self.y, "route": batch.route, "weights": self.y_weights}
        return self.exchange.combine(**arguments | {"bias": self.bias} | changes)

    def visible_y(self, batch: ep.Batch) -> Tensor:
        return self.exchange.empty(batch.route).copy_(self.y)

    def check(self, found: Tensor | None, expected: Tensor | None, name: str) -> None:
        if found is not None and found.device != self.device:
            self._fail(f"{name} is on {found.device}, not {self.device}")
        if text := difference(found, expected):
            self._fail(f"{name} {text} (with {self.options})")

    def check_rows(self, found: Any, expected: Tensor, name: str) -> None:
        """Surplus rows may hold anything."""
        if found.shape == expected.shape:
            found, expected = found.detach()[self.arrival.defined], expected[self.arrival.defined]
        self.check(found, expected, name)

    def check_routing(self, batch: ep.Batch) -> None:
        for name in ("counts", "offsets", "rank_counts", "topk_idx"):
            self.check(getattr(batch, name), getattr(self.arrival, name), f"batch.{name}")
        ranks, tokens = batch.source()
        self.check(ranks, self.arrival.source_rank, "the source ranks")
        self.check(tokens, self.arrival.source_token, "the source tokens")

    def check_batch(self, batch: ep.Batch) -> None:
        self.check_routing(batch)
        self.check(batch.weights, self.arrival.weights, "batch.weights")
        self.check_rows(batch.x, self.arrival.x, "batch.x")

    def check_result(self, result: Tensor, name: str = "the result") -> None:
        self.check(result, self.result, name)

    def run(self) -> Any:
        batch = self.dispatch()
        self.check_batch(batch)
        visible = self.visible_y(batch)
        self.check_result(self.combine(batch), "the sum of an ordinary y")
        self.check_result(self.combine(batch, y=visible), "the sum of a peer-visible y")
        for y in (self.y, visible):
            self.check(y, self.arrival.y, "y after combine")
        return batch

    def check_gradients(self) -> None:
        """Each backward pass gets the other call's input, so the same reference serves."""
        x, weights = tracked(self.x), tracked(self.weights)
        batch = self.dispatch(x=x, topk_weights=weights)
        if weights is None:
            batch.x.backward(self.y)
        else:
            torch.autograd.backward([batch.x, batch.weights], [self.y, batch.weights.detach()])
            self.check(weights.grad, self.weights * (self.ids >= 0) + 0.0, "topk_weights.grad")
        plain = dataclasses.replace(self.case, weights=None, bias=None)
        self.check(
            x.grad, reference.combine(plain, self.exchange.group.rank, self.layout), "x.grad"
        )
        del batch

        y, weights, bias = tracked(self.y), tracked(self.y_weights), tracked(self.bias)
        result = self.combine(self.dispatch(), y=y, weights=weights, bias=bias)
        self.check_result(result)
        result.backward(self.x)
        rows = self.arrival.x
        if self.arrival.y_weights is not None:
            terms = rows.double() * self.arrival.y.double().nan_to_num(0)
            if not ((weights.grad.cpu() - terms.sum(-1)).abs() <= 1e-5 * terms.abs().sum(-1)).all():
                self._fail(f"weights.grad is off by more than 1e-5 (with {self.options})")
            rows = (rows.float() * self.arrival.y_weights[..., None] + 0.0).to(rows.dtype)
        self.check_rows(y.grad, rows, "y.grad")
        if bias is not None:
            self.check(bias.grad, self.x, "bias.grad")

    def _cast(self, x: Tensor, format: ep.FP8) -> tuple[Tensor, Tensor]:
        dtype, packed = native_dtype(self.device), format.scale_layout == "ue8m0"
        assert dtype is not None
        rows, scales = reference.quantize(x.cpu(), dtype, format.block, format.pow2 or packed)
        return rows, reference.pack_exponents(scales) if packed else scales

    def check_casts(self, batches: dict[str, ep.Batch], format: ep.FP8) -> None:
        rows, scales = self._cast(self.arrival.x, format)
        scales = scales * (self.arrival.source_rank >= 0)[..., None]  # padding is zero
        for name, batch in batches.items():
            self.check_rows(batch.x.view(torch.uint8), rows.view(torch.uint8), f"x of {name}")
            self.check_rows(batch.scales, scales, f"the scales of {name}")

    def check_fp8(self, format: ep.FP8) -> Any:
        """Cast while sent, and cast beforehand; along a new route, and along an old one."""
        rows, scales = map(self._on_device, self._cast(self.x, format))
        first, again = self.dispatch(quantize=format), self.exchange.redispatch
        batches = {
            f"a cast to {format}": first,
            "cast rows": self.dispatch(x=rows, scales=scales, quantize=format),
            "a cast again": again(self.x, first.route, quantize=format),
            "cast rows again": again(rows, first.route, scales=scales, quantize=format),
        }
        self.check_casts(batches, format)
        for batch in batches.values():
            self.check_routing(batch)
        self.check(first.weights, self.arrival.weights, "batch.weights")
        self.check_result(self.combine(first))
        return first
