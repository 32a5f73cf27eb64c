"""Dispatch, experts with parameters, and combine, beside the same in one process and in f64.

T tokens, H hidden, K top-k, L local experts. Expert e computes tanh(x * gain[e]).
"""

from typing import NamedTuple

import torch

from support.trips import Trip, make_case, make_exchange

ALL_LAYOUTS = ("expert", "rank", "padded")


class Inputs(NamedTuple):
    x: torch.Tensor
    ids: torch.Tensor
    weights: torch.Tensor
    gain: torch.Tensor  # [L, H]
    upstream: torch.Tensor  # the result's gradient


class Outcome(NamedTuple):
    result: torch.Tensor
    x_grad: torch.Tensor
    weights_grad: torch.Tensor
    gain_grad: torch.Tensor


def make_small_exchange(group, **settings):
    defaults = {"num_experts": 8, "hidden": 16, "top_k": 3, "dtype": torch.float32}
    return make_exchange(group, **defaults | {"max_tokens": 12} | settings)


def routings(exchange, count, tokens):
    """Cases of one shape. The second goes wholly to rank 0, and the third nowhere."""
    cases = [make_case(exchange, tokens, seed=seed, skip=0.2) for seed in range(count)]
    for ids in cases[1].ids:
        ids.remainder_(exchange.placement.count(0))
    for ids in cases[2].ids:
        ids.fill_(-1)
    return cases


def experts(batch, gain):
    """Gives `y` and its row weights. Surplus rows are masked in both passes; nothing waits."""
    x, device = batch.x, gain.device
    if batch.topk_idx is not None:
        chosen = batch.topk_idx[..., None] == torch.arange(len(gain), device=device)
        member, shares = chosen.any(1), (chosen * batch.weights[..., None]).sum(1)
    elif x.ndim == 2:
        past_start = torch.arange(x.shape[0], device=device)[:, None] - batch.offsets[:-1]
        member = shares = (past_start >= 0) & (past_start < batch.counts)
    else:
        valid = (torch.arange(x.shape[1], device=device) < batch.counts[:, None])[..., None]
        return torch.where(
            valid, (torch.where(valid, x, 0) * gain[:, None]).tanh(), 0
        ), batch.weights
    valid = member.any(1, keepdim=True)
    y = ((torch.where(valid, x, 0)[:, None] * gain).tanh() * shares[..., None]).sum(1)
    return torch.where(valid, y, 0), batch.weights if batch.topk_idx is None else None


class Chain:
    def __init__(self, exchange, **options):
        self.exchange, self.options = exchange, options
        shape = (exchange.num_experts, exchange.hidden)
        self.gains = torch.randn(shape, generator=torch.Generator().manual_seed(1))

    def forward(self, x, ids, weights, gain):
        batch = self.exchange.dispatch(x, ids, weights, **self.options)
        y, row_weights = experts(batch, gain)
        return self.exchange.combine(y, batch.route, weights=row_weights)

    def inputs(self, case):
        group = self.exchange.group
        x, ids, weights, upstream = (
            parts[group.rank] for parts in (case.x, case.ids, case.weights, case.bias)
        )
        tensors = (x, ids, weights, self.gains[self.exchange.local_experts], upstream)
        return Inputs(*(tensor.to(group.device, copy=True) for tensor in tensors))

    def step(self, inputs, forward=None):
        """Both passes. The leaves are new, so that they belong to the current stream."""
        x, weights, gain = (
            tensor.detach().requires_grad_() for tensor in (inputs.x, inputs.weights, inputs.gain)
        )
        result = (forward or self.forward)(x, inputs.ids, weights, gain)
        result.backward(inputs.upstream)
        return Outcome(result.detach(), x.grad, weights.grad, gain.grad)

    def expected(self, case):
        x, weights, gains = (
            tensor.double().requires_grad_()
            for tensor in (torch.cat(case.x), torch.cat(case.weights), self.gains)
        )
        ids = torch.cat(case.ids)
        result = ((x[:, None] * gains[ids]).tanh() * (weights * (ids >= 0))[..., None]).sum(1)
        result.backward(torch.cat(case.bias).double())
        tokens, rank = [len(part) for part in case.x], self.exchange.group.rank
        own = (tensor.split(tokens)[rank] for tensor in (result.detach(), x.grad, weights.grad))
        return Outcome(*own, gains.grad[self.exchange.local_experts])

    def check(self, case, outcome, tolerance=1e-4):
        for name, found, expected in zip(
            Outcome._fields, outcome, self.expected(case), strict=True
        ):
            assert found is not None, f"with {self.options}, {name} is None"
            assert_close(found, expected, f"with {self.options}, {name}", tolerance)
        skipped = case.ids[self.exchange.group.rank] < 0
        assert not outcome.weights_grad.cpu()[skipped].any(), "a skipped slot has a gradient"

    def run(self, case, forward=None):
        outcome = self.step(self.inputs(case), forward)
        self.check(case, outcome)
        return outcome


def assert_close(found, expected, name="the result", tolerance=1e-4):
    torch.testing.assert_close(
        found.detach().cpu().double(),
        expected.detach().cpu().double(),
        rtol=tolerance,
        atol=tolerance,
        msg=lambda text: f"{name}: {text}",
    )


def check_every_kind_of_trip(exchange, case):
    """With its gradients. Gives the last, which is static."""
    for layout in ALL_LAYOUTS:
        for static in (False, True):
            trip = Trip(exchange, case, layout, static=static)
            trip.run()
            trip.check_gradients()
    return trip
