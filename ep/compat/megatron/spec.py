"""Puts ep's experts into a layer spec. The router and all else in the layer stay Megatron's."""

import copy
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.core.transformer.moe.token_dispatcher import MoETokenDispatcher
from torch import Tensor

from ep._base.errors import InputError, require_int
from ep.comm.group import Group
from ep.compat.megatron import weights
from ep.compat.megatron.config import require_supported, row_dtype
from ep.compat.megatron.experts import Forward
from ep.exchange.exchange import Exchange
from ep.exchange.settings import MAX_REPLICAS
from ep.nn.formats import require_precision_name


class PassThroughDispatcher(MoETokenDispatcher):  # type: ignore[misc]
    """The experts move the tokens. They get each token's ids in place of the experts' counts."""

    def dispatch_preprocess(
        self, tokens: Tensor, routing_map: Tensor, probs: Tensor
    ) -> tuple[Tensor, Tensor]:
        is_chosen, ids = routing_map.to(torch.uint8).topk(self.config.moe_router_topk)
        self._shape = tokens.shape
        self._ids = ids.masked_fill(is_chosen == 0, -1)  # dropped, or padding
        return tokens.reshape(-1, tokens.shape[-1]), probs.gather(1, ids).float()

    def token_dispatch(self, tokens: Tensor, probs: Tensor) -> tuple[Tensor, Tensor]:
        return tokens, probs

    def dispatch_postprocess(self, tokens: Tensor, probs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return tokens, self._ids, probs

    def combine_preprocess(self, sums: Tensor) -> Tensor:
        return sums

    token_combine = combine_preprocess

    def combine_postprocess(self, sums: Tensor) -> Tensor:
        return sums.view(self._shape)


class Layer(MoELayer):  # type: ignore[misc]
    # `with_ep` sets these in a subclass, since some releases build nothing else from a spec.
    arguments: dict[str, Any]  # those of the spec
    exchange_of: Callable[..., Exchange]
    precision: str | None

    def __init__(self, config: Any, *, pg_collection: Any = None, **options: Any) -> None:
        require_supported(config)
        groups = pg_collection or ProcessGroupCollection.use_mpu_process_groups()
        super().__init__(config, pg_collection=groups, **self.arguments | options)
        self.token_dispatcher = PassThroughDispatcher(config, groups)
        weights.take_over(self.experts)
        self.exchange = type(self).exchange_of(
            groups.ep,
            num_experts=config.num_moe_experts,
            hidden=config.moe_latent_size or config.hidden_size,
            top_k=config.moe_router_topk,
            dtype=row_dtype(config),
        )
        precision = "fp8" if config.fp8 else self.precision
        self.experts.forward = Forward(self.experts, config, self.exchange, precision)


def with_ep(
    spec: Any, *, precision: str | None = None, replicas: int = 0, timeout: float = 600.0
) -> Any:
    """A copy of a layer's or a block's spec, whose MoE layers run their experts on ep.

    Args:
        precision: "fp8", as for `ep.Experts`. A config with `fp8` implies it.
        replicas, timeout: as for `ep.Exchange`. The layers of one spec share an exchange.
    """
    require_precision_name(precision)
    require_int("replicas", replicas, 0, MAX_REPLICAS)

    @functools.cache
    def exchange_of(ranks: Any, **shape: Any) -> Exchange:
        return Exchange(Group(ranks), **shape, replicas=replicas, timeout=timeout)

    def replace_layer(layer: Any) -> Any:
        if (given := _arguments_of(getattr(layer.submodules, "mlp", None))) is None:
            return layer
        bound = {"arguments": given, "exchange_of": exchange_of, "precision": precision}
        mlp = type(Layer.__name__, (Layer,), bound)
        return dataclasses.replace(layer, submodules=dataclasses.replace(layer.submodules, mlp=mlp))

    is_block = hasattr(spec, "layer_specs")
    if not (is_block or hasattr(spec, "submodules")):
        raise InputError(f"spec is a {type(spec).__name__}; it must be a layer's or a block's spec")
    layers = list(map(replace_layer, spec.layer_specs if is_block else [spec]))
    if not is_block:
        if layers[0] is spec:
            raise InputError(
                "spec has no MoELayer, so it would run without ep; give it num_experts"
            )
        return layers[0]
    block = copy.copy(spec)  # a pipeline stage may well have only dense layers
    block.layer_specs = layers
    return block


def _arguments_of(mlp: Any) -> dict[str, Any] | None:
    """Of a MoELayer, which a release names by a partial or by a ModuleSpec."""
    if isinstance(mlp, functools.partial):
        return dict(mlp.keywords) if mlp.func is MoELayer else None
    is_moe = getattr(mlp, "module", None) is MoELayer
    return {**mlp.params, "submodules": mlp.submodules} if is_moe else None
