"""Operands for the four GEMMs, and their check against f64."""

import itertools

import pytest
import torch
from cases import groups_of
from support import job
from support.environment import ON_GPU
from support.trips import assert_same

from ep.gemm import plans
from ep.gemm.problems import GroupedGemm, WeightGradient
from ep.gemm.unfused import sum_rows

# Engines, and whether they get the counts on the host.
FORMS = [("lt", True), ("grouped", False)] if ON_GPU else [("cpu", True), ("cpu", False)]
each_engine = pytest.mark.parametrize(("engine", "on_host"), FORMS)
# Inputs and outputs that span several tiles and end inside one.
ALIGNED = (272, 144)
ODD = (37, 83)
# Counts, and rows with the surplus. They get several sizes of tile.
ROUTINGS = [
    ([0, 1, 0, 17], 100),
    ([0, 0], 8),
    ([15, 16, 0, 300], 331),
    ([130, 0, 1100], 2000),
]


def small_integers(*shape, dtype, device):
    """Their sums of GEMMs are exact in f32, so any algorithm must give the same bits."""
    return torch.randint(-2, 3, shape).to(device, dtype)


def assert_equal(found, expected, name="the result"):
    assert_same(found + 0.0, expected + 0.0, name)  # the sign of a zero is the library's to choose


class Layer:
    """Results lie between margins of NaN, which a stray write would spoil."""

    def __init__(self, experts, rows, sizes, dtype, device, bias=True):
        inputs, outputs = sizes
        options = {"dtype": dtype, "device": device}
        self.x = torch.empty(rows, inputs, **options)
        self.grad = torch.empty(rows, outputs, **options)
        self.weights = small_integers(experts, outputs, inputs, **options)
        self.bias = small_integers(experts, outputs, **options) if bias else None
        shapes = {
            "y": (rows, outputs),
            "x": (rows, inputs),
            "weights": (experts, outputs, inputs),
            "bias": (experts, outputs),
        }
        self._guarded = {
            name: torch.empty(length + 2, *rest, **options)
            for name, (length, *rest) in shapes.items()
        }

    def fill(self, counts):
        for tensor in (self.x, self.grad):
            tensor.copy_(small_integers(*tensor.shape, dtype=tensor.dtype, device="cpu"))
            tensor[sum(counts) :] = torch.nan
        for tensor in self._guarded.values():
            tensor.fill_(torch.nan)

    def run(self, groups, engine):
        y, x, weights, bias = (tensor[1:-1] for tensor in self._guarded.values())
        plans.run(GroupedGemm(self.x, self.weights, groups, y, self.bias), engine)
        plans.run(GroupedGemm(self.grad, self.weights.mT, groups, x), engine)
        plans.run(WeightGradient(self.grad, self.x, groups, weights), engine)
        sum_rows(self.grad, groups, bias)

    def check(self, counts):
        x, grad, weights = (tensor.cpu().double() for tensor in (self.x, self.grad, self.weights))
        expected = {
            name: torch.full(tensor.shape, torch.nan, dtype=torch.float64)
            for name, tensor in self._guarded.items()
        }
        inner = {name: tensor[1:-1] for name, tensor in expected.items()}
        for expert, end in enumerate(itertools.accumulate(counts)):
            rows = slice(end - counts[expert], end)
            bias = 0 if self.bias is None else self.bias[expert].cpu().double()
            inner["y"][rows] = x[rows] @ weights[expert].T + bias
            inner["x"][rows] = grad[rows] @ weights[expert]
            inner["weights"][expert] = grad[rows].T @ x[rows]
            inner["bias"][expert] = grad[rows].sum(0)
        for name, found in self._guarded.items():
            assert_equal(found, expected[name].to(found.dtype), f"the result shaped like {name}")


def check_gemms(routings, sizes, dtype, device, engine, on_host, bias=True):
    torch.manual_seed(0)
    for counts, rows in routings:
        with job.noting(f"counts={counts}, rows={rows}, sizes={sizes}, bias={bias}"):
            layer = Layer(len(counts), rows, sizes, dtype, device, bias)
            layer.fill(counts)
            layer.run(groups_of(counts, device, on_host), engine)
            layer.check(counts)
