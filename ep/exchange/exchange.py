"""Sends tokens to their experts' ranks and sums the results back.

T tokens on this rank, H hidden, K top-k, E experts, R ranks.
"""

import contextlib
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, NoReturn, Self, overload

import torch
from torch import Tensor

from ep._base import backends
from ep._base.errors import Error, InputError, require_timeout
from ep.comm.channel import Channel
from ep.comm.group import Group
from ep.comm.launchers import SET_UP_TIMEOUT
from ep.comm.nodes import nodes_of_sizes
from ep.exchange import settings as rules
from ep.exchange.batch import Batch, Route
from ep.exchange.budget import Budget
from ep.exchange.calls import Calls
from ep.exchange.config import endpoint_config, kernel_of
from ep.exchange.fp8 import FP8
from ep.exchange.link import Link
from ep.exchange.memory.arena import Arena
from ep.exchange.pending import Pending, Result, SideStream
from ep.exchange.settings import Placement, Settings

_CONSTRUCTION = "making the exchange"


class Traffic(NamedTuple):
    """Rows that this rank's kernels have moved to or from other ranks."""

    dispatched: int
    combined: int


class Exchange:
    """One exchange serves every layer of a model. Making it, and each call, is collective.

    Args:
        max_tokens: the most tokens on a rank in a static call. Scratch memory for that many is
            taken now. Other calls may be larger.
        placement: each expert's rank. The default is contiguous ranges.
        num_sms: the most multiprocessors (on the CPU, threads) that the kernels occupy.
        exact: makes a token's sum the same bits for any rank count, placement and batch.
        timeout: seconds to wait for a live peer.
        max_arena_bytes: the most peer-visible memory for results. The default is half the device.
        scratch_allowance: bytes of scratch that are allowed even if they exceed two batches of one
            node. A call that needs more moves its tokens in several steps, which is slower.
    """

    def __init__(
        self,
        group: Group,
        *,
        num_experts: int,
        hidden: int,
        top_k: int,
        dtype: torch.dtype = torch.bfloat16,
        max_tokens: int | None = None,
        placement: Placement | None = None,
        num_sms: int | None = None,
        exact: bool = False,
        timeout: float = 600.0,
        max_arena_bytes: int | None = None,
        scratch_allowance: int = rules.SCRATCH_ALLOWANCE,
    ) -> None:
        if not isinstance(group, Group):
            raise InputError(f"group is a {type(group).__name__}; it must be an ep.Group")
        try:
            patience = require_timeout(timeout)
        except InputError:
            patience = SET_UP_TIMEOUT  # raised again below, where the peers hear of it
        with contextlib.ExitStack() as on_failure:
            channel = group._channel.split(patience)
            on_failure.callback(channel.close)
            with channel.all_or_none(_CONSTRUCTION):
                settings = Settings.checked(
                    group.size,
                    num_experts,
                    hidden,
                    top_k,
                    dtype,
                    placement,
                    exact,
                    max_tokens,
                    nodes=group._nodes,
                    scratch_allowance=scratch_allowance,
                )
                self.timeout = require_timeout(timeout)
                self.num_sms = rules.choose_blocks(num_sms, group.device, group._ranks_on_device)
                limit = rules.choose_arena_limit(
                    max_arena_bytes, group.device, group._ranks_on_device
                )
            terms = channel.all_gather(settings.terms(), _CONSTRUCTION)
            rules.require_agreement([message.value for message in terms])
            with channel.all_or_none(_CONSTRUCTION):
                self._link = self._open(group, channel, settings, limit)
                on_failure.callback(self._link.close)
            self._link.share_segments(_CONSTRUCTION)
            if group._network is not None:
                self._link.connect_nodes(group._network, _CONSTRUCTION)
            on_failure.pop_all()
        self._link.watch_peers()
        self._on_drop = weakref.finalize(self, self._link.close_unless_captured)
        self._calls = Calls(self._link)
        self._side_stream = SideStream(group.device)

        self.group = group
        self.num_experts = settings.num_experts
        self.hidden = settings.hidden
        self.top_k = settings.top_k
        self.dtype = settings.dtype
        self.exact = settings.exact
        self.max_tokens = settings.max_tokens
        self.placement = settings.placement
        self.local_experts = [e for e, rank in enumerate(self.placement) if rank == group.rank]
        self._arena_limit = limit
        self._others: dict[tuple[int, ...], Exchange] = {}

    def _placed(self, placement: tuple[int, ...]) -> "Exchange":
        """One like this with another placement, which is checked and closed with it. Collective."""
        if placement not in self._others:
            self._others[placement] = Exchange(
                self.group,
                num_experts=self.num_experts,
                hidden=self.hidden,
                top_k=self.top_k,
                dtype=self.dtype,
                max_tokens=self.max_tokens,
                placement=placement,
                num_sms=self.num_sms,
                exact=self.exact,
                timeout=self.timeout,
                max_arena_bytes=self._arena_limit,
                scratch_allowance=self._link.settings.scratch_allowance,
            )
        return self._others[placement]

    def _open(self, group: Group, channel: Channel, settings: Settings, limit: int) -> Link:
        platform = backends.platform_of(group.device)
        backend = backends.load_backend(platform)
        self._kernel = kernel_of(settings, platform)
        config = endpoint_config(
            settings,
            platform,
            group.rank,
            group.device.index or 0,
            self.num_sms,
            self.timeout,
            group._ranks_on_device,
        )
        endpoint = backend.create_endpoint(config)
        arena = Arena(backend, group.device, endpoint.flags(), limit)
        if settings.max_tokens is not None:
            arena.scratch.reserve(Budget(settings).reservation())
        return Link(channel, endpoint, arena, settings, group.device, self.timeout)

    @staticmethod
    def memory_needed(
        group: Group | int | Sequence[int],
        *,
        num_experts: int,
        hidden: int,
        top_k: int,
        max_tokens: int,
        dtype: torch.dtype = torch.bfloat16,
        exact: bool = False,
        scratch_allowance: int = rules.SCRATCH_ALLOWANCE,
    ) -> int:
        """The bytes that one rank holds beyond results.

        `group` may be a number of ranks on one node, or a list with each node's number of ranks.
        The answer is then for the rank that needs most.
        """
        if isinstance(group, Group):
            nodes, platform, ranks = group._nodes, backends.platform_of(group.device), [group.rank]
        else:
            nodes, platform = nodes_of_sizes(group), "host"
            ranks = [nodes.index(node) for node in set(nodes)]  # a node's first has the most links
        settings = Settings.checked(
            len(nodes),
            num_experts,
            hidden,
            top_k,
            dtype,
            None,
            exact,
            max_tokens,
            nodes,
            scratch_allowance,
        )
        backend = backends.load_backend(platform)
        configs = (endpoint_config(settings, platform, rank) for rank in ranks)
        return Budget(settings).most_bytes() + max(map(backend.endpoint_bytes, configs))

    @overload
    def dispatch(
        self,
        x: Tensor,
        topk_idx: Tensor,
        topk_weights: Tensor | None = None,
        *,
        layout: str = "expert",
        align: int = 1,
        static: bool = False,
        max_tokens: int | None = None,
        capacity: int | None = None,
        quantize: str | FP8 | None = None,
        scales: Tensor | None = None,
        async_op: Literal[False] = False,
    ) -> Batch: ...
    @overload
    def dispatch(
        self,
        x: Tensor,
        topk_idx: Tensor,
        topk_weights: Tensor | None = None,
        *,
        layout: str = "expert",
        align: int = 1,
        static: bool = False,
        max_tokens: int | None = None,
        capacity: int | None = None,
        quantize: str | FP8 | None = None,
        scales: Tensor | None = None,
        async_op: Literal[True],
    ) -> Pending[Batch]: ...
    def dispatch(
        self,
        x: Tensor,
        topk_idx: Tensor,
        topk_weights: Tensor | None = None,
        *,
        layout: str = "expert",
        align: int = 1,
        static: bool = False,
        max_tokens: int | None = None,
        capacity: int | None = None,
        quantize: str | FP8 | None = None,
        scales: Tensor | None = None,
        async_op: bool = False,
    ) -> Batch | Pending[Batch]:
        """Sends each row of `x` [T, H] to the experts in `topk_idx` [T, K]; -1 skips a slot.

        Args:
            layout: "expert" gives a row for each (token, slot) routed here, grouped by expert, each
                group starting at a multiple of `align`. "padded" is the same as [L, capacity, H].
                "rank" gives a row for each token.
            static: shapes do not depend on the routing and the host never waits, so a graph can
                capture the call. `max_tokens` bounds every rank's T, and `x` has `capacity` rows.
            quantize: casts the rows to FP8 while sending them.
            scales: [T, blocks], for an `x` that is FP8 already.
        """
        inputs = (
            x,
            topk_idx,
            topk_weights,
            layout,
            align,
            static,
            max_tokens,
            capacity,
            quantize,
            scales,
        )
        return self._run(self._calls.dispatch, inputs, async_op)

    @overload
    def combine(
        self,
        y: Tensor,
        route: Route,
        *,
        weights: Tensor | None,
        bias: Tensor | None = None,
        out: Tensor | None = None,
        async_op: Literal[False] = False,
    ) -> Tensor: ...
    @overload
    def combine(
        self,
        y: Tensor,
        route: Route,
        *,
        weights: Tensor | None,
        bias: Tensor | None = None,
        out: Tensor | None = None,
        async_op: Literal[True],
    ) -> Pending[Tensor]: ...
    def combine(
        self,
        y: Tensor,
        route: Route,
        *,
        weights: Tensor | None,
        bias: Tensor | None = None,
        out: Tensor | None = None,
        async_op: bool = False,
    ) -> Tensor | Pending[Tensor]:
        """Gives each token `bias[t]` plus the sum of `weights[row] * y[row]` over its rows.

        `y` has a row for each row of the batch. `weights=None` is a plain sum.
        """
        return self._run(self._calls.combine, (y, route, weights, bias, out), async_op)

    @overload
    def redispatch(
        self,
        x: Tensor,
        route: Route,
        *,
        quantize: str | FP8 | None = None,
        scales: Tensor | None = None,
        async_op: Literal[False] = False,
    ) -> Batch: ...
    @overload
    def redispatch(
        self,
        x: Tensor,
        route: Route,
        *,
        quantize: str | FP8 | None = None,
        scales: Tensor | None = None,
        async_op: Literal[True],
    ) -> Pending[Batch]: ...
    def redispatch(
        self,
        x: Tensor,
        route: Route,
        *,
        quantize: str | FP8 | None = None,
        scales: Tensor | None = None,
        async_op: bool = False,
    ) -> Batch | Pending[Batch]:
        """Sends new rows [T, H] along an old route. The batch has no weights."""
        return self._run(self._calls.redispatch, (x, route, quantize, scales), async_op)

    @overload
    def combine_weights(
        self, w: Tensor, route: Route, *, async_op: Literal[False] = False
    ) -> Tensor: ...
    @overload
    def combine_weights(
        self, w: Tensor, route: Route, *, async_op: Literal[True]
    ) -> Pending[Tensor]: ...
    def combine_weights(
        self, w: Tensor, route: Route, *, async_op: bool = False
    ) -> Tensor | Pending[Tensor]:
        """Returns values shaped like `batch.weights` to their slots: f32 [T, K], 0 if skipped."""
        return self._run(self._calls.combine_weights, (w, route), async_op)

    def _run(
        self, call: Callable[..., Result], inputs: tuple[Any, ...], async_op: bool
    ) -> Result | Pending[Result]:
        return self._side_stream.start(call, inputs) if async_op else call(*inputs)

    def _abandon(self, route: Route, problem: Exception) -> NoReturn:
        """Stands in for a combine that this rank cannot make, or the peers would wait for it."""
        with self._link as link:
            link.refuse_combine(problem, route.static, route.plan)

    def empty(self, route: Route) -> Tensor:
        """An uninitialised `y` that peers can read in place, which makes `combine` faster."""
        self._calls.checks.way(route)
        if torch.compiler.is_compiling():
            return route.tie.new_empty((*route.rows, self.hidden), dtype=self.dtype)
        with self._link as link:
            try:
                return link.empty((*route.rows, self.hidden))
            except (Error, torch.OutOfMemoryError) as error:
                link.refuse_next_call(error, route.static, route.plan)

    def check(self, wait: bool = True) -> None:
        """Raises a pending error; with `wait`, once the calls issued so far have finished."""
        with self._link as link:
            if wait:
                link.synchronize()
            link.check()
            link.raise_deferred()
        for other in self._others.values():
            other.check(wait)

    def traffic(self, over: Literal["all", "node", "network"] = "all") -> Traffic:
        """What the kernels have counted since construction. Waits for them.

        Args:
            over: "node" counts only rows between the ranks of a node, and "network" only those
                that this rank has sent to other nodes.
        """
        if over not in ("all", "node", "network"):
            raise InputError(f"over is {over!r}; it must be 'all', 'node' or 'network'")
        with self._link:
            self.check()
            counted = self._link.endpoint.traffic()
        within, between = over != "network", over != "node"
        return Traffic(
            within * counted.dispatched + between * counted.dispatched_between_nodes,
            within * counted.combined + between * counted.combined_between_nodes,
        )

    def close(self) -> None:
        """Releases the exchange, without waiting for peers to do so. Results stay valid."""
        for other in self._others.values():
            other.close()
        self._on_drop.detach()
        self._link.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __repr__(self) -> str:
        return (
            f"Exchange(rank={self.group.rank}, ranks={self.group.size}, num_experts="
            f"{self.num_experts}, hidden={self.hidden}, top_k={self.top_k}, dtype={self.dtype})"
        )
