"""Runs a GEMM with a weighting, a transfer or a cast, on any engine."""

import dataclasses
import functools

from ep.gemm import casts, chunks, unfused
from ep.gemm.engine import Engine, Traits
from ep.gemm.problems import Gemm, GroupedGemm


def run(engine: Engine, traits: Traits, problem: Gemm) -> None:
    if (
        isinstance(problem, GroupedGemm)
        and problem.cast is not None
        and not (hasattr(engine, "fuses_cast") and engine.fuses_cast(problem, traits))
    ):
        run(engine, traits, dataclasses.replace(problem, cast=None))
        casts.cast_rows(problem.out, problem.groups, problem.cast)
    elif getattr(engine, "is_fused", False):
        engine.run(problem, traits)
    elif problem.transfer is not None:
        takes_any_offsets = getattr(engine, "takes_any_offsets", False)
        chunks.run(problem, functools.partial(run, engine, traits), takes_any_offsets)
    elif isinstance(problem, GroupedGemm) and problem.weighting is not None:
        sums = problem.out.new_empty((len(problem.out), problem.shape[1]))
        engine.run(problem.bare(sums), traits)
        unfused.weigh_gradient(sums, problem)
    else:
        engine.run(problem, traits)


def without(problem: Gemm) -> Gemm:
    """The GEMM that is planned, and perhaps timed. A transfer can run only once."""
    if isinstance(problem, GroupedGemm):
        problem = dataclasses.replace(problem, weighting=None, cast=None)
    return problem if problem.transfer is None else dataclasses.replace(problem, transfer=None)
