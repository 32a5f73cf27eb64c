"""Reads the weights of an experts module of transformers where they lie, quantised or not."""

from typing import Any

import torch
from torch import Tensor

from ep._base.errors import InputError
from ep.compat.transformers.exchanges import layer_settings
from ep.exchange.exchange import Exchange
from ep.exchange.tensors import require_tensor
from ep.gemm.quantized import E4M3_FORMATS, FP8_BLOCK, powers_of_two
from ep.moe.operands import Precision, Projection, in_fp8
from ep.nn.arguments import is_plain
from ep.nn.data_parallel import expert_tensors
from ep.nn.formats import require_precision

PACKED = "_ep_packed"  # marks a module whose weights have the names of the checkpoint
_REMEDY = "load the model dequantised, or with another experts_implementation"


def projection_names(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def is_fp8(module: Any) -> bool:
    return hasattr(module, "down_proj_scale_inv")


def is_quantized(module: Any) -> bool:
    """In a form that ep's GEMMs know."""
    return is_fp8(module) or hasattr(module, PACKED)


def quantized_names(module: Any) -> list[str]:
    """Of values and scales."""
    names = (name for name, _ in module.named_parameters(recurse=False))
    return [name for name in names if is_quantized(module) and not name.endswith("_bias")]


def hidden_size(module: Any) -> int:
    values, scales = _stored(module, "down_proj")
    return int(values.shape[2 if scales is None and module.is_transposed else 1])


def stacked_tensors(module: Any, count: int) -> dict[str, Tensor]:
    """Those with an entry for each of so many experts."""
    # A norm that all experts share has one dimension, whose length may happen to be theirs.
    shared_norm = (hidden_size(module),)
    return {n: t for n, t in expert_tensors(module, count).items() if t.shape != shared_norm}


def _stored(module: Any, name: str) -> tuple[Any, Tensor | None]:
    """The values, and any scales."""
    if not hasattr(module, PACKED):
        return getattr(module, name), getattr(module, f"{name}_scale_inv", None)
    if hasattr(module, f"{name}_blocks"):
        return getattr(module, f"{name}_blocks").flatten(2), getattr(module, f"{name}_scales")
    return getattr(module, f"{name}_packed"), getattr(module, f"{name}_scale")


def count_experts(module: Any) -> int:
    return int(_stored(module, "down_proj")[0].shape[0])


def gemm_dtype(module: Any, x: Tensor) -> torch.dtype:
    weights, scales = _stored(module, "down_proj")
    if scales is None and not (isinstance(weights, Tensor) and is_plain(weights.dtype)):
        raise InputError(
            f"{type(module).__name__} has quantised weights of another kind; {_REMEDY}"
        )
    if torch.is_autocast_enabled(x.device.type):
        return torch.get_autocast_dtype(x.device.type)
    dtype: torch.dtype = weights.dtype if scales is None else x.dtype
    return dtype


def precision_of(module: Any, exchange: Exchange, up: Projection, static: bool) -> Precision:
    if layer_settings.precision is None:
        return Precision()
    is_nibbles = up.scales is not None and up.weights.dtype not in E4M3_FORMATS
    require_precision(layer_settings.precision, exchange, "4-bit" if is_nibbles else None)
    return in_fp8(module, static)


def projection(
    module: Any, name: str, rows: Tensor, shape: tuple[int, int, int | None]
) -> Projection:
    weights, scales = _stored(module, name)
    bias = None
    if module.has_bias:
        bias = getattr(module, f"{name}_bias")
        require_tensor(f"{name}_bias", bias, shape[:2], None, rows.device)
        bias = bias.to(rows.dtype).contiguous()
    if scales is not None:
        require_tensor(name, weights, (*shape[:2], None), (weights.dtype,), rows.device)
        return Projection(*_quantized(module, name, weights.detach(), scales.detach(), rows), bias)
    stored = (shape[0], shape[2], shape[1]) if module.is_transposed else shape
    weights = require_tensor(name, weights, stored, None, rows.device)
    weights = weights if layer_settings.precision else weights.to(rows.dtype)
    return Projection(weights.mT if module.is_transposed else weights, None, bias)


def _quantized(
    module: Any, name: str, values: Tensor, scales: Tensor, rows: Tensor
) -> tuple[Tensor, Tensor]:
    """With the types by which the experts' op knows each format."""
    if values.dtype is torch.int32:
        return values, scales.to(rows.dtype)
    if values.dtype not in E4M3_FORMATS:
        return values.view(torch.uint8), scales.view(torch.uint8)
    blocks = tuple(-(-size // FP8_BLOCK) for size in values.shape[1:])
    is_split = name == "gate_up_proj" and values.shape[1] % (2 * FP8_BLOCK)
    if (
        tuple(module.block_size or ()) != (FP8_BLOCK, FP8_BLOCK)
        or scales.shape[1:] != blocks
        or is_split
    ):
        raise InputError(
            f"{name} is FP8 of shape {list(values.shape)}, in blocks of {module.block_size}; ep"
            f" needs blocks of 128 by 128 that divide the intermediate size, so {_REMEDY}"
        )
    return values, powers_of_two(
        scales.view(torch.uint8)
    ) if scales.itemsize == 1 else scales.float()
