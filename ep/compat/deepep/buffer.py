"""DeepEP V1's `Buffer`. Its normal calls are those of the rank layout."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ep._base.backends import load_dispatch_layout
from ep._base.errors import InputError, require_int
from ep.compat.deepep.events import Event, EventHandle, EventOverlap
from ep.compat.deepep.handles import NormalHandle, aligned
from ep.compat.deepep.low_latency import LowLatencyCalls
from ep.compat.deepep.payload import Payload, Rows
from ep.compat.deepep.runtime import (
    Path,
    Runtime,
    Shape,
    lacking,
    report_errors,
    require_matrix,
)
from ep.compat.deepep.sums import Bias, sum_rows
from ep.exchange import fp8
from ep.exchange.settings import MAX_ROWS
from ep.exchange.tensors import require_tensor

_INTEGERS = (torch.int32, torch.int64)
_Dispatched = tuple[
    Rows, Tensor | None, Tensor | None, list[int] | None, NormalHandle | None, EventOverlap
]


@dataclass
class Config:
    """Only `num_sms` has an effect: there are no ring buffers to size."""

    num_sms: int = 20
    num_max_nvl_chunked_send_tokens: int = 6
    num_max_nvl_chunked_recv_tokens: int = 256
    num_max_rdma_chunked_send_tokens: int = 6
    num_max_rdma_chunked_recv_tokens: int = 256

    def get_nvl_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        return 0

    def get_rdma_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        return 0


@lacking("internode_combine", "internode_dispatch", "low_latency_dispatch_fp4")
class Buffer(LowLatencyCalls):
    """Collective. `group` is a torch.distributed group of any backend, or `comm` one of mpi4py."""

    num_sms = 20

    def __init__(
        self,
        group: Any,
        num_nvl_bytes: int = 0,
        num_rdma_bytes: int = 0,
        low_latency_mode: bool = False,
        num_qps_per_rank: int = 24,
        allow_nvlink_for_low_latency_mode: bool = True,
        allow_mnnvl: bool = False,
        explicitly_destroy: bool = False,
        enable_shrink: bool = False,
        comm: Any = None,
        *,
        use_fabric: bool = False,
    ) -> None:
        self.group = comm if group is None else group
        super().__init__(Runtime(self.group, masks=bool(enable_shrink)))
        self.rank, self.group_size = self._runtime.group.rank, self._runtime.group.size
        self.num_nvl_bytes, self.num_rdma_bytes = num_nvl_bytes, num_rdma_bytes
        self.low_latency_mode = low_latency_mode
        self.explicitly_destroy = explicitly_destroy
        self.enable_shrink = enable_shrink
        self._layout = load_dispatch_layout(self._runtime.device, self._runtime.group._nodes)
        self._token_bounds: dict[int, int] = {}  # by num_worst_tokens

    def destroy(self) -> None:
        self._runtime.close()

    @staticmethod
    def is_sm90_compiled() -> bool:
        """Clients ask this to learn whether FP8 works."""
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        return fp8.native_dtype(device) is not None

    @staticmethod
    def set_num_sms(new_num_sms: int) -> None:
        Buffer.num_sms = require_int("new_num_sms", new_num_sms, 1, 1 << 20)

    @staticmethod
    def get_dispatch_config(num_ranks: int) -> Config:
        return Config(Buffer.num_sms)

    get_combine_config = get_dispatch_config

    @staticmethod
    def capture() -> EventOverlap:
        return EventOverlap(EventHandle())

    def get_local_buffer_tensor(
        self,
        dtype: torch.dtype,
        size: torch.Size | None = None,
        offset: int = 0,
        use_rdma_buffer: bool = False,
    ) -> Tensor:
        """An empty one for the whole low-latency buffer, which vLLM clears after a failure."""
        if size is not None or offset or not use_rdma_buffer:
            raise InputError("Buffer.get_local_buffer_tensor is not supported by ep's deep_ep")
        return torch.empty(0, dtype=dtype, device=self._runtime.device)

    def get_comm_stream(self) -> torch.cuda.Stream | None:
        return self._runtime.streams.comm

    def get_dispatch_layout(
        self,
        topk_idx: Tensor,
        num_experts: int,
        previous_event: Event = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, Tensor | None, Tensor, Tensor, EventOverlap]:
        """Gives this rank's tokens for each rank, node and expert, and which go to which rank."""
        runtime = self._runtime
        runtime.local_experts(num_experts)
        require_tensor("topk_idx", topk_idx, (None, None), _INTEGERS, runtime.device)
        counts, event = runtime.streams.run(
            lambda: self._layout.count(topk_idx.contiguous(), num_experts),
            (topk_idx,),
            async_finish,
            previous_event,
            collective=False,
        )
        return *counts, event

    def dispatch(
        self,
        x: Rows,
        handle: NormalHandle | None = None,
        num_tokens_per_rank: Tensor | None = None,
        num_tokens_per_rdma_rank: Tensor | None = None,
        is_token_in_rank: Tensor | None = None,
        num_tokens_per_expert: Tensor | None = None,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        expert_alignment: int = 1,
        num_worst_tokens: int = 0,
        config: Config | None = None,
        previous_event: Event = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> _Dispatched:
        """Gives a row for each token, its ids and weights, the experts' counts, a handle, an event.

        With `handle`, new rows take the old route, and only they and the event are given.
        """
        if topk_idx is None and topk_weights is not None:
            raise InputError("topk_weights is given without topk_idx; give both or neither")
        if handle is not None:
            if topk_idx is not None:
                raise InputError("topk_idx is given with handle; it must be None")
            handle = NormalHandle._checked(handle, self._runtime)
            return self._redispatch(x, handle, previous_event, async_finish)
        runtime, inputs = self._runtime, (x, topk_idx, topk_weights)
        per_expert = require_tensor(
            "num_tokens_per_expert", num_tokens_per_expert, (None,), _INTEGERS, runtime.device
        )
        alignment = require_int("expert_alignment", expert_alignment, 1, MAX_ROWS)
        worst = require_int("num_worst_tokens", num_worst_tokens, 0, MAX_ROWS)
        num_sms = Buffer.num_sms if config is None else config.num_sms

        def work() -> tuple[Rows, Tensor | None, Tensor | None, Path, list[int] | None]:
            payload, ids, experts, counts = Payload.of(x), topk_idx, per_expert.shape[0], None
            if ids is None:
                ids, experts = self._ranks_as_experts(is_token_in_rank), self.group_size
                counts = [] if worst else self._received_counts(per_expert)
            tokens, hidden = payload.x.shape
            shape = Shape(experts, require_matrix("topk_idx", ids).shape[1], hidden, payload.dtype)
            most = self._token_bound(worst, tokens) if worst else None
            exchange = runtime.exchange(shape, num_sms, most)
            batch = exchange.dispatch(
                payload.x,
                ids,
                topk_weights,
                layout="rank",
                static=worst > 0,
                max_tokens=most,
                capacity=worst or None,
                **payload.options,
            )
            path = Path(exchange, batch.route)
            report_errors(path)
            local_ids = None if topk_idx is None else batch.topk_idx
            return payload.received(batch), local_ids, batch.weights, path, counts

        layout = (is_token_in_rank, per_expert) if topk_idx is None else ()
        (rows, ids, weights, path, counts), event = runtime.streams.run(
            work, (*inputs, *layout), async_finish, previous_event
        )
        made = NormalHandle(runtime, path, event)
        counts = made._host_counts() if counts is None else counts
        return rows, ids, weights, aligned(counts, alignment), made, event

    def _redispatch(
        self, x: Rows, handle: NormalHandle, after: Event, overlap: bool
    ) -> _Dispatched:
        rows, event = self._runtime.streams.run(
            lambda: Payload.of(x).resend(self._runtime, handle._path), (x,), overlap, after
        )
        return rows, None, None, None, None, event

    def _ranks_as_experts(self, in_rank: Tensor | None) -> Tensor:
        ranks, device = self.group_size, self._runtime.device
        in_rank = require_tensor("is_token_in_rank", in_rank, (None, ranks), (torch.bool,), device)
        return torch.where(in_rank, torch.arange(ranks, device=device), -1)

    def _received_counts(self, per_expert: Tensor) -> list[int]:
        local = self._runtime.local_experts(len(per_expert))
        return self._runtime.all_to_all(per_expert.int().reshape(-1, local)).sum(0).tolist()

    def _token_bound(self, worst: int, tokens: int) -> int:
        """M, which V1 never gives. The ranks agree on it in the first call with this `worst`."""
        if worst not in self._token_bounds:
            self._runtime.require_set_up("a call with a new num_worst_tokens")
            own = max(tokens, -(-worst // self.group_size))
            answers = self._runtime.group._channel.all_gather([worst, own], "dispatch")
            worsts, bounds = zip(*(answer.value for answer in answers), strict=True)
            if len(set(worsts)) > 1:  # later, only some of them would come here
                raise InputError(f"the ranks disagree on num_worst_tokens: {list(worsts)}")
            self._token_bounds[worst] = max(bounds)
        return self._token_bounds[worst]

    def combine(
        self,
        x: Tensor,
        handle: NormalHandle,
        topk_weights: Tensor | None = None,
        bias: Bias = None,
        config: Config | None = None,
        previous_event: Event = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, Tensor | None, EventOverlap]:
        """Gives the plain sums of each token's rows of `x` and `topk_weights`, and an event."""
        runtime, path = self._runtime, NormalHandle._checked(handle, self._runtime)._path

        def work() -> tuple[Tensor, Tensor | None]:
            # Whole rows of weights are summed, the slots of other ranks' experts included.
            weights = None if topk_weights is None else sum_rows(runtime, path, topk_weights)
            return sum_rows(runtime, path, x, bias), weights

        sums, event = runtime.streams.run(
            work, (x, topk_weights, bias), async_finish, previous_event
        )
        return *sums, event
