"""Gives a layer's experts the keys, types and shapes that they have in a published checkpoint."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ep._base.errors import InputError
from ep.gemm.problems import Weights
from ep.gemm.quantized import FP8_BLOCK, Fp8Weights, Int4Weights, Mxfp4Weights, Quantized
from ep.moe.operands import weights_operand
from ep.nn import published
from ep.nn.conversion import FORMAT_NAMES, Fp8ByOutput
from ep.nn.published import Stored
from ep.nn.weights import ExpertWeights


class Entry(NamedTuple):
    key: str
    tensor: Tensor
    expert: int | None  # if the key's tensor has all experts, of which this is one


class Exporter:
    def __init__(self, layer: ExpertWeights, like: Mapping[str, Tensor], prefix: str) -> None:
        if hasattr(layer, "parametrizations"):
            raise InputError(
                f"{prefix}parametrizations have no place in a published layout; merge them first,"
                " with torch.nn.utils.parametrize.remove_parametrizations"
            )
        self._layer, self._like, self._prefix = layer, like, prefix
        self._checkpoint = published.Checkpoint(layer, like, prefix)

    def entries(self, expert: int, tensors: dict[str, Tensor]) -> Iterator[Entry]:
        """`tensors` are the expert's, by the layer's names."""
        layer, checkpoint, rest = self._layer, self._checkpoint, dict(tensors)
        for number in filter(checkpoint.holds, range(len(layer._projections))):
            values, *scales = (rest.pop(part.name) for part in layer._stored[number])
            weights = weights_operand(values, scales[0] if scales else None)
            stored = checkpoint.stored(expert, number)
            for place, each in enumerate(stored):
                own = self._part(weights, place, len(stored), each.keys[0])
                for key, tensor in zip(each.keys, self._encoded(own, each), strict=True):
                    yield self._entry(key, tensor, expert)
            if stored[0].linear:
                yield from self._of_linears(stored, rest.pop(layer._biases[number].name, None))
        for name, tensor in rest.items():
            keys = self._prefix + name, f"{self._prefix}{expert}.{name}"
            if (key := keys[keys[0] not in self._like]) not in self._like:
                raise InputError(f"the layout has no place for {key}")
            dtype = self._like[key].dtype if name not in layer._exact_names() else tensor.dtype
            yield self._entry(key, tensor.to(dtype), expert)

    def _of_linears(self, stored: list[Stored], bias: Tensor | None) -> Iterator[Entry]:
        for place, each in enumerate(stored):
            for key in (each.linear + field for field in published.WITHOUT_EFFECT):
                if key in self._like:
                    yield Entry(key, self._like[key], None)
            if bias is not None:
                if (key := f"{each.linear}bias") not in self._like:
                    raise InputError(f"the layout has no place for {key}")
                own = self._rows(bias, place, len(stored))
                yield Entry(key, own.to(self._like[key].dtype), None)

    def _entry(self, key: str, tensor: Tensor, expert: int) -> Entry:
        like, is_whole = self._like[key], not key.startswith(f"{self._prefix}{expert}.")
        shape = like.shape[1:] if is_whole else like.shape
        if tensor.numel() * tensor.itemsize != shape.numel() * like.itemsize:
            raise InputError(f"{key} has shape {list(like.shape)}, which does not suit the layer")
        bits = tensor.contiguous().flatten().view(like.dtype)
        return Entry(key, bits.view(shape), expert if is_whole else None)

    def _rows(self, values: Tensor, place: int, parts: int) -> Tensor:
        is_interleaved = self._checkpoint.is_interleaved
        return values[place::parts] if is_interleaved else values.chunk(parts)[place]

    def _part(self, weights: Weights, place: int, parts: int, key: str) -> Weights:
        if isinstance(weights, Tensor):
            return self._rows(weights, place, parts)
        shares_blocks = self._checkpoint.is_interleaved or len(weights.values) % (2 * FP8_BLOCK)
        if isinstance(weights, Fp8Weights) and parts > 1 and shares_blocks:
            raise InputError(f"{key} shares blocks of {FP8_BLOCK} with its partner in this layer")
        own = (self._rows(each, place, parts) for each in (weights.values, weights.scales))
        return type(weights)(*own)

    def _encoded(self, weights: Weights, stored: Stored) -> tuple[Tensor, ...]:
        """The values and any scales."""
        like, dtype = stored.matrix.weights, self._like[stored.keys[-1]].dtype
        if isinstance(like, Tensor):
            plain = weights.to(dtype) if isinstance(weights, Tensor) else weights.dequantize(dtype)
            return (plain.mT if stored.is_transposed else plain,)
        scales = self._like[stored.keys[1]]
        if not isinstance(weights, Tensor):
            return _unchanged(weights, like, scales, stored.keys[0])
        made: Quantized
        if isinstance(like, Int4Weights):
            made = Int4Weights.quantize(weights, like.group, dtype)
        elif isinstance(like, Mxfp4Weights):
            made = Mxfp4Weights.quantize(weights)
        else:
            return _as_fp8(weights, like, scales)
        return made.values, made.scales


def _as_fp8(weights: Tensor, like: Fp8Weights | Fp8ByOutput, scales: Tensor) -> tuple[Tensor, ...]:
    (outputs, inputs), largest = weights.shape, torch.finfo(like.values.dtype).max
    high, wide = (1, inputs) if isinstance(like, Fp8ByOutput) else (FP8_BLOCK, FP8_BLOCK)
    high, wide = (outputs, inputs) if scales.numel() == 1 else (high, wide)
    padded = F.pad(weights.float(), (0, -inputs % wide, 0, -outputs % high))
    blocks = padded.unflatten(1, (-1, wide)).unflatten(0, (-1, high))
    exact = blocks.abs().amax((1, 3), keepdim=True) / largest
    if scales.itemsize == 1:
        exact = exact.log2().ceil().exp2()
    dtype = _scales_dtype(scales)
    own = exact.clamp_min(torch.finfo(dtype).tiny).to(dtype)
    values = (blocks / own.float()).clamp(-largest, largest).to(like.values.dtype)
    return values.view(padded.shape)[:outputs, :inputs], own


def _unchanged(
    weights: Quantized, like: Quantized | Fp8ByOutput, stored_scales: Tensor, key: str
) -> tuple[Tensor, Tensor]:
    """Quantising twice would lose more than either format does."""
    if type(weights) is type(like):
        if isinstance(weights, Fp8Weights):
            weights = weights.converted(like.values.dtype)
        scales = weights.scales
        if isinstance(weights, Mxfp4Weights):
            return weights.values, scales
        if isinstance(like, Int4Weights):  # its groups may be larger or smaller
            scales = scales.repeat_interleave(like.scales.shape[1], 1)
            groups = scales.view(like.scales.numel(), -1)
        else:
            groups = scales.reshape(1 if stored_scales.numel() == 1 else scales.numel(), -1)
        own = groups[:, :1].to(_scales_dtype(stored_scales))
        if (own.float() == groups.float()).all():
            return weights.values, own
    raise InputError(
        f"{key} cannot hold the layer's {FORMAT_NAMES[type(weights)]} weights as they are; save"
        " them from a layer without weight_format"
    )


def _scales_dtype(scales: Tensor) -> torch.dtype:
    return torch.float8_e8m0fnu if scales.itemsize == 1 else scales.dtype
