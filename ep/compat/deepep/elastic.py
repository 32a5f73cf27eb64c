"""DeepEP V2's `ElasticBuffer`. `do_expand` is the expert layout, and no CPU sync a static call."""

from typing import Any

import torch
from torch import Tensor

from ep._base.errors import InputError, require_int
from ep.compat.deepep import routes
from ep.compat.deepep.events import Event, EventHandle, EventOverlap, handle_of
from ep.compat.deepep.handles import EPHandle, most_expanded_rows
from ep.compat.deepep.payload import Payload, Rows
from ep.compat.deepep.runtime import (
    Path,
    Runtime,
    Shape,
    as_group,
    lacking,
    refuse_unsupported,
    report_errors,
    require_matrix,
)
from ep.compat.deepep.sums import Bias, sum_rows
from ep.exchange.settings import MAX_ALIGN, MAX_ROWS

_SMS_BESIDE_COMPUTE = 24  # at about 50 GB/s each, they fill a link twice over
_Received = tuple[Rows, Tensor | None, Tensor | None, Path]


def _wait(event: Event) -> None:
    if (handle := handle_of(event)) is not None:
        handle.current_stream_wait()


def get_physical_domain_size(group: Any) -> tuple[int, int]:
    """Nodes, and ranks on each. Collective, unless `group` is a buffer."""
    if isinstance(group, ElasticBuffer):
        return group.get_physical_domain_size()
    return _as_grid(as_group(group)._nodes)


def get_logical_domain_size(group: Any, allow_hybrid_mode: bool | None = None) -> tuple[int, int]:
    if isinstance(group, ElasticBuffer):
        return group.get_logical_domain_size()
    nodes, each = get_physical_domain_size(group)
    return (nodes, each) if allow_hybrid_mode in (None, True) else (1, nodes * each)


