"""Runs a GEMM with an index, a weighting or a transfer on an engine that lacks some of them."""

import dataclasses
import functools

import torch
from torch import Tensor

from ep._core import WGMMA_MOST_TRANSFER_SLOTS
from ep.gemm import chunks, unfused
from ep.gemm.engine import Engine, Traits
from ep.gemm.problems import Gemm, GroupedGemm, Groups, WeightGradient
from ep.gemm.quantized import Fp8Rows


def run(engine: Engine, traits: Traits, problem: Gemm) -> None:
    fusions, transfer = getattr(engine, "fusions", ()), problem.transfer
    if "transfer" in fusions and (transfer is None or transfer.top_k <= WGMMA_MOST_TRANSFER_SLOTS):
        engine.run(problem, traits)
    elif transfer is not None:
        chunks.run(problem, functools.partial(run, engine, traits), "index" in fusions)
    elif isinstance(problem, GroupedGemm) and problem.weighting is not None:
        sums = problem.out.new_empty((len(problem.out), problem.shape[1]))
        run(engine, traits, problem.bare(sums))
        unfused.weigh_gradient(sums, problem)
    else:
        engine.run(problem if "index" in fusions else _without_index(problem, True), traits)


def stand_in(problem: Gemm, is_run: bool) -> Gemm:
    """The GEMM that a plan is made for, which has none of the three."""
    plain = _without_index(problem, is_run)
    if isinstance(plain, GroupedGemm) and plain.weighting is not None:
        plain = dataclasses.replace(plain, weighting=None)
    return plain if plain.transfer is None else dataclasses.replace(plain, transfer=None)


def _without_index(problem: Gemm, copies: bool) -> Gemm:
    def gathered(source: Tensor, index: Tensor) -> Tensor:
        rows = source.new_empty((len(index), source.shape[1]))
        if copies and len(source):
            real = slice(_real_rows(problem.groups))
            # As bytes, since torch cannot index every FP8 type.
            source, out = (t.view(torch.uint8) if t.itemsize == 1 else t for t in (source, rows))
            torch.index_select(source, 0, index[real], out=out[real])
        return rows

    x, index = problem.x, problem.x_index
    if isinstance(problem, WeightGradient):
        if problem.grad_index is not None:
            grad = gathered(problem.grad, problem.grad_index)
            return dataclasses.replace(problem, grad=grad, grad_index=None)
        if index is not None:
            return dataclasses.replace(problem, x=gathered(problem.x, index), x_index=None)
    elif isinstance(x, Fp8Rows) and index is not None:
        rows = Fp8Rows(gathered(x.values, index), gathered(x.scales, index))
        return dataclasses.replace(problem, x=rows, x_index=None)
    elif isinstance(x, Tensor) and index is not None:
        return dataclasses.replace(problem, x=gathered(x, index), x_index=None)
    return problem


def _real_rows(groups: Groups) -> int | None:
    """None if the host would have to wait for that."""
    return sum(groups.counts()) if groups.host_counts is not None or groups.offsets.is_cpu else None
