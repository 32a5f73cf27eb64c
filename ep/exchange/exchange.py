"""Sends tokens to their experts' ranks and sums the results back.

T tokens on this rank, H hidden, K top-k, E experts, R ranks.
"""

import weakref
from typing import Any, NamedTuple, Self

import torch

from ep import _core, backends
from ep.channel import Channel
from ep.errors import InputError, require_int
from ep.exchange import settings as rules
from ep.exchange.batch import Batch, Route
from ep.exchange.combine import combine, require_route
from ep.exchange.dispatch import Dispatcher
from ep.exchange.forward_only import forward_only
from ep.exchange.link import Link
from ep.exchange.settings import Placement, Settings
from ep.exchange.switch import choose_kernel, switch_table
from ep.group import Group
from ep.launchers import SET_UP_TIMEOUT
from ep.memory.arena import Arena

_CONSTRUCTION = "making the exchange"


class Traffic(NamedTuple):
    """Rows that this rank has sent to other ranks, and fetched from them."""

    dispatched: int
    combined: int


class Exchange:
    """One exchange serves every layer of a model. Making it, and each call, is collective.

    Args:
        max_tokens: the most tokens expected on a rank. Scratch memory for that many is taken now,
            and grows on demand either way.
        placement: each expert's rank. The default is contiguous ranges.
        num_sms: the most multiprocessors (on the CPU, threads) that the kernels occupy.
        timeout: seconds to wait for a live peer.
        max_arena_bytes: the most peer-visible memory for results. The default is half the device.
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
        timeout: float = 600.0,
        max_arena_bytes: int | None = None,
    ) -> None:
        if not isinstance(group, Group):
            raise InputError(f"group is a {type(group).__name__}; it must be an ep.Group")
        try:
            patience = rules.checked_timeout(timeout)
        except InputError:
            patience = SET_UP_TIMEOUT  # raised again below, where the peers hear of it
        channel = group._channel.split(patience)
        try:
            with channel.all_or_none(_CONSTRUCTION):
                settings = Settings.checked(
                    group.size, num_experts, hidden, top_k, dtype, placement
                )
                self.timeout = rules.checked_timeout(timeout)
                self.max_tokens = _checked_max_tokens(max_tokens, settings)
                self.num_sms = rules.choose_blocks(num_sms, group.device, group._ranks_on_device)
                limit = rules.choose_arena_limit(
                    max_arena_bytes, group.device, group._ranks_on_device
                )
            terms = channel.all_gather(settings.terms(), _CONSTRUCTION)
            rules.require_agreement([message.value for message in terms])
            with channel.all_or_none(_CONSTRUCTION):
                self._link = self._open(group, channel, settings, limit)
            self._link.share_segments(_CONSTRUCTION)
        except BaseException:
            channel.close()
            raise
        self._link.watch_peers()
        self._close = weakref.finalize(self, self._link.close)
        self._dispatcher = Dispatcher(self._link)

        self.group = group
        self.num_experts = settings.num_experts
        self.hidden = settings.hidden
        self.top_k = settings.top_k
        self.dtype = settings.dtype
        self.placement = settings.placement
        self.local_experts = [e for e, rank in enumerate(self.placement) if rank == group.rank]

    def _open(self, group: Group, channel: Channel, settings: Settings, limit: int) -> Link:
        platform = backends.platform_of(group.device)
        backend = backends.load_backend(platform)
        self._kernel = choose_kernel(platform, group.size, settings.dtype, settings.hidden)
        endpoint = backend.create_endpoint(
            _core.EndpointConfig(
                device=group.device.index or 0,
                rank=group.rank,
                ranks=group.size,
                hidden=settings.hidden,
                top_k=settings.top_k,
                kernel=switch_table(platform)[self._kernel],
                blocks=self.num_sms,
                timeout=self.timeout,
                placement=settings.placement,
            )
        )
        arena = Arena(backend, group.device, endpoint.flags(), limit)
        arena.reserve_scratch(settings.scratch_bytes(group.size * (self.max_tokens or 0)))
        return Link(channel, endpoint, arena, settings, group.device, self.timeout)

    @staticmethod
    def memory_needed(
        group: Group | int,
        *,
        num_experts: int,
        hidden: int,
        top_k: int,
        max_tokens: int,
        dtype: torch.dtype = torch.bfloat16,
    ) -> int:
        """The bytes that one rank holds beyond results. `group` may be a number of ranks."""
        if isinstance(group, Group):
            ranks, platform = group.size, backends.platform_of(group.device)
        else:
            ranks, platform = require_int("group", group, 1, _core.MAX_RANKS), "host"
        settings = Settings.checked(ranks, num_experts, hidden, top_k, dtype, None)
        scratch = settings.scratch_bytes(ranks * (_checked_max_tokens(max_tokens, settings) or 0))
        return scratch + backends.load_backend(platform).endpoint_bytes(ranks, settings.num_experts)

    def dispatch(
        self,
        x: torch.Tensor,
        topk_idx: torch.Tensor,
        topk_weights: torch.Tensor | None = None,
        *,
        layout: str = "expert",
        align: int = 1,
    ) -> Batch:
        """Sends each row of `x` [T, H] to the experts in `topk_idx` [T, K]; -1 skips a slot.

        In expert layout the batch has a row for each (token, slot) routed here, grouped by expert,
        each group starting at a multiple of `align`. In rank layout it has one for each token.
        """
        with self._link:
            batch = self._dispatcher.run(x, topk_idx, topk_weights, layout, align)
        forward_only(batch.x, x)
        if batch.weights is not None:
            forward_only(batch.weights, topk_weights)
        return batch

    def combine(
        self,
        y: torch.Tensor,
        route: Route,
        *,
        weights: torch.Tensor | None,
        bias: torch.Tensor | None = None,
        out: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Gives each token `bias[t]` plus the sum of `weights[row] * y[row]` over its rows.

        `y` has a row for each row of the batch. `weights=None` is a plain sum.
        """
        with self._link:
            result = combine(self._link, y, route, weights, bias, out)
        return forward_only(result, y, weights, bias)

    def empty(self, route: Route) -> torch.Tensor:
        """An uninitialised `y` that peers can read in place, which makes `combine` faster."""
        with self._link:
            rows = require_route(self._link, route).rows
            return self._link.arena.empty(rows, self.hidden, self.dtype)

    def check(self, wait: bool = True) -> None:
        """Raises a pending error; with `wait`, once the calls issued so far have finished."""
        with self._link:
            if wait:
                self._link.endpoint.synchronize()
            self._link.check()

    def traffic(self) -> Traffic:
        """What the kernels have counted since construction. Waits for them."""
        with self._link:
            self.check()
            counted = self._link.endpoint.traffic()
        return Traffic(counted.dispatched, counted.combined)

    def close(self) -> None:
        """Releases the exchange, without waiting for peers to do so. Results stay valid."""
        self._close()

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


def _checked_max_tokens(max_tokens: int | None, settings: Settings) -> int | None:
    if max_tokens is None:
        return None
    return require_int("max_tokens", max_tokens, 0, settings.token_limit)
