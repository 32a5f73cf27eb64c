"""An exchange's settings: their limits, their defaults, and the sizes that follow from them."""

import functools
import hashlib
import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from ep import _core
from ep._base import backends
from ep._base.errors import InputError, name_ranks, require_bool, require_int
from ep.comm.channel import Channel

MAX_EXPERTS = 1 << 16
MAX_HIDDEN = 1 << 20
MAX_ALIGN = 1 << 12
MAX_REPLICAS = _core.MAX_REPLICAS
MAX_ROWS = 2**31 - 2
SCRATCH_ALLOWANCE = 64 << 20
MAX_ALLOWANCE = 1 << _core.OFFSET_BITS

Placement = Sequence[int] | torch.Tensor


@dataclass(frozen=True)
class Settings:
    """What all ranks must agree on."""

    ranks: int
    num_experts: int
    hidden: int
    top_k: int
    dtype: torch.dtype
    placement: tuple[int, ...]
    exact: bool
    max_tokens: int | None
    token_limit: int
    nodes: tuple[int, ...]  # each rank's
    scratch_allowance: int
    replicas: int = 0
    masks: bool = False
    has_slots: bool = False  # for them, which only the calls of `Experts` fill

    @classmethod
    def checked(
        cls,
        ranks: int,
        num_experts: int,
        hidden: int,
        top_k: int,
        dtype: torch.dtype,
        placement: Placement | None,
        exact: bool,
        max_tokens: int | None,
        nodes: Sequence[int] | None = None,
        scratch_allowance: int = SCRATCH_ALLOWANCE,
        replicas: int = 0,
        on_failure: str = "raise",
    ) -> "Settings":
        num_experts = require_int("num_experts", num_experts, 1, MAX_EXPERTS)
        if not isinstance(dtype, torch.dtype) or dtype not in backends.NATIVE_DTYPES:
            raise InputError(f"dtype is {dtype!r}; it must be torch.bfloat16, float32 or float16")
        exact = require_bool("exact", exact)
        top_k = require_int("top_k", top_k, 1, _core.MAX_TOP_K)
        # Row and metadata numbers are 32-bit, even if every slot goes to one rank.
        token_limit = (2**31 - 1 - MAX_EXPERTS * MAX_ALIGN) // (ranks * (top_k + 5))
        if max_tokens is not None:
            max_tokens = require_int("max_tokens", max_tokens, 0, token_limit)
        nodes = (0,) * ranks if nodes is None else tuple(nodes)
        if on_failure not in ("raise", "mask"):
            raise InputError(f"on_failure is {on_failure!r}; it must be 'raise' or 'mask'")
        if masks := on_failure == "mask":
            if scratch_allowance not in (SCRATCH_ALLOWANCE, MAX_ALLOWANCE):
                raise InputError(
                    f"scratch_allowance is {scratch_allowance!r}, but with on_failure='mask' the"
                    " scratch must hold any routing; leave it at its default"
                )
            # No rank may be another's gateway.
            nodes, scratch_allowance = tuple(range(ranks)) if any(nodes) else nodes, MAX_ALLOWANCE
        replicas = require_int(
            "replicas", replicas, 0, min(MAX_REPLICAS, (MAX_EXPERTS - num_experts) // ranks)
        )
        if replicas and (most := max(map(nodes.count, set(nodes)))) > _core.MAX_RANKS_WITH_REPLICAS:
            raise InputError(
                f"replicas is {replicas}, and a node has {most} ranks; with replicas it must have"
                f" at most {_core.MAX_RANKS_WITH_REPLICAS}"
            )
        return cls(
            ranks=ranks,
            num_experts=num_experts,
            hidden=require_int("hidden", hidden, 1, MAX_HIDDEN),
            top_k=top_k,
            dtype=dtype,
            placement=_checked_placement(placement, num_experts, ranks),
            exact=exact,
            max_tokens=max_tokens,
            token_limit=token_limit,
            nodes=nodes,
            scratch_allowance=checked_allowance(scratch_allowance),
            replicas=replicas,
            masks=masks,
        )

    def arguments(self) -> dict[str, Any]:
        """Those of `Exchange` that made them."""
        names = "num_experts hidden top_k dtype placement exact max_tokens scratch_allowance"
        return {name: getattr(self, name) for name in (*names.split(), "replicas", "on_failure")}

    @property
    def on_failure(self) -> str:
        return "mask" if self.masks else "raise"

    def for_experts(self) -> "Settings":
        """A replica needs another rank in its expert's node. With masks, slots hold only copies."""
        has_room = self.ranks > 1 if self.masks else self.node_count < self.ranks
        return replace(self, has_slots=self.replicas > 0 and has_room)

    @property
    def slots(self) -> int:
        """For replicas, on each rank."""
        return self.replicas * self.has_slots

    @property
    def placement_with_slots(self) -> tuple[int, ...]:
        return *self.placement, *(rank for rank in range(self.ranks) for _ in range(self.slots))

    @functools.cached_property
    def node_count(self) -> int:
        return max(self.nodes) + 1

    @property
    def row_bytes(self) -> int:
        return self.hidden * self.dtype.itemsize

    def checked_rows(self, rows: int) -> int:
        if rows > MAX_ROWS:
            raise InputError(f"the padded layout would have {rows} rows; the limit is {MAX_ROWS}")
        return rows

    def terms(self) -> dict[str, Any]:
        return {
            "version": _core.VERSION,
            "num_experts": self.num_experts,
            "hidden": self.hidden,
            "top_k": self.top_k,
            "dtype": str(self.dtype),
            "placement": "#" + _digest(self.placement),
            "exact": self.exact,
            "max_tokens": self.max_tokens,
            "on_failure": self.on_failure,
            "scratch_allowance": self.scratch_allowance,
            "replicas": self.replicas,
        }

    def fingerprint(self) -> str:
        return _digest((self.ranks, self.terms()))


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:8]


