"""The experts as one op, with one autograd node. `forward` and `backward` have its two passes."""

import functools
from typing import Any

import torch
from torch import Tensor

from ep._base import torch_private
from ep._core import Phase
from ep.balance.replicas import Replicas
from ep.exchange import gradients, ops
from ep.exchange.checks import Options
from ep.exchange.exchange import Exchange
from ep.exchange.fp8 import PACKED
from ep.exchange.layer import find_layer
from ep.exchange.op import Op, is_watched, only_wanted
from ep.gemm import casts, ffn, fp8_ffn
from ep.gemm.activations import Activation
from ep.moe import backward as backward_pass
from ep.moe import operands
from ep.moe.backward import BackwardPass, Wanted
from ep.moe.forward import ForwardPass, Kept
from ep.moe.operands import Precision, Projection, weights_operand

_Results = tuple[Tensor | None, ...]
_NETWORK = (
    "Tensor up, Tensor? up_bias, Tensor down, Tensor? down_bias, Tensor? up_scales,"
    " Tensor? down_scales"
)
_GEMMS = "str kind, bool interleaved, float alpha, float limit, str? engine"
_PRECISION = "int fp8, bool packs_sums, bool caches_casts"
_activation = functools.lru_cache(Activation.of_constants)
# What the op keeps for the backward pass, which makes the other of the two again.
_NOTHING, _ROWS, _PREACTIVATION, _BOTH = range(4)
_FIELDS = len(Kept._fields)
_NO_HALF = (None,) * _FIELDS


def run(
    exchange: Exchange,
    inputs: tuple[Tensor, Tensor, Tensor | None, Tensor | None],
    up: Projection,
    down: Projection,
    activation: Activation,
    engine: str | None,
    options: Options,
    precision: Precision,
    forked: bool,
    recompute_dispatch: bool,
    table: Tensor | None,
) -> Tensor:
    """`inputs` are the tokens, their ids and weights, and a bias for the sums.

    If `forked`, the dispatch runs on the side stream, beside what the current one has been given.
    `table` is as in `ep.exchange.ops`.
    """
    keep, anchor = _NOTHING, None
    if torch.is_grad_enabled():
        keep, anchor = _PREACTIVATION if recompute_dispatch else _BOTH, exchange._anchor(inputs[0])
        if up.scales is not None:
            keep = _BOTH  # of which frozen weights need only the preactivation
        elif is_watched() and torch_private.is_checkpointing_selectively():
            keep = _ROWS  # since it saves all results of a communication op, or none
    network = up.weights, up.bias, down.weights, down.bias, up.scales, down.scales
    gemms = activation.kind, activation.interleaved, *activation.constants, engine
    sizes = options.static, options.max_tokens, options.capacity
    how = *gemms, keep, forked, *sizes, *precision, table, exchange._experts_name
    out: Tensor = forward(*inputs, anchor, *network, *how)[0]
    return out


def _forward(
    x: Tensor,
    ids: Tensor,
    weights: Tensor | None,
    bias: Tensor | None,
    anchor: Tensor | None,
    up: Tensor,
    up_bias: Tensor | None,
    down: Tensor,
    down_bias: Tensor | None,
    up_scales: Tensor | None,
    down_scales: Tensor | None,
    *rest: Any,
) -> _Results:
    engine, keep, forked, static, max_tokens, capacity = rest[4:10]
    layer, precision = find_layer(rest[-1]), Precision(*rest[10:-2])
    first_gemm, second_gemm = (
        Projection(up, up_scales, up_bias),
        Projection(down, down_scales, down_bias),
    )
    keeps = bool(keep & _ROWS) and up_scales is None, keep >= _PREACTIVATION
    how = _activation(*rest[:4]), engine, precision, static, capacity
    made = ForwardPass(layer, first_gemm, second_gemm, *how, *keeps, rest[-2])
    with layer.communicator.lock:
        out = made.run((x, ids, weights), bias, max_tokens, forked)
    if keep == _NOTHING:
        return out, *_NO_HALF, *_NO_HALF
    first = made.kept[0]
    if static or not layer.may_split:
        return out, *first, *_NO_HALF
    return out, *first, *(made.kept[1] if made.halves > 1 else map(_emptied, first))


