"""Sends tokens to their experts' ranks and sums the results back.

T tokens on this rank, H hidden, K top-k, E experts, R ranks.
"""

import contextlib
import copy
import dataclasses
import weakref
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, Self, TypedDict, Unpack, overload

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ep import _core
from ep._base import backends, torch_private
from ep._base.errors import Error, InputError, require_timeout
from ep._core import Cause, Phase
from ep.comm.group import Group
from ep.comm.launchers import SET_UP_TIMEOUT
from ep.comm.nodes import nodes_of_sizes
from ep.exchange import budget, ops, sleep, switch
from ep.exchange import settings as rules
from ep.exchange.batch import Batch, Route
from ep.exchange.checks import Options
from ep.exchange.communicator import Communicator
from ep.exchange.fp8 import FP8
from ep.exchange.gradients import register_gradients
from ep.exchange.layer import Layer
from ep.exchange.op import is_recorded, is_watched
from ep.exchange.pending import Pending
from ep.exchange.settings import Placement, Settings
from ep.exchange.tensors import overlap

register_gradients()

# Values of these types are equal only if they mean the same, and never change.
_CONSTANTS = {type(None), int, str, FP8}
_CONSTRUCTION = "making the exchange"


class Traffic(NamedTuple):
    """Rows that this rank's kernels have moved to or from other ranks."""

    dispatched: int
    combined: int


class _Rows(TypedDict, total=False):
    quantize: str | FP8 | None
    scales: Tensor | None


class _Dispatch(_Rows, total=False):
    layout: str
    align: int
    static: bool
    max_tokens: int | None
    capacity: int | None


class _Combine(TypedDict, total=False):
    bias: Tensor | None
    out: Tensor | None


class _Owner:
    """Closes a communicator once its last exchange has gone. Autograd may still hold a layer."""

    def __init__(self, communicator: Communicator) -> None:
        self.on_drop = weakref.finalize(self, communicator.close_unless_captured)


