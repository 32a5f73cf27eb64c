"""Finds a model's experts, under the names that a checkpoint gives them."""

from collections.abc import Iterable

from torch import nn

from ep._base.errors import InputError
from ep._base.torch_private import CHECKPOINTED, COMPILED
from ep.nn.weights import ExpertWeights


def unwrapped(model: nn.Module) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise InputError(f"model is a {type(model).__name__}; it must be a torch.nn.Module")
    model = getattr(model, COMPILED, model)
    return model.module if isinstance(model, nn.parallel.DistributedDataParallel) else model


def plain_key(key: str) -> str:
    return ".".join(part for part in key.split(".") if part not in (COMPILED, CHECKPOINTED))


def layers_by_prefix(model: nn.Module) -> dict[str, ExpertWeights]:
    return {
        plain_key(f"{path}." if path else ""): module
        for path, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, ExpertWeights)
    }


def require_off_meta(model: nn.Module) -> None:
    for key, value in model.state_dict().items():
        if getattr(value, "is_meta", False):
            raise InputError(f"{key} is on meta; call the model's to_empty() first")


def require_no_pending_error(models: Iterable[nn.Module]) -> None:
    """A failed static call leaves NaN behind, which must not replace a good checkpoint."""
    layers = (layer for model in models for layer in layers_by_prefix(model).values())
    for exchange in dict.fromkeys(layer.exchange for layer in layers):
        if not exchange._communicator.is_closed:
            exchange.check()
