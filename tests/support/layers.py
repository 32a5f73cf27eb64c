"""Expert layers in f64, in one process. It uses nothing from ep."""

import torch
import torch.nn.functional as F

ACTIVATIONS = {
    "swiglu": lambda gate, up: F.silu(gate) * up,
    "geglu": lambda gate, up: F.gelu(gate) * up,
}
# Relative to a row's largest value: a few roundings in a row, and for f32 the order of sums.
TOLERANCES = {torch.bfloat16: 3e-2, torch.float16: 4e-3, torch.float32: 2e-5}


def make_weights(experts, hidden, intermediate, dtype, *, bias=False, seed=0):
    """The parameters of all experts, scaled so that outputs stay near 1."""
    generator = torch.Generator().manual_seed(seed)

    def normal(*shape, scale):
        return (torch.randn(experts, *shape, generator=generator) * scale).to(dtype)

    weights = {
        "gate_up_proj": normal(2 * intermediate, hidden, scale=hidden**-0.5),
        "down_proj": normal(hidden, intermediate, scale=intermediate**-0.5),
    }
    if bias:
        weights["gate_up_proj_bias"] = normal(2 * intermediate, scale=0.5)
        weights["down_proj_bias"] = normal(hidden, scale=0.5)
    return weights


def feed_forward(weights, x, ids, topk_weights, activation=ACTIVATIONS["swiglu"]):
    out = torch.zeros(x.shape, dtype=torch.float64)
    for expert in range(len(weights["down_proj"])):
        own = {name: value[expert].double() for name, value in weights.items()}
        gate_up = F.linear(x.double(), own["gate_up_proj"], own.get("gate_up_proj_bias"))
        y = F.linear(activation(*gate_up.chunk(2, 1)), own["down_proj"], own.get("down_proj_bias"))
        share = (ids == expert).double() * (1 if topk_weights is None else topk_weights.double())
        out += share.sum(1, keepdim=True) * y
    return out


def assert_near(found, expected, dtype):
    assert (found.dtype, found.shape) == (dtype, expected.shape)
    error = (found.detach().to(expected) - expected).abs()
    bound = TOLERANCES[dtype] * expected.abs().amax(1, keepdim=True).clamp(min=1)
    assert (error <= bound).all(), f"the error is {(error / bound).max():.3g} times its bound"
