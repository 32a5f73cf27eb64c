"""Times every candidate on a GEMM's own operands."""

import dataclasses
import statistics
import time
from collections.abc import Iterator

import torch

from ep.gemm.engine import Traits, Unsupported
from ep.gemm.planning import machine, registry, rule
from ep.gemm.planning.cache import Entry, Plan
from ep.gemm.problems import Gemm

_FIRST_ROUNDS = 2
_FINAL_ROUNDS = 7
_FINALISTS = 1.3  # the slowest that goes on to the final rounds, as a multiple of the fastest
_NOISE = 0.98  # what a candidate must reach of the fixed rule's time to take its place


def has_rows(problem: Gemm) -> bool:
    """A static call may have a capacity and nothing in it, and then times say nothing."""
    return problem.groups.host_counts is not None or bool(problem.groups.offsets[-1])


def tune(problem: Gemm, fixed: Plan, forced: str | None, requested: Traits) -> tuple[Entry, int]:
    """The fastest plans, and how many were timed."""
    offered = {(p.name, p.traits): p for p in (fixed, *_candidates(problem, forced, requested))}
    first, *others = (dataclasses.replace(plan, tuned=True) for plan in offered.values())
    first.engine.run(problem, first.traits)
    plans = [first, *(plan for plan in others if _warm_up(plan, problem))]
    if len(plans) == 1:
        return Entry(first, first if _is_static(first, problem) else None), 0

    static = [index for index, plan in enumerate(plans) if _is_static(plan, problem)]
    times = [min(each) for each in measure(plans, problem, _FIRST_ROUNDS)]
    finalists = sorted({*_near_best(times, list(range(len(plans)))), *_near_best(times, static)})
    finals = measure([plans[index] for index in finalists], problem, _FINAL_ROUNDS)
    scores = {
        index: statistics.median(each) * (_NOISE if index == 0 else 1)
        for index, each in zip(finalists, finals, strict=True)
    }
    ranking = sorted(scores, key=scores.__getitem__)
    best_static = next((plans[index] for index in ranking if index in static), None)
    return Entry(plans[ranking[0]], best_static), len(plans)


def _candidates(problem: Gemm, forced: str | None, requested: Traits) -> Iterator[Plan]:
    names = list(rule.preferred_names(problem, forced))
    if forced is None:
        names += registry.registered_names()
    kept = {name: getattr(requested, name) for name in requested.given()}
    for name in names:
        if isinstance(default := rule.offer_of(name, problem, requested), Plan):
            yield default
            for traits in default.engine.candidates(problem):
                offer = rule.offer_of(name, problem, dataclasses.replace(traits, **kept))
                if isinstance(offer, Plan):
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
    if problem.groups.host_counts is None:
        return False
    static = dataclasses.replace(problem, groups=problem.groups._replace(host_counts=None))
    return rule.accepts(plan.name, static, plan.traits)


def _near_best(times: list[float], among: list[int]) -> list[int]:
    best = min((times[index] for index in among), default=0.0)
    return [index for index in among if times[index] <= _FINALISTS * best]


def measure(plans: list[Plan], problem: Gemm, rounds: int) -> list[list[float]]:
    """Each plan's seconds in each round. They take turns, so that a drifting clock favours none."""
    device = problem.out.device
    if device.type == "cuda":
        with torch.cuda.device(device):
            times = _measure_on_gpu(plans * rounds, problem)
    else:
        times = [_measure_on_host(plan, problem) for plan in plans * rounds]
    return [times[index :: len(plans)] for index in range(len(plans))]


def _measure_on_gpu(plans: list[Plan], problem: Gemm) -> list[float]:
    flush = machine.flush_buffer(problem.out.device)
    times = []
    for plan in plans:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        # The fill also hides one launch. A loop of launches that starves the GPU still shows,
        # since the wait below leaves no queue of earlier work to hide behind.
        flush.zero_()
        start.record()
        plan.engine.run(problem, plan.traits)
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1e3)
    return times


def _measure_on_host(plan: Plan, problem: Gemm) -> float:
    start = time.perf_counter()
    plan.engine.run(problem, plan.traits)
    return time.perf_counter() - start
