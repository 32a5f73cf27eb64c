"""Views Megatron's parameters, one for each expert, as the stacks that ep's GEMMs take.

A stack starts with the rank's last expert, since the distributed optimizer lays parameters out
backwards, and torch has no negative strides.
"""

import warnings
from typing import Any

import torch
from megatron.core.transformer.moe.experts import SequentialMLP, TEGroupedMLP
from torch import Tensor, nn

from ep._base.errors import InputError
from ep._base.torch_private import FSDP_MARK
from ep.moe.operands import Projection

PROJECTIONS = "linear_fc1", "linear_fc2"
_MEGATRON_FSDP_MARKS = "__fsdp_param__", "_mfsdp_parameter_group"


def take_over(experts: nn.Module) -> None:
    """From now on, calling one of their linear layers only runs its hooks."""
    if type(experts) not in (SequentialMLP, TEGroupedMLP):
        raise InputError(
            f"the spec's experts are {type(experts).__name__}; with ep they must be SequentialMLP"
            " or TEGroupedMLP"
        )
    for name in PROJECTIONS:
        for linear in _linears(experts, name):
            linear.forward = _do_nothing


def projection(experts: Any, name: str) -> Projection:
    linears = _linears(experts, name)
    for linear in linears:
        if linear.forward is not _do_nothing:
            raise InputError(
                f"{name} has become a {type(linear).__name__}; ep reads only the experts' weights,"
                " so it must stay as it was built"
            )
        linear()  # where DDP waits for the gathered parameters

    def parameters(kind: str) -> list[Tensor]:
        if isinstance(experts, SequentialMLP):
            return [getattr(linear, kind) for linear in reversed(linears)]
        numbers = reversed(range(experts.num_local_experts))
        return [getattr(linears[0], f"{kind}{number}") for number in numbers]

    weights = parameters("weight")
    if hasattr(experts, FSDP_MARK) or any(hasattr(weights[0], m) for m in _MEGATRON_FSDP_MARKS):
        raise InputError("FSDP manages the experts; with ep the model must be in Megatron's DDP")
    bias = torch.stack(parameters("bias")) if experts.config.add_bias_linear else None
    return Projection(_Stack.apply(*weights), None, bias)


def places_of(ids: Tensor, local_experts: int) -> Tensor:
    """The numbers by which the exchange knows those experts. -1 stays as it is."""
    return torch.where(ids < 0, ids, ids + (local_experts - 1) - 2 * (ids % local_experts))


def _linears(experts: Any, name: str) -> list[Any]:
    owners = experts.local_experts if isinstance(experts, SequentialMLP) else [experts]
    return [getattr(owner, name) for owner in owners]


def _do_nothing() -> None:
    pass


class _Stack(torch.autograd.Function):
    """`torch.stack`, without the copy."""

    @staticmethod
    def forward(ctx: Any, *weights: Tensor) -> Tensor:
        if len(weights) == 1:
            return weights[0].detach()[None]
        if all(each.untyped_storage().nbytes() == each.nbytes for each in weights):
            with torch.inference_mode(False), torch.no_grad():  # no optimizer has placed them
                for weight, place in zip(weights, torch.stack(weights), strict=True):
                    weight.data = place
        first = weights[0].detach()
        step = weights[1].storage_offset() - first.storage_offset()
        if step > 0 and all(
            each.untyped_storage() is first.untyped_storage()
            and each.storage_offset() == first.storage_offset() + number * step
            for number, each in enumerate(weights)
        ):
            return first.as_strided((len(weights), *first.shape), (step, *first.stride()))
        warnings.warn(
            "ep: the optimizer has spaced a layer's experts unevenly, as it does when it pads a"
            " bucket between them, so each call copies their weights",
            RuntimeWarning,
            stacklevel=1,
        )
        return torch.stack(weights)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, ...]:
        return gradients[0].unbind()
