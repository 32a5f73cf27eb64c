"""`layer.17`, for the tools that follow a state dict's keys as attributes."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from ep._base.errors import InputError
from ep.nn import numbering
from ep.nn.data_parallel import is_dtensor

if TYPE_CHECKING:
    from ep.nn.weights import ExpertWeights

# transformers sets it on what it has loaded, and initialises all that lacks it.
LOADED = "_is_hf_initialized"


class ExpertView(nn.Module):
    """torch.distributed.checkpoint reads its attributes, and `from_pretrained` assigns them."""

    _layer: "ExpertWeights"
    _expert: int
    _path: str

    def __init__(self, layer: "ExpertWeights", expert: int, path: str = "") -> None:
        super().__init__()
        vars(self).update(_layer=layer, _expert=expert, _path=path)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") and "_layer" not in vars(self):
            raise AttributeError(name)
        path, tensors = self._path + name, numbering.stacked_tensors(self._layer)
        if path in tensors:
            local = self._layer.local_experts.index(self._expert)
            if is_dtensor(tensors[path]):  # indexing would gather it
                return numbering.split(self._layer, tensors[path]).get(self._expert)
            return nn.Parameter(tensors[path].detach()[local], requires_grad=False)
        if any(key.startswith(f"{path}.") for key in tensors):
            return ExpertView(self._layer, self._expert, f"{path}.")
        raise AttributeError(f"expert {self._expert} has no {path}")

    @torch.no_grad()
    def __setattr__(self, name: str, value: Any) -> None:
        if not isinstance(value, Tensor):
            return super().__setattr__(name, value)
        layer, path = self._layer, self._path + name
        if not getattr(value, LOADED, False):
            raise InputError(
                f"{self._expert}.{path} cannot be assigned. If from_pretrained tries to, its files"
                " lack that expert, or hold all experts in one tensor, which"
                " ep.nn.checkpoint.load_safetensors reads"
            )
        stacked = numbering.stacked_tensors(layer)[path]
        if stacked.is_meta:
            real = torch.empty_like(stacked, dtype=value.dtype, device=layer.exchange.group.device)
            if isinstance(stacked, nn.Parameter):
                real = nn.Parameter(real, stacked.requires_grad)
            setattr(layer.get_submodule(self._path.removesuffix(".")), name, stacked := real)
        stacked[layer.local_experts.index(self._expert)] = value
        setattr(stacked, LOADED, True)
        setattr(layer, LOADED, True)