@lacking(
    *("engram_fetch", "engram_write", "get_engram_storage_size_hint"),
    *("get_pp_buffer_size_hint", "pp_recv", "pp_send", "pp_set_config"),
    *("agrs_get_inplace_tensor", "agrs_new_session", "agrs_set_config", "all_gather"),
    *("create_agrs_session", "destroy_agrs_session"),
    *("get_agrs_buffer_size_hint", "get_agrs_num_max_session_bytes"),
)
class ElasticBuffer:
    """Collective. `group` is a torch.distributed group of any backend."""

    def __init__(
        self,
        group: Any,
        num_bytes: int | None = None,
        num_cpu_bytes: int = 0,
        num_max_tokens_per_rank: int = 0,
        hidden: int = 0,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        deterministic: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
        prefer_overlap_with_compute: bool = True,
        sl_idx: int = 3,
        num_allocated_qps: int = 0,
        num_cpu_timeout_secs: int = 300,
        num_gpu_timeout_secs: int = 100,
        explicitly_destroy: bool = False,
    ) -> None:
        refuse_unsupported(num_cpu_bytes=num_cpu_bytes)
        self._runtime = Runtime(group, max(num_cpu_timeout_secs, num_gpu_timeout_secs))
        self.group = group
        self.rank_idx, self.num_ranks = self._runtime.group.rank, self._runtime.group.size
        self.num_max_tokens_per_rank = num_max_tokens_per_rank
        self.num_bytes = num_bytes or _batch_bytes(self.num_ranks, num_max_tokens_per_rank, hidden)
        self.deterministic = deterministic  # results are, whatever it says
        self.allow_hybrid_mode = allow_hybrid_mode
        self.allow_multiple_reduction = allow_multiple_reduction
        self.prefer_overlap_with_compute = prefer_overlap_with_compute
        self.num_allocated_qps = num_allocated_qps or 1
        self.explicitly_destroy = explicitly_destroy

        self.num_rdma_ranks, self.num_nvlink_ranks = get_physical_domain_size(self._runtime.group)
        self.num_scaleout_ranks, self.num_scaleup_ranks = get_logical_domain_size(
            self._runtime.group, allow_hybrid_mode
        )
        self.scaleout_rank_idx, self.scaleup_rank_idx = divmod(
            self.rank_idx, self.num_scaleup_ranks
        )
        half = self._runtime.half_of_device()
        self._num_sms = min(half, _SMS_BESIDE_COMPUTE) if prefer_overlap_with_compute else half

    def destroy(self) -> None:
        self._runtime.close()

    @staticmethod
    def get_buffer_size_hint(
        group: Any,
        num_max_tokens_per_rank: int,
        hidden: int,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
    ) -> int:
        """It rises with the token bound, which is how clients learn to make a new buffer."""
        return _batch_bytes(group.size(), num_max_tokens_per_rank, hidden)

    @staticmethod
    def capture() -> EventHandle:
        return EventHandle()

    def get_comm_stream(self) -> torch.cuda.Stream | None:
        return self._runtime.streams.comm

    def get_physical_domain_size(self) -> tuple[int, int]:
        return self.num_rdma_ranks, self.num_nvlink_ranks

    def get_logical_domain_size(self) -> tuple[int, int]:
        return self.num_scaleout_ranks, self.num_scaleup_ranks

    def get_theoretical_num_sms(
        self,
        num_experts: int,
        num_topk: int,
        num_scaleout_topk: int = 0,
        rdma_gbs: float = 0,
        nvlink_gbs: float = 0,
        sm_read_gbs: float = 0,
        sm_write_gbs: float = 0,
    ) -> int:
        """What `num_sms=0` stands for. It depends on `prefer_overlap_with_compute` alone."""
        return self._num_sms

    def get_theoretical_num_qps(self, num_sms: int) -> int:
        return 1

    def barrier(
        self, use_comm_stream: bool = True, with_cpu_sync: bool = False, sequential: bool = True
    ) -> None:
        """The current stream, and with `with_cpu_sync` the host, waits for all ranks to come."""
        runtime = self._runtime
        syncs = with_cpu_sync and runtime.device.type == "cuda"
        if syncs:
            torch.cuda.synchronize(runtime.device)
        words = torch.empty((self.num_ranks, 4), dtype=torch.int32, device=runtime.device)
        runtime.streams.run(lambda: runtime.all_to_all(words), (), overlap=False)
        if syncs:
            torch.cuda.synchronize(runtime.device)

    def dispatch(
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
        previous_event_before_epilogue: Event = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
        handle: EPHandle | None = None,
        do_handle_copy: bool = True,
        do_cpu_sync: bool | None = None,
        do_expand: bool = False,
        do_zero_padding: bool = False,
        use_tma_aligned_col_major_sf: bool = False,
    ) -> tuple[Rows, Tensor | None, Tensor | None, EPHandle, EventOverlap]:
        """Gives the rows, their ids (None with `do_expand`) and weights, a handle and an event.

        With `handle` in place of `topk_idx`, new rows take the old route.
        """
        runtime, stats = self._runtime, cumulative_local_expert_recv_stats
        static = do_cpu_sync is not None and not do_cpu_sync
        most, alignment, expand = num_max_tokens_per_rank, expert_alignment, bool(do_expand)
        if handle is not None:
            _require_match(
                EPHandle._checked(handle, runtime),
                topk_idx,
                num_experts=num_experts,
                num_max_tokens_per_rank=most,
                expert_alignment=alignment,
                do_expand=expand,
            )
            most, alignment = handle.num_max_tokens_per_rank, handle.expert_alignment
            num_experts, static = handle.num_experts, handle._route.static
        most = self.num_max_tokens_per_rank if most is None else most
        most = require_int("num_max_tokens_per_rank", most, 0, MAX_ROWS)
        alignment = 1 if alignment is None else alignment
        alignment = require_int("expert_alignment", alignment, 1, MAX_ALIGN)
        num_sms = num_sms or self._num_sms

        def work() -> _Received:
            _wait(previous_event_before_epilogue)
            payload = Payload.of(x, by_column=bool(use_tma_aligned_col_major_sf))
            received: _Received
            if handle is not None and topk_weights is None:
                path = handle._path
                received = (
                    payload.resend(runtime, path),
                    routes.received_ids(path.route),
                    None,
                    path,
                )
            else:
                # Only a first dispatch carries weights. The same ids give the same order.
                ids = topk_idx if handle is None else routes.sent_ids(handle._route)
                received = self._send(
                    payload,
                    ids,
                    topk_weights,
                    num_experts,
                    most,
                    alignment,
                    num_sms,
                    expand,
                    static,
                )
            if stats is not None:
                stats.add_(received[3].route.counts)
            return received

        inputs = x, topk_idx, topk_weights, stats
        tables = [] if handle is None else routes.tables(handle._route)
        (rows, local_ids, weights, path), event = runtime.streams.run(
            work, (*inputs, *tables), async_with_compute_stream, previous_event
        )
        if handle is None:
            handle = EPHandle(
                runtime,
                path,
                event,
                expert_alignment=alignment,
                num_max_tokens_per_rank=most,
                num_sms=num_sms,
                scaleup_ranks=self.num_scaleup_ranks,
            )
            if not do_handle_copy:  # otherwise the route stands in for the copy
                vars(handle)["topk_idx"] = topk_idx
        return rows, local_ids, weights, handle, event

    def _send(
        self,
        payload: Payload,
        ids: Tensor | None,
        weights: Tensor | None,
        experts: Any,
        most: int,
        alignment: int,
        num_sms: int,
        expand: bool,
        static: bool,
    ) -> _Received:
        ids, local = require_matrix("topk_idx", ids), self._runtime.local_experts(experts)
        top_k, exact = ids.shape[1], expand and not self.allow_multiple_reduction
        exchange = self._runtime.exchange(
            Shape(experts, top_k, payload.x.shape[1], payload.dtype, exact),
            num_sms,
            max(most, self.num_max_tokens_per_rank) if static else None,
        )
        capacity = None
        if static and expand:
            capacity = most_expanded_rows(self.num_ranks * most, top_k, local, alignment)
        batch = exchange.dispatch(
            payload.x,
            ids,
            weights,
            layout="expert" if expand else "rank",
            align=alignment if expand else 1,
            static=static,
            max_tokens=most,
            capacity=capacity,
            **payload.options,
        )
        path = Path(exchange, batch.route)
        report_errors(path)
        return payload.received(batch), batch.topk_idx, batch.weights, path

    def combine(
        self,
        x: Tensor,
        handle: EPHandle,
        topk_weights: Tensor | None = None,
        bias: Bias = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: Event = None,
        previous_event_before_epilogue: Event = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, Tensor | None, EventOverlap]:
        """Gives each token's plain sum of `x`, `topk_weights` back in their slots, and an event."""
        runtime, path = self._runtime, EPHandle._checked(handle, self._runtime)._path

        def work() -> tuple[Tensor, Tensor | None]:
            _wait(previous_event_before_epilogue)
            weights = None
            if topk_weights is not None:
                weights = path.exchange.combine_weights(topk_weights, path.route)
            return sum_rows(runtime, path, x, bias), weights

        sums, event = runtime.streams.run(
            work, (x, topk_weights, bias), async_with_compute_stream, previous_event
        )
        return *sums, event


def _batch_bytes(ranks: int, tokens: int, hidden: int) -> int:
    return ranks * tokens * hidden * torch.bfloat16.itemsize


def _as_grid(nodes: tuple[int, ...]) -> tuple[int, int]:
    """Nodes, and ranks on each. Ranks that form no such grid count as nodes of one."""
    each = nodes.count(0)
    regular = len(nodes) % each == 0 and all(n == rank // each for rank, n in enumerate(nodes))
    return (len(nodes) // each, each) if regular else (len(nodes), 1)


def _require_match(handle: EPHandle, ids: Tensor | None, **given: object) -> None:
    if ids is not None:
        raise InputError("topk_idx is given with handle; it must be None")
    for name, value in given.items():
        if value is not None and value != getattr(handle, name):
            raise InputError(f"{name} is {value}; it must be the handle's, {getattr(handle, name)}")
