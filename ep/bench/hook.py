"""How much of the drop-in's low-latency dispatch its receive hook hides, in the scale model.

Static calls are not paced. So a dispatch without a hook counts as no shorter than its rows' time
on the link, and the rate of one with a hook is reported.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ep.bench.bench import DECODE_TOKENS, Bench, Report, each_variant, stand_in_factor
from ep.bench.exchange import _FP8_TOLERANCE
from ep.bench.scale_model import LINK_RATE, SMS
from ep.compat.deepep.buffer import Buffer
from ep.exchange import fp8
from ep.gemm import fusions, plans
from ep.gemm.engine import Traits
from ep.gemm.problems import GroupedGemm, Groups
from ep.gemm.wgmma import is_hopper
from ep.testing.gloo import gather

_TILE = 256, 128, 64  # rows, columns, and terms a step
_LONGER = 1.25  # the GEMM must outlast the dispatch, which is slower beside it than alone
_TRIAL_TERMS = {"cuda": 1024, "cpu": 64}


def _obstacle(bench: Bench) -> str | None:
    communicator, is_gpu = bench.exchange._communicator, bench.device.type == "cuda"
    if bench.workload.model.experts % bench.group.size:
        return "it needs equally many experts on each rank"
    if bench.group.size == 1 or len(set(bench.group._nodes)) > 1:
        return "it needs several ranks, all on one node"
    if is_gpu and (communicator.own_sms != SMS or not is_hopper(bench.device)):
        return f"its scale model needs ranks that share a Hopper GPU, with {SMS} SMs each"
    return "it needs a 16-bit type" if is_gpu and bench.workload.dtype.itemsize != 2 else None


def measure_hook(bench: Bench) -> None:
    if bench.skip("the receive hook", _obstacle(bench)):
        return
    tokens = min(bench.workload.tokens, DECODE_TOKENS)
    workload = dataclasses.replace(bench.workload, tokens=tokens)
    bench, buffer = dataclasses.replace(bench, workload=workload, static=True), Buffer(bench.group)
    rows = [_measure(bench, buffer, use_fp8) for use_fp8 in (True, False)]
    buffer.destroy()
    bench.report["hook"] = {"tokens": tokens, "link_bytes_per_second": LINK_RATE, "rows": rows}


def _measure(bench: Bench, buffer: Buffer, use_fp8: bool) -> Report:
    workload, format = bench.workload, fp8.FP8()
    name = "FP8" if use_fp8 else workload.summary()["dtype"]
    bench.step(f"the receive hook, with {name} rows")
    time = functools.partial(bench.time, static=True)

    def dispatch(variant: int, before_hook: Callable[[], object] | None = None) -> Any:
        x, ids, _ = bench.inputs[variant]
        sizes, has_hook = (workload.tokens, workload.model.experts), before_hook is not None
        *received, _, hook = buffer.low_latency_dispatch(
            x, ids, *sizes, use_fp8=use_fp8, return_recv_hook=has_hook
        )
        if before_hook and hook:
            before_hook()
            hook()
        return received

    def round_trip(variant: int) -> Tensor:
        rows, counts, handle = bench.as_timed(together)(variant)
        y = buffer.get_next_low_latency_combine_buffer(handle)
        factors = stand_in_factor(torch.tensor(bench.exchange.local_experts)).tolist()
        for expert, count in enumerate(counts.tolist()):
            parts = [part[expert, :count] for part in (rows if use_fp8 else [rows])]
            x = fp8.dequantize(parts[0], parts[1], format.block, y.dtype) if use_fp8 else parts[0]
            y[expert, :count] = x * factors[expert]
        return buffer.low_latency_combine(y, *bench.inputs[variant][1:], handle)[0]

    exchange = dispatch(0)[2]._path.exchange
    hidden, call_sms = workload.model.hidden, exchange._communicator.call_sms
    row_bytes = hidden + 4 * math.ceil(hidden / format.block) if use_fp8 else workload.row_bytes
    counting = dataclasses.replace(bench, exchange=exchange)
    crossing = each_variant(lambda variant: counting.traffic(dispatch, variant)[0])
    crossing_bytes = max(gather(sum(crossing) / len(crossing))) * row_bytes
    seconds = {
        "link": crossing_bytes / LINK_RATE,
        "without_hook": time(dispatch),
        "with_hook": time(lambda variant: dispatch(variant, lambda: None)),
    }
    unhidden = max(seconds["without_hook"], seconds["link"])
    terms = _TRIAL_TERMS[bench.device.type]
    trial = _Gemm(bench, terms, call_sms)
    longer = max(unhidden, _LONGER * seconds["with_hook"]) / time(lambda _: trial.run(SMS))
    gemm = _Gemm(bench, math.ceil(terms * longer / _TILE[2]) * _TILE[2], call_sms)
    together = functools.partial(dispatch, before_hook=lambda: gemm.run(SMS - call_sms))
    seconds |= {"gemm": time(lambda _: gemm.run(SMS)), "together": time(together)}
    cost = seconds["together"] - seconds["gemm"]
    return {
        "rows": name,
        "sms": call_sms,
        "microseconds": {part: value * 1e6 for part, value in seconds.items()},
        "bytes_per_second": crossing_bytes / seconds["with_hook"],
        "hidden": 1 - cost / unhidden,
        "hidden_of_call_with_hook": 1 - cost / seconds["with_hook"],
        "error": bench.error(round_trip),
        "tolerance": _FP8_TOLERANCE if use_fp8 else workload.tolerance,
    }


class _Gemm:
    """Its tiles make whole waves both on all of a rank's SMs and on those that a call leaves."""

    def __init__(self, bench: Bench, terms: int, call_sms: int) -> None:
        is_gpu = bench.device.type == "cuda"
        rows, columns = (_TILE[0] * SMS, _TILE[1] * (SMS - call_sms)) if is_gpu else _TILE[:2]
        like: Any = {"device": bench.device, "dtype": bench.workload.dtype}
        x, weights = torch.randn(rows, terms, **like), torch.randn(1, columns, terms, **like)
        groups = Groups(torch.tensor([0, rows], dtype=torch.int32, device=bench.device), [rows])
        self._problem = GroupedGemm(x, weights, groups, torch.empty(rows, columns, **like))
        how: Any = ("wgmma", Traits(tile=_TILE, cluster=1)) if is_gpu else ()  # keeps to its SMs
        self._plan = plans.choose(self._problem, *how)

    def run(self, sms: int) -> None:
        self._problem.sms = sms
        fusions.run(self._plan.engine, self._plan.traits, self._problem)
