"""Training steps of the layers, each with what one process finds for all ranks' tokens in f64."""

import pytest
import torch
from support import job
from support.layers import (
    ACTIVATIONS,
    assert_near_overall,
    balance_loss,
    feed_forward,
    leaf,
    make_weights,
    route,
)
from support.trips import assert_same

import ep

INTERMEDIATE = 48  # one size for most tests, since a GPU compiles kernels for each
BALANCE = 0.5  # large enough to show in the gradients


def make_layer(exchange, intermediate=INTERMEDIATE, bias=False, seed=0, **options):
    shape = (exchange.num_experts, exchange.hidden, intermediate)
    dtype, gated = options.get("dtype", exchange.dtype), options.get("activation") != "relu2"
    weights = make_weights(*shape, dtype, bias=bias, gated=gated, seed=seed)
    experts = ep.Experts(exchange, intermediate, bias=bias, **options)
    experts.load_state_dict(weights, strict=False)
    return experts, weights


def plain_swiglu(gate_up):
    """A caller's function, which is not fused."""
    return ACTIVATIONS["swiglu"](*gate_up.chunk(2, 1))


both_paths = pytest.mark.parametrize("activation", ["swiglu", plain_swiglu], ids=["fused", "own"])


def make_moe(exchange, seed=0, **options):
    """Has every part: a selection bias, a balancing loss and a shared expert."""
    torch.manual_seed(seed)
    router = ep.Router(
        exchange,
        score="sigmoid",
        selection_bias=True,
        balance_coefficient=BALANCE,
        dtype=options.get("dtype"),
    )
    router.loss_scale = 1
    return ep.MoE(exchange, INTERMEDIATE, router=router, shared=INTERMEDIATE, **options)


