"""The classes that take the place of vLLM's. Its router, shared experts and loader stay."""

import functools
import math
import os
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.distributed import get_ep_group, get_tp_group
from vllm.forward_context import get_forward_context
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe.expert_map_manager import determine_expert_map
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.quantization.online.requantization import (
    skip_checkpoint_backend_selection,
)

from ep.comm.group import Group
from ep.compat.vllm import config, workers
from ep.compat.vllm.experts import Experts
from ep.exchange.exchange import Exchange

_STATIC_TOKENS = 128  # up to which a static call is the faster, even without a graph
_logger = init_logger("vllm.plugins.ep")  # vLLM shows only the loggers under its own
# For each expert-parallel group, the exchange of each shape.
_exchanges: weakref.WeakKeyDictionary[Any, dict[Any, Exchange]] = weakref.WeakKeyDictionary()


class EpMoEMethod(FusedMoEMethodBase):  # type: ignore[misc]
    """vLLM's own method makes the parameters, which then keep the checkpoint's layout."""

    supports_internal_mk = True  # or vLLM would gather all ranks' tokens first

    def __init__(self, own: Any, layer: Any) -> None:
        super().__init__(moe := own.moe)
        activation, precision = config.activation_of(moe), config.precision_of(own)
        self._own = own
        with torch.device("cpu"):  # vLLM has made its GPU the default, for host tensors too
            exchange = _exchange_of(layer)
            self.experts = Experts(exchange, moe.intermediate_size, activation, precision)

    def create_weights(self, *arguments: Any, **options: Any) -> None:
        self._own.create_weights(*arguments, **options)

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        """Only vLLM's kernels read one."""

    def apply(
        self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **shared: Any
    ) -> Tensor:
        """The runner has started the shared experts, and adds their result."""
        group, is_split = get_tp_group(), self.moe.is_sequence_parallel
        if (metadata := get_forward_context().dp_metadata) is not None:
            most = math.ceil(int(metadata.num_tokens_across_dp_cpu.max()) / group.world_size)
        else:
            most = len(x) if is_split else math.ceil(len(x) / group.world_size)
        part = (0, 1) if is_split else (group.rank_in_group, group.world_size)
        return self.experts(layer, (x, topk_ids, topk_weights), most, *part)


class EpRoutedExperts(RoutedExperts):  # type: ignore[misc]
    def _get_quant_method(self, *arguments: Any) -> EpMoEMethod:
        config.require_supported(get_current_vllm_config())
        config.require_supported_layer(self, get_ep_group().world_size)
        with skip_checkpoint_backend_selection():  # vLLM need have no kernel for these weights
            own = super()._get_quant_method(*arguments)
        return EpMoEMethod(own, self)


class EpMoERunner(MoERunner):  # type: ignore[misc]
    def _select_forward(self) -> Any:
        """As on a GPU. On the CPU, vLLM would trace the layer and fix the kind of call for good."""
        ops = torch.ops.vllm
        return ops.moe_forward if self.shared_experts is None else ops.moe_forward_shared


class EpLogitsProcessor(LogitsProcessor):  # type: ignore[misc]
    """Every generating model has one, so it can tell when a whole model has gone without ep."""

    def process_weights_after_loading(self) -> None:
        if not _exchanges:
            raise config.refusal("the model has none of vLLM's RoutedExperts", "it must have some")


_REPLACEMENTS = {
    RoutedExperts: EpRoutedExperts,
    MoERunner: EpMoERunner,
    LogitsProcessor: EpLogitsProcessor,
}


@functools.cache  # vLLM may call a plug-in more than once
def register() -> None:
    config.exchange_options()  # to refuse bad ones before any worker starts
    # vLLM then keys its compiled graphs by them, and passes them to Ray's workers.
    for name in config.VARIABLES:
        envs.environment_variables[name] = functools.partial(os.getenv, name)
    for own, replacement in _REPLACEMENTS.items():
        own.register_oot(replacement)
    register_module_module_registration_hook(_refuse_subclass)
    workers.attach(lambda: [each for made in _exchanges.values() for each in made.values()])


def _refuse_subclass(parent: nn.Module, name: str, module: nn.Module | None) -> None:
    """vLLM replaces a class by its name, so a model's own subclass would run without ep."""
    for own in (RoutedExperts, MoERunner):
        if isinstance(module, own) and type(module) is not _REPLACEMENTS[own]:
            fact = f"the model's MoE layers use {type(module).__name__}"
            raise config.refusal(fact, f"they must use vLLM's {own.__name__}")


def _exchange_of(layer: Any) -> Exchange:
    """Collective. Layers of one shape share it."""
    moe, ranks = layer.moe_config, get_ep_group()
    captured = math.ceil((moe.max_capture_size or 0) / get_tp_group().world_size)
    shape = {
        "num_experts": moe.num_experts,
        "hidden": moe.hidden_dim,
        "top_k": moe.experts_per_token,
        "dtype": moe.in_dtype,
        "max_tokens": max(captured, _STATIC_TOKENS),
        "placement": _placement(moe.num_experts, moe.ep_size, layer.expert_placement_strategy),
    }
    made, key = _exchanges.setdefault(ranks, {}), tuple(shape.values())
    if key not in made:
        group = next(iter(made.values())).group if made else Group(ranks.cpu_group, ranks.device)
        made[key] = Exchange(group, **shape, **config.exchange_options())
        _logger.info("The routed experts run on ep: %s", made[key])
    return made[key]


@functools.cache
def _placement(experts: int, ranks: int, strategy: str) -> tuple[int, ...] | None:
    """Each expert's rank, which is the one that vLLM loads it on."""
    if ranks == 1:
        return None
    maps = [determine_expert_map(ranks, rank, experts, strategy)[1] for rank in range(ranks)]
    return tuple(torch.stack(maps).argmax(0).tolist())
