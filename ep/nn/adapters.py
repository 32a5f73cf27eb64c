"""PEFT's LoRA on experts that are spread over ranks.

Every rank holds the adapters of all E experts, and adds those of its own to its weights. They are
then ordinary dense parameters: their mean over the ranks is right, and so are PEFT's files.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

from ep._base.errors import InputError
from ep._base.torch_private import parameter_table
from ep.balance.table import PlacementTable
from ep.nn.data_parallel import is_dtensor

_WRAPPER = "ParamWrapper"  # PEFT itself knows the class by this name


def adapt_wrappers(model: nn.Module) -> None:
    """For adapters that are older than their layer's mark."""
    for module in model.modules():
        if _wraps_spread_experts(module, base := getattr(module, "base_layer", None)):
            _take_over(module, _innermost(base))


def is_spread(layer: nn.Module) -> bool:
    return isinstance(vars(layer).get("_placement"), PlacementTable)


def has_peft(layer: nn.Module) -> bool:
    return "_has_peft" in vars(layer)


def is_wrapper(module: nn.Module) -> bool:
    return type(module).__name__ == _WRAPPER and hasattr(module, "parameter_name")


def require_suitable(wrapper: Any, layer: nn.Module) -> None:
    name = wrapper.parameter_name
    if not hasattr(wrapper, "get_delta_factors"):
        raise InputError("LoRA on spread experts needs peft 0.22 or later (pip install -U peft)")
    weights = parameter_table(layer).get(name)
    if weights is None or weights.dim() != 3 or weights.dtype.itemsize < 2:
        raise InputError(
            f"target_parameters has {name}; of spread experts, PEFT can adapt only the weights of"
            " a projection, neither quantised nor parametrized"
        )
    if is_dtensor(weights):
        raise InputError(
            f"PEFT cannot adapt {name}, which is already sharded. Load the model without a"
            " distributed_config, add the adapters, and then call ep.parallelize(model)"
        )


@functools.cache
def watch_peft() -> None:
    """PEFT has no registry for these layers, and sizes an adapter right after it takes the base."""

    def on_new_child(parent: nn.Module, name: str, child: nn.Module | None) -> None:
        if name == "base_layer" and _wraps_spread_experts(parent, child):
            require_suitable(parent, _innermost(child))
            _take_over(parent, _innermost(child))

    register_module_module_registration_hook(on_new_child)


def _innermost(module: Any) -> Any:
    while is_wrapper(module):
        module = module.base_layer
    return module


def _wraps_spread_experts(module: nn.Module, base: nn.Module | None) -> bool:
    return is_wrapper(module) and base is not None and is_spread(_innermost(base))


def _take_over(wrapper: nn.Module, layer: nn.Module) -> None:
    vars(layer)["_has_peft"] = True
    if not isinstance(wrapper, _OwnExperts):
        wrapper.__class__ = _subclass(type(wrapper))  # type: ignore[arg-type]


@functools.cache
def _subclass(kind: type) -> type:
    return type(_WRAPPER, (_OwnExperts, kind), {})


class _OwnExperts:
    """Goes in front of PEFT's `ParamWrapper`."""

    def _get_in_out_features(self: Any, module: nn.Module) -> Any:
        features = super()._get_in_out_features(module)  # type: ignore[misc]
        self.num_experts = len(self.get_base_layer()._placement.ranks)
        return features

    def get_delta_weight(self: Any, adapter_name: str, *args: Any, **kwargs: Any) -> Tensor:
        """For merging, so it has the parameter's shape."""
        whole: Tensor = super().get_delta_weight(adapter_name, *args, **kwargs)  # type: ignore[misc]
        if is_dtensor(self.get_param()):
            raise InputError(
                "adapters cannot be merged after ep.parallelize; save them, and merge them into a"
                " model that is loaded in one process"
            )
        return whole[self.get_base_layer()._placement.local_experts]

    @contextlib.contextmanager
    def _activate_lora(self: Any, active_adapters: list[str]) -> Iterator[None]:
        """PEFT would add them here, where the weights may still be DTensors."""
        layer = self.get_base_layer()
        factors = [self.get_delta_factors(name) for name in active_adapters if name in self.lora_A]
        forward = functools.partial(_adapted, layer, layer.forward, self.parameter_name, factors)
        with replaced(layer, "forward", forward):
            yield


def _adapted(
    layer: Any,
    forward: Callable[..., Tensor],
    name: str,
    factors: list[tuple[Tensor, Tensor, float]],
    /,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    own, table = layer._placement.local_index, parameter_table(layer)
    adapted = weights = table[name]
    with torch.autocast(weights.device.type, enabled=False):
        for left, right, scale in factors:
            left, right = (each.index_select(0, own).to(weights.dtype) for each in (left, right))
            adapted = torch.baddbmm(adapted, left, right, alpha=scale)
    table[name] = adapted
    try:
        return forward(*args, **kwargs)
    finally:
        table[name] = weights


@contextlib.contextmanager
def replaced(owner: object, name: str, method: Callable[..., Any]) -> Iterator[None]:
    """Gives one object another method for a while."""
    earlier = vars(owner).get(name)
    vars(owner)[name] = method
    try:
        yield
    finally:
        if earlier is None:
            del vars(owner)[name]
        else:
            vars(owner)[name] = earlier