def _emptied(tensor: Tensor | None) -> Tensor | None:
    """A compiler has been promised a second half, before it was known whether there is one."""
    return None if tensor is None else tensor.new_empty((0, *tensor.shape[1:]))


def _fake_forward(x: Tensor, ids: Tensor, weights: Tensor | None, *rest: Any) -> _Results:
    up, up_scales, keep, layer = rest[2], rest[6], rest[13], find_layer(rest[-1])
    out = x.new_empty(x.shape)
    if keep == _NOTHING:
        return out, *_NO_HALF, *_NO_HALF
    static, max_tokens, capacity = rest[15:18]
    options = Options("expert", 1, static, max_tokens, capacity, 0)

    def empty(rows: int, width: int) -> Tensor:
        return (
            casts.empty_packed(x, rows, width) if rest[18] == PACKED else x.new_empty((rows, width))
        )

    def kept() -> Kept:
        got = ops.fake_received(layer, x, weights is not None, options)
        count, keeps_rows = got.x.shape[0], keep & _ROWS and up_scales is None
        return Kept(
            *(got.plan, got.arrivals, got.tie, got.host_counts, got.weights),
            x.new_empty(count, dtype=torch.int32),
            empty(got.arrivals.shape[0], x.shape[1]) if keeps_rows else None,
            empty(count, up.shape[1]) if keep >= _PREACTIVATION else None,
        )

    if static or not layer.may_split:
        return out, *kept(), *_NO_HALF
    return out, *_fake_half(kept()), *_fake_half(kept())


def _fake_half(kept: Kept) -> Kept:
    """Its tokens are not known, and it may be emptied."""
    size = torch.library.get_ctx().new_dynamic_size
    assert kept.host_counts is not None
    return kept._replace(
        plan=kept.plan.new_empty(size()),
        tie=kept.tie.new_empty((size(), size(), 0)),
        host_counts=kept.host_counts.new_empty(size()),
    )


forward = Op(
    f"experts(Tensor x, Tensor ids, Tensor? weights, Tensor? bias, Tensor? anchor, {_NETWORK},"
    f" {_GEMMS}, int keep, bool forked, bool static,"
    f" SymInt? max_tokens, SymInt? capacity, {_PRECISION}, Tensor? table,"
    " str exchange)"
    f" -> (Tensor{', Tensor?' * 2 * _FIELDS})",
    _forward,
    _fake_forward,
    collective=True,
)


def _backward(
    grad: Tensor,
    x: Tensor | None,
    kept: list[Any],
    up: Tensor,
    up_bias: Tensor | None,
    down: Tensor,
    down_bias: Tensor | None,
    up_scales: Tensor | None,
    down_scales: Tensor | None,
    *rest: Any,
) -> _Results:
    """The gradients of the anchor, the tokens and their weights; then the parameters'."""
    engine, precision, (wanted, _, static, exchange) = rest[4], Precision(*rest[5:8]), rest[8:]
    layer, wanted, halves = find_layer(exchange), Wanted(*wanted), _halves(kept)
    recipe = precision.recipe(layer)

    def prepared(half: Kept, grad: Tensor, x: Tensor | None) -> BackwardPass:
        groups = operands.groups_of(layer, half.plan, half.host_counts)
        sms = layer.gemm_sms(len(grad), len(halves) > 1)
        weights = weights_operand(up, up_scales), weights_operand(down, down_scales)
        replicas = Replicas(layer, half.plan) if layer.slots else None
        how = *weights, _activation(*rest[:4]), groups, half.weights, engine, sms, None, replicas
        steps = ffn.Backward(*how) if recipe is None else fp8_ffn.Backward(*how, recipe=recipe)
        route, biases = (*half[:3], "indexed", static), (up_bias, down_bias)
        return BackwardPass(layer, route, steps, half, wanted, grad, x, precision, biases, replicas)

    with layer.communicator.lock:
        try:
            x = None if x is None else x.to(grad.dtype)
            passes = list(map(prepared, halves, _split(grad, halves), _split(x, halves)))
        except Exception as error:
            layer.refuse(Phase.REDISPATCH, error, static, halves[0].plan)
        gradients = backward_pass.run(*passes)
    return halves[0].tie.new_empty(0) if wanted.tokens else None, *gradients


