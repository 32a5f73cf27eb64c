"""One rank's feed-forward network alone on its device, on each engine and beside its peers."""

import copy
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

import ep
from ep.bench import deep_gemm, grouped_mm
from ep.bench.bench import DECODE_TOKENS, Bench, arithmetic_rate, copy_rate
from ep.bench.experts_alone import ExpertsAlone
from ep.exchange.fp8 import weights_dtype
from ep.gemm import casts
from ep.gemm.ffn import Network
from ep.gemm.fp8_ffn import Recipe
from ep.gemm.problems import spans
from ep.gemm.quantized import INT4_GROUPS, Fp8Rows
from ep.testing import gloo, layers, machine, timing
from ep.testing.operands import Maker, Types, dequantized, size_of
from ep.testing.workload import FP8_TOLERANCE

RANKS = 8  # by default, the rank is one of this many
_ENGINES = ("lt", "wgmma", "triton")
_TORCH, _OURS, _FP8, _INT4 = "FFN, grouped_mm", "FFN", "FFN, FP8 weights", "FFN, int4 weights"
_ALL_FP8, _TRAINING, _FP8_TRAINING = (
    f"{_FP8} and rows",
    "FFN with backward",
    "FFN with backward, FP8",
)
_DEEP_GEMM, _FP8_DEEP_GEMM = "two GEMMs", "two GEMMs, FP8"
_LIBRARIES = {_TORCH: "torch", _DEEP_GEMM: "DeepGEMM", _FP8_DEEP_GEMM: "DeepGEMM"}
_SPEEDS = {
    "speed_over_deep_gemm": (_DEEP_GEMM, _OURS),
    "speed_over_deep_gemm_in_fp8": (_FP8_DEEP_GEMM, _ALL_FP8),
    "speed_in_fp8": (_OURS, _ALL_FP8),
    "speed_of_training_in_fp8": (_TRAINING, _FP8_TRAINING),
    "speed_over_torch": (_TORCH, _OURS),
    "speed_with_fp8": (_OURS, _FP8),
    "speed_with_int4": (_OURS, _INT4),
}
_PARAMETERS = ("gate_up_proj", "down_proj", "gate_up_proj_bias", "down_proj_bias")


class _Contender(NamedTuple):
    name: str
    call: Callable[[int], Tensor]  # gets a running number
    x: Tensor | Fp8Rows
    network: Network
    is_fp8: bool = False  # in both operands of all GEMMs
    with_backward: bool = False  # the call then gives the gradient of `x`, from `x` as the result's
    places: Tensor | slice = slice(None)  # of the real rows, in the result


