"""Runs one product on each engine, and gives a row of the report for each."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from ep.cli.gemm import check, sparse
from ep.cli.gemm.timing import Method, time_product
from ep.gemm import plans
from ep.gemm.code_object_engine import layout_of
from ep.gemm.engine import Traits
from ep.gemm.problems import Gemm, GroupedGemm, WeightGradient, Weights
from ep.gemm.quantized import Fp8Rows

Row = dict[str, Any]
_Binder = Callable[[Gemm], Callable[[], object]]


class _Contender(NamedTuple):
    name: str
    traits: Traits
    tuned: bool
    for_checking: _Binder
    for_timing: _Binder
    weights_kept: float = 1


@dataclass(frozen=True)
class Contest:
    engines: list[str | None]  # None is the plan cache's own choice
    sparse: bool
    wishes: Traits
    verify: bool
    method: Method

    def run(self, product: Gemm, step: Callable[[str], None]) -> list[Row]:
        """All engines are asked first, so that a refusal comes before any long work."""
        if self.sparse:
            sparse.require_supported(product, self.wishes)
        with plans.tuning(False):
            for engine in self.engines:
                plans.choose(product, engine, self.wishes)
        rows, facts = [], _facts(product)
        for engine in self.engines:
            step(title(facts) + (f" on {engine}" if engine else ""))
            plan = plans.choose(product, engine, self.wishes)
            bind = functools.partial(_bind_plan, plan)
            rows.append(
                self._row(_Contender(plan.name, plan.traits, plan.tuned, bind, bind), product)
            )
        if self.sparse:
            step(sparse.LIBRARY)
            binders = functools.partial(sparse.bind, store=True), sparse.bind
            library = _Contender(sparse.LIBRARY, Traits(), False, *binders, sparse.KEPT_BYTES)
            rows.append(self._row(library, product))
        return [facts | row for row in rows]

    def _row(self, contender: _Contender, product: Gemm) -> Row:
        verdict: Row = {"right": None, **dict.fromkeys(check.Verdict._fields)}
        if self.verify:
            check.poison(product)
            contender.for_checking(product)()
            found = check.check(product)
            verdict = {"right": found.right, **found._asdict()}
        moved = _bytes_moved(product, contender.weights_kept)
        seconds, repeats = time_product(contender.for_timing, product, moved, self.method)
        return {
            "engine": contender.name,
            "traits": contender.traits.given(),
            "tuned": contender.tuned,
            "microseconds": seconds * 1e6,
            "repeats": repeats,
            "bytes": moved,
            **verdict,
        }


def title(row: Row) -> str:
    return " + ".join([row["layout"], *row["epilogue"]])


def _bind_plan(plan: plans.Plan, product: Gemm) -> Callable[[], None]:
    return functools.partial(plan.run, product)


def _facts(product: Gemm) -> Row:
    rows, epilogue = sum(check.counts_of(product)), []
    if isinstance(product, WeightGradient):
        experts, n, k = product.out.shape
    else:
        experts, n, k = product.weights.shape
        if product.bias is not None:
            epilogue.append("bias")
        if (activation := product.activation) is not None:
            epilogue += [activation.kind, *["interleaved"] * activation.interleaved]
        if product.preactivation is not None:
            epilogue.append("backward" if product.backward else "preactivation")
    return {
        "layout": layout_of(product),
        "epilogue": epilogue,
        "static": product.groups.host_counts is None,
        "experts": experts,
        "rows": rows,
        "n": n,
        "k": k,
        "flops": 2 * rows * n * k,
    }


def _bytes_moved(product: Gemm, weights_kept: float) -> int:
    """Each operand once, without surplus rows or the weights of experts that have no rows."""
    counts = check.counts_of(product)
    real = slice(sum(counts))
    if not isinstance(product, GroupedGemm):
        return _size(product.grad[real]) + _size(product.x[real]) + _size(product.out)
    by_row = (product.x, product.out, product.preactivation)
    by_expert = round(_size(product.weights[0]) * weights_kept)
    by_expert += 0 if product.bias is None else _size(product.bias[0])
    used = sum(map(bool, counts))
    return sum(_size(rows[real]) for rows in by_row if rows is not None) + used * by_expert


def _size(operand: Weights | Fp8Rows) -> int:
    if isinstance(operand, Tensor):
        return operand.numel() * operand.itemsize
    return _size(operand.values) + _size(operand.scales)
