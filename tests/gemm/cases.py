"""Any GEMM on any engine, checked against f64 on the operands' device.

    check(engine, device, Case(counts=(0, 1, 0, 17), bias=True), Traits(stages=2))

Operands are small integers times powers of two. Their sums are exact in f32, so every algorithm
must give the same bits, and only an activation needs a tolerance. All that an engine must not read
or write is NaN: surplus rows, the gaps that leading strides leave, and a row around each matrix.
"""

import itertools
import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from ep.gemm import casts, fusions
from ep.gemm.activations import Activation
from ep.gemm.engine import Traits
from ep.gemm.problems import DOT_COLUMNS, GroupedGemm, Groups, WeightGradient, Weighting, spans
from ep.gemm.quantized import FP8_BLOCK, Fp8Columns, Fp8Rows, Fp8Weights, Int4Weights, Mxfp4Weights

WEIGHTINGS = [("weights", "activated", "dots"), ("activated",), ("weights", "dots")]


@dataclass(frozen=True)
class Case:
    counts: tuple[int, ...] = (0, 1, 0, 17)
    surplus: int = 3
    inputs: int = 272
    outputs: int = 288  # of the weights, so twice those of a gated activation
    dtype: torch.dtype = torch.bfloat16
    on_host: bool = False  # whether the GEMM has its counts on the host
    gap: int = 0  # elements from the end of a row to the next, in all but quantised weights
    weight_gradient: bool = False  # if so, of the rest only `fp8_rows` and `fp8` count
    transposed: bool = False
    bias: bool = False
    activation: Activation | None = None
    keep: bool = False  # the preactivation
    cast: bool = False  # the activation's result, to FP8
    backward: bool = False
    weighting: tuple[str, ...] = ()  # which of its parts a backward GEMM has
    weights: str | None = None  # "fp8", "int4" or "mxfp4"
    group: int = 128  # of int4 weights
    fp8_rows: str | None = None  # the scales' layout: "row" or "column"
    fp8: torch.dtype = torch.float8_e4m3fn
    slack: float = 2**-19  # an activation's error before rounding, as a share of its factors' size

    def __str__(self):
        changed = (f"{k}={v}" for k, v in vars(self).items() if v != getattr(Case, k))
        return ",".join(changed) or "plain"


def check(engine, device, case, requested=None):
    """`engine` is an Engine, or a function that runs a GEMM."""
    operands = Operands(case, device)
    if callable(engine):
        engine(operands.problem)
    else:
        plain = fusions.without(operands.problem)
        fusions.run(engine, engine.plan(plain, requested or Traits()), operands.problem)
    operands.verify()


def groups_of(counts, device, on_host=False):
    offsets = torch.tensor([0, *itertools.accumulate(counts)], dtype=torch.int32, device=device)
    return Groups(offsets, list(counts) if on_host else None)


def expected_columns(x, counts, fp8):
    """Of rows in f32. Unused blocks are NaN."""
    shape = len(x) // FP8_BLOCK + len(counts), x.shape[1]
    out = Fp8Columns(
        x.new_full((*shape, FP8_BLOCK), torch.nan, dtype=fp8), x.new_full(shape, torch.nan)
    )
    for expert, own in spans(counts):
        blocks = Fp8Columns.blocks_of(expert, own)
        padded = F.pad(x[own], (0, 0, 0, FP8_BLOCK * (blocks.stop - blocks.start) - len(x[own])))
        made = Fp8Rows.quantize(padded.unflatten(0, (-1, FP8_BLOCK)).mT, fp8)
        out.values[blocks], out.scales[blocks] = made.values, made.scales[..., 0]
    return out


