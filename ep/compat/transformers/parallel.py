"""What `ep.parallelize` does to a model of transformers that each process has loaded whole."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from transformers import PreTrainedModel

from ep._base.errors import InputError
from ep._base.torch_private import FSDP_MARK
from ep.balance.placement import chunk_placement
from ep.comm.group import Group
from ep.compat import dtensors
from ep.compat.transformers import reach
from ep.compat.transformers.experts import NAME
from ep.compat.transformers.transport import Transport, own_experts
from ep.compat.transformers.weights import is_quantized, quantized_names, stacked_tensors
from ep.nn import adapters
from ep.nn.arguments import is_plain
from ep.nn.data_parallel import is_dtensor, owner_of
from ep.nn.weights import ExpertWeights


def find_experts(model: nn.Module) -> list[nn.Module]:
    """The experts modules that use transformers' registry."""
    for part in _pretrained_models(model):
        if getattr(part, "_device_mesh", None) is not None:
            raise InputError(
                f"{type(part).__name__} was sharded while loading, and needs no ep.parallelize;"
                " for that, load it without a distributed_config"
            )
    layers = reach.registry_experts(model)
    if not layers and not any(isinstance(module, ExpertWeights) for module in model.modules()):
        for part in _pretrained_models(model):
            if reach.other_experts(part):
                raise InputError(f"{reach.unreached(part)}, so ep cannot spread them")
    for layer in layers:
        if adapters.is_spread(layer) or dtensors.is_distributed(layer):
            raise InputError(f"{type(layer).__name__} is distributed already")
        if is_quantized(layer) and layer.config._experts_implementation != NAME:
            raise InputError(
                f"{type(layer).__name__} has quantised weights; load the model dequantised, or with"
                " experts_implementation='ep'"
            )
        if not is_quantized(layer) and not all(is_plain(p.dtype) for p in layer.parameters()):
            raise InputError(
                f"{type(layer).__name__} has quantised weights; load the model dequantised"
            )
    for module in model.modules():
        if adapters.is_wrapper(module) and (base := module.get_base_layer()) in layers:  # type: ignore[operator]
            adapters.require_suitable(module, base)
    return layers


def keep_own_experts(
    model: nn.Module, layers: list[nn.Module], mesh: DeviceMesh
) -> dict[nn.Module, list[str]]:
    """Cuts each layer down to this rank's experts, and gives the names of what it cut. Collective.

    Args:
        mesh: the ranks of one exchange.
    """
    names = {layer: _expert_tensors(layer, mesh) for layer in layers}  # before anything changes
    owner = object()
    layer: Any
    for layer in layers:
        total = layer.num_experts
        for name in quantized_names(layer):
            layer.get_parameter(name).requires_grad_(False)
        own = own_experts(total, mesh)
        for name in names[layer]:
            _cut(layer, name, slice(own[0], own[-1] + 1))
        layer.num_experts = len(own)
        layer.forward = transport = Transport(layer, mesh, None, owner, total)
    adapters.adapt_wrappers(model)
    for part in _pretrained_models(model) if layers else ():
        setattr(part, FSDP_MARK, True)  # so `generate` goes on until all ranks have finished
        part.save_pretrained = _saving_whole(part, transport.group)
    return names


def _pretrained_models(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, PreTrainedModel)]


def _tensors(layer: nn.Module) -> dict[str, Tensor]:
    return dict((*layer.named_parameters(), *layer.named_buffers()))


def _expert_tensors(layer: Any, mesh: DeviceMesh) -> list[str]:
    total, ranks = layer.num_experts, mesh.size()
    if (used := chunk_placement(total, ranks)[-1] + 1) < ranks:
        raise InputError(
            f"{total} experts in equal chunks fill only {used} of {ranks} ranks; give"
            " ep.parallelize a mesh whose last dimension divides the number of experts"
        )
    names = list(stacked_tensors(layer, total))
    for name in getattr(layer, "parametrizations", ()):
        _require_separable(layer, name, names)
    return names


@torch.no_grad()
def _require_separable(layer: Any, name: str, cut: list[str]) -> None:
    """Shapes alone cannot tell that a parametrization treats each expert on its own."""
    chain, prefix = layer.parametrizations[name], f"parametrizations.{name}."
    last = {key: value[-1:] for key, value in _tensors(chain).items() if prefix + key in cut}
    fault = None
    with _evaluating(chain):
        expected = chain()[-1:]
        try:
            found = torch.func.functional_call(chain, last, ())
            if not expected.is_meta or found.shape != expected.shape:
                torch.testing.assert_close(found, expected, equal_nan=True)
        except (AssertionError, IndexError, RuntimeError) as error:
            fault = error
    if fault is not None:
        raise InputError(
            f"the parametrization of {name} gives another result for one expert alone than among"
            " all. Its tensors must have the experts as their first dimension, or else be shared"
            " by all and have another length there"
        ) from fault


@contextlib.contextmanager
def _evaluating(module: nn.Module) -> Iterator[None]:
    modes = {each: each.training for each in module.modules()}
    module.eval()
    try:
        yield
    finally:
        for each, training in modes.items():
            each.training = training


def _cut(layer: nn.Module, name: str, own: slice) -> None:
    holder, leaf = owner_of(layer, name)
    whole = getattr(holder, leaf)
    part = whole.detach()[own].clone()
    is_parameter = isinstance(whole, nn.Parameter)
    setattr(holder, leaf, nn.Parameter(part, whole.requires_grad) if is_parameter else part)


def _saving_whole(model: Any, group: Group) -> Callable[..., None]:
    save = model.save_pretrained

    @functools.wraps(save)
    def save_pretrained(save_directory: Any, *args: Any, **options: Any) -> None:
        state = options.get("state_dict")
        if state is not None and not any(map(is_dtensor, state.values())):
            save(save_directory, *args, **options)
            return
        # Unlike torch's collectives, this names a rank that does not come.
        phase = "save_pretrained, which every rank must call"
        group._channel.all_gather(None, phase)
        writes = torch.distributed.get_rank() == 0
        options["state_dict"] = (
            dtensors.gather_model(model, writes)
            if state is None
            else dtensors.gather(state, writes)
        )
        with group._channel.all_or_none(phase):
            if writes:
                save(save_directory, *args, **options)
        torch.distributed.barrier()

    return save_pretrained
