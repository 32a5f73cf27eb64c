"""Which of a model's experts ep can run. transformers accepts "ep" for any model at all."""

import functools
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from ep._base.errors import InputError
from ep.compat.transformers.experts import NAME
from ep.compat.transformers.weights import PACKED, is_fp8

_EXPERTS_CLASS = re.compile(r"(Experts|Mo[Ee]|Mo[Ee]MLP|Mo[Ee]Block)$")

_FSDP_ON_INTEGERS = "only Tensors of floating point dtype can require gradients"


def registry_experts(model: nn.Module) -> list[Any]:
    """transformers' decorator gives them these attributes."""
    marks = {"has_gate", "is_transposed", "config"}
    return [module for module in model.modules() if marks <= vars(module).keys()]


def other_experts(model: nn.Module) -> str | None:
    """For a model with none from the registry: the class that seems to hold its own."""
    kinds = (type(module) for module in model.modules())
    names = [kind.__name__ for kind in kinds if not kind.__module__.startswith("ep.")]
    return next(filter(_EXPERTS_CLASS.search, reversed(names)), None)


def unreached(model: nn.Module) -> str:
    name, other = type(model).__name__, other_experts(model)
    if other is None:
        return f"{name} has no experts"
    return f"the experts of {name} ({other}) do not use transformers' registry"


@functools.cache
def refuse_unreached_models() -> None:
    """transformers shows a registry's entries no model, so its own methods must ask."""
    load = PreTrainedModel.from_pretrained.__func__
    PreTrainedModel.from_pretrained = classmethod(_after_loading(load))
    PreTrainedModel.post_init = _after_making(PreTrainedModel.post_init)
    switch = PreTrainedModel.set_experts_implementation
    PreTrainedModel.set_experts_implementation = _before_switching(switch)


def _require_experts(model: nn.Module) -> None:
    if not registry_experts(model):
        raise InputError(
            f"{unreached(model)}, so it would run without ep; leave out"
            f' experts_implementation="{NAME}"'
        )


def _check(model: Any, inputs: object = None) -> None:
    if model.config._experts_implementation == NAME:
        _require_experts(model)


def _after_loading(load: Callable[..., Any]) -> Callable[..., Any]:
    """By then a quantiser has put its own modules in the experts' place."""

    @functools.wraps(load)
    def from_pretrained(*args: Any, **kwargs: Any) -> Any:
        try:
            loaded = load(*args, **kwargs)
        except RuntimeError as error:
            if _FSDP_ON_INTEGERS not in str(error) or torch.__version__ >= "2.12":
                raise
            raise InputError(
                f"FSDP in torch {torch.__version__} cannot hold packed 4-bit experts. Upgrade"
                " torch, or load the model without fsdp_size and call ep.parallelize"
            ) from error
        _check(model := loaded[0] if isinstance(loaded, tuple) else loaded)
        for module in registry_experts(model):
            if module.config._experts_implementation == NAME and is_fp8(module):
                module.requires_grad_(False)  # which FSDP needs, and transformers omits for FP8
        return loaded

    return from_pretrained


def _after_making(finish: Callable[[Any], None]) -> Callable[[Any], None]:
    """A model without experts may yet become a part of one with them, so it raises when called."""

    @functools.wraps(finish)
    def post_init(model: Any) -> None:
        finish(model)
        if registry_experts(model):
            for part in model.modules():
                if hook := vars(part).pop("_ep_check", None):
                    hook.remove()
        elif model.config._experts_implementation == NAME and "_ep_check" not in vars(model):
            model._ep_check = model.register_forward_pre_hook(_check)

    return post_init


def _before_switching(switch: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(switch)
    def set_experts_implementation(model: Any, experts_implementation: Any) -> None:
        chosen = experts_implementation
        if NAME in (chosen.values() if isinstance(chosen, dict) else (chosen,)):
            _require_experts(model)
        elif any(hasattr(module, PACKED) for module in model.modules()):
            raise InputError(
                f'these experts were loaded packed, for experts_implementation="{NAME}"; load the'
                " model again to use another"
            )
        switch(model, chosen)

    return set_experts_implementation
