"""The normal calls of `deep_ep.Buffer`: ep's drop-in and, where it is installed, DeepEP itself."""

import importlib
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist

from ep.cli.bench.bench import Bench, Crossing
from ep.compat.__main__ import FOLDER
from ep.compat.deepep.buffer import Buffer, Config

# Its speed depends on the rows a send; these are tried beside its default, and the best is kept.
_CHUNKS = (4, 8, 16, 32)
_RING_ROWS = 256


def import_deepep() -> ModuleType:
    """The real one, even if the drop-in's folder comes first on the path."""
    path = sys.path[:]
    sys.path[:] = [entry for entry in path if Path(entry).resolve() != FOLDER]
    try:
        module = importlib.import_module("deep_ep")
    finally:
        sys.path[:] = path
    if not hasattr(module, "Buffer"):
        raise ImportError("deep_ep has no Buffer")
    if issubclass(module.Buffer, Buffer):
        raise ImportError(f"{module.__file__} is ep's drop-in")
    return module


def _obstacle(bench: Bench) -> str | None:
    ranks, model = bench.group.size, bench.workload.model
    if bench.group.device.type != "cuda":
        return "it needs a GPU"
    if len(set(bench.group._nodes)) > 1:
        return "only its kernels for one node are measured here"
    if ranks not in (2, 4, 8) or bench.exchange.num_sms < 2:
        return "it needs 2, 4 or 8 ranks, and 2 multiprocessors"
    if bench.workload.dtype != torch.bfloat16 or model.hidden % 256:
        return "it needs bfloat16, and a hidden size that is a multiple of 256"
    return None


def measure_deepep(bench: Bench) -> None:
    ranks = bench.group.size
    if bench.workload.model.experts % ranks:
        for library in ("the drop-in", "DeepEP"):
            bench.skipped[library] = "it needs equally many experts on each rank"
        return
    sms = max(bench.exchange.num_sms // 2 * 2, 1)  # DeepEP's must be even
    ours = _measure(bench, "drop-in", Buffer(bench.group), [Config(sms)], in_place=True)

    try:
        deep_ep = import_deepep()
    except ImportError as cause:
        bench.skipped["DeepEP"] = f"it cannot be imported ({cause})"
        return
    if obstacle := _obstacle(bench):
        bench.skipped["DeepEP"] = obstacle
        return
    torch.cuda.empty_cache()
    deep_ep.Buffer.set_num_sms(sms)
    tried = [deep_ep.Config(sms, chunk, _RING_ROWS) for chunk in _CHUNKS]
    size = tried[0].get_nvl_buffer_size_hint(bench.workload.row_bytes, ranks)
    buffer = deep_ep.Buffer(dist.group.WORLD, size, explicitly_destroy=True)
    theirs = _measure(bench, "DeepEP", buffer, [None, *tried], in_place=False)
    bench.findings["drop_in"] = {
        "speed_over_deepep": theirs[0] / ours[0],
        "round_trip_speed_over_deepep": theirs[1] / ours[1],
    }


def _measure(
    bench: Bench, library: str, buffer: Any, configs: Sequence[Any], *, in_place: bool
) -> tuple[float, float]:
    """Gives the seconds of a dispatch plus a combine from an ordinary tensor: apart, and together.

    `in_place` also times a combine from the dispatch's own result.
    """
    experts = bench.workload.model.experts

    def dispatch(variant: int, config: Any = configs[0]) -> Any:
        x, ids, weights = bench.inputs[variant]
        per_rank, _, per_expert, in_rank, _ = buffer.get_dispatch_layout(ids, experts)
        return buffer.dispatch(
            x,
            num_tokens_per_rank=per_rank,
            num_tokens_per_expert=per_expert,
            is_token_in_rank=in_rank,
            topk_idx=ids,
            topk_weights=weights,
            config=config,
        )

    def new_combine(overwrite: bool) -> Callable[..., Any]:
        def run_experts(variant: int) -> tuple[torch.Tensor, Any]:
            rows, local_ids, weights, _, handle, _ = dispatch(variant)
            y = bench.scale_rank_rows(rows, local_ids, weights)
            return rows.copy_(y) if overwrite else y, handle

        outputs = bench.each_variant(run_experts)

        def combine(variant: int, config: Any = configs[0], handle: Any = None) -> Any:
            y, own = outputs[variant]
            return buffer.combine(y, own if handle is None else handle, config=config)[0]

        return combine

    best: dict[str, Any] = {}

    def round_trip(variant: int, _: Any = None) -> Any:
        return combine(variant, best["combine"], dispatch(variant, best["dispatch"])[4])

    def record(name: str, call: Callable[..., Any], proof: Callable[..., Any]) -> float:
        def with_config(config: Any) -> float:
            return bench.time(lambda variant: call(variant, config))

        bench.step(f"{library}: {name}")
        ways = 2 if call is round_trip else 1
        times = [with_config(config) for config in (configs if ways == 1 else [None])]
        seconds = min(times)
        best[name] = configs[times.index(seconds)]
        bench.record(
            (library, "rank", name),
            seconds=seconds,
            floor=ways * bench.floor("rank"),
            error=bench.error(proof),
            crossing_rows=Crossing(*(ways * rows for rows in bench.direct_rows("rank"))),
        )
        return seconds

    combine = new_combine(overwrite=False)
    total = record("dispatch", dispatch, combine) + record("combine", combine, combine)
    together = record("round trip", round_trip, round_trip)
    if in_place:
        combine = new_combine(overwrite=True)
        record("combine from dispatch's result", combine, combine)
    buffer.destroy()
    return total, together