def normal(shape, seed, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def compile_once(function, backend="aot_eager", **options):
    """A second compilation is an error."""
    job.cleanup.callback(torch.compiler.reset)
    job.cleanup.enter_context(torch._dynamo.config.patch(error_on_recompile=True))
    job.cleanup.enter_context(torch._inductor.config.patch(compile_threads=1))
    return torch.compile(function, fullgraph=True, backend=backend, **options)


def whole_state(module):
    """All ranks' entries, on the CPU."""
    own = {key: value.to("cpu", copy=True) for key, value in module.state_dict().items()}
    return {key: value for shard in job.gather(own) for key, value in shard.items()}


def _own_rows(tokens, rank):
    return slice(sum(tokens[:rank]), sum(tokens[: rank + 1]))


class ExpertsStep:
    def __init__(self, experts, weights, case, activation=ACTIVATIONS["swiglu"], travel=None):
        """`travel` gives the values in which x arrives at the experts."""
        self.experts, exchange = experts, experts.exchange
        rank, device = exchange.group.rank, exchange.group.device
        own = _own_rows([len(part) for part in case.x], rank)
        x = leaf(torch.cat(case.x))
        arrived = x if travel is None else x + (travel(x) - x).detach()
        topk_weights = None if case.weights is None else leaf(torch.cat(case.weights))
        leaves = {name: leaf(value) for name, value in weights.items()}
        out = feed_forward(leaves, arrived, torch.cat(case.ids), topk_weights, activation)
        grad = normal(out.shape, 1, exchange.dtype)
        out.backward(grad.double())

        self.expected = {name: value.grad[experts.local_experts] for name, value in leaves.items()}
        self.expected |= {"out": out.detach()[own], "x": x.grad[own]}
        self.grad, self.ids = grad[own].to(device), case.ids[rank].to(device)
        self.x = case.x[rank].to(device, copy=True).requires_grad_()
        self.topk_weights = None
        if topk_weights is not None:
            self.topk_weights = case.weights[rank].to(device, copy=True).requires_grad_()
            self.expected["topk_weights"] = topk_weights.grad[own]

    def run(self, call=None, **options):
        self.experts.zero_grad()
        out = (self.experts if call is None else call)(
            self.x, self.ids, self.topk_weights, **options
        )
        out.backward(self.grad)
        dtype = self.experts.exchange.dtype
        assert out.dtype is dtype
        assert_near_overall(out, self.expected["out"], dtype, "the result")
        leaves = {"x": self.x, "topk_weights": self.topk_weights}
        for name, value in (leaves | dict(self.experts.named_parameters(recurse=False))).items():
            if value is not None and value.requires_grad:
                assert_near_overall(value.grad, self.expected[name], dtype, f"{name}'s gradient")


def all_results(step, **options):
    leaves = step.x, step.topk_weights, *step.experts.parameters()
    out = step.experts(step.x, step.ids, step.topk_weights, **options)
    return [out.detach(), *torch.autograd.grad(out, leaves, step.grad)]


def assert_all_same(found, expected):
    for number, pair in enumerate(zip(found, expected, strict=True)):
        assert_same(*pair, f"result {number}")


class MoEStep:
    """For `make_moe`'s layers. `dense` holds the gradients of the copied parameters, by rank."""

    def __init__(self, moe, tokens, seed=0, *, dtype=None):
        self.moe, exchange = moe, moe.exchange
        rank, device = exchange.group.rank, exchange.group.device
        state = whole_state(moe)
        numbers = range(exchange.num_experts)
        routed = {
            name: leaf(torch.stack([state[f"experts.{expert}.{name}"] for expert in numbers]))
            for name in ("gate_up_proj", "down_proj")
        }
        self.dense = []
        for source, count in enumerate(tokens):
            given = normal((count, exchange.hidden), 100 * seed + source, dtype or exchange.dtype)
            grad = normal(given.shape, 100 * seed + source + 50, exchange.dtype)
            names = ("router.weight", "shared.gate_up_proj", "shared.down_proj")
            x, dense = leaf(given), {name: leaf(state[name]) for name in names}
            bias = state["router.selection_bias"]
            ids, weights, probabilities = route(
                dense["router.weight"], x, exchange.top_k, score="sigmoid", bias=bias
            )
            shared = {name: dense[f"shared.{name}"][None] for name in routed}
            out = feed_forward(routed, x, ids, weights)
            out = out + feed_forward(shared, x, torch.zeros(count, 1), None)
            loss = balance_loss(ids, probabilities)
            ((out * grad).sum() + BALANCE * loss).backward()
            self.dense.append({name: value.grad for name, value in dense.items()})
            if source == rank:
                self.x, self.grad = given.to(device).requires_grad_(), grad.to(device)
                self.out, self.x_gradient, self.loss = out.detach(), x.grad, loss.item()
                self.load = torch.bincount(ids.flatten(), minlength=exchange.num_experts)
        self.routed = {
            f"experts.{name}": value.grad[exchange.local_experts] for name, value in routed.items()
        }

    def run(self, call=None, **options):
        self.moe.zero_grad()
        self.moe.router.load.zero_()
        self.x.grad = None
        out = (self.moe if call is None else call)(self.x, **options)
        out.backward(self.grad)
        self.check(out, self.x.grad)

    def check(self, out, x_gradient):
        router, exchange = self.moe.router, self.moe.exchange
        assert out.dtype is exchange.dtype
        assert_near_overall(out, self.out, exchange.dtype, "the result")
        if self.x.requires_grad:
            assert_near_overall(x_gradient, self.x_gradient, exchange.dtype, "x's gradient")
        for name, expected in (self.routed | self.dense[exchange.group.rank]).items():
            found = self.moe.get_parameter(name).grad
            assert_near_overall(found, expected, exchange.dtype, f"{name}'s gradient")
        assert router.load.tolist() == self.load.tolist()
        assert abs(router.balance_loss.item() - self.loss) < 1e-5


def steer(moe, experts):
    """Makes every token choose among these experts; with none, among all."""
    moe.router.selection_bias.zero_()
    moe.router.selection_bias[list(experts)] = 1.0
