"""The router as an op: a GEMM, and one call for the kernels of csrc/fused.

The arguments have been checked.

    options: top_k, whether scores are sigmoids, normalize, scale, groups, top_groups, whether a
        group's two best scores rate it, whether sequences are balanced, and the two coefficients.
    sequences: into how many sets the tokens fall, each balanced on its own.
    loss_scale, key: None for a call without losses. The key finds the router's `State`.
    is_global: whether the losses are those of all ranks' tokens.
    epoch: goes back to `State.loss_gradient`.
    load, logged: are written in place, so only a call that nothing watches can have them. Another
        asks for `counts`, and records those and its `losses` itself.

`losses` holds the total, the balancing loss and the z-loss, and then what their gradient needs.
"""

import weakref
from collections.abc import Sequence
from typing import Any, NoReturn, Protocol

import torch
from torch import Tensor

from ep._base import torch_private
from ep._base.backends import load_router
from ep._base.errors import Error
from ep.exchange.op import Op

_LOSSES = 4  # kShares
_RANK_SUMS = 4  # kExpertSums
_Results = tuple[Tensor | None, ...]


class State(Protocol):
    def add_over_ranks(self, values: Tensor) -> None: ...

    def loss_gradient(self, given: Tensor | None, epoch: int) -> Tensor | None: ...


# Ops find a state by a tensor, since any other argument compiles each layer anew.
_states: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


def new_key(state: State, device: torch.device) -> Tensor:
    key = torch.empty((), dtype=torch.int64, device=device)
    _states[key.data_ptr()] = state
    return key.fill_(key.data_ptr())


def find_state(key: Tensor) -> Any:
    """The key also holds its own address, since a saved-tensor hook may give back a copy."""
    return _states.get(key.data_ptr()) or _states[int(key)]


def empty_rank_sums(experts: int, by_sequence: bool, device: torch.device) -> Tensor:
    """What a rank that has failed before its call adds to the sum over the ranks."""
    count = _RANK_SUMS + (0 if by_sequence else 2 * experts)
    return torch.zeros(count, dtype=torch.float32, device=device)


def _multiply(a: Tensor, b: Tensor) -> Tensor:
    """In the type of `a`. Autocast leaves calls with `out` alone."""
    if b.dtype is not a.dtype:
        b = b.to(a.dtype)
    if torch.is_autocast_enabled("cuda" if a.is_cuda else "cpu"):
        return torch.mm(a, b, out=a.new_empty(a.shape[0], b.shape[1]))
    return torch.mm(a, b)


def _rows(x: Tensor) -> Tensor:
    return x if x.dim() == 2 else x.reshape(-1, x.shape[-1])


def _per_token(rows: Tensor, like: Tensor) -> Tensor:
    """In place, since autograd would forbid writing to a view."""
    return rows if like.dim() == 2 else rows.resize_(*like.shape[:-1], rows.shape[1])


def _logits(rows: Tensor, weight: Tensor) -> Tensor:
    """Products of 16-bit values are exact in f32, so tensor cores lose nothing of them."""
    if rows.is_cuda and (logits := load_router(rows.device).small_logits(rows, weight)) is not None:
        return logits
    dtype = rows.dtype
    sums_in_f32 = dtype is torch.bfloat16 or (
        dtype is torch.float16 and not torch.backends.cuda.matmul.allow_fp16_accumulation
    )
    # Not every build of torch for ROCm gives an f32 result from 16 bits.
    if sums_in_f32 and dtype is weight.dtype and rows.is_cuda and not torch.version.hip:
        return torch.mm(rows, weight.T, torch.float32)
    return _multiply(rows.float(), weight.T)


def _route(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    options: Any,
    sequences: int,
    loss_scale: Tensor | None,
    key: Tensor | None,
    is_global: bool,
    epoch: int,
    load: Tensor | None,
    logged: Tensor | None,
    gives_counts: bool,
) -> _Results:
    logits, counts = _logits(_rows(x), weight), None
    if gives_counts:
        load = counts = logits.new_zeros(len(weight), dtype=torch.int64)
    if bias is not None:
        bias = bias.float().contiguous()
    if mask is not None:
        mask = mask.contiguous()
    add_over_ranks = find_state(key).add_over_ranks if key is not None and is_global else None
    ids, weights, loss, losses = load_router(logits.device).forward(
        logits, options, sequences, bias, mask, load, logged, loss_scale, add_over_ranks
    )
    return _per_token(weights, x), _per_token(ids, x), loss, losses, logits, counts


