"""Takes a rank's experts from a state dict, unless that holds them in another format."""

from collections.abc import Container, Iterator
from typing import TYPE_CHECKING, Any

import torch

from ep.gemm.quantized import FNUZ_NAN, Fp8Weights
from ep.nn.data_parallel import is_dtensor
from ep.nn.formats import FORMATS, Part, conversion_fault
from ep.nn.numbering import numbered_key, stack_own_experts

if TYPE_CHECKING:
    from ep.nn.weights import ExpertWeights


def find_other_format(layer: "ExpertWeights", keys: Container[str], prefix: str) -> str | None:
    """Says what is wrong, if the keys name weights that the layer does not have."""
    own = layer.weight_format
    for plain, parts in zip(layer._projections, layer._stored, strict=True):
        for other in (None, *FORMATS):
            name = plain.name if other is None else f"{plain.name}_{other}"
            if other != own and (key := next(_present(layer, keys, prefix + name), None)):
                wanted = " and ".join(part.name for part in parts)
                remedy = (
                    "load plain weights into a layer without one, and then call quantize_weights"
                    if other is None
                    else f"make the layer with weight_format={other!r}"
                )
                return (
                    f"{key} was given, but with weight_format={own!r} it must be {wanted}; {remedy}"
                )
    return None


def find_fault(layer: "ExpertWeights", state: dict[str, Any], prefix: str) -> str | None:
    """Looks for what would load wrong numbers, so that nothing is loaded then."""
    if fault := find_other_format(layer, state, prefix):
        return fault
    exact = layer._exact_names()
    for name, parameter in layer.named_parameters(recurse=False):
        for key in _present(layer, state, prefix + name):
            if not isinstance(value := state[key], torch.Tensor):
                return f"{key} is a {type(value).__name__}; it must be a tensor"
            if wanted := conversion_fault(value.dtype, parameter.dtype, exact=name in exact):
                return f"{key} has dtype {value.dtype}; it must be {wanted}"
            whole = [layer.exchange.num_experts] if key == prefix + name else []
            if name in exact and list(value.shape) != (shape := [*whole, *parameter.shape[1:]]):
                return f"{key} has shape {list(value.shape)}; it must be {shape}"
            if _has_overflowed(value):
                return (
                    f"{key} holds NaN, as after a cast from float8_e4m3fn, whose values go up to"
                    " 448; it must be given uncast, to load_state_dict or load_safetensors"
                )
    for values, *scales in layer._stored:
        for expert in layer.exchange.local_experts if scales else ():
            keys = [prefix + part.name for part in (values, *scales)]
            if len({key in state or numbered_key(key, expert) in state for key in keys}) > 1:
                return f"expert {expert} has only one of {' and '.join(keys)}; it must have both"
    return None


def take_shards(
    layer: "ExpertWeights",
    state: dict[str, Any],
    prefix: str,
    missing_keys: list[str],
    errors: list[str],
) -> None:
    """Leaves `state` with this rank's shard under each parameter's name."""
    exchange, exact = layer.exchange, layer._exact_names()
    own, total = exchange.local_experts, exchange.num_experts
    if layer.weight_format == "fp8":
        for parts in layer._stored:
            _convert_fp8(layer, state, prefix, *parts)
    for name, parameter in layer.named_parameters(recurse=False):
        if layer.is_parallel and is_dtensor(state.get(prefix + name)):
            continue
        shard = stack_own_experts(state, prefix + name, parameter, own, total, missing_keys, errors)
        if shard.is_meta and not own:  # `assign=True` must take this rank off meta too
            shard = torch.empty_like(shard, device=exchange.group.device)
        # That also takes a tensor's dtype and strides as they come.
        state[prefix + name] = shard.to(parameter.dtype).contiguous() if name in exact else shard


def _has_overflowed(value: torch.Tensor) -> bool:
    """torch.distributed.checkpoint casts what it loads, without a word."""
    if value.dtype is not torch.float8_e4m3fnuz or value.is_meta:
        return False
    value = value.to_local() if is_dtensor(value) else value  # type: ignore[attr-defined]
    return bool((value.view(torch.uint8) == FNUZ_NAN).any())


def _convert_fp8(
    layer: "ExpertWeights", state: dict[str, Any], prefix: str, values: Part, scales: Part
) -> None:
    """Replaces entries in the other e4m3 format by numbered ones in the device's."""
    keys, dtype = (prefix + values.name, prefix + scales.name), getattr(layer, values.name).dtype
    if all(state[key].dtype is dtype for key in _present(layer, state, keys[0])):
        return
    wholes = [state.pop(key, None) for key in keys]
    for expert in layer.exchange.local_experts:
        names = [numbered_key(key, expert) for key in keys]
        state |= {
            n: whole[expert] for n, whole in zip(names, wholes, strict=True) if whole is not None
        }
        if names[0] in state:
            converted = Fp8Weights(state[names[0]], state[names[1]]).converted(dtype)
            state[names[0]], state[names[1]] = converted.values, converted.scales


def _present(layer: "ExpertWeights", keys: Container[str], whole: str) -> Iterator[str]:
    numbered = (numbered_key(whole, expert) for expert in layer.exchange.local_experts)
    return (key for key in (whole, *numbered) if key in keys)