def require_agreement(channel: Channel, settings: Settings, phase: str) -> None:
    terms_by_rank = [message.value for message in channel.all_gather(settings.terms(), phase)]
    for field in terms_by_rank[0]:
        ranks_by_value: dict[Any, list[int]] = {}
        for rank, terms in enumerate(terms_by_rank):
            ranks_by_value.setdefault(terms.get(field), []).append(rank)
        if len(ranks_by_value) > 1:
            values = (f"{value} on {name_ranks(ranks)}" for value, ranks in ranks_by_value.items())
            raise InputError(f"the ranks disagree on {field}: {'; '.join(values)}")


def default_placement(experts: int, ranks: int) -> tuple[int, ...]:
    each, extra = divmod(experts, ranks)
    return tuple(rank for rank in range(ranks) for _ in range(each + (rank < extra)))


def _checked_placement(placement: Placement | None, experts: int, ranks: int) -> tuple[int, ...]:
    if placement is None:
        return default_placement(experts, ranks)
    values = placement.tolist() if hasattr(placement, "tolist") else placement
    if not isinstance(values, Sequence) or len(values) != experts:
        found = f"has {len(values)} entries" if isinstance(values, Sequence) else f"is {values!r}"
        raise InputError(f"placement {found}; it must list a rank for each of {experts} experts")
    return tuple(
        require_int(f"placement[{e}]", rank, 0, ranks - 1) for e, rank in enumerate(values)
    )


def checked_allowance(allowance: int) -> int:
    return require_int("scratch_allowance", allowance, 0, MAX_ALLOWANCE)


def choose_blocks(num_sms: int | None, device: torch.device, ranks_on_device: int) -> int:
    """SMs, or CPU threads. Ranks that share a GPU must all fit on it at once."""
    if device.type == "cpu":
        share = min(torch.get_num_threads(), len(os.sched_getaffinity(0)) // ranks_on_device)
        return max(share, 1) if num_sms is None else require_int("num_sms", num_sms, 1, 1024)
    total = torch.cuda.get_device_properties(device).multi_processor_count
    share = total if ranks_on_device == 1 else max(total // 8 * 8 // ranks_on_device, 1)
    backend = backends.load_backend(backends.platform_of(device))
    if ranks_on_device > 1 and not backend.overlaps_processes(device.index):
        warnings.warn(
            f"ep: {ranks_on_device} ranks share {device} without MPS, so they take turns and each"
            " call lasts tens of milliseconds. Start nvidia-cuda-mps-control",
            RuntimeWarning,
            stacklevel=3,
        )
    return share if num_sms is None else min(require_int("num_sms", num_sms, 1, 1 << 20), share)


def choose_arena_limit(wanted: int | None, device: torch.device, ranks_on_device: int) -> int:
    if wanted is not None:
        return require_int("max_arena_bytes", wanted, 0, 1 << _core.OFFSET_BITS)
    if device.type == "cpu":
        total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    else:
        total = torch.cuda.get_device_properties(device).total_memory
    return total // 2 // ranks_on_device
