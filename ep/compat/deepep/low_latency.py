"""The low-latency calls of V1's `Buffer`: static calls in padded layout."""

import contextlib
import warnings
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from ep._base import streams
from ep._base.errors import InputError, require_int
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
from ep.exchange.exchange import Exchange
from ep.exchange.fp8 import FP8
from ep.exchange.tensors import require_tensor

Hook = Callable[[], None] | None
# By round_scale and use_ue8m0.
_FORMATS = {
    (False, False): FP8(scale_layout="column"),
    (True, False): FP8(pow2=True, scale_layout="column"),
    (True, True): FP8(scale_layout="ue8m0"),
}


def _hook(event: EventOverlap, wanted: bool) -> Hook:
    return event.current_stream_wait if wanted else None


def _leaving_sms(exchange: Exchange, wanted: bool) -> contextlib.AbstractContextManager[None]:
    """A call with a hook leaves the SMs to the caller's work, as it moves rows and as it waits."""
    is_beside = wanted and exchange.group.device.type == "cuda"
    return exchange._communicator.beside_gemms() if is_beside else contextlib.nullcontext()


@contextlib.contextmanager
def _adding_waits(exchange: Exchange, stats: Tensor | None) -> Iterator[None]:
    """Adds the nanoseconds for which the calls within it wait for each rank."""
    waited = exchange._communicator.waited
    if stats is not None:
        stats.sub_(waited)
    try:
        yield
    finally:
        if stats is not None:
            stats.add_(waited)


class LowLatencyCalls:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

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
        refuse_unsupported(use_nvfp4=use_nvfp4, x_global_scale=x_global_scale)
        waits = self._wait_stats("dispatch_wait_recv_cost_stats", dispatch_wait_recv_cost_stats)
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

        # Callers may reuse their inputs before the hook, while the call runs beside their work.
        sent = topk_idx.clone()
        if return_recv_hook and x.is_cuda:
            x = x.detach().clone()

        def work() -> tuple[Rows, Tensor, Path]:
            with _adding_waits(exchange, waits), _leaving_sms(exchange, return_recv_hook):
                batch = exchange.dispatch(
                    x, sent, layout="padded", static=True, max_tokens=most, quantize=format
                )
            path = Path(exchange, batch.route)
            report_errors(path)
            if stats is not None:
                stats.add_(batch.counts)
            rows = batch.x if batch.scales is None else (batch.x, batch.scales)
            return rows, batch.counts, path

        (rows, counts, path), event = self._runtime.streams.run(
            work, (x, sent, stats, waits), async_finish or return_recv_hook, large_results=True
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

        The arguments from `overlap` on are SGLang's. With it, `x` is complete only at the hook.
        """
        refuse_unsupported(use_logfmt=use_logfmt)
        waits = self._wait_stats("combine_wait_recv_cost_stats", combine_wait_recv_cost_stats)
        handle = LowLatencyHandle._checked(handle, self._runtime)
        y = handle._answers if zero_copy and handle._answers is not None else x
        # Only its own buffer is sure to stay as it is until the hook. Others are too large to copy.
        is_aside = async_finish or (return_recv_hook and y is handle._answers and not overlap)
        exchange, hides = handle._path.exchange, is_aside and not async_finish
        if hides and isinstance(topk_idx, Tensor) and topk_idx.is_cuda:
            topk_idx, topk_weights = topk_idx.clone(), torch.clone(topk_weights)

        def run(out: Tensor | None) -> tuple[Tensor, EventOverlap]:
            def work() -> Tensor:
                with _adding_waits(exchange, waits), _leaving_sms(exchange, hides):
                    given = topk_weights, topk_idx, handle._ids
                    return sum_rows(self._runtime, handle._path, y, by_source=given, out=out)

            inputs = y, topk_idx, topk_weights, out, waits, handle._route.plan, handle._ids
            return self._runtime.streams.run(work, inputs, is_aside, large_results=True)

        if not overlap:
            summed, event = run(out)
            return summed, event, _hook(event, return_recv_hook)
        if async_finish or not return_recv_hook:
            raise InputError("overlap needs return_recv_hook=True, and async_finish=False")
        warnings.warn(
            "ep: with overlap=True, low_latency_combine runs in its hook, after the GEMM rather"
            " than beside it",
            RuntimeWarning,
            stacklevel=2,
        )
        result = y.new_empty((handle._route.tokens, y.shape[-1])) if out is None else out

        def hook() -> None:
            run(result)
            if result.is_cuda:  # SGLang calls it on another stream
                result.record_stream(streams.current())

        return result, EventOverlap(), hook

    def _wait_stats(self, name: str, stats: Tensor | None) -> Tensor | None:
        if stats is None:
            return None
        group = self._runtime.group
        return require_tensor(name, stats, (group.size,), (torch.int64,), group.device)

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
        """There is nothing to clean. As DeepEP's does, it masks the ranks that do not come."""
        runtime = self._runtime
        if runtime.masking is not None:
            nothing = torch.zeros(runtime.group.size, 1, dtype=torch.int32, device=runtime.device)
            runtime.streams.run(lambda: runtime.all_to_all(nothing), (), False)

    def low_latency_update_mask_buffer(self, rank_to_mask: int, mask: bool = False) -> None:
        """A rank that one rank masks is masked on all, and for good."""
        group, exchange = self._runtime.group, self._runtime.masking
        rank = require_int("rank_to_mask", rank_to_mask, 0, group.size - 1)
        masks = exchange and exchange._communicator.channel.masks
        if not mask:
            if masks and rank in masks.cuts:
                raise InputError(f"rank {rank} is masked, and ep's deep_ep cannot unmask a rank")
        elif not (exchange and masks):
            raise InputError("masking a rank needs a Buffer that was made with enable_shrink=True")
        elif rank == group.rank:
            raise InputError(f"rank_to_mask is {rank}, which is this rank; it must be another")
        else:
            masks.exclude(rank)
            exchange.check(wait=False)
            exchange.active[rank] = False

    def low_latency_query_mask_buffer(self, mask_status: Tensor) -> None:
        """Writes 1 for each masked rank, on the current stream."""
        group, exchange = self._runtime.group, self._runtime.masking
        require_tensor("mask_status", mask_status, (group.size,), (torch.int32,), group.device)
        if exchange is None:
            mask_status.zero_()
        else:
            mask_status.copy_(~exchange.active)

    def low_latency_clean_mask_buffer(self) -> None:
        """Masked ranks stay so, as clients make them again before their next call."""