def _fake_route(x: Tensor, weight: Tensor, *rest: Any) -> _Results:
    _, _, options, sequences, loss_scale, *_, gives_counts = rest
    experts, slots = weight.shape[0], (*x.shape[:-1], options[0])

    def floats(*shape: int) -> Tensor:
        return x.new_empty(shape, dtype=torch.float32)

    return (
        floats(*slots),
        x.new_empty(slots, dtype=torch.int64),
        *(
            (None, None)
            if loss_scale is None
            else (floats(), floats(_LOSSES + sequences * experts))
        ),
        floats(x.numel() // x.shape[-1], experts),
        x.new_empty(experts, dtype=torch.int64) if gives_counts else None,
    )


def _route_backward(
    x: Tensor | None,
    weight: Tensor | None,
    logits: Tensor,
    ids: Tensor,
    losses: Tensor | None,
    mask: Tensor | None,
    key: Tensor | None,
    grad_weights: Tensor | None,
    grad_loss: Tensor | None,
    options: Any,
    sequences: int,
    epoch: int,
    is_bf16: bool,
) -> _Results:
    """The gradient of x needs `weight`, and that of the weight `x`."""
    if key is not None:
        grad_loss = find_state(key).loss_gradient(grad_loss, epoch)
    if grad_weights is not None:
        grad_weights = grad_weights.contiguous()
    grad = load_router(logits.device).backward(
        logits, options, sequences, ids, losses, grad_weights, grad_loss, is_bf16
    )
    if x is not None and mask is not None:
        x = torch.where(mask[..., None], x, 0)  # padding may hold NaN
    return (
        None if weight is None else _per_token(_multiply(grad, weight), ids),
        None if x is None else _multiply(grad.T, _rows(x)),
    )


def _fake_route_backward(
    x: Tensor | None, weight: Tensor | None, logits: Tensor, ids: Tensor, *rest: Any
) -> _Results:
    dtype = torch.bfloat16 if rest[-1] else torch.float32
    return (
        None if weight is None else ids.new_empty((*ids.shape[:-1], weight.shape[1]), dtype=dtype),
        None if x is None else ids.new_empty((logits.shape[1], x.shape[-1]), dtype=dtype),
    )


route = Op(
    "route(Tensor x, Tensor weight, Tensor? bias, Tensor? mask, Scalar[] options, SymInt sequences,"
    " Tensor? loss_scale, Tensor? key, bool is_global, int epoch, Tensor? load, Tensor? logged,"
    " bool gives_counts) -> (Tensor weights, Tensor ids, Tensor? loss, Tensor? losses,"
    " Tensor logits, Tensor? counts)",
    _route,
    _fake_route,
)
route_backward = Op(
    "route_backward(Tensor? x, Tensor? weight, Tensor logits, Tensor ids, Tensor? losses,"
    " Tensor? mask, Tensor? key, Tensor? grad_weights, Tensor? grad_loss, Scalar[] options,"
    " SymInt sequences, int epoch, bool is_bf16) -> (Tensor?, Tensor?)",
    _route_backward,
    _fake_route_backward,
)


def _save(ctx: Any, inputs: Sequence[Any], output: _Results) -> None:
    x, weight, _, mask, options, sequences, _, key, _, epoch, *_ = inputs
    _, ids, _, losses, logits, _ = output
    # The logits' gradient stays in f32 for f16, in which that of the losses would underflow.
    ctx.rest = options, sequences, epoch, x.dtype is weight.dtype is torch.bfloat16
    ctx.key = key
    ctx.mark_non_differentiable(*((logits,) if losses is None else (logits, losses)))
    ctx.set_materialize_grads(False)
    factors = x if weight.requires_grad else None, weight if x.requires_grad else None
    ctx.save_for_backward(*factors, logits, ids, losses, mask)


def _gradients(
    ctx: Any, grad_weights: Tensor | None, _: None, grad_loss: Tensor | None, *rest: None
) -> _Results:
    x, weight, *saved = ctx.saved_tensors
    # A zero-bubble schedule makes one pass for x, and later one for the weight.
    for_x, for_weight = torch_private.wanted_now(ctx, [True, True])
    factors = x if for_weight else None, weight if for_x else None
    gradients = route_backward(*factors, *saved, ctx.key, grad_weights, grad_loss, *ctx.rest)
    return *gradients, *[None] * (len(ctx.needs_input_grad) - 2)


def _no_second_derivative(ctx: Any, *gradients: Tensor) -> NoReturn:
    raise Error("ep has no second derivatives")


route.set_gradient(_gradients, _save)
route_backward.set_gradient(_no_second_derivative)
