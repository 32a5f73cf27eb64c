"""The normal calls of `deep_ep.Buffer`: ep's drop-in and, where it is installed, DeepEP itself."""

import functools
import importlib
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist

from ep.bench.bench import Bench, each_variant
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
        return "it needs 2, 4 or 8 ranks, and 2 SMs"
    if bench.workload.dtype != torch.bfloat16 or model.hidden % 256:
        return "it needs bfloat16, and a hidden size that is a multiple of 256"
    return None


def measure_deepep(bench: Bench) -> None:
    if bench.workload.model.experts % bench.group.size:
        bench.skip("DeepEP and the drop-in", "they need equally many experts on each rank")
        return
    sms = max(bench.exchange.num_sms // 2 * 2, 1)  # DeepEP's must be even
    ours = _measure(bench, "drop-in", Buffer(bench.group), [Config(sms)])
    try:
        deep_ep = import_deepep()
    except ImportError as cause:
        bench.skip("DeepEP", f"it cannot be imported ({cause})")
        return
    if bench.skip("DeepEP", _obstacle(bench)):
        return
    torch.cuda.empty_cache()
    deep_ep.Buffer.set_num_sms(sms)
    tried = [deep_ep.Config(sms, chunk, _RING_ROWS) for chunk in _CHUNKS]
    size = tried[0].get_nvl_buffer_size_hint(bench.workload.row_bytes, bench.group.size)
    buffer = deep_ep.Buffer(dist.group.WORLD, size, explicitly_destroy=True)
    theirs = _measure(bench, "DeepEP", buffer, [None, *tried])
    bench.report["drop_in"] = {
        "speed_over_deepep": theirs[0] / ours[0],
        "round_trip_speed_over_deepep": theirs[1] / ours[1],
    }


def _measure(bench: Bench, library: str, buffer: Any, configs: Sequence[Any]) -> list[float]:
    """The seconds of a dispatch and a combine from an ordinary tensor: apart, and as one trip."""
    experts, floor = bench.workload.model.experts, bench.floor("rank")

    def dispatch(config: Any, variant: int) -> Any:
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

    def run_experts(variant: int, in_place: bool = False) -> tuple[torch.Tensor, Any]:
        rows, local_ids, weights, _, handle, _ = dispatch(configs[0], variant)
        y = bench.scale_rank_rows(rows, local_ids, weights)
        return rows.copy_(y) if in_place else y, handle

    def combine(config: Any, variant: int) -> Any:
        return buffer.combine(*outputs[variant], config=config)[0]

    def round_trip(pair: tuple[Any, Any], variant: int) -> Any:
        return buffer.combine(outputs[variant][0], dispatch(pair[0], variant)[4], config=pair[1])[0]

    def record(name: str, call: Callable[..., Any], choices: Sequence[Any]) -> tuple[float, Any]:
        """Gives the best time, and its choice."""
        bench.step(f"{library}: {name}")
        times = [bench.time(functools.partial(call, choice)) for choice in choices]
        best, ways = choices[times.index(min(times))], 2 if call is round_trip else 1
        error = bench.error(functools.partial(combine if call is dispatch else call, best))
        crossing = [ways * rows for rows in bench.direct_rows("rank")[1:]]
        bench.record((library, "rank", name), min(times), ways * floor, error, crossing)
        return min(times), best

    outputs = each_variant(run_experts)
    there, back = record("dispatch", dispatch, configs), record("combine", combine, configs)
    both, _ = record("round trip", round_trip, [(there[1], back[1])])
    if library == "drop-in":
        outputs = each_variant(functools.partial(run_experts, in_place=True))
        record("combine from dispatch's result", combine, configs)
    buffer.destroy()
    return [there[0] + back[0], both]
