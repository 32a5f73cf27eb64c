"""What a dispatch leaves for later calls. Few clients read the tensors, so each is made on demand.

A handle holds no rows and no weights: autograd functions keep it, and they lead back to those.
"""

from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from ep._base.errors import InputError
from ep.compat.deepep import routes
from ep.compat.deepep.events import EventOverlap
from ep.compat.deepep.runtime import Path, Runtime
from ep.compat.deepep.streams import Completion, is_capturing

_Count = TypeVar("_Count", int, Tensor)
_Kind = TypeVar("_Kind", bound="Handle")


def round_up(count: _Count, step: int) -> _Count:
    return count if step == 1 else (count + (step - 1)) // step * step


def aligned(counts: list[int], step: int) -> list[int]:
    return counts if step == 1 else [round_up(count, step) for count in counts]


class Handle:
    def __init__(self, runtime: Runtime, path: Path, event: EventOverlap) -> None:
        self._comm = runtime.comm
        self._path = path
        self._route = path.route
        self._device = path.exchange.group.device
        self._end = event.event if isinstance(event.event, Completion) else None
        self._captured = is_capturing(self._device)

    @classmethod
    def _checked(cls: type[_Kind], value: object, runtime: Runtime) -> _Kind:
        if not isinstance(value, cls):
            raise InputError(
                f"handle is a {type(value).__name__}; it must be the {cls.__name__} that the"
                " matching dispatch returned"
            )
        if value._comm != runtime.comm:
            raise InputError("handle is from a buffer of another group; it must be of this one's")
        return value

    def _host_counts(self) -> list[int]:
        counts = self._route.host_counts
        return [] if counts is None else counts.tolist()


class _OnDemand(Generic[_Kind]):
    """Like `functools.cached_property`, for values that kernels make from a route."""

    def __init__(self, make: Callable[[_Kind], Tensor]) -> None:
        self._make = make

    def __get__(self, handle: _Kind, owner: type) -> Tensor:
        if handle is None:
            return self
        if handle._captured != is_capturing(handle._device):
            return self._make(handle)  # it holds for one replay only, or not before the first
        if handle._end is not None:
            handle._end.before_reading(routes.tables(handle._route))
        value = vars(handle)[self._make.__name__] = self._make(handle)
        return value


class _TupleHandle(Handle, Sequence[Any]):
    _FIELDS: tuple[str | None, ...]

    def __len__(self) -> int:
        return len(self._FIELDS)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return tuple(self[number] for number in range(len(self))[index])
        name = self._FIELDS[index]
        return None if name is None else getattr(self, name)


class NormalHandle(_TupleHandle):
    """Of `Buffer.dispatch`. The places that describe DeepEP's channels are None."""

    _FIELDS = ("_rank_prefixes", None, None, "_source_tokens", "_token_in_rank", None)

    @_OnDemand
    def _rank_prefixes(self) -> Tensor:
        """[i, j] is the number of rows that rank j has from ranks 0 to i; 0 for another's j."""
        group, counts = self._path.exchange.group, self._route.rank_counts
        matrix = counts.new_zeros((group.size, group.size))
        matrix[:, group.rank] = counts.cumsum(0)
        return matrix

    @_OnDemand
    def _source_tokens(self) -> Tensor:
        return self._route.source()[1].int()

    @_OnDemand
    def _token_in_rank(self) -> Tensor:
        ranks = torch.arange(self._route.ranks, device=self._device)
        return (routes.departures(self._route)[0][:, :, None] == ranks).any(1)


