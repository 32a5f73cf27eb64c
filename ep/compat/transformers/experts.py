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
from ep.compat.transformers.exchanges import ALONE
from ep.exchange.batch import Batch
from ep.exchange.exchange import Exchange
from ep.exchange.tensors import require_tensor
from ep.gemm.activations import Activation
from ep.moe.operands import Projection
from ep.nn.activations import Function
from ep.nn.arguments import is_plain
from ep.nn.experts import combined, run_experts, unfused

NAME = "ep"

# By exact type, since a subclass may compute something else.
_FUSED_GATES = {
    nn.SiLU: Activation("swiglu"),
    activations.SiLUActivation: Activation("swiglu"),
    activations.GELUActivation: Activation("geglu"),
    activations.GELUTanh: Activation("geglu_tanh"),
    activations.NewGELUActivation: Activation("geglu_tanh"),
}
_RELU2 = Activation("relu2")
_GPT_OSS = "transformers.models.gpt_oss.modeling_gpt_oss"


def experts_forward(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """[T, H] to [T, H], on this rank's experts. An exchange of one rank sorts and sums the rows."""
    experts = module.down_proj.shape[0]
    x = hidden_states.to(gemm_dtype(module, hidden_states))
    # transformers marks the slots of other ranks' experts with L.
    ids = top_k_index.masked_fill(top_k_index >= experts, -1)
    exchange = ALONE.get(experts, ids.shape[-1], x)
    most = static_tokens(exchange, x.shape[0])
    out = on_gemms(module, exchange, x, ids, top_k_weights, most)
    return out.to(hidden_states.dtype)


def gemm_dtype(module: Any, x: Tensor) -> torch.dtype:
    weights = module.down_proj
    if not isinstance(weights, Tensor) or not is_plain(weights.dtype):
        raise InputError(
            f"{type(module).__name__} has quantised weights, and experts_implementation="
            f'"{NAME}" takes those of 16 or 32 bits; use another, or load them dequantised'
        )
    if torch.is_autocast_enabled(x.device.type):
        return torch.get_autocast_dtype(x.device.type)
    return weights.dtype


def static_tokens(exchange: Exchange, tokens: int) -> int | None:
    """A call's `max_tokens`, if it is small enough to be static."""
    assert exchange.max_tokens is not None
    return tokens if 0 < tokens <= exchange.max_tokens else None


def on_gemms(
    module: Any, exchange: Exchange, x: Tensor, ids: Tensor, weights: Tensor, max_tokens: int | None
) -> Tensor:
    """With ep's GEMMs, which read the module's parameters where they lie.

    It is static if `max_tokens` is given.
    """
    options = exchange._options("expert", 1, max_tokens is not None, max_tokens, None, None)
    try:
        experts, hidden = len(exchange.local_experts), exchange.hidden
        down = _projection(module, "down_proj", x, (experts, hidden, None))
        inner = down.weights.shape[2]
        name, outputs = ("gate_up_proj", 2 * inner) if module.has_gate else ("up_proj", inner)
        up, activation = (
            _projection(module, name, x, (experts, outputs, hidden)),
            activation_of(module),
        )
    except Exception as error:
        exchange._layer.refuse(Phase.PLAN, error, options.static)
    if not getattr(module, "has_post_expert_norm", False):
        return run_experts(exchange, (x, ids, weights, None), up, down, activation, None, options)
    batch = exchange._dispatch(x, ids, weights, None, options)

    def normalized() -> Tensor:
        y = unfused(batch, up, down, activation, None)
        return _on_each_row(module._apply_post_expert_norm, y, batch)

    return combined(exchange, batch, normalized)


def on_own_forward(
    forward: Callable[[Tensor, Tensor, Tensor], Tensor],
    exchange: Exchange,
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    max_tokens: int | None,
) -> Tensor:
    """With any other `experts_implementation`: each row is a token that names one expert."""

    def run(rows: Tensor, ids: Tensor) -> Tensor:
        return forward(rows, ids[:, None], rows.new_ones((rows.shape[0], 1)))

    batch = exchange.dispatch(x, ids, weights, static=max_tokens is not None, max_tokens=max_tokens)
    return combined(exchange, batch, lambda: _on_each_row(run, batch.x, batch))


def activation_of(module: Any) -> Function:
    """One that the GEMMs fuse, where it is known to be the same; else the model's own."""
    function: Function = module._apply_gate if module.has_gate else module.act_fn
    if not module.has_gate:
        return _RELU2 if type(function) is activations.ReLUSquaredActivation else function
    gate = getattr(function, "__func__", None)
    if gate is _default_apply_gate:
        return _FUSED_GATES.get(type(module.act_fn), function)
    if gate is not None and gate.__module__ == _GPT_OSS:
        return Activation("clamped_glu", True, module.alpha, module.limit)
    return function


def _projection(
    module: Any, name: str, rows: Tensor, shape: tuple[int, int, int | None]
) -> Projection:
    stored = (shape[0], shape[2], shape[1]) if module.is_transposed else shape
    weights = require_tensor(name, getattr(module, name), stored, None, rows.device).to(rows.dtype)
    bias = None
    if module.has_bias:
        bias = getattr(module, f"{name}_bias")
        require_tensor(f"{name}_bias", bias, shape[:2], None, rows.device)
        bias = bias.to(rows.dtype).contiguous()
    return Projection(weights.mT if module.is_transposed else weights, None, bias)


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
