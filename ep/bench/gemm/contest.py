"""Runs GEMMs on each engine, and gives a row of the report for each."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import ep
from ep.bench.bench import Report, Step
from ep.bench.gemm import sparse
from ep.bench.gemm.model import Layer
from ep.bench.gemm.single import Single
from ep.gemm import plans
from ep.gemm.code_object_engine import layout_of
from ep.gemm.engine import Traits
from ep.gemm.problems import Gemm, GroupedGemm
from ep.testing import machine, timing
from ep.testing.gemm_check import Accuracy, check
from ep.testing.gloo import barrier, gather
from ep.testing.operands import size_of

_MAX_ROWS = 2**31 - 1
_SAMPLE_SECONDS = 0.1
_Binder = Callable[[Gemm], Callable[[], object]]


@dataclasses.dataclass(frozen=True)
class Contest:
    engines: list[str | None]  # None is the plan cache's own choice
    sparse: bool
    requested: Traits
    verify: bool
    warmup: int
    repeats: int | None
    graph: bool
    step: Step

    def run(self, work: Single | Layer, group: ep.Group) -> list[Report]:
        (rows, needed), remedy = work.size(), work.REMEDY
        if rows > _MAX_ROWS:
            raise ep.InputError(f"{rows:,} rows are over the limit of {_MAX_ROWS:,}; {remedy}")
        if text := machine.shortage(group, needed, on_each_device=True):
            raise ep.InputError(f"{text}; {remedy}")
        return self._layer(work, group) if isinstance(work, Layer) else self._single(work, group)

    def _single(self, single: Single, group: ep.Group) -> list[Report]:
        """All ranks run it at once. A row is the slowest one's, with the worst error."""
        self.step("making the operands")
        gemm, rows = single.make(group.device), []
        barrier()
        for each in zip(*gather(list(self._rows(gemm))), strict=True):
            rows.append(max(each, key=lambda row: row["microseconds"]))
            if self.verify:
                rows[-1] |= {
                    name: max(row[name] for row in each) for name in ("error", "stray_writes")
                }
                rows[-1]["right"] = all(row["right"] for row in each)
        return rows

    def _layer(self, layer: Layer, group: ep.Group) -> list[Report]:
        """Devices of one kind share the calls. One rank works on each, or their times would mix."""
        calls, names, rows = layer.calls(), gather(machine.device_name(group.device)), []
        alike = [r for r in machine.first_ranks_of_devices(group) if names[r] == names[group.rank]]
        own = calls[alike.index(group.rank) :: len(alike)] if group.rank in alike else []
        for turn in range(len(calls)):
            found = [
                {"tokens": call.tokens, "pass": "training" if call.training else "inference"} | row
                for call in own[turn : turn + 1]
                for gemm in layer.gemms(call, group.device)
                for row in self._rows(gemm, f"call {turn + 1} of {len(own)}: ")
            ]
            rows += [row for part in gather(found) for row in part]
        return rows

    def _rows(self, gemm: Gemm, prefix: str = "") -> Iterator[Report]:
        """All engines are asked first, so that a refusal comes before any long work."""
        if self.sparse:
            sparse.require_supported(gemm, self.requested)
        with plans.tuning(False):
            for engine in self.engines:
                plans.choose(gemm, engine, self.requested)
        facts = _facts(gemm)
        for engine in self.engines:
            self.step(prefix + title(facts) + (f" on {engine}" if engine else ""))
            plan = plans.choose(gemm, engine, self.requested)
            bind = partial(partial, plan.run)
            row = {"engine": plan.name, "traits": plan.traits.given(), "tuned": plan.tuned}
            yield facts | row | self._measure(gemm, bind, bind, _bytes_moved(gemm))
        if self.sparse:
            self.step(sparse.LIBRARY)
            row = {"engine": sparse.LIBRARY, "traits": {}, "tuned": False}
            storing, moved = partial(sparse.bind, store=True), _bytes_moved(gemm, sparse.KEPT_BYTES)
            yield facts | row | self._measure(gemm, storing, sparse.bind, moved)

    def _measure(self, gemm: Gemm, for_checking: _Binder, bind: _Binder, moved: int) -> Report:
        row: Report = dict.fromkeys(("right", *Accuracy._fields))
        if self.verify:
            found = check(gemm, for_checking(gemm))
            row = {"right": found.right, **found._asdict()}
        seconds, repeats = self._time(gemm, bind, moved)
        return row | {
            "microseconds": seconds * 1e6,
            "repeats": repeats,
            "bytes": moved,
            "teraflops": _facts(gemm)["flops"] / seconds / 1e12,
            "gigabytes_per_second": moved / seconds / 1e9,
        }

    def _time(self, gemm: Gemm, bind: _Binder, moved: int) -> tuple[float, int]:
        """As a model meets it: the calls go round so many copies that none finds its own cached."""
        device, first = gemm.out.device, bind(gemm)
        first()  # compiles, and makes the plans that a capture could not
        repeats = self.repeats or min(
            max(int(_SAMPLE_SECONDS / max(timing.elapsed(device, first), 1e-9)), 1), timing.CALLS
        )
        copies = min(repeats, math.ceil(2 * machine.cache_bytes(device) / moved))
        calls = [first, *(bind(_copy(gemm)) for _ in range(copies - 1))]
        work = partial(timing.repeat, lambda number: calls[number % copies]())
        work(copies)
        sample: Callable[[], object] = partial(work, repeats)
        if is_graph := self.graph and device.type == "cuda":
            try:
                sample = timing.capture(device, sample)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                raise ep.Error(f"the GEMM cannot be captured; try --no-graph: {error}") from error
            sample()  # the first replay uploads the graph
        work(self.warmup)
        return timing.time_cold(device, sample, is_graph=is_graph) / repeats, repeats