class Exchange:
    """One exchange serves every layer of a model. Making it, and each call, is collective.

    Args:
        max_tokens: the most tokens on a rank in a static call. Scratch memory for that many is
            taken now. Other calls may be larger.
        placement: each expert's rank. The default is contiguous ranges.
        replicas: the copies of other ranks' experts that a rank has room for. With them, `Experts`
            evens out each call's rows.
        num_sms: the most SMs (on the CPU, threads) that the kernels occupy.
        exact: makes a token's sum the same bits for any rank count, placement and batch.
        timeout: seconds to wait for a live peer.
        on_failure: with "mask", the other ranks go on without one that dies or is that late.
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
        replicas: int = 0,
        num_sms: int | None = None,
        exact: bool = False,
        timeout: float = 600.0,
        on_failure: Literal["raise", "mask"] = "raise",
        max_arena_bytes: int | None = None,
        scratch_allowance: int = rules.SCRATCH_ALLOWANCE,
    ) -> None:
        if not isinstance(group, Group):
            raise InputError(f"group is a {type(group).__name__}; it must be an ep.Group")
        try:
            patience = require_timeout(timeout)
        except InputError:
            patience = SET_UP_TIMEOUT  # raised again below, where the peers hear of it
        with contextlib.ExitStack() as undo:
            channel = group._channel.split(patience)
            undo.callback(channel.close)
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
                    nodes=group._nodes_for(on_failure),
                    scratch_allowance=scratch_allowance,
                    replicas=replicas,
                    on_failure=on_failure,
                )
                if group._is_new and not settings.masks:
                    raise InputError("a group from ep.rejoin needs on_failure='mask'")
                self.timeout = require_timeout(timeout)
                self.num_sms = rules.choose_blocks(num_sms, group.device, group._ranks_on_device)
                limit = rules.choose_arena_limit(
                    max_arena_bytes, group.device, group._ranks_on_device
                )
            rules.require_agreement(channel, settings, _CONSTRUCTION)
            channel.nodes = settings.nodes
            with channel.all_or_none(_CONSTRUCTION):
                first = settings.for_experts()  # which sizes the flags
                communicator = Communicator(
                    group, channel, first, self.num_sms, self.timeout, limit
                )
                undo.callback(communicator.close)
                self._adopt(Layer(communicator, 0, first), settings)
            communicator.share_segments(_CONSTRUCTION)
            communicator.connect(_CONSTRUCTION)
            undo.pop_all()
        self._owner = _Owner(communicator)

    def _adopt(self, of_experts: Layer, settings: Settings) -> None:
        layer, group = of_experts, of_experts.communicator.group
        if of_experts.slots:
            number = layer.communicator.add_layer(settings)
            assert number is not None  # it is the smaller
            layer = Layer(layer.communicator, number, settings)
        self._experts_layer, self._experts_name = of_experts, of_experts.name
        self._layer, self._communicator = layer, layer.communicator
        self._name, self._checks, self._side_stream = (
            layer.name,
            layer.checks,
            layer.communicator.side_stream,
        )
        self._siblings: dict[Settings, Exchange] = {}
        self.group, self._nodes = group, settings.nodes
        self.num_experts = settings.num_experts
        self.hidden = settings.hidden
        self.top_k = settings.top_k
        self.dtype = settings.dtype
        self.exact = settings.exact
        self.max_tokens = settings.max_tokens
        self.placement = settings.placement
        self.replicas = settings.replicas
        self.on_failure = settings.on_failure
        self.local_experts = [e for e, rank in enumerate(self.placement) if rank == group.rank]
        with torch.inference_mode(False):
            self._compiled_anchor = torch.empty(
                0, dtype=torch.float32, device=group.device, requires_grad=True
            )

    def _sibling(self, **changes: Any) -> "Exchange":
        """One with another placement, width or type. Collective.

        It shares this one's communicator, and so its memory, its order of calls and its end. Only
        if the flags or the staging buffers are too small for it does it get its own.
        """
        with self._communicator as communicator:
            channel, arguments = communicator.channel, self._layer.settings.arguments() | changes
            with channel.all_or_none(_CONSTRUCTION):
                nodes = self.group._nodes_for(arguments["on_failure"])
                settings = Settings.checked(self.group.size, **arguments, nodes=nodes)
            rules.require_agreement(channel, settings, _CONSTRUCTION)
            if settings not in self._siblings:
                sibling = copy.copy(self)
                with channel.all_or_none(_CONSTRUCTION):
                    if (
                        number := communicator.add_layer(own := settings.for_experts())
                    ) is not None:
                        sibling._adopt(Layer(communicator, number, own), settings)
                communicator.share_segments(_CONSTRUCTION)
                if number is None and settings.masks:
                    raise InputError(
                        "with on_failure='mask', all layers must share their flags and staging"
                        " buffers, which are too small for this one; make the largest layer first"
                    )
                if number is None:
                    sibling = Exchange(
                        self.group, **arguments, num_sms=self.num_sms, timeout=self.timeout
                    )
                self._siblings[settings] = sibling
            return self._siblings[settings]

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
        on_failure: Literal["raise", "mask"] = "raise",
    ) -> int:
        """The bytes that one rank holds beyond results.

        `group` may be a number of ranks on one node, or a list with each node's number of ranks.
        The answer is then for the rank that needs most.
        """
        if isinstance(group, Group):
            nodes, ranks = group._nodes_for(on_failure), [group.rank]
            platform = backends.platform_of(group.device)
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
            on_failure=on_failure,
        )
        backend, layer = backends.load_backend(platform), switch.layer_config(platform, settings)
        configs = (
            _core.EndpointConfig(layer, rank=rank, ranks=len(nodes), nodes=settings.nodes)
            for rank in ranks
        )
        return budget.most_bytes(settings) + max(map(backend.endpoint_bytes, configs))

    @overload
    def dispatch(
        self,
        x: Tensor,
        topk_idx: Tensor,
        topk_weights: Tensor | None = None,
        *,
        async_op: Literal[False] = False,
        **options: Unpack[_Dispatch],
    ) -> Batch: ...
    @overload
    def dispatch(
        self,
        x: Tensor,
        topk_idx: Tensor,
        topk_weights: Tensor | None = None,
        *,
        async_op: Literal[True],
        **options: Unpack[_Dispatch],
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
        options = self._options(layout, align, static, max_tokens, capacity, quantize, scales)
        inputs = x, topk_idx, topk_weights, scales, options
        return (
            self._side_stream.start(self._dispatch, inputs) if async_op else self._dispatch(*inputs)
        )

    def _options(
        self,
        layout: str,
        align: int,
        static: bool,
        max_tokens: int | None,
        capacity: int | None,
        quantize: object,
        scales: Tensor | None = None,
        for_experts: bool = False,
    ) -> Options:
        static = bool(static)
        if static and self.max_tokens is None:  # on all ranks alike
            raise InputError("a static call needs an exchange that was made with max_tokens")
        given = layout, align, static, max_tokens, capacity, quantize
        try:
            if scales is None and not is_compiling():
                kinds = {
                    type(layout),
                    type(align),
                    type(max_tokens),
                    type(capacity),
                    type(quantize),
                }
                if kinds <= _CONSTANTS:
                    return self._layer.known_options(*given)
            return self._checks.options(*given, scales)
        except Exception as error:
            (self._experts_layer if for_experts else self._layer).refuse(Phase.PLAN, error, static)

    def _dispatch(
        self,
        x: Tensor,
        ids: Tensor,
        weights: Tensor | None,
        scales: Tensor | None,
        options: Options,
        table: Tensor | None = None,
    ) -> Batch:
        if torch.is_grad_enabled() or is_compiling() or torch_private.dispatch_modes():
            x = self._traceable(x, ids, weights, scales, options)
            *got, stand_in = ops.dispatch(
                x, ids, weights, scales, self._anchor(x), *options, table, self._name
            )
        else:
            got, stand_in = (
                self._layer.dispatch(x, ids, weights, scales, *options, None, table),
                None,
            )
        rows, row_scales, row_weights, row_ids, plan, arrivals, tie, host_counts = got
        form = options.layout, options.static, self._name, len(self.local_experts), self.group.size
        route = Route(plan, arrivals, tie, host_counts, row_ids, *form)
        return Batch(
            rows, row_weights, row_ids, route, row_scales, stand_in, options.fp8, self.dtype
        )

    def _traceable(
        self,
        x: Tensor,
        ids: Tensor,
        weights: Tensor | None,
        scales: Tensor | None,
        options: Options,
        for_experts: bool = False,
    ) -> Tensor:
        """The native call checks its tensors, but a compiler or a mode must not see wrong ones."""
        try:
            return (
                self._checks.dispatch(x, ids, weights, scales, options.fp8) if is_watched() else x
            )
        except Exception as error:
            (self._experts_layer if for_experts else self._layer).refuse(
                Phase.PLAN, error, options.static
            )

    def _anchor(self, x: object = None) -> Tensor | None:
        """See `ops`. In eager code, rows that require a gradient are anchor enough."""
        if is_compiling():
            return self._compiled_anchor
        if isinstance(x, Tensor) and x.requires_grad and x.itemsize > 1:
            return None
        # A leaf that outlives a step would tie a later graph capture to the stream of that step.
        return torch.empty(0, dtype=torch.float32, device=self.group.device, requires_grad=True)

    def _require_own(self, route: Route) -> None:
        if not isinstance(route, Route):
            raise InputError(f"route is a {type(route).__name__}; it must be a batch's `route`")
        if route.exchange != self._name:
            raise InputError(
                "route comes from another exchange; it must come from this one's dispatch"
            )

    def _parts(self, route: Route, phase: Phase) -> tuple[Tensor, Tensor, Tensor, str, bool]:
        """Without a valid route, a rank learns from its peers whether the call was static."""
        try:
            self._require_own(route)
            if is_compiling():
                self._checks.tables(route.plan, route.arrivals)
        except InputError as error:
            self._layer.refuse(phase, error, False)
        return route.plan, route.arrivals, route.tie, route.layout, route.static

    @overload
    def combine(
        self,
        y: Tensor,
        route: Route,
        *,
        weights: Tensor | None,
        async_op: Literal[False] = False,
        **options: Unpack[_Combine],
    ) -> Tensor: ...
    @overload
    def combine(
        self,
        y: Tensor,
        route: Route,
        *,
        weights: Tensor | None,
        async_op: Literal[True],
        **options: Unpack[_Combine],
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
        inputs = y, route, weights, bias, out
        return (
            self._side_stream.start(self._combine, inputs) if async_op else self._combine(*inputs)
        )

    def _combine(
        self,
        y: Tensor,
        route: Route,
        weights: Tensor | None,
        bias: Tensor | None,
        out: Tensor | None,
    ) -> Tensor:
        plan, arrivals, tie, layout, static = parts = self._parts(route, Phase.COMBINE_START)
        watched = is_compiling() or torch_private.dispatch_modes() > 0
        try:
            if watched or out is not None:
                y, bias = self._checks.combine(tie, layout, y, weights, bias)
            if out is not None:
                self._checks.out(out, tie.shape[0])
                if not is_compiling() and overlap(out, y):
                    raise InputError("out shares memory with y, which peers read; it must not")
        except Exception as error:
            self._layer.refuse(Phase.COMBINE_START, error, static, plan)
        sums: Tensor
        if watched or torch.is_grad_enabled():
            if not tie.requires_grad and (anchor := self._anchor()) is not None:
                tie = tie + anchor
            sums = ops.combine(y, weights, bias, plan, arrivals, tie, layout, static, self._name)
            if (
                out is not None
                and out.requires_grad
                and not is_compiling()
                and torch_private.base_of(out) is None
            ):
                out.detach_()  # a buffer that is used again must not lead to its last step's graph
        else:
            direct = None if out is None or overlap(out, bias) else out
            sums, _ = self._layer.combine(parts, y, weights, bias, None, direct)
        if sums is out:
            torch.autograd.graph.increment_version(out)
        return sums if out is None or sums is out else out.copy_(sums)

    @overload
    def redispatch(
        self, x: Tensor, route: Route, *, async_op: Literal[False] = False, **options: Unpack[_Rows]
    ) -> Batch: ...
    @overload
    def redispatch(
        self, x: Tensor, route: Route, *, async_op: Literal[True], **options: Unpack[_Rows]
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
        inputs = x, route, quantize, scales
        return (
            self._side_stream.start(self._redispatch, inputs)
            if async_op
            else self._redispatch(*inputs)
        )

    def _redispatch(
        self, x: Tensor, route: Route, quantize: object, scales: Tensor | None
    ) -> Batch:
        plan, arrivals, tie, layout, static = parts = self._parts(route, Phase.REDISPATCH)
        try:
            code = self._checks.fp8_code(quantize, scales)
            x = self._checks.payload(x, tie.shape[0], scales, code) if is_watched() else x
        except Exception as error:
            self._layer.refuse(Phase.REDISPATCH, error, static, plan)
        if is_recorded():
            # These rows owe nothing to the first dispatch's, so the tie starts anew.
            parts = plan, arrivals, tie.detach(), layout, static
            rows, row_scales, stand_in, tie = ops.redispatch(
                x, scales, self._anchor(x), code, *parts, self._name
            )
        else:
            (rows, row_scales, _), stand_in, tie = (
                self._layer.redispatch(parts, x, scales, code),
                None,
                tie.detach(),
            )
        route = dataclasses.replace(route, tie=tie)
        return Batch(rows, None, route.topk_idx, route, row_scales, stand_in, code, self.dtype)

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
        if async_op:
            return self._side_stream.start(self.combine_weights, (w, route))
        plan, arrivals, tie, layout, static = self._parts(route, Phase.COMBINE_START)
        try:
            self._checks.slot_values(tie, layout, w)
        except Exception as error:
            self._layer.refuse(Phase.COMBINE_START, error, static, plan)
        slots: Tensor = ops.combine_weights(
            w, plan, arrivals, tie.detach(), layout, static, self._name
        )
        return slots

    def empty(self, route: Route) -> Tensor:
        """An uninitialised `y` that peers can read in place, which makes `combine` faster."""
        self._require_own(route)
        shape, device = (*route.rows, self.hidden), self.group.device
        # Only torch's own memory can be reserved for a graph.
        if is_compiling() or self._communicator.is_capturing() or self._communicator.masks:
            return torch.empty(shape, dtype=self.dtype, device=device)
        with self._communicator as communicator:
            try:
                return communicator.arena.empty(shape, self.dtype, backends.current_stream(device))
            except Error as error:  # the peers raise too, whichever call they make next
                self._layer.refuse(
                    Phase.COMBINE_START, error, route.static, route.plan, Cause.MEMORY
                )

    def check(self, wait: bool = True) -> None:
        """Raises a pending error; with `wait`, once the calls issued so far have finished."""
        if self._communicator.is_asleep:
            return
        with self._communicator as communicator:
            if wait:
                communicator.synchronize()
                communicator.check()
            communicator.raise_deferred()

    def traffic(self, over: Literal["all", "node", "network"] = "all") -> Traffic:
        """What the kernels have counted since construction. Waits for them.

        Args:
            over: "node" counts only rows between the ranks of a node, and "network" only those
                that this rank has sent to other nodes.
        """
        if over not in ("all", "node", "network"):
            raise InputError(f"over is {over!r}; it must be 'all', 'node' or 'network'")
        with self._communicator as communicator:
            self.check()
            counted = communicator.endpoint.traffic()
        within, between = over != "network", over != "node"
        return Traffic(
            within * counted.dispatched + between * counted.dispatched_between_nodes,
            within * counted.combined + between * counted.combined_between_nodes,
        )

    def trim(self) -> None:
        """Gives back the memory that no live result and no static call uses. Collective."""
        sleep.trim(self._communicator)

    def sleep(self) -> None:
        """Also gives back the memory of static calls. No call can run until `wake`. Collective."""
        sleep.sleep(self._communicator)

    def wake(self) -> None:
        """Takes that memory again. Graphs from before `sleep` are valid. Collective."""
        sleep.wake(self._communicator)

    @property
    def active(self) -> Tensor:
        """bool [R] on the device: the ranks that had a part in the last call. Calls write to it."""
        return self._communicator.active

    @property
    def lost_experts(self) -> list[int]:
        """Those that no active rank holds, in one or more of the layers."""
        return self._experts_layer.lost_experts()

    def wait_times(self) -> Tensor:
        """f64 [R] on the device: the seconds that all calls have waited for each rank."""
        return self._communicator.waited.double() * 1e-9

    def close(self) -> None:
        """Releases the exchange, without waiting for peers to do so. Results stay valid."""
        self._owner.on_drop.detach()
        self._communicator.close()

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
