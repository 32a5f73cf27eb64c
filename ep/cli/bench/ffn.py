"""One rank's feed-forward network alone on its device, on each engine and beside torch's."""

import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

import ep
from ep.cli import machine
from ep.cli.bench import ceilings, grouped_mm, turns
from ep.cli.bench.bench import DECODE_TOKENS, Bench, Crossing
from ep.cli.workload import plain_feed_forward, relative_error
from ep.exchange.fp8 import weights_dtype
from ep.gemm.activations import Activation
from ep.gemm.cpu import spans
from ep.gemm.ffn import Network, feed_forward
from ep.gemm.problems import Groups, Weights
from ep.gemm.quantized import INT4_GROUPS, Fp8Rows, Fp8Weights, Int4Weights

RANKS = 8  # by default, the rank is one of this many
_ENGINES = ("lt", "wgmma", "triton")
_TORCH, _OURS = "FFN, _grouped_mm", "FFN"
_Quantize = Callable[[Tensor], Fp8Weights | Int4Weights]


class _Contender(NamedTuple):
    name: str
    call: Callable[[int], Tensor]  # gets a running number
    x: Tensor | Fp8Rows
    network: Network


def measure_ffn(bench: Bench, experts: int | None, rows: int | None, static: bool | None) -> None:
    """`rows` is the mean for an expert. Rank 0 measures, while the others wait."""
    workload, group, model = bench.workload, bench.group, bench.workload.model
    experts = experts or -(-model.experts // RANKS)
    rows = rows or max(RANKS * workload.tokens * model.top_k // model.experts, 1)
    graphs = group.device.type == "cuda" and (rows <= DECODE_TOKENS if static is None else static)
    devices = len(machine.first_ranks_of_devices(group))
    per_expert = 2 * model.weights_per_expert + rows * 4 * (model.hidden + model.intermediate)
    needed = experts * per_expert * workload.dtype.itemsize
    if (free := machine.free_bytes(group) // devices) < needed:
        bench.skipped["FFN"] = f"it needs about {needed / 1e9:.0f} GB; {free / 1e9:.0f} GB are free"
        return
    rates = ceilings.arithmetic_rate(group, workload.dtype) / devices, bench.copy_rate / devices
    if group.rank == 0:
        _Race(bench, experts, rows, graphs).run(*rates)
    dist.barrier()


class _Race:
    def __init__(self, bench: Bench, experts: int, rows: int, graphs: bool) -> None:
        bench.step("the FFN's weights")
        self.bench, self.graphs, self.device = bench, graphs, bench.group.device
        workload, device = bench.workload, self.device
        chosen = torch.randint(
            experts, (experts * rows,), generator=torch.Generator().manual_seed(0)
        )
        counts = torch.bincount(chosen, minlength=experts)
        self.counts = counts.tolist()
        self.offsets = torch.nn.functional.pad(counts.cumsum(0), (1, 0)).to(device, torch.int32)
        shape, generator = (len(chosen), workload.model.hidden), torch.Generator(device)
        generator.manual_seed(experts)  # which no expert's weights have
        self.x = torch.randn(shape, generator=generator, device=device, dtype=workload.dtype)
        self.out = torch.empty_like(self.x)
        self.weights: dict[str, Tensor] = {}
        for expert in range(experts):
            for name, value in workload.expert_weights(expert, device).items():
                if not expert:
                    self.weights[name] = value.new_empty((experts, *value.shape))
                self.weights[name][expert] = value
        bench.findings["ffn"] = {"local_experts": experts, "mean_rows": rows, "graphs": graphs}

    def run(self, arithmetic_rate: float, copy_rate: float) -> None:
        bench, checked = self.bench, []
        for contender in self._contenders():
            bench.step(contender.name)
            try:
                checked.append((contender, self._error(contender)))
            except ep.InputError as cause:  # an engine does not support it
                bench.skipped[contender.name] = str(cause)
        if not checked:
            return
        bench.step("the FFNs in turns")
        times = turns.time_in_turns(self.device, [c.call for c, _ in checked], graphs=self.graphs)
        for (contender, error), seconds in zip(checked, times, strict=True):
            name, _, x, (up, down, *_) = contender
            # With FP8 rows, the first product can run at twice the rate.
            terms = up.shape.numel() / (2 if isinstance(x, Fp8Rows) else 1) + down.shape.numel()
            arithmetic = 2 * terms / len(self.counts) * sum(self.counts) / arithmetic_rate
            used = sum(map(bool, self.counts)) / len(self.counts)
            bench.record(
                ("torch" if name == _TORCH else "ep", "expert", name),
                seconds=seconds,
                floor=max(arithmetic, used * (_bytes(up) + _bytes(down)) / copy_rate),
                error=error,
                crossing_rows=Crossing(),
            )
        by_name = {
            contender.name: time for (contender, _), time in zip(checked, times, strict=True)
        }
        for finding, slow, fast in (
            ("speed_over_torch", _TORCH, _OURS),
            ("speed_with_fp8", _OURS, "FFN, FP8 weights"),
            ("speed_with_int4", _OURS, "FFN, int4 weights"),
        ):
            if slow in by_name and fast in by_name:
                bench.findings["ffn"][finding] = by_name[slow] / by_name[fast]

    def _contenders(self) -> Iterator[_Contender]:
        workload, skipped, model = (
            self.bench.workload,
            self.bench.skipped,
            self.bench.workload.model,
        )
        plain = self._copies(lambda weights: weights)
        if obstacle := grouped_mm.obstacle(workload, self.device, captured=self.graphs):
            skipped[_TORCH] = obstacle
        else:
            named = [self.weights | {"gate_up_proj": n.up, "down_proj": n.down} for n in plain]
            yield _Contender(_TORCH, functools.partial(self._with_torch, named), self.x, plain[0])
        yield self._ours(_OURS, self.x, plain)
        if self.device.type == "cuda":
            yield from (self._ours(f"FFN, {name}", self.x, plain, name) for name in _ENGINES)
        else:
            skipped[f"FFN on {', '.join(_ENGINES)}"] = "these engines need a GPU"
        if (fp8 := weights_dtype(self.device)) is None:
            skipped["FFN, FP8 weights"] = "this GPU has no FP8"
        else:
            small = self._copies(_by_expert(lambda weights: Fp8Weights.quantize(weights, fp8)))
            yield self._ours("FFN, FP8 weights", self.x, small)
            yield self._ours("FFN, FP8 weights and rows", Fp8Rows.quantize(self.x, fp8), small)
        if groups := [n for n in INT4_GROUPS if model.hidden % n == model.intermediate % n == 0]:
            pack = _by_expert(lambda w: Int4Weights.quantize(w, max(groups), workload.dtype))
            yield self._ours("FFN, int4 weights", self.x, self._copies(pack))
        else:
            skipped["FFN, int4 weights"] = (
                f"they need sizes that are multiples of {min(INT4_GROUPS)}"
            )

    def _copies(self, convert: Callable[[Tensor], Weights]) -> list[Network]:
        """Enough that a call never finds its weights in the cache, as in a model of many layers."""
        up, down = convert(self.weights["gate_up_proj"]), convert(self.weights["down_proj"])
        biases = self.weights.get("gate_up_proj_bias"), self.weights.get("down_proj_bias")
        first = Network(up, down, Activation(self.bench.workload.model.activation), *biases)
        cache = machine.cache_bytes(self.device)
        count = next(
            n
            for n in range(1, machine.CALLS + 1)  # a sample must hold whole cycles
            if machine.CALLS % n == 0
            and (n == machine.CALLS or n * (_bytes(up) + _bytes(down)) >= 4 * cache)
        )
        return [first, *(copy.deepcopy(first) for _ in range(count - 1))]

    def _with_torch(self, copies: list[dict[str, Any]], number: int) -> Tensor:
        weights, activation = copies[number % len(copies)], self.bench.workload.model.activation
        return grouped_mm.feed_forward(self.x, self.offsets, weights, activation)

    def _ours(
        self, name: str, x: Tensor | Fp8Rows, copies: list[Network], engine: str | None = None
    ) -> _Contender:
        """In a graph the counts stay on the device, as a static call's do. Only Lt is told them."""
        groups = Groups(self.offsets, None if self.graphs and engine != "lt" else self.counts)

        def call(number: int) -> Tensor:
            feed_forward(x, copies[number % len(copies)], groups, self.out, engine=engine)
            return self.out

        return _Contender(name, call, x, copies[0])

    def _error(self, contender: _Contender) -> float:
        """Against f32 products of the values that the operands stand for."""
        _, call, x, network = contender
        results = [call(0)]  # which also tells whether it is supported
        replay = turns.captured(lambda n: results.append(call(n)), 1) if self.graphs else None
        results[-1].fill_(torch.nan)
        if replay is None:
            results.append(call(0))
        else:
            replay()
        errors = []
        for expert, rows in spans(self.counts):
            if rows.stop > rows.start:
                weights = {name: value[expert] for name, value in self.weights.items()}
                weights["gate_up_proj"] = _widened(network.up[expert])
                weights["down_proj"] = _widened(network.down[expert])
                expected = plain_feed_forward(_widened(x[rows]), weights, network.activation.kind)
                errors.append(relative_error(results[-1][rows], expected))
        return max(errors)


def _by_expert(quantize: _Quantize) -> _Quantize:
    """All experts at once would take several times their memory."""

    def convert(weights: Tensor) -> Fp8Weights | Int4Weights:
        parts = [quantize(matrix) for matrix in weights]
        values, scales = zip(*((part.values, part.scales) for part in parts), strict=True)
        return type(parts[0])(torch.stack(values), torch.stack(scales))

    return convert


def _widened(operand: Weights | Fp8Rows) -> Tensor:
    return operand.float() if isinstance(operand, Tensor) else operand.dequantize(torch.float32)


def _bytes(weights: Weights) -> int:
    if isinstance(weights, Tensor):
        return weights.nbytes
    return weights.values.nbytes + weights.scales.nbytes
