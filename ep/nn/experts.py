"""This rank's share of a layer's experts.

T tokens, H hidden, I intermediate, E experts, L experts on this rank, K top-k.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from ep._base.errors import InputError, require_bool
from ep._core import Phase
from ep.exchange.batch import Batch
from ep.exchange.checks import Options
from ep.exchange.exchange import Exchange
from ep.exchange.fp8 import FP8, require_format
from ep.exchange.pending import Pending
from ep.exchange.tensors import require_tensor
from ep.gemm import plans
from ep.gemm.activations import Activation
from ep.moe import experts as fused
from ep.moe import linear
from ep.moe.operands import Precision, Projection, in_fp8, inputs_of, scales_by_row
from ep.nn import arguments, data_parallel
from ep.nn.activations import Function, activate, find_activation, up_projection
from ep.nn.formats import DEFAULT_GROUP, choose_quantization, require_packed_sums, require_precision
from ep.nn.weights import ExpertWeights


class Experts(ExpertWeights):
    """Feed-forward experts: dispatch, two GEMMs each, combine.

    The parameters are `gate_up_proj` [L, 2I, H] (gate first), or without a gate `up_proj`
    [L, I, H], and `down_proj` [L, H, I]. With `bias`, each has one whose name ends in `_bias`.

    Args:
        activation: "swiglu", "geglu", "geglu_tanh", "clamped_glu", "clamped_swiglu", "situ",
            "relu2" or an `ep.gemm.Activation`, which are fused into the GEMMs; or a function from
            [rows, 2I] to [rows, I] that treats each row on its own.
        precision: with "fp8", every GEMM multiplies FP8 by FP8, forward and backward. Tokens and
            the result's gradient then travel as FP8, and are kept so.
        quantize: tokens travel to the experts as FP8, as in `Exchange.dispatch`.
        quantize_combine: each rank's sums travel back as FP8, forward and backward.
        weight_format, weight_group: smaller, frozen weights, as from `quantize_weights`.
        engine: forces a GEMM engine, such as "lt" or "grouped".
        recompute_dispatch: keeps the input for the backward pass, in place of the larger rows that
            arrived, and sends it again there.

    Attributes:
        rank_load: int32 [R] on the device, the rows that each rank computed in the last call.
        local_experts: the expert in each row of the parameters, which `ep.rebalance` changes.
    """

    def __init__(
        self,
        exchange: Exchange,
        intermediate: int,
        *,
        activation: str | Function = "swiglu",
        bias: bool = False,
        precision: str | None = None,
        quantize: str | FP8 | None = None,
        quantize_combine: bool = False,
        weight_format: str | None = None,
        weight_group: int = DEFAULT_GROUP,
        engine: str | None = None,
        recompute_dispatch: bool = False,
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
        self.recompute_dispatch = require_bool("recompute_dispatch", recompute_dispatch)
        self.precision = precision
        self.quantize_combine = require_bool("quantize_combine", quantize_combine)
        self._require_compatible_options()

    def _require_compatible_options(self) -> None:
        """Each may be assigned later, so a call checks them again."""
        exchange = self.exchange
        require_precision(self.precision, exchange, self.weight_format)
        if self.precision and self.quantize not in (None, "fp8"):
            raise InputError(
                f"quantize is {self.quantize!r}, but precision='fp8' has a format of its own; it"
                " must be None"
            )
        for name in ("recompute_dispatch", "quantize_combine"):
            if getattr(self, name) and type(self.activation) is not Activation:
                raise InputError(
                    f"{name} is True, but the activation is {self.activation!r}; it must be one"
                    " that the GEMMs fuse"
                )
        if exchange.replicas:
            require_fused_for_replicas(self.activation)
        if self.quantize_combine:
            require_packed_sums(exchange)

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
        options = exchange._options(
            "expert", 1, static, max_tokens, capacity, self.quantize, None, True
        )
        forked = shared is not None and not is_compiling() and exchange._side_stream.fork()
        try:
            up, down, bias = self._projection(0), self._projection(1), None
            if (
                self.precision
                or self.recompute_dispatch
                or self.quantize_combine
                or exchange.replicas
            ):
                self._require_compatible_options()
            if shared is not None:
                x = exchange._checks.dispatch(x, topk_idx, topk_weights, None, options.fp8)
                unchanged = Pending(None, (x, topk_idx, topk_weights) if forked else ())
                bias = require_tensor("shared's result", shared(x), x.shape, None, x.device)
                bias = bias.to(exchange.dtype)
                unchanged.wait()
        except Exception as error:
            exchange._experts_layer.refuse(Phase.PLAN, error, options.static)
        inputs = x, topk_idx, topk_weights, bias
        if self.precision:
            precision = in_fp8(self, options.static, self.quantize_combine)
        else:
            precision = Precision(scales_by_row(options.fp8), self.quantize_combine)
        how = self.activation, self.engine, options, precision, forked, self.recompute_dispatch
        out = run_experts(exchange, inputs, up, down, *how, self._placement.table)
        self._require_master_weights(out)
        return out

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
            + ("" if self.precision is None else f", precision={self.precision!r}")
        )


def require_fused_for_replicas(activation: Function) -> None:
    if type(activation) is not Activation:
        raise InputError(
            f"the exchange has replicas, but the activation is {activation!r}; it must be one that"
            " the GEMMs fuse"
        )


def run_experts(
    exchange: Exchange,
    inputs: tuple[Tensor, Tensor, Tensor | None, Tensor | None],
    up: Projection,
    down: Projection,
    activation: Function,
    engine: str | None,
    options: Options,
    precision: Precision,
    forked: bool = False,
    recompute_dispatch: bool = False,
    table: Tensor | None = None,
) -> Tensor:
    """As `ep.moe.experts.run`, for any activation."""
    x, ids, weights, bias = inputs
    if type(activation) is Activation:  # a subclass may compute something else
        inputs = exchange._traceable(x, ids, weights, None, options, True), ids, weights, bias
        how = activation, engine, options, precision, forked, recompute_dispatch
        return fused.run(exchange, inputs, up, down, *how, table)
    sent = x, ids, weights, None, options._replace(fp8=precision.rows), table
    batch = (
        exchange._side_stream.join(exchange._dispatch, sent)
        if forked
        else exchange._dispatch(*sent)
    )
    layer = up, down, activation, engine, precision
    return combined(exchange, batch, lambda: unfused(batch, *layer), bias)


def unfused(
    batch: Batch,
    up: Projection,
    down: Projection,
    activation: Function,
    engine: str | None,
    precision: Precision,
) -> Tensor:
    """The experts' results for a batch in the expert layout."""
    offsets, width = batch.offsets, inputs_of(down.weights)
    assert offsets is not None
    valid_rows = offsets[-1] if batch.route.static else None
    inner = activate(activation, linear.first(batch, up, engine, precision), width, valid_rows)
    return linear.last(batch, inner, down, engine, precision)


def combined(
    exchange: Exchange, batch: Batch, experts: Callable[[], Tensor], bias: Tensor | None = None
) -> Tensor:
    """The weighted sums of the experts' results. If those fail on one rank, all ranks raise."""
    try:
        y = experts()
    except Exception as error:
        exchange._layer.refuse(Phase.COMBINE_START, error, batch.route.static, batch.route.plan)
    return exchange.combine(y, batch.route, weights=batch.weights, bias=bias)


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