def _halves(kept: list[Any]) -> list[Kept]:
    first, second = Kept(*kept[:_FIELDS]), kept[_FIELDS:]
    return [first, Kept(*second)] if second and len(second[0]) else [first]


def _split(tokens: Tensor | None, halves: list[Kept]) -> Any:
    if tokens is None or len(halves) == 1:
        return tokens, tokens
    return tokens.split([len(half.tie) for half in halves])


def _fake_backward(grad: Tensor, x: Tensor | None, kept: list[Any], *rest: Any) -> _Results:
    up, down, (for_tokens, *wanted), first = rest[0], rest[2], rest[-4], Kept(*kept[:_FIELDS])
    slots = grad.shape[0], find_layer(rest[-1]).settings.top_k
    made = (
        first.tie.new_empty(0),
        grad.new_empty(grad.shape),
        None if first.weights is None else first.weights.new_empty(slots),
        *(ffn.empty_weight_gradient(weights, grad.dtype) for weights in (up, down)),
        *(grad.new_empty(weights.shape[:2]) for weights in (up, down)),
    )
    return tuple(
        each if kept else None for each, kept in zip(made, [for_tokens] * 3 + wanted, strict=True)
    )


backward = Op(
    f"experts_backward(Tensor grad, Tensor? x, Tensor?[] kept, {_NETWORK}, {_GEMMS},"
    f" {_PRECISION}, bool[] wanted, Tensor? table, bool static, str exchange)"
    f" -> (Tensor?{', Tensor?' * 6})",
    _backward,
    _fake_backward,
    collective=True,
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: _Results) -> None:
    keep, _, static, _, _, *precision, table, exchange = inputs[16:]
    gradients.save_table(ctx, table)
    ctx.is_tensor = [each is not None for each in inputs[:9]]
    ctx.gemms = *inputs[11:16], *precision
    ctx.tokens = inputs[0].shape[0]
    kept = list(output[1 : 1 + _FIELDS] if output[1 + _FIELDS] is None else output[1:])
    ctx.mark_non_differentiable(*[each for each in kept if each is not None])
    if keep == _BOTH and not ctx.needs_input_grad[5]:  # frozen experts need not keep their rows
        kept[Kept._fields.index("received") :: _FIELDS] = [None] * (len(kept) // _FIELDS)
    x = inputs[0] if keep == _PREACTIVATION else None
    gradients.save_route(ctx, (*kept[:3], static, exchange), *kept[3:], x, *inputs[5:11])


def _gradients(ctx: Any, grad: Tensor | None, *_: Any) -> _Results:
    table, saved = gradients.saved_table(ctx), ctx.saved_tensors
    (*kept, x), network = saved[:-6], saved[-6:]
    if grad is None:  # nothing has used the result on this rank
        grad = kept[0].new_zeros(
            (ctx.tokens, ctx.layer.settings.hidden), dtype=ctx.layer.settings.dtype
        )
    # A zero-bubble schedule makes one pass for the tokens, and later one for the experts.
    now = torch_private.wanted_now(ctx, ctx.is_tensor)
    wanted = [now[0] or now[2] or now[4], now[5], now[7], now[6], now[8]]
    if not any(wanted):
        return only_wanted(ctx, None, None, None, grad)
    anchor, x, weights, up, down, up_bias, down_bias = backward(
        grad, x, kept, *network, *ctx.gemms, wanted, table, *ctx.names
    )
    return only_wanted(ctx, x, None, weights, grad, anchor, up, up_bias, down, down_bias)


forward.set_gradient(_gradients, _save, results=1)
backward.set_gradient()
