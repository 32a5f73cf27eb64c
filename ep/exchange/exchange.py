"""Makes an exchange, watches it and ends it. Its calls are in `calls`.

R ranks.
"""

import contextlib
import copy
import weakref
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, Self

import torch
from torch import Tensor

from ep import _core
from ep._base import backends
from ep._base.errors import InputError, require_timeout
from ep.comm.group import Group
from ep.comm.launchers import SET_UP_TIMEOUT
from ep.comm.nodes import nodes_of_sizes
from ep.exchange import budget, sleep, switch
from ep.exchange import settings as rules
from ep.exchange.calls import Calls
from ep.exchange.communicator import Communicator
from ep.exchange.layer import Layer
from ep.exchange.settings import Placement, Settings

_CONSTRUCTION = "making the exchange"


class Traffic(NamedTuple):
    """Rows that this rank's kernels have moved to or from other ranks."""

    dispatched: int
    combined: int


class _Owner:
    """Closes a communicator once its last exchange has gone. Autograd may still hold a layer."""

    def __init__(self, communicator: Communicator) -> None:
        self.on_drop = weakref.finalize(self, communicator.close_unless_captured)


class Exchange(Calls):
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