class LowLatencyHandle(_TupleHandle):
    _FIELDS = ("_source_tokens", "_ranges", "_max_tokens", "_hidden", "_experts")

    def __init__(
        self, runtime: Runtime, path: Path, event: EventOverlap, max_tokens: int, ids: Tensor
    ) -> None:
        super().__init__(runtime, path, event)
        self._max_tokens = max_tokens
        self._hidden, self._experts = path.exchange.hidden, path.exchange.num_experts
        self._ids = ids  # a copy, since the caller may write to its own
        self._answers: Tensor | None = None  # what a zero-copy combine sums

    @_OnDemand
    def _source_tokens(self) -> Tensor:
        return self._route.source()[1].int()

    @_OnDemand
    def _ranges(self) -> Tensor:
        """int64 [L, R]: a rank's first row for an expert in the high half, its count in the low."""
        sources = self._route.source()[0] + 1
        counts = sources.new_zeros((len(sources), self._route.ranks + 1))
        counts = counts.scatter_add_(1, sources, torch.ones_like(sources))[:, 1:]
        return (counts.cumsum(1) - counts) << 32 | counts


class EPHandle(Handle):
    """Of `ElasticBuffer.dispatch`."""

    token_metadata_at_forward = None
    channel_linked_list = None

    def __init__(
        self,
        runtime: Runtime,
        path: Path,
        event: EventOverlap,
        *,
        expert_alignment: int,
        num_max_tokens_per_rank: int,
        num_sms: int,
        scaleup_ranks: int,
    ) -> None:
        super().__init__(runtime, path, event)
        self.do_expand = path.route.layout == "expert"
        self.num_experts = path.exchange.num_experts
        self.expert_alignment = expert_alignment
        self.num_max_tokens_per_rank = num_max_tokens_per_rank
        self.num_sms = num_sms
        self.num_recv_tokens = path.route.arrivals.shape[0]  # without a CPU sync, the most
        self.num_recv_tokens_per_expert_list = aligned(self._host_counts(), expert_alignment)
        self._scaleup_ranks = scaleup_ranks

    @property
    def num_expanded_tokens(self) -> int:
        route = self._route
        if self.do_expand:
            return route.rows[0]
        if not route.static:
            return sum(self.num_recv_tokens_per_expert_list)
        sizes = self._path.exchange.top_k, route.local_experts, self.expert_alignment
        return most_expanded_rows(self.num_recv_tokens, *sizes)

    @_OnDemand
    def topk_idx(self) -> Tensor:
        return routes.sent_ids(self._route)

    @_OnDemand
    def num_unaligned_recv_tokens_per_expert(self) -> Tensor:
        return self._route.counts.clone()

    @_OnDemand
    def psum_num_recv_tokens_per_scaleup_rank(self) -> Tensor:
        counts = self._route.rank_counts
        if len(counts) > self._scaleup_ranks:
            counts = counts.view(-1, self._scaleup_ranks).sum(0, dtype=torch.int32)
        return counts.cumsum(0, dtype=torch.int32)

    @_OnDemand
    def psum_num_recv_tokens_per_expert(self) -> Tensor:
        """With `do_expand`, where each expert's rows end. Otherwise the aligned counts' sums."""
        counts, offsets = self._route.counts, self._route.offsets
        if offsets is None:
            return round_up(counts, self.expert_alignment).cumsum(0, dtype=torch.int32)
        return offsets[1:] if self.expert_alignment == 1 else offsets[:-1] + counts

    @_OnDemand
    def recv_src_metadata(self) -> Tensor:
        """For each token received: rank · M + token; rank · K + its last slot here; its K rows."""
        places, token, rank = routes.arrivals(self._route)
        top_k = places.shape[1]
        slots = torch.arange(top_k, dtype=torch.int32, device=self._device)
        last = torch.where(places >= 0, slots, 0).amax(1)
        source = torch.stack([rank * self.num_max_tokens_per_rank + token, rank * top_k + last], 1)
        rows = places if self.do_expand else torch.full_like(places, -1)
        return torch.cat([source.clamp(min=-1), rows], 1)

    @_OnDemand
    def dst_buffer_slot_idx(self) -> Tensor:
        """[T, K]: in a token's last slot on each rank, its place among the tokens there."""
        return routes.departures(self._route)[2]


def most_expanded_rows(tokens: int, top_k: int, local_experts: int, alignment: int) -> int:
    """If no token names an expert twice."""
    rows = tokens * min(top_k, local_experts) + local_experts * (alignment - 1)
    return round_up(rows, alignment)
