"""Takes a rank's experts from a state dict."""

from collections.abc import Container, Iterator
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from ep._base.errors import InputError
from ep.gemm.quantized import Fp8Weights
from ep.nn import numbering, published
from ep.nn.conversion import refuse_stored_nan
from ep.nn.data_parallel import local_shard, shard_like
from ep.nn.formats import FORMATS, conversion_fault
from ep.nn.partial_state import share_of

if TYPE_CHECKING:
    from ep.nn.weights import ExpertWeights


def find_other_format(layer: "ExpertWeights", keys: Container[str], prefix: str) -> str | None:
    """Says what is wrong, if the keys name weights that the layer does not have."""
    own = layer.weight_format
    for plain, parts in zip(layer._projections, layer._stored, strict=True):
        for other in (None, *FORMATS):
            name = plain.name if other is None else f"{plain.name}_{other}"
            if other != own and (key := next(_present(layer, keys, prefix, name), None)):
                wanted = " and ".join(part.name for part in parts)
                remedy = (
                    "give plain weights to load_state_dict, which quantises them"
                    if other is None
                    else f"make the layer with weight_format={other!r}"
                )
                return (
                    f"{key} was given, but with weight_format={own!r} it must be {wanted}; {remedy}"
                )
    return None


def _present(layer: "ExpertWeights", keys: Container[str], prefix: str, name: str) -> Iterator[str]:
    numbered = (f"{prefix}{expert}.{name}" for expert in layer.local_experts)
    return (key for key in (prefix + name, *numbered) if key in keys)


def take_shards(
    layer: "ExpertWeights", state: dict[str, Any], prefix: str, missing_keys: list[str]
) -> None:
    """Leaves `state` with this rank's shard under each tensor's name.

    Whatever would load wrong numbers raises `InputError`, so that nothing is loaded then.
    """
    layer.state_dict()  # FSDP's hook puts the shards back, if a forward pass has left them whole
    published.rewrite(layer, state, prefix)
    if fault := find_other_format(layer, state, prefix):
        raise InputError(fault)
    targets, exact = numbering.stacked_tensors(layer), layer._exact_names()
    found = {name: _take(layer, state, prefix, name, target) for name, target in targets.items()}
    for values, *scales in layer._stored:
        if scales:
            names = values.name, scales[0].name
            if lone := found[names[0]].keys() ^ found[names[1]].keys():
                keys = " and ".join(prefix + name for name in names)
                raise InputError(f"expert {min(lone)} has only one of {keys}; it must have both")
            codes, factors = (found[name] for name in names)
            for e in codes if layer.weight_format == "fp8" else ():  # of the other e4m3 format
                converted = Fp8Weights(codes[e], factors[e]).converted(targets[names[0]].dtype)
                codes[e], factors[e] = converted.values, converted.scales
    for name, target in targets.items():
        rows = found[name]
        absent = [e for e in numbering.held_experts(layer, target) if e not in rows]
        if layer.is_parallel and absent and not rows:
            continue  # torch reports it
        missing_keys += (f"{prefix}{expert}.{name}" for expert in absent)
        if name in exact:  # `assign=True` takes a tensor's dtype as it comes
            rows = {expert: row.to(target.dtype) for expert, row in rows.items()}
        state[prefix + name] = numbering.stack(layer, target, rows)


def _take(
    layer: "ExpertWeights", state: dict[str, Any], prefix: str, name: str, target: Tensor
) -> dict[int, Tensor]:
    """Removes all experts' entries from `state`, and gives this rank's."""
    keys = {e: f"{prefix}{e}.{name}" for e in range(layer.exchange.num_experts)}
    if state.get(prefix + name) is target and (
        not layer.is_parallel or any(key in state for key in keys.values())
    ):  # with `full_state_dict`, torch fills what it does not find with the model's own tensors
        del state[prefix + name]
    exact = name in layer._exact_names() or not target.is_floating_point()
    for key in _present(layer, state, prefix, name):
        if not isinstance(value := state[key], Tensor):
            raise InputError(f"{key} is a {type(value).__name__}; it must be a tensor")
        if wanted := conversion_fault(value.dtype, target.dtype, exact=exact):
            raise InputError(f"{key} has dtype {value.dtype}; it must be {wanted}")
        refuse_stored_nan(key, local_shard(value)[0])
    numbered = {expert: (key, state.pop(key)) for expert, key in keys.items() if key in state}
    return numbering.select(layer, target, prefix + name, state.pop(prefix + name, None), numbered)


def shard_whole_tensors(model: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """A hook for `load_state_dict`, after which a model of DTensors takes plain tensors too."""
    for name, target in model.state_dict().items():
        if prefix + name in state and share_of(target) is None:  # experts take their own part
            state[prefix + name] = shard_like(state[prefix + name], target)
