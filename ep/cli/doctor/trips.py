"""Round trips whose rows and sums are compared, bit for bit, with plain torch on the CPU.

Values are small integers, weights are 1/2 or 1, and expert e multiplies by `e % 3 + 1`, so nothing
is rounded. Each trip sends new values through the same buffers, which would show an old cache line.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

import ep
from ep.cli import machine
from ep.cli.doctor.findings import Findings

TIMEOUT = 60.0
_VALUES = (-4.0, -2.0, -1.0, 0.0, 1.0, 2.0, 4.0)  # FP8 keeps them, whatever a block's scale is


class _Inputs(NamedTuple):
    x: Tensor
    ids: Tensor
    weights: Tensor
    upstream: Tensor  # the result's gradient


def _factor(experts: Tensor) -> Tensor:
    return experts % 3 + 1


@dataclass(frozen=True)
class Trip:
    hidden: int = 2048
    experts: int = 32
    top_k: int = 4
    dtype: torch.dtype = torch.bfloat16
    tokens: tuple[int, ...] = (50, 37, 70)  # by rank, again and again
    layout: str = "expert"
    align: int = 1
    one_expert: bool = False
    static: bool = False
    graph: bool = False
    quantize: ep.FP8 | None = None
    exact: bool = False  # with values that do round
    gradients: bool = False
    from_empty: bool = False
    async_op: bool = False
    rounds: int = 3

    def __call__(self, group: ep.Group, findings: Findings) -> None:
        if self.graph and group.device.type == "cpu":
            return findings.skip("graphs need a GPU")
        with (
            ep.Exchange(
                group,
                num_experts=self.experts,
                hidden=self.hidden,
                top_k=self.top_k,
                dtype=self.dtype,
                max_tokens=max(self.tokens) if self.static else None,
                exact=self.exact,
                timeout=TIMEOUT,
            ) as exchange,
            torch.set_grad_enabled(self.gradients),
        ):
            if self.quantize and exchange._link.fp8_dtype is None:
                return findings.skip("this GPU has no FP8")
            self._go(exchange, findings)
            exchange.check()

    def _go(self, exchange: ep.Exchange, findings: Findings) -> None:
        group, graph = exchange.group, None
        own = _Inputs(*(t.to(group.device) for t in self._inputs(group.rank, self.rounds)))
        home = torch.tensor([*exchange.local_experts, 0], device=group.device)
        if self.graph:
            graph, (batch, out) = machine.capture(lambda: self._travel(exchange, own, home))
        for number in range(self.rounds):
            everyones = [self._inputs(rank, number) for rank in range(group.size)]
            given = everyones[group.rank]
            for buffer, values in zip(own, given, strict=True):
                buffer.detach().copy_(values)
            for leaf in (own.x, own.weights, given.x, given.weights):
                leaf.requires_grad_(self.gradients)
            if graph is None:
                batch, out = self._travel(exchange, own, home)
            else:
                graph.replay()

            name = f"round {number}'s"
            expected = self._expected_sums(given)
            rows = self._expected_rows(exchange, everyones)
            findings.require_equal(f"{name} batch", self._valid_rows(batch), rows)
            findings.require_equal(f"{name} result", out, expected.to(self.dtype))
            if self.gradients:
                found = torch.autograd.grad(out, (own.x, own.weights), own.upstream)
                right = torch.autograd.grad(expected, (given.x, given.weights), given.upstream)
                findings.require_equal(f"{name} gradient of x", found[0], right[0])
                findings.require_equal(f"{name} gradient of the weights", found[1], right[1])

    def _inputs(self, rank: int, number: int) -> _Inputs:
        random = torch.Generator().manual_seed(1000 * number + rank)
        tokens = self.tokens[rank % len(self.tokens)]
        rows, slots = (2, tokens, self.hidden), (tokens, self.top_k)
        ids = torch.randint(-1, 1 if self.one_expert else self.experts, slots, generator=random)
        if self.exact:
            values = torch.randn(rows, generator=random)
            weights = torch.rand(slots, generator=random)
        else:
            values = torch.tensor(_VALUES)[torch.randint(len(_VALUES), rows, generator=random)]
            weights = torch.randint(1, 3, slots, generator=random) / 2
        x, upstream = (each.to(self.dtype, copy=True) for each in values)
        return _Inputs(x, ids, weights, upstream)

    def _travel(self, exchange: ep.Exchange, own: _Inputs, home: Tensor) -> tuple[ep.Batch, Tensor]:
        """`home` has the local experts' numbers, and a spare one for rows that belong to none."""
        sent = exchange.dispatch(  # type: ignore[call-overload]
            own.x,
            own.ids,
            own.weights,
            layout=self.layout,
            align=self.align,
            static=self.static,
            quantize=self.quantize,
            async_op=self.async_op,
        )
        batch: ep.Batch = sent.wait() if self.async_op else sent
        rows, weights = batch.dequantize(), batch.weights
        if self.layout == "rank":
            assert batch.topk_idx is not None and weights is not None
            factors, weights = (_factor(home[batch.topk_idx]) * weights).sum(-1), None
        elif self.layout == "padded":
            factors = _factor(home[:-1, None])
        else:
            assert batch.offsets is not None
            places = torch.arange(len(rows), dtype=torch.int32, device=rows.device)
            factors = _factor(home[torch.searchsorted(batch.offsets[1:], places, right=True)])
        y = (rows.float() * factors[..., None]).to(self.dtype)
        if self.from_empty:
            y = exchange.empty(batch.route).copy_(y)
        return batch, exchange.combine(y, batch.route, weights=weights)

    def _valid_rows(self, batch: ep.Batch) -> Tensor:
        rows, counts = batch.dequantize(), batch.counts.tolist()
        if batch.offsets is None:
            return rows[: int(batch.rank_counts.sum())]
        if self.layout == "padded":
            parts = [rows[expert, :count] for expert, count in enumerate(counts)]
        else:
            starts = batch.offsets.tolist()
            parts = [rows[start : start + n] for start, n in zip(starts, counts, strict=False)]
        return torch.cat([rows.new_empty(0, self.hidden), *parts])

    def _expected_rows(self, exchange: ep.Exchange, everyones: list[_Inputs]) -> Tensor:
        x, ids = torch.cat([i.x for i in everyones]), torch.cat([i.ids for i in everyones])
        if self.layout == "rank":
            return x[torch.isin(ids, torch.tensor(exchange.local_experts, dtype=ids.dtype)).any(1)]
        parts = (x[torch.where(ids == expert)[0]] for expert in exchange.local_experts)
        return torch.cat([x[:0], *parts])

    def _expected_sums(self, given: _Inputs) -> Tensor:
        """In f32 and in slot order, as `exact` promises."""
        x, sums = given.x.float(), torch.zeros(given.x.shape)
        for ids, weights in zip(given.ids.T, given.weights.T, strict=True):
            y = (x * _factor(ids)[:, None]).to(self.dtype)
            sums = sums + y.float() * (weights * (ids >= 0))[:, None]
        return sums


def fp8_cast(group: ep.Group, findings: Findings) -> None:
    """The kernels' cast, against torch's to the device's format."""
    shape = {"num_experts": group.size, "hidden": 1024, "top_k": 1}
    with ep.Exchange(group, **shape, timeout=TIMEOUT) as exchange:  # type: ignore[arg-type]
        if (fp8 := exchange._link.fp8_dtype) is None:
            return findings.skip("this GPU has no FP8")
        # The same on all ranks. Cubes spread over the format's whole range.
        x = (torch.randn(64, 1024, generator=torch.Generator().manual_seed(0)) ** 3).bfloat16()
        ids = torch.full((64, 1), (group.rank + 1) % group.size, device=group.device)
        batch = exchange.dispatch(x.to(group.device), ids, quantize=ep.FP8(pow2=True))
        assert batch.scales is not None
        blocks = x.float().unflatten(1, (-1, 128))
        scales = (blocks.abs().amax(-1) / torch.finfo(fp8).max).log2().ceil().exp2()
        findings.require_equal("batch.scales", batch.scales, scales)
        findings.require_equal("batch.x", batch.x, (blocks / scales[..., None]).flatten(1).to(fp8))
