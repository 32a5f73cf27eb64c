"""The low-latency calls of V1's `Buffer`: static calls in padded layout."""

import contextlib
from collections.abc import Callable

import torch
from torch import Tensor

from ep._base.errors import InputError
from ep.compat.deepep.events import EventOverlap
from ep.compat.deepep.handles import LowLatencyHandle
from ep.compat.deepep.payload import Rows
from ep.compat.deepep.runtime import (
    Path,
    Runtime,
    Shape,
    refuse_unsupported,
    report_errors,
    require_matrix,
)
from ep.compat.deepep.sums import sum_rows
from ep.exchange.fp8 import FP8
from ep.exchange.tensors import require_tensor

_LEAST_HIDDEN = 8  # one vector of bf16
Hook = Callable[[], None] | None
# By round_scale and use_ue8m0.
_FORMATS = {
    (False, False): FP8(scale_layout="column"),
    (True, False): FP8(pow2=True, scale_layout="column"),
    (True, True): FP8(scale_layout="ue8m0"),
}


def _hook(event: EventOverlap, wanted: bool) -> Hook:
    """Callers may reuse their inputs before the hook, so asking for one moves no work aside."""
    return event.current_stream_wait if wanted else None


def _weights_as_sent(sent: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """Each of the dispatch's slots gets the weight that the combine gives its expert.

    Only the device knows whether `ids` have changed. Slots with one expert share its weights
    evenly, and an expert that the token never went to divides by zero, which makes the token NaN.
    """
    same = ids[:, :, None] == sent[:, None, :]
    shares = (weights / same.sum(2, dtype=torch.float32)).masked_fill_(ids < 0, 0)
    return (same * shares[:, :, None]).sum(1)


class LowLatencyCalls:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._blanks: dict[int, Tensor] = {}

    @staticmethod
    def get_low_latency_rdma_size_hint(
        num_max_dispatch_tokens_per_rank: int, hidden: int, num_ranks: int, num_experts: int
    ) -> int:
        """One batch from every rank. Only the client uses it: memory is taken as calls need it."""
        return num_ranks * num_max_dispatch_tokens_per_rank * hidden * torch.bfloat16.itemsize

    def low_latency_dispatch(
        self,
        x: Tensor,
        topk_idx: Tensor,
        num_max_dispatch_tokens_per_rank: int,
        num_experts: int,
        cumulative_local_expert_recv_stats: Tensor | None = None,
        dispatch_wait_recv_cost_stats: Tensor | None = None,
        use_fp8: bool = True,
        round_scale: bool = False,
        use_ue8m0: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        *,
        use_nvfp4: bool = False,
        x_global_scale: Tensor | None = None,
    ) -> tuple[Rows, Tensor, LowLatencyHandle, EventOverlap, Hook]:
        """Gives rows [L, R · M, H], how many of each expert's are valid, a handle and two waits."""
        refuse_unsupported(
            dispatch_wait_recv_cost_stats=dispatch_wait_recv_cost_stats,
            use_nvfp4=use_nvfp4,
            x_global_scale=x_global_scale,
        )
        if use_fp8 and use_ue8m0 and not round_scale:
            raise InputError("round_scale is False; with use_ue8m0 it must be True")
        format = _FORMATS[bool(round_scale), bool(use_ue8m0)] if use_fp8 else None
        most, stats = num_max_dispatch_tokens_per_rank, cumulative_local_expert_recv_stats
        top_k, hidden = (
            require_matrix("topk_idx", topk_idx).shape[1],
            require_matrix("x", x).shape[1],
        )
        # Exact, because DeepEP's low-latency combine rounds once, at the source.
        shape = Shape(num_experts, top_k, hidden, x.dtype, exact=True)
        exchange = self._runtime.exchange(shape, None, most)

        def work() -> tuple[Rows, Tensor, Path, Tensor]:
            batch = exchange.dispatch(
                x, topk_idx, layout="padded", static=True, max_tokens=most, quantize=format
            )
            path = Path(exchange, batch.route)
            report_errors(path)
            if stats is not None:
                stats.add_(batch.counts)
            rows = batch.x if batch.scales is None else (batch.x, batch.scales)
            return rows, batch.counts, path, topk_idx.clone()

        (rows, counts, path, sent), event = self._runtime.streams.run(
            work, (x, topk_idx, stats), async_finish, large_results=True
        )
        handle = LowLatencyHandle(self._runtime, path, event, most, sent)
        return rows, counts, handle, event, _hook(event, return_recv_hook)

    def low_latency_combine(
        self,
        x: Tensor,
        topk_idx: Tensor,
        topk_weights: Tensor,
        handle: LowLatencyHandle,
        use_logfmt: bool = False,
        zero_copy: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        out: Tensor | None = None,
        combine_wait_recv_cost_stats: Tensor | None = None,
        *,
        overlap: bool = False,
        packed_recv_count: Tensor | None = None,
        comp_signal: Tensor | None = None,
        block_m: int = 0,
        threshold: int = 0,
        num_sms: int = 0,
        src_signals: Tensor | None = None,
        src_signal_expect_value: int = 0,
    ) -> tuple[Tensor, EventOverlap, Hook]:
        """Gives each token the sum of its rows of `x`, times `topk_weights`.

        The arguments after `overlap` are SGLang's, and mean nothing without it.
        """
        refuse_unsupported(
            use_logfmt=use_logfmt,
            combine_wait_recv_cost_stats=combine_wait_recv_cost_stats,
            overlap=overlap,
        )
        handle = LowLatencyHandle._checked(handle, self._runtime)
        y = handle._answers if zero_copy and handle._answers is not None else x

        def work() -> Tensor:
            weights = self._weights_by_row(handle, topk_idx, topk_weights)
            return sum_rows(self._runtime, handle._path, y, weights=weights, out=out)

        inputs = y, topk_idx, topk_weights, out, handle._route.plan, handle._ids
        summed, event = self._runtime.streams.run(work, inputs, async_finish, large_results=True)
        return summed, event, _hook(event, return_recv_hook)

    def _weights_by_row(self, handle: LowLatencyHandle, ids: Tensor, weights: Tensor) -> Tensor:
        """They come only now, and at the source. The same routing puts each beside its row."""
        first, route, device = handle._path.exchange, handle._route, self._runtime.device
        slots = route.tokens, first.top_k
        with contextlib.suppress(InputError):  # the dispatch refuses them too, and tells all ranks
            require_tensor("topk_idx", ids, slots, (torch.int32, torch.int64), device)
            require_tensor("topk_weights", weights, slots, None, device)
            ids, weights = handle._ids, _weights_as_sent(handle._ids, ids, weights)
        shape = Shape(first.num_experts, first.top_k, _LEAST_HIDDEN, torch.bfloat16)
        most = handle._max_tokens
        exchange = self._runtime.exchange(shape, self._runtime.sms_of(first), most)
        size = max(most, route.tokens)
        if size not in self._blanks:
            self._blanks[size] = torch.empty(size, shape.hidden, dtype=shape.dtype, device=device)
        blank = self._blanks[size][: route.tokens]
        batch = exchange.dispatch(
            blank, ids, weights, layout="padded", static=True, max_tokens=most
        )
        report_errors(Path(exchange, batch.route))
        assert batch.weights is not None
        return batch.weights

    def get_next_low_latency_combine_buffer(self, handle: LowLatencyHandle) -> Tensor:
        """What `low_latency_combine` takes in place of `x` with `zero_copy`."""
        handle = LowLatencyHandle._checked(handle, self._runtime)
        if handle._answers is None:
            exchange, route = handle._path
            handle._answers = route.tie.new_empty(
                (*route.rows, exchange.hidden), dtype=exchange.dtype
            )
        return handle._answers

    def clean_low_latency_buffer(
        self, num_max_dispatch_tokens_per_rank: int, hidden: int, num_experts: int
    ) -> None:
        """No call leaves anything to clean."""

    def low_latency_update_mask_buffer(self, rank_to_mask: int, mask: bool = False) -> None:
        refuse_unsupported(mask=mask)

    def low_latency_query_mask_buffer(self, mask_status: Tensor) -> None:
        """No rank is ever masked: one that fails makes the calls raise."""
        mask_status.zero_()

    def low_latency_clean_mask_buffer(self) -> None:
        """No rank is ever masked."""
