"""DeepEP 2.5's `EPBuffer`: `ElasticBuffer` with other signatures, and with redundant experts."""

import functools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ep._base.errors import InputError, require_int
from ep.compat.deepep.allocator import BufferAllocator
from ep.compat.deepep.elastic import ElasticBuffer
from ep.compat.deepep.events import Event, EventOverlap
from ep.compat.deepep.handles import EPHandle
from ep.compat.deepep.payload import Rows
from ep.compat.deepep.redundant import RedundantExperts, Tensors
from ep.compat.deepep.runtime import lacking
from ep.compat.deepep.streams import is_capturing
from ep.compat.deepep.sums import Bias
from ep.exchange.tensors import require_tensor


class EPEvent(EventOverlap):
    """Waiting for it gives what its hook returns."""

    def current_stream_wait(self, release_handle: bool = False) -> Any:
        hook, self.hook_after_wait = self.hook_after_wait, None
        super().current_stream_wait(release_handle)
        return None if hook is None else hook()

    def wait(self) -> Any:
        return self.current_stream_wait()


@lacking("lb_get_redundancy_mapping", "print_memory_usage", "resize")
class EPBuffer(ElasticBuffer):
    def __init__(
        self,
        group: Any,
        num_bytes: int | None = None,
        num_max_tokens_per_rank: int = 0,
        hidden: int = 0,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        lb_allocation_plan_or_num_bytes: BufferAllocator | int = 0,
        deterministic: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
        prefer_overlap_with_compute: bool = True,
        sl_idx: int | None = None,
        num_allocated_qps: int = 0,
        num_cpu_timeout_secs: int = 300,
        num_gpu_timeout_secs: int = 100,
        explicitly_destroy: bool = False,
    ) -> None:
        plan = lb_allocation_plan_or_num_bytes
        size = plan.num_bytes if isinstance(plan, BufferAllocator) else plan
        self.num_lb_bytes = require_int("lb_allocation_plan_or_num_bytes", size, 0, 1 << 62)
        super().__init__(
            group,
            num_bytes,
            num_max_tokens_per_rank=num_max_tokens_per_rank,
            hidden=hidden,
            deterministic=deterministic,
            allow_hybrid_mode=allow_hybrid_mode,
            allow_multiple_reduction=allow_multiple_reduction,
            prefer_overlap_with_compute=prefer_overlap_with_compute,
            num_allocated_qps=num_allocated_qps,
            num_cpu_timeout_secs=num_cpu_timeout_secs,
            num_gpu_timeout_secs=num_gpu_timeout_secs,
            explicitly_destroy=explicitly_destroy,
        )
        storage = torch.empty(size, dtype=torch.uint8, device=self._runtime.device)
        self.runtime = types.SimpleNamespace(lb_storage=storage)  # where clients find it
        if isinstance(plan, BufferAllocator):
            plan.materialize(storage)
        self._redundant = RedundantExperts(self._runtime, self.num_nvlink_ranks)

    def destroy(self) -> None:
        super().destroy()
        self.runtime.lb_storage = None

    def barrier(
        self, wait_comm_stream: bool = True, with_cpu_sync: bool = False, sequential: bool = True
    ) -> None:
        super().barrier(with_cpu_sync=with_cpu_sync)

    def dispatch(  # type: ignore[override]
        self,
        x: Rows,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        cumulative_local_expert_recv_stats: Tensor | None = None,
        num_experts: int | None = None,
        num_max_tokens_per_rank: int | None = None,
        expert_alignment: int | None = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: Event = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
        handle: EPHandle | None = None,
        do_handle_copy: bool = False,
        do_cpu_sync: bool | None = None,
        do_expand: bool = False,
        do_zero_padding: bool = False,
        use_tma_aligned_col_major_sf: bool = False,
        defer_epilogue: bool = False,
    ) -> tuple[Rows, Tensor | None, Tensor | None, EPHandle, EPEvent] | EPEvent:
        """With `defer_epilogue` it gives only the event, whose wait gives the rest."""
        _require_async(defer_epilogue, async_with_compute_stream)
        rows, ids, weights, handle, event = super().dispatch(
            x,
            topk_idx,
            topk_weights,
            cumulative_local_expert_recv_stats,
            num_experts,
            num_max_tokens_per_rank,
            expert_alignment,
            num_sms,
            previous_event=previous_event,
            async_with_compute_stream=async_with_compute_stream,
            handle=handle,
            do_handle_copy=do_handle_copy,
            do_cpu_sync=do_cpu_sync,
            do_expand=do_expand,
            use_tma_aligned_col_major_sf=use_tma_aligned_col_major_sf,
        )
        if defer_epilogue:
            return _followed_by(event, lambda: (rows, ids, weights, handle))
        return rows, ids, weights, handle, EPEvent(event.event)

    def combine(  # type: ignore[override]
        self,
        x: Tensor,
        handle: EPHandle,
        topk_weights: Tensor | None = None,
        bias: Bias = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: Event = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
        defer_epilogue: bool = False,
    ) -> tuple[Tensor, Tensor | None, EPEvent] | EPEvent:
        """With `defer_epilogue`, `bias` is read only at the wait: clients compute it meanwhile."""
        _require_async(defer_epilogue, async_with_compute_stream)
        sums, weights, event = super().combine(
            x,
            handle,
            topk_weights,
            None if defer_epilogue else bias,
            previous_event=previous_event,
            async_with_compute_stream=async_with_compute_stream,
        )
        if defer_epilogue:
            return _followed_by(event, lambda: (_add(sums, bias), weights))
        return sums, weights, EPEvent(event.event)

    def lb_get_theoretical_num_sms(self) -> int:
        return self._num_sms

    def lb_prefetch_weights(
        self,
        redundant_expert_weights: Tensors,
        expert_weights: Tensors,
        redundancy_mapping: Tensor,
        num_sms: int = 0,
        previous_event: Event = None,
    ) -> EPEvent:
        """Fills slot c of a node's rank r from the node's expert `redundancy_mapping[r, c]`."""
        inputs = redundant_expert_weights, expert_weights, redundancy_mapping
        return self._start(self._redundant.prefetch, inputs, num_sms, previous_event)

    def lb_reduce_grads(
        self,
        redundant_expert_grads: Tensor,
        expert_grads: Tensor,
        redundancy_mapping: Tensor,
        num_sms: int = 0,
        previous_event: Event = None,
    ) -> EPEvent:
        """Adds each slot's f32 gradient to that of its expert."""
        inputs = redundant_expert_grads, expert_grads, redundancy_mapping
        return self._start(self._redundant.reduce, inputs, num_sms, previous_event)

    def _start(
        self, move: Callable[..., None], inputs: tuple[object, ...], num_sms: int, after: Event
    ) -> EPEvent:
        if is_capturing(self._runtime.device):
            raise InputError("an lb_ call reads its mapping on the host; no graph can capture it")
        work = functools.partial(move, *inputs, num_sms or self._num_sms)
        return EPEvent(self._runtime.streams.run(work, inputs, True, after)[1].event)


def _require_async(defer_epilogue: bool, async_with_compute_stream: bool) -> None:
    if defer_epilogue and not async_with_compute_stream:
        raise InputError("async_with_compute_stream is False; with defer_epilogue it must be True")


def _followed_by(event: EventOverlap, epilogue: Callable[[], object]) -> EPEvent:
    deferred = EPEvent(event.event)
    deferred.register_hook_after_wait(epilogue)
    return deferred


@torch.no_grad()
def _add(sums: Tensor, bias: Bias) -> Tensor:
    for each in bias if isinstance(bias, tuple) else [bias]:
        if each is not None:
            sums += require_tensor("bias", each, tuple(sums.shape), None, sums.device)
    return sums
