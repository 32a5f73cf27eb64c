"""Small engines that stand in for the real ones, and a fresh plan cache to try them on."""

import contextlib
import warnings

import pytest
import torch

import ep
from ep.gemm.cpu import CpuEngine
from ep.gemm.engine import Traits, Unsupported
from ep.gemm.planning import machine, registry, tuner
from ep.gemm.problems import GroupedGemm, Groups


class Toy:
    """Its one trait is `stages`. A run takes `seconds[stages]` by the clock of `isolated`."""

    clock = 0.0

    def __init__(self, name, seconds=None, needs_counts=False, error=None):
        self.name, self.seconds = name, seconds or {1: 1.0}
        self.needs_counts, self.error = needs_counts, error
        self.runs, self.plans = [], 0

    def plan(self, problem, requested):
        self.plans += 1
        if self.error is not None:
            raise self.error
        if self.needs_counts and problem.groups.host_counts is None:
            raise Unsupported(self.name, "counts on the device")
        requested.require_only(self.name, "stages")
        if (stages := requested.stages or min(self.seconds)) not in self.seconds:
            raise Unsupported(self.name, f"stages={stages}")
        return Traits(stages=stages)

    def candidates(self, problem):
        return [Traits(stages=stages) for stages in self.seconds]

    def run(self, problem, traits):
        if self.seconds[traits.stages] is None:
            raise Unsupported(self.name, "so many stages on this device")
        compiles = traits.stages not in self.runs
        self.runs.append(traits.stages)
        Toy.clock += self.seconds[traits.stages] + compiles * 1000 * traits.stages
        if problem.out.is_cpu:
            CpuEngine().run(problem, Traits())


def install(*engines):
    """Also in the place of built-in ones."""
    registry._engines.update({engine.name: engine for engine in engines})
    return engines[0] if len(engines) == 1 else engines


class OnGpu(torch.Tensor):
    """Memory on the CPU, which the choice of engines takes for a GPU's."""

    is_cpu, device = False, torch.device("meta")


def simple_gemm(counts, on_gpu=False, on_host=True, capacity=None, inputs=8, outputs=4):
    rows = capacity or sum(counts)
    offsets = torch.tensor([0, *counts]).cumsum(0).int()
    shapes = (rows, inputs), (len(counts), outputs, inputs), (rows, outputs)
    x, weights, out = (torch.ones(shape) for shape in shapes)
    out = out.as_subclass(OnGpu) if on_gpu else out
    return GroupedGemm(x, weights, Groups(offsets, counts if on_host else None), out)


def _toy_seconds(plan, problem):
    start = Toy.clock
    plan.engine.run(problem, plan.traits)
    return Toy.clock - start or 10.0  # what is no toy is slow


@contextlib.contextmanager
def isolated():
    """No plans, engines or settings from outside; a warning that no test expects is an error."""
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings():
        warnings.filterwarnings("error", "ep: ")
        for name in ("EP_GEMM_ENGINE", "EP_GEMM_TUNE", "EP_GEMM_PLANS"):
            patch.delenv(name, raising=False)
        patch.setattr(registry, "_engines", {})
        patch.setattr(tuner, "_measure_on_host", _toy_seconds)
        ep.gemm.clear()
        try:
            yield
        finally:
            ep.gemm.clear()


@contextlib.contextmanager
def capturing():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(machine, "is_capturing", lambda device: True)
        yield
