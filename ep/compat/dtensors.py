"""Lets tools that save on one rank and load on all do so with a model of DTensors."""

import contextlib
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from ep._base.errors import InputError
from ep.nn.data_parallel import shard_like
from ep.nn.loading import shard_whole_tensors


def is_distributed(model: nn.Module) -> bool:
    return any(isinstance(module, FSDPModule) for module in model.modules()) or any(
        isinstance(parameter, DTensor) for parameter in model.parameters()
    )


def reshard(model: nn.Module) -> None:
    """After a forward pass with no backward pass, FSDP leaves plain copies in the modules."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


@torch.no_grad()
def gather(state: dict[Any, Any], keep: bool) -> dict[Any, Any]:
    """Collective. The state with whole tensors on the CPU, or on a rank that does not `keep` it,
    nothing. A device holds one whole tensor at a time, and tied ones stay tied."""
    done: dict[int, Tensor | None] = {}

    def whole(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: whole(each) for key, each in value.items()}
        if isinstance(value, Tensor) and id(value) not in done:
            tensor = value.full_tensor() if isinstance(value, DTensor) else value
            done[id(value)] = tensor.detach().cpu().contiguous() if keep else None
        return done[id(value)] if isinstance(value, Tensor) else value

    gathered: dict[Any, Any] = whole(state)
    return gathered if keep else {}


def gather_model(model: nn.Module, keep: bool) -> dict[str, Any]:
    """accelerate drops the second name of a tied tensor only from an OrderedDict."""
    reshard(model)
    return OrderedDict(gather(model.state_dict(keep_vars=True), keep))


@contextlib.contextmanager
def loading_whole(model: nn.Module) -> Iterator[None]:
    """Within it, `load_state_dict` takes whole tensors, and one name of a tied one is enough."""
    reshard(model)
    own = model.state_dict(keep_vars=True)

    def add_tied(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
        given = {id(own[name]): state[prefix + name] for name in own if prefix + name in state}
        state |= {prefix + name: given[id(own[name])] for name in own if id(own[name]) in given}

    register = model.register_load_state_dict_pre_hook
    with register(add_tied), register(shard_whole_tensors):
        yield


def shard_optimizer_state(optimizer: Optimizer, state: dict[str, Any]) -> None:
    """A hook for `load_state_dict`, which then takes whole tensors."""
    saved, own = (
        [each for group in groups for each in group["params"]]
        for groups in (state["param_groups"], optimizer.param_groups)
    )
    if len(saved) != len(own):
        raise InputError(
            f"the saved optimizer has {len(saved)} parameters, and this one has {len(own)}"
        )
    parameters = dict(zip(saved, own, strict=True))
    state["state"] = {
        number: {name: shard_like(value, parameters[number]) for name, value in values.items()}
        for number, values in state["state"].items()
    }


@torch.no_grad()
def clip_grad_norm_(
    parameters: Iterable[Tensor] | Tensor, max_norm: float, norm_type: float = 2.0
) -> Tensor:
    """As torch's, for gradients on several meshes, which that one refuses. Collective."""
    if not norm_type > 0:
        raise InputError(f"norm_type is {norm_type!r}; it must be above 0")
    by_mesh: dict[object, list[Tensor]] = {}
    for parameter in [parameters] if isinstance(parameters, Tensor) else parameters:
        if parameter.grad is not None:
            by_mesh.setdefault(getattr(parameter.grad, "device_mesh", None), []).append(parameter)
    if not by_mesh:
        return torch.tensor(0.0)
    norms = (
        nn.utils.get_total_norm([each.grad for each in group], norm_type)  # type: ignore[misc]
        for group in by_mesh.values()
    )
    wholes = [norm.full_tensor() if isinstance(norm, DTensor) else norm for norm in norms]
    total: Tensor = torch.linalg.vector_norm(torch.stack(wholes), norm_type)
    for group in by_mesh.values():
        nn.utils.clip_grads_with_norm_(group, max_norm, total)
    return total
