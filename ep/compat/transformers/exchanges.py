"""The exchanges that a model's layers share. Only a call tells the top-k and the dtype."""

import itertools
import threading
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

from ep._base.errors import require_int, require_timeout
from ep.balance import replicas as replication
from ep.balance.placement import chunk_placement
from ep.comm.collectives import HostCollectives
from ep.comm.group import Group
from ep.exchange.exchange import Exchange
from ep.exchange.layer import Layer, find_layer
from ep.exchange.settings import MAX_REPLICAS, MAX_ROWS, SCRATCH_ALLOWANCE, checked_allowance
from ep.nn.arguments import require_choice


@dataclass
class _Settings:
    timeout: float = 600.0
    max_tokens: int = 128
    scratch_allowance: int = SCRATCH_ALLOWANCE
    replicas: int = 0


@dataclass
class _LayerSettings:
    precision: str | None = None


_settings, layer_settings = _Settings(), _LayerSettings()
_reserved = weakref.WeakKeyDictionary[Layer, set[tuple[int, int]]]()
_opening = threading.RLock()
_numbers = itertools.count()
_by_key: "weakref.WeakValueDictionary[str, Exchanges]" = weakref.WeakValueDictionary()


class Exchanges:
    """Those of one group, or with none, those of this process alone. They close with their owner.

    Each is an attribute of its own: torch.compile would miss a dictionary's newest entries.
    """

    def __init__(self, group: Group | None = None) -> None:
        self.group, self.key = group, str(next(_numbers))
        _by_key[self.key] = self

    def get(self, experts: int, top_k: int, rows: Tensor) -> Exchange:
        """One for rows like these. Making it is collective."""
        sizes = experts, top_k, rows.shape[-1]
        if torch.compiler.is_compiling():  # they may be symbols
            sizes = tuple(guard_scalar(size) for size in sizes)  # type: ignore[assignment]
        exchange: Exchange = getattr(self, _open(self.key, *sizes, rows.dtype, rows.device))
        return exchange

    def close(self) -> None:
        for name, value in list(vars(self).items()):
            if isinstance(value, Exchange):
                delattr(self, name)
                value.close()


ALONE = Exchanges()


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _open(
    key: str, experts: int, top_k: int, hidden: int, dtype: torch.dtype, device: torch.device
) -> str:
    """Gives the attribute's name. torch.compile runs this while it traces."""
    owner = _by_key[key]
    name = f"top{top_k}_of_{experts}_by_{hidden}_{str(dtype)[6:]}_{device.type}{device.index}"
    with _opening:
        known = getattr(owner, name, None)
        # A Ctrl-C within a call finishes an exchange. With no peers, a new one can take over.
        if known is None or (owner.group is None and known._communicator.failure is not None):
            sizes = {"num_experts": experts, "top_k": top_k, "hidden": hidden, "dtype": dtype}
            with torch.inference_mode(False):
                exchange = _new_exchange(owner, device, sizes)
            setattr(owner, name, exchange)
    return name


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def reserve_replicas(name: str, up_outputs: int, intermediate: int) -> bool:
    """Collective for the first layer of each shape. torch.compile runs this while it traces."""
    layer = find_layer(name)
    if (shape := (up_outputs, intermediate)) not in (known := _reserved.setdefault(layer, set())):
        replication.reserve(layer, *shape)
        known.add(shape)
    return True


def _new_exchange(owner: Exchanges, device: torch.device, sizes: dict[str, Any]) -> Exchange:
    placement = chunk_placement(
        sizes["num_experts"], 1 if owner.group is None else owner.group.size
    )
    for other in vars(owner).values():
        if (
            isinstance(other, Exchange)
            and other.group.device == device
            and (owner.group or other._communicator.failure is None)
        ):
            return other._sibling(**sizes, placement=placement)
    group = owner.group or Group(HostCollectives(), device)
    return Exchange(group, **sizes, placement=placement, **vars(_settings))


def configure(
    *,
    timeout: float | None = None,
    max_tokens: int | None = None,
    scratch_allowance: int | None = None,
    replicas: int | None = None,
    precision: str | None = None,
) -> None:
    """Changes the settings that are given. It closes the exchanges, so call it as `close`.

    Args:
        timeout: seconds to wait for a live peer; at first 600.
        max_tokens: the most tokens on a rank in a call that a CUDA graph can hold; at first 128.
        scratch_allowance, replicas: as for an `Exchange`.
        precision: "fp8" as for `Experts`, or at first "model" for the model's own.
    """
    changes: dict[str, float] = {}
    if timeout is not None:
        changes["timeout"] = require_timeout(timeout)
    if max_tokens is not None:
        changes["max_tokens"] = require_int("max_tokens", max_tokens, 0, MAX_ROWS)
    if scratch_allowance is not None:
        changes["scratch_allowance"] = checked_allowance(scratch_allowance)
    if replicas is not None:
        changes["replicas"] = require_int("replicas", replicas, 0, MAX_REPLICAS)
    if precision is not None:
        is_fp8 = require_choice("precision", precision, "model", "fp8") == "fp8"
        layer_settings.precision = "fp8" if is_fp8 else None
    vars(_settings).update(changes)
    close()


def close() -> None:
    """Releases all models' exchanges. Every rank calls it; a later forward pass makes new ones."""
    with _opening:
        for owner in list(_by_key.values()):
            owner.close()
