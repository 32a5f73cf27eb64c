"""Times every candidate on a GEMM's own operands."""

import dataclasses
import statistics
import time
from collections.abc import Iterator

import torch

from ep.gemm.engine import Traits, Unsupported
from ep.gemm.planning import machine, registry
from ep.gemm.planning.registry import Plan
from ep.gemm.problems import Gemm

_FIRST_ROUNDS = 2
_FINAL_ROUNDS = 7
_FINALISTS = 1.3  # the slowest that goes on to the final rounds, as a multiple of the fastest
_NOISE = 0.98  # what a candidate must reach of the fixed rule's time to take its place


def has_rows(problem: Gemm) -> bool:
    """A static call may have a capacity and nothing in it, and then times say nothing."""
    return problem.groups.host_counts is not None or bool(problem.groups.offsets[-1])


def tune(problem: Gemm, fixed: Plan, forced: str | None, requested: Traits) -> tuple[Plan, int]:
    """The fastest plan, and how many were timed."""
    offered = {(p.name, p.traits): p for p in (fixed, *_candidates(problem, forced, requested))}
    first, *others = (dataclasses.replace(plan, tuned=True) for plan in offered.values())
    first.engine.run(problem, first.traits)
    plans = [first, *(plan for plan in others if _warm_up(plan, problem))]
    static = [index for index, plan in enumerate(plans) if _is_static(plan, problem)]
    ranking = _rank(plans, static, problem) if len(plans) > 1 else [0]
    best_static = next((plans[index] for index in ranking if index in static), None)
    timed = len(plans) if len(plans) > 1 else 0
    return dataclasses.replace(plans[ranking[0]], static=best_static), timed


def _candidates(problem: Gemm, forced: str | None, requested: Traits) -> Iterator[Plan]:
    for name in registry.allowed_names(problem, forced):
        if isinstance(default := registry.offer_of(name, problem, requested), Plan):
            yield default
            for traits in default.engine.candidates(problem):
                traits = dataclasses.replace(traits, **requested.given())
                if isinstance(offer := registry.offer_of(name, problem, traits), Plan):
                    yield offer


def _warm_up(plan: Plan, problem: Gemm) -> bool:
    """The first run compiles kernels, or times Lt's algorithms, and so is not measured."""
    try:
        plan.engine.run(problem, plan.traits)
    except Unsupported:
        return False
    return True


def _is_static(plan: Plan, problem: Gemm) -> bool:
    """Whether a plan for counts on the host could do without them."""
    static = dataclasses.replace(problem, groups=problem.groups._replace(host_counts=None))
    return problem.groups.host_counts is not None and registry.accepts(plan, static)


def _rank(plans: list[Plan], static: list[int], problem: Gemm) -> list[int]:
    """The places of the fastest plans, and of the fastest static ones, best first."""
    times = [min(each) for each in _measure(plans, problem, _FIRST_ROUNDS)]
    best_static = min((times[index] for index in static), default=0.0)
    finalists = [
        index
        for index, own in enumerate(times)
        if own <= _FINALISTS * (best_static if index in static else min(times))
    ]
    finals = _measure([plans[index] for index in finalists], problem, _FINAL_ROUNDS)
    scores = {
        index: statistics.median(each) * (_NOISE if index == 0 else 1)
        for index, each in zip(finalists, finals, strict=True)
    }
    return sorted(scores, key=scores.__getitem__)


def _measure(plans: list[Plan], problem: Gemm, rounds: int) -> list[list[float]]:
    """Each plan's seconds in each round. They take turns, so that a drifting clock favours none."""
    measure = _measure_on_gpu if problem.out.is_cuda else _measure_on_host
    times = [measure(plan, problem) for plan in plans * rounds]
    return [times[index :: len(plans)] for index in range(len(plans))]


def _measure_on_gpu(plan: Plan, problem: Gemm) -> float:
    stream = torch.cuda.current_stream(problem.out.device)
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    # The fill also hides one launch. A loop of launches that starves the GPU still shows, since the
    # wait below leaves no queue of earlier work to hide behind.
    machine.flush_buffer(problem.out.device).zero_()
    start.record(stream)
    plan.engine.run(problem, plan.traits)
    end.record(stream)
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3


def _measure_on_host(plan: Plan, problem: Gemm) -> float:
    start = time.perf_counter()
    plan.engine.run(problem, plan.traits)
    return time.perf_counter() - start