def measure_ffn(bench: Bench, experts: int | None, rows: int | None, static: bool | None) -> None:
    """`rows` is the mean for an expert. Rank 0 measures, while the others wait."""
    workload, group, model = bench.workload, bench.group, bench.workload.model
    experts = experts or -(-model.experts // RANKS)
    rows = rows or max(RANKS * workload.tokens * model.top_k // model.experts, 1)
    graphs = group.device.type == "cuda" and (rows <= DECODE_TOKENS if static is None else static)
    per_expert = 4 * model.weights_per_expert + rows * 8 * (model.hidden + model.intermediate)
    needed = experts * per_expert * workload.dtype.itemsize
    if bench.skip("FFN", machine.shortage(group, needed, on_each_device=True)):
        return
    devices = len(machine.first_ranks_of_devices(group))
    rates = arithmetic_rate(group, workload.dtype) / devices, copy_rate(group) / devices
    if group.rank == 0:
        bench.report["ffn"] = {"local_experts": experts, "mean_rows": rows, "graphs": graphs}
        _Race(bench, experts, rows, graphs).run(*rates)
    gloo.barrier()


class _Race:
    def __init__(self, bench: Bench, experts: int, rows: int, graphs: bool) -> None:
        self.bench, self.graphs, self.device = bench, graphs, bench.device
        self.model, self.dtype = bench.workload.model, bench.workload.dtype
        random = torch.Generator().manual_seed(0)
        chosen = torch.randint(experts, (experts * rows,), generator=random)
        self.counts = torch.bincount(chosen, minlength=experts).tolist()
        shape, random = (
            (len(chosen), self.model.hidden),
            torch.Generator(self.device).manual_seed(1),
        )
        self.x = torch.randn(shape, generator=random, device=self.device, dtype=self.dtype)
        self.out, self.maker = torch.empty_like(self.x), Maker(self.device, Types(self.dtype))

    def run(self, arithmetic_rate: float, copy_rate: float) -> None:
        bench, checked, times = self.bench, [], {}
        for contender in self._contenders():
            bench.step(contender.name)
            try:
                checked.append((contender, self._error(contender)))
            except ep.InputError as cause:  # an engine does not support it
                bench.skip(contender.name, str(cause))
        bench.step("the FFNs in turns")
        seconds = timing.time_in_turns(self.device, [c.call for c, _ in checked], graph=self.graphs)
        for (contender, error), time in zip(checked, seconds, strict=True):
            (up, down, *_), passes = contender.network, 3 if contender.with_backward else 1
            terms = (up.shape.numel() + down.shape.numel()) / (2 if contender.is_fp8 else 1)
            arithmetic = 2 * terms * sum(self.counts) / arithmetic_rate
            reading = sum(map(bool, self.counts)) * (size_of(up) + size_of(down)) / copy_rate
            floor, name = passes * max(arithmetic, reading) / len(self.counts), contender.name
            limit = FP8_TOLERANCE if contender.is_fp8 else bench.workload.tolerance
            times[name], label = time, (_LIBRARIES.get(name, "ep"), "expert", name)
            bench.record(label, time, floor, error, (0, 0), tolerance=limit)
        for speed, (slow, fast) in _SPEEDS.items():
            if slow in times and fast in times:
                bench.report["ffn"][speed] = times[slow] / times[fast]

    def _contenders(self) -> Iterator[_Contender]:
        bench, model, plain = self.bench, self.model, self._copies(Types(self.dtype))
        obstacle = grouped_mm.obstacle(bench.workload, self.device, captured=self.graphs)
        if not bench.skip(_TORCH, obstacle):
            offsets = self.maker.groups(self.counts, static=True).offsets
            named = [_named(network, slice(None)) for network in plain]

            def with_torch(number: int) -> Tensor:
                weights = named[number % len(named)]
                return grouped_mm.feed_forward(self.x, offsets, weights, model.activation)

            yield _Contender(_TORCH, with_torch, self.x, plain[0])
        yield self._ours(_OURS, self.x, plain)
        if self.device.type == "cuda":
            yield from (self._ours(f"FFN, {name}", self.x, plain, name) for name in _ENGINES)
        else:
            bench.skip(f"FFN on {', '.join(_ENGINES)}", "these engines need a GPU")
        yield self._training(_TRAINING, plain[0], None)
        has_deep_gemm = not bench.skip("DeepGEMM", deep_gemm.obstacle(bench.workload))
        if has_deep_gemm:
            yield self._deep_gemm(_DEEP_GEMM, plain, None)
        if (fp8 := weights_dtype(self.device)) is None:
            bench.skip(_FP8, "this GPU has no FP8")
        else:
            small = self._copies(Types(self.dtype, "fp8"))
            yield self._ours(_FP8, self.x, small)
            yield self._ours(_ALL_FP8, Fp8Rows.quantize(self.x, fp8), small)
            yield self._training(_FP8_TRAINING, plain[0], Recipe(fp8, self.dtype))
            if has_deep_gemm:
                yield self._deep_gemm(_FP8_DEEP_GEMM, small, fp8)
        if groups := [n for n in INT4_GROUPS if model.hidden % n == model.intermediate % n == 0]:
            yield self._ours(_INT4, self.x, self._copies(Types(self.dtype, "int4", max(groups))))
            yield self._ours("FFN, MXFP4 weights", self.x, self._copies(Types(self.dtype, "mxfp4")))
        else:
            bench.skip(_INT4, f"they need sizes that are multiples of {min(INT4_GROUPS)}")

    def _copies(self, types: Types) -> list[Network]:
        """Enough that a call never finds its weights in the cache, as in a model of many layers."""
        first = Maker(self.device, types).network(self.model, len(self.counts))
        least = 4 * machine.cache_bytes(self.device) / (size_of(first.up) + size_of(first.down))
        whole_cycles = (n for n in range(1, timing.CALLS) if timing.CALLS % n == 0 and n >= least)
        return [first, *(copy.deepcopy(first) for _ in range(next(whole_cycles, timing.CALLS) - 1))]

    def _ours(
        self, name: str, x: Tensor | Fp8Rows, copies: list[Network], engine: str | None = None
    ) -> _Contender:
        """In a graph the counts stay on the device, as a static call's do. Only Lt is told them."""
        groups = self.maker.groups(self.counts, static=self.graphs and engine != "lt")
        recipe = None if isinstance(x, Tensor) else Recipe(x.values.dtype, self.dtype)
        own = [ExpertsAlone(network, groups, recipe, engine) for network in copies]

        def call(number: int) -> Tensor:
            own[number % len(own)].forward(x, self.out)
            return self.out

        return _Contender(name, call, x, copies[0], recipe is not None)

    def _training(self, name: str, network: Network, recipe: Recipe | None) -> _Contender:
        """No optimizer steps between the calls, so outside a graph the weights are cast once."""
        groups = self.maker.groups(self.counts, static=self.graphs)
        x = self.x if recipe is None else casts.cast_to_packed(self.x, groups, recipe.fp8)
        layer, grad = ExpertsAlone(network, groups, recipe), x.clone()
        inner = self.maker.matrix(len(x), self.model.intermediate)

        def call(_: int) -> Tensor:
            layer.both_passes(x, grad, self.out, inner)
            return self.out

        return _Contender(name, call, self.x, network, recipe is not None, True)

    def _deep_gemm(self, name: str, copies: list[Network], fp8: torch.dtype | None) -> _Contender:
        call = deep_gemm.DeepGemm(self.x, self.counts, copies, fp8)
        return _Contender(name, call, self.x, copies[0], fp8 is not None, places=call.places)

    def _error(self, contender: _Contender) -> float:
        """Against f32 GEMMs of the values that the operands stand for."""
        call, activation = contender.call, layers.ACTIVATIONS[self.model.activation]
        call(0)  # which also tells whether it is supported
        run = timing.capture(self.device, lambda: call(0)) if self.graphs else lambda: call(0)
        run().fill_(torch.nan)
        result, errors = run()[contender.places], []
        for e, rows in spans(self.counts):
            if rows.stop > rows.start:
                x = dequantized(contender.x[rows]).detach().float().requires_grad_()
                with torch.set_grad_enabled(contender.with_backward):
                    expected = layers.expert(_named(contender.network, e), x, activation)
                if contender.with_backward:
                    (expected,) = torch.autograd.grad(expected, x, x.detach())
                errors.append(layers.relative_error(result[rows], expected))
        return max(errors)


def _named(network: Network, experts: int | slice) -> dict[str, Tensor]:
    parts = zip(_PARAMETERS, (*network[:2], network.up_bias, network.down_bias), strict=True)
    return {name: dequantized(part[experts]) for name, part in parts if part is not None}
