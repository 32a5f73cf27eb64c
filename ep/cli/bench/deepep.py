"""DeepEP's normal kernels (`deep_ep.Buffer`), where that package is installed."""

from typing import Any

import torch
import torch.distributed as dist

from ep.cli.bench.bench import Bench

# Its speed depends on the rows a send; these are tried beside its default, and the best is kept.
_CHUNKS = (4, 8, 16, 32)
_RING_ROWS = 256


def _obstacle(bench: Bench) -> str | None:
    ranks, model = bench.group.size, bench.workload.model
    if bench.group.device.type != "cuda":
        return "it needs a GPU"
    if len(set(bench.group._nodes)) > 1:
        return "only its kernels for one node are measured here"
    if ranks not in (2, 4, 8) or model.experts % ranks or bench.exchange.num_sms < 2:
        return "it needs 2, 4 or 8 ranks with equally many experts, and 2 multiprocessors"
    if bench.workload.dtype != torch.bfloat16 or model.hidden % 256:
        return "it needs bfloat16, and a hidden size that is a multiple of 256"
    return None


def measure_deepep(bench: Bench) -> None:
    try:
        import deep_ep
    except ImportError as cause:
        bench.skipped["DeepEP"] = f"it cannot be imported ({cause})"
        return
    if obstacle := _obstacle(bench):
        bench.skipped["DeepEP"] = obstacle
        return

    ranks, experts = bench.group.size, bench.workload.model.experts
    sms = bench.exchange.num_sms // 2 * 2
    deep_ep.Buffer.set_num_sms(sms)
    tried = [deep_ep.Config(sms, chunk, _RING_ROWS) for chunk in _CHUNKS]
    size = tried[0].get_nvl_buffer_size_hint(bench.workload.row_bytes, ranks)
    buffer = deep_ep.Buffer(dist.group.WORLD, size, explicitly_destroy=True)

    def dispatch(variant: int, config: Any = None) -> Any:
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

    def run_experts(variant: int) -> tuple[torch.Tensor, Any]:
        rows, local_ids, weights, _, handle, _ = dispatch(variant)
        return bench.scale_rank_rows(rows, local_ids, weights), handle

    outputs = bench.each_variant(run_experts)

    def combine(variant: int, config: Any = None) -> Any:
        return buffer.combine(*outputs[variant], config=config)[0]

    def best_time(call: Any) -> float:
        def with_config(config: Any) -> float:
            return bench.time(lambda variant: call(variant, config))

        return min(map(with_config, [None, *tried]))

    error, floor = bench.error(combine), bench.floor("rank")
    crossing = bench.direct_rows("rank")
    for name, call in (("dispatch", dispatch), ("combine", combine)):
        bench.step(f"DeepEP's {name}")
        bench.record(
            ("DeepEP", "rank", name),
            seconds=best_time(call),
            floor=floor,
            error=error,
            crossing_rows=crossing,
        )
    buffer.destroy()
