"""One placement, width and type on a communicator.

Its native base, in csrc/bindings/calls.h, makes the calls, and comes here for what is unusual.
"""

import functools
import itertools
import warnings
import weakref
from collections.abc import Sequence
from typing import NoReturn, Protocol

import torch
from torch import Tensor

from ep import _core
from ep._base import streams, torch_private
from ep._base.errors import Error, InputError
from ep._core import Cause, Direction, Phase, Status, Transfer
from ep.exchange import budget, switch
from ep.exchange.checks import Checks
from ep.exchange.communicator import Communicator
from ep.exchange.failures import explain_cause
from ep.exchange.settings import Settings

_CALL_NAMES = {
    Phase.PLAN: "dispatch",
    Phase.REDISPATCH: "redispatch",
    Phase.COMBINE_START: "combine",
}
_FEW_ROWS = 128  # of an expert; so few take no longer than the reading of its weights
# A batch goes in halves only if each keeps the GEMMs and the link busy.
_ROWS_TO_SPLIT, _BYTES_TO_SPLIT = 512, 4 << 20
_PEERS_KNOW = "_ep_peers_know"  # marks an error, so that it is not sent to them twice
_numbers = itertools.count()
_by_name: "weakref.WeakValueDictionary[str, Layer]" = weakref.WeakValueDictionary()


class Holders(Protocol):
    def holders(self, expert: int) -> Sequence[int]:
        """The ranks that can serve it."""


def find_layer(name: str) -> "Layer":
    """An op's arguments cannot be objects."""
    layer = _by_name.get(name)
    if layer is None:
        raise InputError("the exchange is closed")
    return layer