class Operands:
    """Run `problem`, then `verify()`. To replay a graph on other counts, `refill(counts)`."""

    def __init__(self, case, device):
        self.case, self._device = case, device
        self._random = torch.Generator(device).manual_seed(0)
        self._rows = sum(case.counts) + case.surplus
        self._row_operands = []  # each with a function that draws its real rows
        self._results = {}  # each with its margins
        groups = groups_of(case.counts, device, case.on_host)
        build = self._weight_gradient if case.weight_gradient else self._grouped_gemm
        self.problem = build(groups)
        self.refill(case.counts)

    def refill(self, counts):
        self._counts, real = counts, sum(counts)
        assert real <= self._rows
        self.problem.groups.offsets.copy_(groups_of(counts, self._device).offsets)
        for operand, draw in self._row_operands:
            values = draw(*operand.shape)
            values[real:] = torch.nan
            operand.copy_(values)
        for whole in self._results.values():
            whole.fill_(torch.nan)
        if self.case.weight_gradient and self.case.fp8_rows:
            self._cast_columns()

    def _cast_columns(self):
        """With scales that differ from block to block. Unused blocks are NaN."""
        for name, (plain, _) in zip(("grad", "x"), self._row_operands, strict=True):
            plain *= self._powers(1, plain.shape[1]).to(plain.dtype)
            plain[self._rows // 2 :] *= 2
            made = expected_columns(plain.cpu().float(), self._counts, self.case.fp8)
            own = getattr(self.problem, name)
            own.values.fill_(torch.nan)
            own.scales.fill_(torch.nan)
            for blocks in itertools.starmap(Fp8Columns.blocks_of, self._spans()):
                own.values[blocks], own.scales[blocks] = made.values[blocks], made.scales[blocks]

    def verify(self):
        expect = self._expected_weights if self.case.weight_gradient else self._expected_rows
        expected = expect()
        if self.case.cast:
            self._verify_cast(*expected.pop("out"))
        if "dots" in expected:
            (values, tolerance), dots = expected.pop("dots"), self.problem.weighting.dots
            assert ((dots[:, : len(values)].sum(0) - values).abs() <= tolerance).all(), self.case
            assert dots[:, len(values) :].isnan().all(), self.case
        for name, (values, tolerance) in expected.items():
            whole = self._results[name]
            found, rest = self._inner(whole, values.shape[-2:]).double(), whole.clone()
            self._inner(rest, values.shape[-2:]).fill_(torch.nan)
            wrong = ~((found - values).abs() <= tolerance)
            if wrong.any():
                first = tuple(wrong.nonzero()[0].tolist())
                raise AssertionError(
                    f"{int(wrong.sum())} of {wrong.numel()} values of {name} are wrong. At {first}"
                    f" it is {found[first].item()}, not {values[first].item()} ({self.case})"
                )
            if not rest.isnan().all():
                first = (~rest.isnan()).nonzero()[0].tolist()
                first[-2] -= 1
                raise AssertionError(f"{name} has a stray write at {first} ({self.case})")

    def _verify_cast(self, values, tolerance):
        cast, real = self.problem.cast, len(values)
        scales = cast.scales[:real].repeat_interleave(FP8_BLOCK, 1)[:, : values.shape[1]]
        error = (cast[:real].dequantize(torch.float32) - values).abs()
        assert (error <= values.abs() / 16 + 1.1 * tolerance + scales / 1024).all(), self.case
        wanted = Fp8Rows.quantize(values, self.case.fp8).scales
        assert (cast.scales[:real] <= 2 * wanted.clamp_min(2.0**-20)).all(), self.case
        assert cast.values[real:].float().isnan().all() and cast.scales[real:].isnan().all()

    def _weight_gradient(self, groups):
        case = self.case
        grad, x = (self._row_operand(n, self._integers) for n in (case.outputs, case.inputs))
        out = self._result("out", len(case.counts), case.outputs, case.inputs)
        if case.fp8_rows:
            shapes = ((self._rows // FP8_BLOCK + len(out), each.shape[1]) for each in (grad, x))
            grad, x = (
                Fp8Columns(
                    torch.empty(*shape, FP8_BLOCK, dtype=case.fp8, device=self._device),
                    torch.empty(shape, device=self._device),
                )
                for shape in shapes
            )
        return WeightGradient(grad, x, groups, out)

    def _grouped_gemm(self, groups):
        case, activation = self.case, self.case.activation
        width, bias, kept = case.outputs, None, None
        factor = 2 if activation and activation.gated else 1
        if case.backward:
            width *= factor
            kept = self._row_operand(width, lambda *shape: self._integers(*shape, most=72) / 8)
        elif activation:
            width //= factor
            kept = self._result("preactivation", self._rows, case.outputs) if case.keep else None
        if case.bias:
            bias = self._integers(len(case.counts), case.outputs).to(case.dtype)
        out = self._result("out", self._rows, width)
        operands = self._x(), self._weights(), groups, out, bias, activation, kept, case.backward
        cast = None
        if case.cast:
            cast = Fp8Rows.of_packed(casts.empty_packed(out, *out.shape), width, case.fp8)
            self._results |= {"cast": cast.values, "scales": cast.scales}
        return GroupedGemm(*operands, self._weighting(), cast=cast)

    def _weighting(self):
        case, weights, activated, dots = self.case, None, None, None
        if "weights" in case.weighting:
            weights = torch.empty(self._rows, device=self._device)
            self._row_operands.append((weights, self._powers))
        if "activated" in case.weighting:
            activated = self._result("activated", self._rows, case.outputs)
        if "dots" in case.weighting:
            shape = math.ceil(case.outputs / DOT_COLUMNS), self._rows
            dots = self._results["dots"] = torch.empty(shape, device=self._device)
        return Weighting(weights, activated, dots) if case.weighting else None

    def _x(self):
        case = self.case
        if case.fp8_rows is None:
            return self._row_operand(case.inputs, self._integers)
        shape = (self._rows, math.ceil(case.inputs / FP8_BLOCK))
        if case.fp8_rows == "row":
            scales = torch.empty(shape, device=self._device)
        else:
            scales = torch.empty(shape[1], shape[0] + -shape[0] % 4, device=self._device)
            scales = scales.T[: self._rows]
        self._row_operands.append((scales, self._powers))
        return Fp8Rows(self._row_operand(case.inputs, self._integers, case.fp8), scales)

    def _weights(self):
        case = self.case
        shape = experts, outputs, inputs = len(case.counts), case.outputs, case.inputs
        # GEMMs come to about 4, so they meet an activation's bend and its limits.
        unit = 2.0 ** round(1 - math.log2(max(inputs, 1)) / 2)
        if case.weights == "fp8":
            blocks = (math.ceil(size / FP8_BLOCK) for size in (outputs, inputs))
            scales = self._powers(experts, *blocks) * unit
            return Fp8Weights(self._integers(*shape).to(case.fp8), scales)
        if case.weights == "int4":
            values = self._draw(0, 256, (experts, outputs, inputs // 2)).to(torch.uint8)
            scales = self._powers(experts, outputs, inputs // case.group) * unit / 4
            return Int4Weights(values, scales.to(case.dtype))
        if case.weights == "mxfp4":
            values = self._draw(0, 256, (experts, outputs, inputs // 2)).to(torch.uint8)
            scales = self._draw(0, 3, (experts, outputs, inputs // 32)) + 125 + math.log2(unit)
            return Mxfp4Weights(values, scales.to(torch.uint8))
        assert case.weights is None
        sizes = (inputs, outputs) if case.transposed else (outputs, inputs)
        weights = self._inner(self._guarded(experts, *sizes), sizes)
        weights.copy_(self._integers(*weights.shape) * unit)
        return weights.mT if case.transposed else weights

    def _expected_weights(self):
        problem = self.problem
        values = torch.empty(problem.out.shape, dtype=torch.float64, device=self._device)
        (grad, _), (x, _) = self._row_operands
        for expert, rows in self._spans():
            values[expert] = grad[rows].double().T @ x[rows].double()
        return {"out": (self._rounded(values), 0)}

    def _expected_rows(self):
        case, problem, real = self.case, self.problem, sum(self._counts)
        sums = torch.empty(real, case.outputs, dtype=torch.float64, device=self._device)
        for expert, rows in self._spans():
            if rows.stop > rows.start:
                sums[rows] = _wide(problem.x[rows]) @ _wide(problem.weights[expert]).T
                sums[rows] += problem.bias[expert] if case.bias else 0
        sums, activation = self._rounded(sums), case.activation
        if activation is None:
            return {"out": (sums, 0)}
        before = problem.preactivation[:real].double() if case.backward else sums
        gate, up = activation.halves(before) if activation.gated else (before, before)
        size = (1 + gate.abs()) * (1 + up.abs())
        expected, eps = {}, torch.finfo(case.dtype).eps
        if case.backward:
            weights = problem.weighting.weights[:real, None] if "weights" in case.weighting else 1
            activated = activation(before)
            if "dots" in case.weighting:
                terms = sums * activated
                bound = (case.slack * size * sums.abs() + 2**-20 * terms.abs()).sum(1)
                expected["dots"] = terms.sum(1), bound
            if "activated" in case.weighting:
                bound = eps / 2 * activated.abs() + case.slack * size
                expected["activated"] = activated * weights, bound * weights
            sums = sums * weights
            values = activation.gradient(before, sums)
            size, each = torch.empty_like(values), size * (1 + sums.abs())
            for half in activation.halves(size) if activation.gated else [size]:
                half.copy_(each)
        else:
            values = activation(before)
        expected["out"] = values, eps / 2 * values.abs() + case.slack * size
        if "preactivation" in self._results:
            expected["preactivation"] = (sums, 0)
        return expected

    def _spans(self):
        ends = itertools.pairwise([0, *itertools.accumulate(self._counts)])
        return enumerate(itertools.starmap(slice, ends))

    def _rounded(self, values):
        return values.to(self.case.dtype).double()

    def _guarded(self, *shape, dtype=None):
        *experts, height, width = shape
        whole = (*experts, height + 2, width + self.case.gap)
        return torch.full(whole, torch.nan, dtype=dtype or self.case.dtype, device=self._device)

    @staticmethod
    def _inner(whole, sizes):
        return whole[..., 1 : 1 + sizes[0], : sizes[1]]

    def _row_operand(self, width, draw, dtype=None):
        operand = self._inner(self._guarded(self._rows, width, dtype=dtype), (self._rows, width))
        self._row_operands.append((operand, draw))
        return operand

    def _result(self, name, *shape):
        self._results[name] = self._guarded(*shape)
        return self._inner(self._results[name], shape[-2:])

    def _draw(self, low, high, shape):
        options = {"generator": self._random, "device": self._device, "dtype": torch.float32}
        return torch.randint(low, high, shape, **options)

    def _integers(self, *shape, most=2):
        return self._draw(-most, most + 1, shape)

    def _powers(self, *shape):
        return (1 << self._draw(0, 3, shape).int()) / 2


def _wide(operand):
    return (operand if torch.is_tensor(operand) else operand.dequantize(torch.float32)).double()
