"""Expert layers and routers in f64, in one process."""

import torch

from ep.testing.layers import ACTIVATIONS, layer
from ep.testing.layers import clamped_glu as clamped_glu

# Relative to a row's largest value: a few roundings in a row, and for f32 the order of sums.
TOLERANCES = {torch.bfloat16: 3e-2, torch.float16: 4e-3, torch.float32: 2e-5}


def make_weights(experts, hidden, intermediate, dtype, *, bias=False, gated=True, seed=0):
    """The parameters of all experts, scaled so that outputs stay near 1."""
    generator = torch.Generator().manual_seed(seed)

    def normal(*shape, scale):
        return (torch.randn(experts, *shape, generator=generator) * scale).to(dtype)

    up, outputs = ("gate_up_proj", 2 * intermediate) if gated else ("up_proj", intermediate)
    weights = {
        up: normal(outputs, hidden, scale=hidden**-0.5),
        "down_proj": normal(hidden, intermediate, scale=intermediate**-0.5),
    }
    if bias:
        weights[f"{up}_bias"] = normal(outputs, scale=0.5)
        weights["down_proj_bias"] = normal(hidden, scale=0.5)
    return weights


def feed_forward(weights, x, ids, topk_weights, activation=ACTIVATIONS["swiglu"]):
    count = len(weights["down_proj"])
    experts = ({name: value[e] for name, value in weights.items()} for e in range(count))
    shares = torch.ones(ids.shape) if topk_weights is None else topk_weights
    return layer(enumerate(experts), x.double(), ids, shares, activation)


def route(
    weight,
    x,
    top_k,
    *,
    score="softmax",
    normalize=True,
    scale=1.0,
    groups=1,
    top_groups=1,
    group_score="top2",
    bias=0.0,
):
    """Ids, weights and all experts' probabilities. The choice is made token by token."""
    logits = x.double() @ weight.double().T
    scores = logits.softmax(1) if score == "softmax" else logits.sigmoid()
    size, rated = len(weight) // groups, {"top2": 2, "max": 1}[group_score]
    chosen = []
    for row in (scores + bias).tolist():
        ratings = [sum(sorted(row[g * size : (g + 1) * size])[-rated:]) for g in range(groups)]
        best = sorted(range(groups), key=ratings.__getitem__)[-top_groups:]
        allowed = [expert for expert in range(len(row)) if expert // size in best]
        chosen.append(sorted(allowed, key=row.__getitem__, reverse=True)[:top_k])
    ids = torch.tensor(chosen, dtype=torch.int64).reshape(-1, top_k)
    weights = scores.gather(1, ids)
    if normalize:
        weights = weights / weights.sum(1, keepdim=True)
    return ids, weights * scale, scores / scores.sum(1, keepdim=True)


def balance_loss(ids, probabilities):
    experts = probabilities.shape[1]
    shares = torch.bincount(ids.flatten(), minlength=experts).double() / max(ids.numel(), 1)
    return experts * shares @ probabilities.sum(0) / max(len(ids), 1)


def has_moved(model):
    layers = (each for each in model.modules() if hasattr(each, "_placement"))
    return any(layer._placement.has_moved for layer in layers)


def leaf(tensor):
    return tensor.detach().to("cpu", torch.float64, copy=True).requires_grad_()


def assert_near_overall(found, expected, dtype, name="the gradient"):
    """For sums over many rows, whose errors follow the largest terms and not their own size."""
    assert found is not None, f"{name} is None"
    assert found.shape == expected.shape, f"{name} has shape {found.shape}, not {expected.shape}"
    if expected.numel():
        error = (found.detach().to(expected) - expected).abs().max()
        bound = TOLERANCES[dtype] * expected.abs().max()
        assert error <= bound, f"{name} is off by {error:.3g}; the bound is {bound:.3g}"


def assert_near(found, expected, dtype):
    assert (found.dtype, found.shape) == (dtype, expected.shape)
    error = (found.detach().to(expected) - expected).abs()
    bound = TOLERANCES[dtype] * expected.abs().amax(1, keepdim=True).clamp(min=1)
    assert (error <= bound).all(), f"the error is {(error / bound).max():.3g} times its bound"
