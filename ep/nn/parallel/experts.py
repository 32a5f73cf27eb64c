"""Finds a model's experts, and makes their forward pass take DTensors."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ep._base.errors import InputError
from ep._base.torch_private import parameter_table, tensor_table
from ep.exchange.exchange import Exchange
from ep.nn.adapters import has_peft
from ep.nn.data_parallel import expert_tensors, local_view, owner_of, require_clear_owners
from ep.nn.experts import Experts
from ep.nn.moe import MoE
from ep.nn.parallel.placement import require_ranges
from ep.nn.parallel.sharding import Layer
from ep.nn.router import Router


def find_layers(model: nn.Module) -> list[Layer]:
    layers = []
    for path, module in model.named_modules():
        if isinstance(module, Experts):
            require_ranges(module.exchange)
            tensors = expert_tensors(module)
            require_clear_owners(model, path, module, tensors)
            layers.append(
                Layer(module, list(tensors), module.exchange.num_experts, module._exact_names())
            )
    return layers


def refuse_own_experts(module: nn.Module, path: str = "the model") -> None:
    """Weights behind a dispatch of the user's own would pass for dense ones, and be averaged."""
    if isinstance(module, Experts | MoE | Router):
        return
    if (
        any(isinstance(v, Exchange) and v.group.size > 1 for v in vars(module).values())
        and not any(isinstance(each, Experts) for each in module.modules())
        and any(True for _ in module.parameters())
    ):
        raise InputError(
            f"{path} holds an exchange and weights, but no ep.Experts, so there is no telling which"
            " of them differ by rank. Put its experts into ep.Experts, or if it has none, let it"
            " keep only the exchange's sizes"
        )
    for name, child in module.named_children():
        refuse_own_experts(child, name if path == "the model" else f"{path}.{name}")


def exchange_ranks(exchanges: list[Exchange]) -> list[list[int]]:
    """Each one's ranks, as torch numbers them. Collective."""
    found = []
    for exchange in exchanges:
        with exchange._communicator as communicator:
            found.append(
                [m.value for m in communicator.channel.all_gather(dist.get_rank(), "set-up")]
            )
    return found


def use_local_tensors(layer: Layer, ranks: int) -> None:
    module: Any = layer.module
    is_plain = type(module) is Experts and not has_peft(module)
    if is_plain and set(layer.names) <= parameter_table(module).keys():
        module._mean_over = ranks  # no hooks, which a compiled checkpoint could not hold
        return
    swap = _Swap(layer.names, ranks)
    module.register_forward_pre_hook(swap.enter)
    module.register_forward_hook(swap.leave, prepend=True, always_call=True)


class _Swap:
    """Gives a module plain tensors for one call, since any code may read them."""

    def __init__(self, names: list[str], ranks: int) -> None:
        self._names, self._ranks = names, ranks
        self._held: list[tuple[dict[str, Any], str, Tensor]] = []

    def enter(self, module: nn.Module, inputs: object) -> None:
        for name in self._names:
            owner, key = owner_of(module, name)
            table = tensor_table(owner, key)
            self._held.append((table, key, table[key]))
            table[key] = local_view(table[key], self._ranks)

    def leave(self, module: nn.Module, inputs: object, output: object) -> None:
        for table, key, tensor in self._held:
            table[key] = tensor
        self._held.clear()


def device_of(model: nn.Module) -> torch.device:
    """For a model without an exchange. `ep.init` has made its GPU the current one."""
    for parameter in model.parameters():
        if parameter.is_cuda:
            return parameter.device
    has_nccl = dist.is_initialized() and "nccl" in dist.get_backend_config()
    if has_nccl or (torch.cuda.is_initialized() and not dist.is_initialized()):
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")
