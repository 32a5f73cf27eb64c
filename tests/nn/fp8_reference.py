"""What a layer computes in FP8, in f64 and in one process. It uses nothing from ep's GEMMs."""

import torch
import torch.nn.functional as F

from ep.testing import reference
from ep.testing.layers import ACTIVATIONS


def by_row(values, fp8):
    """With a power of two for each 128 columns. The reference's floor is out of the way."""
    small, scales = reference.quantize(values.float() * 2.0**60, fp8, 128, pow2=True)
    return small.double() * scales.repeat_interleave(128, -1)[:, : values.shape[1]] * 2.0**-60


def by_block(weights, fp8):
    (outputs, inputs), largest = weights.shape, torch.finfo(fp8).max
    padded = F.pad(weights.float(), (0, -inputs % 128, 0, -outputs % 128))
    blocks = padded.unflatten(1, (-1, 128)).unflatten(0, (-1, 128))
    scales = blocks.abs().amax((1, 3), keepdim=True) / largest
    values = (blocks / scales).clamp(-largest, largest).to(fp8).double() * scales
    return values.view(padded.shape)[:outputs, :inputs]


def step(weights, x, ids, topk_weights, grad, fp8):
    """The result and all gradients, for SwiGLU in f32. Rows are in the order of the tokens."""
    x, grad = by_row(x, fp8), by_row(grad, fp8)
    found = {"out": torch.zeros_like(x), "x": torch.zeros_like(x)}
    found["topk_weights"] = torch.zeros(ids.shape, dtype=torch.float64)
    found |= {name: torch.zeros_like(value).double() for name, value in weights.items()}

    def by_column(values):
        return by_row(values.T, fp8).T

    def swiglu(values):
        return ACTIVATIONS["swiglu"](*values.chunk(2, 1))

    for expert in ids[ids >= 0].unique().tolist():
        tokens, slots = torch.where(ids == expert)
        up, down = (by_block(weights[name][expert], fp8) for name in ("gate_up_proj", "down_proj"))
        shares, sums = topk_weights[tokens, slots, None].double(), x[tokens] @ up.T
        found["out"].index_add_(0, tokens, by_row(swiglu(sums), fp8) @ down.T * shares)
        kept, for_inner = by_row(sums, fp8).requires_grad_(), grad[tokens] @ down
        inner = swiglu(kept)
        (before,) = torch.autograd.grad(inner, kept, for_inner * shares)
        found["topk_weights"][tokens, slots] = (inner.detach() * for_inner).sum(1)
        found["x"].index_add_(0, tokens, by_row(before, fp8) @ up)
        found["down_proj"][expert] = by_column(grad[tokens]).T @ by_column(inner.detach() * shares)
        found["gate_up_proj"][expert] = by_column(before).T @ by_column(x[tokens])
    return found
