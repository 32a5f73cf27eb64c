"""Runs an experts module of transformers on the rows that an exchange brings.

T tokens, H hidden, I intermediate, L experts on this rank, K top-k.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import activations
from transformers.integrations.moe import _default_apply_gate

from ep._base.errors import InputError
from ep._core import Phase
from ep.compat.transformers.exchanges import ALONE, reserve_replicas
from ep.compat.transformers.weights import count_experts, gemm_dtype, precision_of, projection
from ep.exchange.batch import Batch
from ep.exchange.exchange import Exchange
from ep.gemm.activations import Activation
from ep.moe.operands import inputs_of
from ep.nn.activations import Function
from ep.nn.experts import combined, require_fused_for_replicas, run_experts, unfused

NAME = "ep"

# By exact type, since a subclass may compute something else.
_FUSED_GATES = {
    nn.SiLU: Activation("swiglu"),
    activations.SiLUActivation: Activation("swiglu"),
    activations.GELUActivation: Activation("geglu"),
    activations.GELUTanh: Activation("geglu_tanh"),
    activations.NewGELUActivation: Activation("geglu_tanh"),
}
_SWIGLU, _RELU2 = Activation("swiglu"), Activation("relu2")
# By the file that has the module's gate.
_GPT_OSS = "transformers.models.gpt_oss.modeling_gpt_oss"
_DEEPSEEK_V4 = "transformers.models.deepseek_v4.modeling_deepseek_v4"
_FP8 = "transformers.integrations.finegrained_fp8"


def experts_forward(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """[T, H] to [T, H], on this rank's experts. An exchange of one rank sorts and sums the rows."""
    experts = count_experts(module)
    x = hidden_states.to(gemm_dtype(module, hidden_states))
    # transformers marks the slots of other ranks' experts with L.
    ids = top_k_index.masked_fill(top_k_index >= experts, -1)
    exchange = ALONE.get(experts, ids.shape[-1], x)
    most = static_tokens(exchange, x.shape[0])
    out = on_gemms(module, exchange, x, ids, top_k_weights, most)
    return out.to(hidden_states.dtype)


def static_tokens(exchange: Exchange, tokens: int) -> int | None:
    """A call's `max_tokens`, if it is small enough to be static."""
    assert exchange.max_tokens is not None
    return tokens if 0 < tokens <= exchange.max_tokens else None


def on_gemms(
    module: Any,
    exchange: Exchange,
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    max_tokens: int | None,
    table: Tensor | None = None,
) -> Tensor:
    """With ep's GEMMs, which read the module's parameters where they lie.

    It is static if `max_tokens` is given.
    """
    options = exchange._options(
        "expert", 1, max_tokens is not None, max_tokens, None, None, None, True
    )
    try:
        experts, hidden = len(exchange.local_experts), exchange.hidden
        down = projection(module, "down_proj", x, (experts, hidden, None))
        inner = inputs_of(down.weights)
        name, outputs = ("gate_up_proj", 2 * inner) if module.has_gate else ("up_proj", inner)
        up, activation = (
            projection(module, name, x, (experts, outputs, hidden)),
            activation_of(module),
        )
        precision = precision_of(module, exchange, up, options.static)
        has_norm, balances = getattr(module, "has_post_expert_norm", False), _balances(exchange)
        if balances:
            require_fused_for_replicas(module._apply_post_expert_norm if has_norm else activation)
    except Exception as error:
        exchange._experts_layer.refuse(Phase.PLAN, error, options.static)
    if balances:
        reserve_replicas(exchange._experts_name, int(outputs), int(inner))
    if not has_norm:
        inputs = x, ids, weights, None
        return run_experts(
            exchange, inputs, up, down, activation, None, options, precision, table=table
        )
    batch = exchange._dispatch(x, ids, weights, None, options._replace(fp8=precision.rows), table)

    def normalized() -> Tensor:
        y = unfused(batch, up, down, activation, None, precision)
        return _on_each_row(module._apply_post_expert_norm, y, batch)

    return combined(exchange, batch, normalized)


def _balances(exchange: Exchange) -> bool:
    return exchange._experts_name != exchange._name


def on_own_forward(
    forward: Callable[[Tensor, Tensor, Tensor], Tensor],
    exchange: Exchange,
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    max_tokens: int | None,
    table: Tensor,
) -> Tensor:
    """With any other `experts_implementation`: each row is a token that names one expert."""
    if _balances(exchange):
        raise InputError(f"replicas need experts_implementation={NAME!r}")

    def run(rows: Tensor, ids: Tensor) -> Tensor:
        return forward(rows, ids[:, None], rows.new_ones((rows.shape[0], 1)))

    options = exchange._options("expert", 1, max_tokens is not None, max_tokens, None, None)
    batch = exchange._dispatch(x, ids, weights, None, options, table)
    return combined(exchange, batch, lambda: _on_each_row(run, batch.x, batch))


def activation_of(module: Any) -> Function:
    """One that the GEMMs fuse, where it is known to be the same; else the model's own."""
    function: Function = module._apply_gate if module.has_gate else module.act_fn
    if not module.has_gate:
        return _RELU2 if type(function) is activations.ReLUSquaredActivation else function
    gate = getattr(function, "__func__", None)
    if gate is _default_apply_gate:
        return _FUSED_GATES.get(type(module.act_fn), function)
    origin = None if gate is None else gate.__module__
    if origin == _GPT_OSS:
        return Activation("clamped_glu", True, module.alpha, module.limit)
    if origin == _FP8 and module.gate_softcap is not None:
        return Activation("situ", beta=module.gate_softcap, linear_beta=module.up_softcap)
    if origin == _FP8 and module.swiglu_alpha is not None:
        return Activation("clamped_glu", False, module.swiglu_alpha, module.limit)
    if origin in (_FP8, _DEEPSEEK_V4):
        plain = _FUSED_GATES.get(type(module.act_fn), function)
        if module.limit is None:
            return plain
        if plain == _SWIGLU and not getattr(module, "limit_after_act", False):
            return Activation("clamped_swiglu", limit=module.limit)
    return function


def _on_each_row(
    function: Callable[[Tensor, Tensor], Tensor], rows: Tensor, batch: Batch
) -> Tensor:
    """Calls a model's function of rows and their local experts, which must see nothing unusual."""
    assert batch.offsets is not None
    count, last = rows.shape[0], batch.route.local_experts - 1
    # With no rows it might fail, or leave its parameters without the gradient that FSDP awaits.
    spare = not batch.route.static and (torch.compiler.is_compiling() or count == 0)
    if spare:
        rows = torch.cat([rows, rows.new_ones((1, rows.shape[1]))])
    numbers = torch.arange(rows.shape[0], dtype=torch.int32, device=rows.device)
    ids = torch.searchsorted(batch.offsets, numbers, right=True) - 1
    if batch.route.static:  # surplus rows, and their gradients, may hold NaN
        valid = (ids <= last)[:, None]
        result = torch.where(valid, function(torch.where(valid, rows, 1), ids.clamp(max=last)), 0)
    else:
        result = function(rows, ids.clamp(max=last))[:-1] if spare else function(rows, ids)
    return result.to(rows.dtype)
