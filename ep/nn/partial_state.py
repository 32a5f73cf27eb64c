"""The entries of a state dict that holds only this rank's experts.

Most programs save on rank 0 alone. So an entry that is being written waits until the other ranks
write theirs, and raises if they do not.
"""

import collections
import os
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from ep._base.errors import InputError, name_ranks
from ep._base.torch_private import callers_arguments, file_of_torch_save, is_gathering_state_dict
from ep.nn import numbering
from ep.nn.data_parallel import is_dtensor
from ep.nn.expert_view import LOADED

if TYPE_CHECKING:
    from ep.nn.weights import ExpertWeights

_LONGEST_WAIT = 60.0  # seconds
_REMEDY = (
    "Call ep.nn.checkpoint's save_state or save_safetensors on all ranks. Or, after"
    " ep.parallelize(model), get all experts from get_model_state_dict with full_state_dict=True"
)


class Share:
    """What the entries of one layer in one state dict have in common."""

    def __init__(self, layer: "ExpertWeights", stacked: Any) -> None:
        self.exchange = layer.exchange
        self.experts = numbering.held_experts(layer, stacked)
        counts = collections.Counter(self.exchange.placement)
        self._peers = [rank for rank in counts if rank != self.exchange.group.rank]
        if is_dtensor(stacked) and not layer.is_parallel:  # a peer with fewer may hold none
            self._peers = [r for r in self._peers if counts[r] == len(stacked)]
        self._is_cleared = not self.experts

    def require_peers_saving(self) -> None:
        exchange = self.exchange
        if (
            self._is_cleared or exchange._communicator.failure
        ):  # after a failure, each saves what it can
            return
        path, channel = _path_being_written(), exchange.group._channel
        seconds = min(exchange.timeout, _LONGEST_WAIT)
        paths = channel.swap_notices(self._peers, path, seconds)
        what = f"this state has {len(self.experts)} of {exchange.num_experts} experts, and"
        if absent := [rank for rank in self._peers if rank not in paths]:
            raise InputError(
                f"{what} {name_ranks(absent)} did not save the others within {seconds:g} s."
                f" {_REMEDY}"
            )
        near = (rank for rank in paths if not channel.peers[rank].connection.is_remote)
        if path and (same := [rank for rank in near if paths[rank] == path]):
            raise InputError(f"{what} {name_ranks(same)} would also write {path}. {_REMEDY}")
        self._is_cleared = True

    def __reduce__(self) -> tuple[Any, ...]:
        self.require_peers_saving()
        return collections.OrderedDict, ()  # which `weights_only` accepts

    def __deepcopy__(self, memo: object) -> "Share":
        return self


def _keeping_share(method: Any) -> Any:
    def call(self: "Entry", *args: Any, **kwargs: Any) -> Tensor:
        result: Tensor = method(self, *args, **kwargs)
        return result if result is self else _marked(result, self._ep_share)

    return call


class Entry(Tensor):
    """One expert's tensor. Its copies are entries too; `detach` and all else give plain tensors."""

    _ep_share: Share
    __torch_function__ = nn.Parameter.__torch_function__
    to, cpu, clone = map(_keeping_share, (Tensor.to, Tensor.cpu, Tensor.clone))
    contiguous, half, bfloat16, float = map(
        _keeping_share, (Tensor.contiguous, Tensor.half, Tensor.bfloat16, Tensor.float)
    )

    def __deepcopy__(self, memo: object) -> Tensor:
        return _marked(self.detach().clone(), self._ep_share)

    def __reduce_ex__(self, protocol: Any) -> Any:
        self._ep_share.require_peers_saving()
        return self.detach().__reduce_ex__(protocol)

    def is_contiguous(self, *args: Any, **kwargs: Any) -> bool:
        """safetensors asks just before it writes, and gives no other sign."""
        if callers_arguments("safetensors.torch", "save_file", "save"):
            self._ep_share.require_peers_saving()
        return super().is_contiguous(*args, **kwargs)


def _marked(tensor: Any, share: Share) -> Tensor:
    marked: Any = tensor if is_dtensor(tensor) else tensor.as_subclass(Entry)
    marked._ep_share = share
    return marked  # type: ignore[no-any-return]


def share_of(value: object) -> Share | None:
    share = getattr(value, "_ep_share", None)
    return share if isinstance(share, Share) else None


def numbered_entries(layer: "ExpertWeights", stacked: Tensor, share: Share) -> dict[int, Tensor]:
    rows = numbering.split(layer, stacked)
    if len(rows) == layer.exchange.num_experts:
        return rows
    return {expert: _marked(row, share) for expert, row in rows.items()}


def name_experts(layer: "ExpertWeights", state: dict[str, Any], prefix: str, _: object) -> None:
    """A state-dict hook. Keys get the expert's global number, so that no tool takes different
    ranks' experts for copies. After `ep.parallelize`, the DTensors say as much."""
    share, tensors = None, numbering.stacked_tensors(layer)
    if _is_pretrained_whole(layer, prefix, tensors):
        setattr(layer, LOADED, True)
        return
    for name, tensor in tensors.items():
        if (stacked := state.get(prefix + name)) is None:
            continue
        share = share or Share(layer, tensor)
        keeps_vars = stacked is tensor
        if layer.is_parallel:
            if is_dtensor(stacked) and not keeps_vars:
                _marked(stacked, share)
            continue
        del state[prefix + name]
        if keeps_vars and not is_dtensor(stacked):
            rows = {expert: stacked[local] for local, expert in enumerate(share.experts)}
        else:
            rows = numbered_entries(layer, stacked, share)
        state.update({f"{prefix}{expert}.{name}": row for expert, row in rows.items()})
    if share and not layer.is_parallel:
        _refuse_full_state_dict(share)


def _is_pretrained_whole(layer: "ExpertWeights", prefix: str, tensors: dict[str, Tensor]) -> bool:
    """Whether `from_pretrained` is asking, with the files of a parallel model. It loads only the
    keys that it finds here."""
    if (
        layer.weight_format
        or layer.exchange.group.size > 1
        or not all(t.is_meta for t in tensors.values())
    ):
        return False
    call = callers_arguments(
        "transformers.core_model_loading", "convert_and_load_state_dict_in_model"
    )
    return all(prefix + name in call.get("state_dict", ()) for name in tensors)


def _refuse_full_state_dict(share: Share) -> None:
    exchange = share.exchange
    is_part = exchange.group.size > 1 or len(share.experts) < exchange.num_experts
    if is_part and is_gathering_state_dict():
        raise InputError(
            f"full_state_dict=True cannot gather the experts, of which this rank holds"
            f" {len(share.experts)} of {exchange.num_experts}; call ep.parallelize(model) first"
        )


def _path_being_written() -> str | None:
    file = file_of_torch_save()
    file = file or callers_arguments("safetensors.torch", "save_file").get("filename")
    path = file if isinstance(file, os.PathLike) else getattr(file, "name", file)
    return os.path.realpath(path) if isinstance(path, str | os.PathLike) else None
