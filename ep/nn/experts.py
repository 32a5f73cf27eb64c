"""This rank's share of a layer's experts.

T tokens, H hidden, I intermediate, E experts, L experts on this rank, K top-k.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ep._base.errors import InputError
from ep.exchange.batch import Batch
from ep.exchange.exchange import Exchange
from ep.exchange.fp8 import FP8, require_format
from ep.exchange.tensors import require_tensor
from ep.gemm import plans
from ep.gemm.activations import Activation
from ep.nn import arguments, data_parallel, fused
from ep.nn.activations import Function, activate, find_activation, up_projection
from ep.nn.failures import refusing_combine
from ep.nn.formats import DEFAULT_GROUP, choose_quantization
from ep.nn.linear import linear
from ep.nn.operands import Projection, Rows, Site, rows_of
from ep.nn.weights import ExpertWeights


class Experts(ExpertWeights):
    """Feed-forward experts: dispatch, two GEMMs each, combine.

    The parameters are `gate_up_proj` [L, 2I, H] (gate first), or without a gate `up_proj`
    [L, I, H], and `down_proj` [L, H, I]. With `bias`, each has one whose name ends in `_bias`.

    Args:
        activation: "swiglu", "geglu", "geglu_tanh", "clamped_glu", "relu2" or an
            `ep.gemm.Activation`, which are fused into the GEMMs; or a function from [rows, 2I] to
            [rows, I] that treats each row on its own.
        quantize: tokens travel to the experts as FP8, as in `Exchange.dispatch`.
        weight_format, weight_group: smaller weights for inference, as from `quantize_weights`.
        engine: forces a GEMM engine, such as "lt" or "grouped".
    """

    def __init__(
        self,
        exchange: Exchange,
        intermediate: int,
        *,
        activation: str | Function = "swiglu",
        bias: bool = False,
        quantize: str | FP8 | None = None,
        weight_format: str | None = None,
        weight_group: int = DEFAULT_GROUP,
        engine: str | None = None,
        device: arguments.Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        exchange = arguments.require_exchange(exchange)
        size = arguments.require_intermediate("intermediate", intermediate)
        function = find_activation(activation)
        if quantize is not None:
            require_format(quantize, exchange.hidden, exchange.group.device)
        if engine is not None:
            plans.require_engine_name(engine)
        stored = None
        if weight_format is not None:
            stored = choose_quantization(
                exchange, size, weight_format, weight_group, "weight_group"
            )
        elif weight_group != DEFAULT_GROUP:
            raise InputError(f"weight_group is {weight_group!r}, but there is no weight_format")
        super().__init__(exchange, size, up_projection(function, size), bias, stored, device, dtype)
        self.activation, self.quantize, self.engine = function, quantize, engine

    def forward(
        self,
        x: Tensor,
        topk_idx: Tensor,
        topk_weights: Tensor | None,
        *,
        static: bool | None = None,
        max_tokens: int | None = None,
        capacity: int | None = None,
        shared: Callable[[Tensor], Tensor] | None = None,
    ) -> Tensor:
        """[T, H] to [T, H]: each token's sum of its experts' outputs, weighted. Collective.

        Args:
            static: as in `Exchange.dispatch`. None means while capturing or compiling.
            max_tokens, capacity: as there. They make a static call smaller.
            shared: runs on `x` while the tokens travel, and its result joins the sum.
        """
        exchange = self.exchange
        data_parallel.refuse_mixing_by_ddp()
        if static is None:
            static = arguments.static_by_default(exchange)
            if not static:
                max_tokens = capacity = None
        x = _autocast(x, exchange.dtype)
        options: dict[str, Any] = {
            "static": static,
            "max_tokens": max_tokens,
            "capacity": capacity,
            "quantize": self.quantize,
        }

        if shared is None:  # with nothing to overlap, a second stream would only add latency
            batch, bias = exchange.dispatch(x, topk_idx, topk_weights, **options), None
        else:
            pending = exchange.dispatch(x, topk_idx, topk_weights, **options, async_op=True)
            with refusing_combine(exchange, pending.wait):
                bias = require_tensor("shared's result", shared(x), x.shape, None, x.device)
                bias = bias.to(exchange.dtype)
            batch = pending.wait()
        with refusing_combine(exchange, lambda: batch):
            y = self._feed_forward(batch)
        out = exchange.combine(y, batch.route, weights=batch.weights, bias=bias)
        self._require_master_weights(out)
        return out

    def _feed_forward(self, batch: Batch) -> Tensor:
        up, down = self._projection(0), self._projection(1)
        return run_experts(batch, up, down, self.activation, self.intermediate, self.engine)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "activation":
            value, own = find_activation(value), self._projections[0].name
            if (needed := up_projection(value, self.intermediate)[0]) != own:
                raise InputError(
                    f"activation is {value!r}, which needs {needed}; it must suit {own}"
                )
        super().__setattr__(name, value)

    def extra_repr(self) -> str:
        exchange, stored = self.exchange, self.weight_format
        return (
            f"{len(exchange.local_experts)} of {exchange.num_experts} experts,"
            f" hidden={exchange.hidden}, intermediate={self.intermediate}"
            + ("" if stored is None else f", weight_format={stored!r}")
        )


def run_experts(
    batch: Batch,
    up: Projection,
    down: Projection,
    activation: Function,
    intermediate: int,
    engine: str | None = None,
) -> Tensor:
    """The experts' results for a batch in the expert layout."""
    assert batch.offsets is not None
    route = batch.route
    site = Site(batch.offsets, route.host_counts, route.plan, route.exchange, engine)
    rows = rows_of(batch, up)
    if type(activation) is Activation:  # a subclass may compute something else
        return fused.feed_forward(rows, up, down, activation, site)
    valid_rows = batch.offsets[-1] if route.static else None
    inner = activate(activation, linear(rows, up, site, last=False), intermediate, valid_rows)
    return linear(Rows(inner), down, site, last=True)


def expert_parameters(module: nn.Module) -> list[nn.Parameter]:
    """The parameters that differ by expert: weights, biases, scales and adapters."""
    if not isinstance(module, nn.Module):
        raise InputError(f"module is a {type(module).__name__}; it must be a torch.nn.Module")
    layers = (layer for layer in module.modules() if isinstance(layer, Experts))
    return list(dict.fromkeys(p for layer in layers for p in _by_expert(layer)))


def _by_expert(layer: Experts) -> Iterator[nn.Parameter]:
    """Those with an entry for each local expert, and lists that have one."""
    stacked = data_parallel.expert_tensors(layer).values()
    yield from (tensor for tensor in stacked if isinstance(tensor, nn.Parameter))
    for name, module in layer.named_modules():
        if (
            type(module) in (nn.ModuleList, nn.ParameterList)
            and len(module) == len(layer.exchange.local_experts)
            and name.partition(".")[0] != "activation"
        ):
            yield from module.parameters()


def _autocast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Anything but a float tensor is left for the exchange, which refuses it on all ranks."""
    if isinstance(x, Tensor) and x.is_floating_point() and torch.is_autocast_enabled(x.device.type):
        return x.to(dtype)
    return x