def title(row: Report) -> str:
    return " + ".join([row["layout"], *row["epilogue"]])


def _facts(gemm: Gemm) -> Report:
    (experts, n, k), rows, epilogue = gemm.shape, sum(gemm.groups.counts()), []
    if isinstance(gemm, GroupedGemm):
        epilogue += ["bias"] * (gemm.bias is not None)
        if (activation := gemm.activation) is not None:
            epilogue += [activation.kind, *["interleaved"] * activation.interleaved]
        if gemm.preactivation is not None:
            epilogue.append("backward" if gemm.backward else "preactivation")
    sizes = {"experts": experts, "rows": rows, "n": n, "k": k, "flops": 2 * rows * n * k}
    static = gemm.groups.host_counts is None
    return {"layout": layout_of(gemm), "epilogue": epilogue, "static": static, **sizes}


def _bytes_moved(gemm: Gemm, weights_kept: float = 1) -> int:
    """Each operand once, without surplus rows or the weights of experts that have no rows."""
    real = slice(sum(counts := gemm.groups.counts()))
    if not isinstance(gemm, GroupedGemm):
        read = (each[real] if isinstance(each, Tensor) else each for each in (gemm.grad, gemm.x))
        return sum(map(size_of, (*read, gemm.out)))
    rows = sum(size_of(t[real]) for t in (gemm.x, gemm.out, gemm.preactivation) if t is not None)
    weights = round(size_of(gemm.weights) * weights_kept) + size_of(gemm.bias)
    return rows + weights // len(counts) * sum(map(bool, counts))


def _copy(value: Any) -> Any:
    """With the same strides, so that the same plan serves."""
    if isinstance(value, Tensor):
        return value.new_empty_strided(value.shape, value.stride()).copy_(value)
    if not dataclasses.is_dataclass(value) or isinstance(value, type):
        return value
    return type(value)(*(_copy(getattr(value, field.name)) for field in dataclasses.fields(value)))