class Layer(_core.Layer):
    def __init__(self, communicator: Communicator, number: int, settings: Settings) -> None:
        rank, device = communicator.group.rank, communicator.device
        self.communicator, self.number, self.settings = communicator, number, settings
        self.checks = checks = Checks(settings, device, settings.placement_with_slots.count(rank))
        super().__init__(
            communicator,
            number,
            switch.layer_config(communicator.platform, settings),
            rank,
            settings.ranks,
            settings.node_count > 1,
            settings.token_limit,
            settings.slots,
            settings.dtype,
            checks.fp8_dtype,
        )
        self._no_rows = torch.empty(0, dtype=settings.dtype, device=device)
        self.kernel = switch.choose_kernel(communicator.platform, settings)
        self.budget = budget.budget(settings, settings.max_tokens or 0)
        if settings.max_tokens is not None:
            pointer, address, divided = communicator.scratch.reserve(settings)
            self.reserve(pointer, address, *divided)
        self.slots = settings.slots
        self.holders: weakref.WeakSet[Holders] = weakref.WeakSet()  # of the layers that it has run
        # Two halves would need the replicas' memory at once.
        self.may_split = settings.node_count > 1 and not self.slots
        if device.type != "cpu":  # which has no second stream
            by_rows = _ROWS_TO_SPLIT * settings.num_experts // (settings.ranks * settings.top_k)
            by_bytes = _BYTES_TO_SPLIT // (settings.hidden * settings.dtype.itemsize)
            self.split_above = max(by_rows, by_bytes)
        self.known_options = functools.lru_cache(1024)(checks.options)
        # The name holds all that decides an op's shapes, because compile caches are keyed by it.
        sizes = f"{checks.local_experts}:{self.plan_words(0)}:{self.plan_words(1)}"
        self.name = f"{next(_numbers)}:{settings.fingerprint()}:{sizes}"
        _by_name[self.name] = self

    def transfer(
        self,
        direction: Direction,
        tables: tuple[Tensor, Tensor, Tensor],
        rows: Tensor,
        received: Tensor | None = None,
        weights: Tensor | None = None,
        packs_sums: bool = False,
    ) -> Transfer:
        """After a dispatch in indexed layout, whose offsets, arrivals and index are the `tables`.

        `rows` are in expert layout, and `received` in rank layout.
        """
        tensors = *tables, rows, received, weights
        return Transfer(self.communicator, self.number, direction, *tensors, packs_sums)

    def gemm_sms(self, tokens: int, beside_call: bool = False) -> int | None:
        communicator, settings = self.communicator, self.settings
        share = communicator.gemm_sms or communicator.own_sms
        if beside_call:
            return share and max(share - communicator.call_sms, 1)
        # Ranks that share a GPU run small GEMMs side by side, so their starts and ends overlap.
        is_small = tokens * settings.ranks * settings.top_k <= _FEW_ROWS * settings.num_experts
        return share if is_small else communicator.gemm_sms

    def lost_experts(self) -> list[int]:
        """Those that, in some module, only masked ranks hold."""
        modules, masked = list(self.holders), set(self.communicator.masked_ranks)
        return [
            expert
            for expert, owner in enumerate(self.settings.placement)
            if owner in masked
            and (not modules or any({*each.holders(expert)} <= masked for each in modules))
        ]

    def rows(self, count: int) -> Tensor:
        """Uninitialised, in torch's own memory."""
        return _core.empty_rows(self._no_rows, count, self.settings.hidden)

    def refuse(
        self,
        phase: Phase,
        problem: Exception,
        static: bool,
        plan: Tensor | None = None,
        cause: Cause = Cause.ARGUMENT,
    ) -> NoReturn:
        """Stands in for a call that this rank cannot make, or the peers would wait for it."""
        # That is how checkpointing ends a recomputation, on all ranks alike.
        if hasattr(problem, _PEERS_KNOW) or torch_private.ends_recomputation(problem):
            raise problem
        if static and self.settings.max_tokens is None:  # the peers make no call either
            raise problem
        name = "empty" if cause is Cause.MEMORY else _CALL_NAMES[phase]
        with self.communicator as communicator:
            status = self.send_refusal(phase, cause, static, plan)
            try:
                communicator.settle(Status.DEFERRED if static else status, name, problem)
            except Error as known:
                setattr(known, _PEERS_KNOW, True)
                raise
        raise AssertionError("a refusal always raises")

    # The rest is for the native calls.

    def fail(self, cause: Cause, value: int, limit: int) -> NoReturn:
        raise explain_cause(cause, value, limit, self.settings)

    def fail_plan(self, status: Status, ids: Tensor, bad_slot: int | None) -> NoReturn:
        self.communicator.check()  # after a failure the slot means nothing
        problem = None
        if bad_slot is not None:
            expert = int(ids.flatten()[bad_slot])
            problem = explain_cause(Cause.EXPERT, expert, bad_slot, self.settings)
        self.communicator.settle(status, "dispatch", problem)
        raise AssertionError("a refusal always raises")

    def fail_route(self, plan: Tensor, arrivals: Tensor) -> NoReturn:
        self.checks.tables(plan, arrivals)
        raise InputError("route's tensors have been changed; they must stay as dispatch made them")

    def fail_table(self) -> NoReturn:
        raise InputError("the layer was made for an exchange with other experts or another device")

    def converted(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        return tensor.detach().to(dtype, memory_format=torch.contiguous_format, copy=True)

    def raise_budget(self, tokens: int) -> None:
        """The most on any rank in a call. Rounded down, so that the scratch grows in few steps."""
        dropped_bits = max(tokens.bit_length() - 3, 0)
        needed = budget.budget(self.settings, tokens >> dropped_bits << dropped_bits)
        self.budget = max(self.budget, needed)

    def record_stream(self, plan: Tensor, arrivals: Tensor) -> None:
        for table in (plan, arrivals):
            table.record_stream(streams.current(plan.device.index))

    def warn_of_unshared_rows(self) -> None:
        warnings.warn(
            "ep: peers have yet to map the memory of this y, so a static combine copies it. They"
            " map it in the next call that is not static",
            RuntimeWarning,
            stacklevel=2,
        )
