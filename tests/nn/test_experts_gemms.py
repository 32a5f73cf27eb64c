"""The layers on their ops: fused activations, weight layouts, engines, and what is kept."""

import functools

import pytest
import torch
from layer_steps import (
    INTERMEDIATE,
    ExpertsStep,
    both_paths,
    compile_once,
    make_layer,
    normal,
    plain_swiglu,
    whole_state,
)
from support import job
from support.capture import capture
from support.environment import ON_GPU
from support.layers import ACTIVATIONS, assert_near_overall, clamped_glu, feed_forward
from support.pool import on_ranks
from support.trips import assert_same, make_case, make_exchange
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import ep
from ep.gemm import plans
from ep.gemm.activations import Activation
from ep.gemm.engine import Unsupported
from ep.gemm.planning import registry
from ep.gemm.problems import GroupedGemm
from ep.moe import linear
from ep.nn.checkpoint import load_safetensors, save_safetensors

F32 = torch.float32


@pytest.mark.parametrize("name", ACTIVATIONS)
@on_ranks(2)
def test_named_activations(group, name):
    exchange = make_exchange(group, max_tokens=30)
    layer = make_layer(exchange, bias=True, activation=name)
    for static in (False, True):
        ExpertsStep(*layer, make_case(exchange, [30, 7]), ACTIVATIONS[name]).run(static=static)


def interleaved(gate, up):
    both = torch.cat((gate, up), 1)
    return clamped_glu(both[:, 0::2], both[:, 1::2], alpha=1.5, limit=1.25)


@on_ranks(2)
def test_an_activation_with_settings(group):
    exchange = make_exchange(group, dtype=F32)
    activation = Activation("clamped_glu", interleaved=True, alpha=1.5, limit=1.25)
    layer = make_layer(exchange, bias=True, activation=activation)
    for call in (layer[0], compile_once(layer[0])):
        ExpertsStep(*layer, make_case(exchange, 20), interleaved).run(call, static=False)


@pytest.mark.parametrize("setting", ["alpha", "limit"])
def test_a_setting_that_an_activation_lacks_is_refused(setting):
    with pytest.raises(ep.InputError, match=f"{setting} is 10, but only 'clamped_glu'"):
        Activation("swiglu", **{setting: 10})


class Watched:
    """An engine that records its GEMMs, and leaves them to the default one."""

    name = "watched"

    def __init__(self, *, backward=True):
        self.seen, self.backward = [], backward
        plans.register_engine(self.name, self)
        job.cleanup.callback(registry._engines.pop, self.name, None)  # or tuning would try it
        job.cleanup.callback(plans.clear)

    def plan(self, gemm, requested):
        if not self.backward and isinstance(gemm, GroupedGemm) and gemm.transposed:
            raise Unsupported(self.name, "transposed weights")
        return requested

    def candidates(self, gemm):
        return []

    def run(self, gemm, traits):
        self.seen.append(gemm)
        plans.run(gemm)


@both_paths
@on_ranks(2)
def test_transposed_weights_are_not_copied(group, activation):
    exchange, engine = make_exchange(group, max_tokens=20), Watched()
    experts, weights = make_layer(exchange, bias=True, activation=activation, engine=engine.name)
    laid_out = []
    for name in ("gate_up_proj", "down_proj"):
        parameter = nn.Parameter(experts.get_parameter(name).detach().mT.contiguous().mT)
        parameter.register_hook(
            lambda grad, p=parameter: laid_out.append(grad.stride() == p.stride())
        )
        setattr(experts, name, parameter)
    for call in (experts, compile_once(experts)):
        ExpertsStep(experts, weights, make_case(exchange, 20)).run(call)
    assert laid_out == [True] * 4
    used = {p.weights.data_ptr() for p in engine.seen if isinstance(p, GroupedGemm)}
    assert used == {experts.gate_up_proj.data_ptr(), experts.down_proj.data_ptr()}


@on_ranks(1)
def test_weights_that_no_gemm_takes_are_copied(group):
    exchange = make_exchange(group)
    experts, weights = make_layer(exchange)
    experts.down_proj = nn.Parameter(experts.down_proj.detach().repeat_interleave(2, 2)[..., ::2])
    ExpertsStep(experts, weights, make_case(exchange, 20)).run()


@on_ranks(1)
def test_only_what_the_backward_pass_needs_is_kept(group):
    exchange, engine = make_exchange(group), Watched()
    experts, _ = make_layer(exchange, engine=engine.name)
    case = make_case(exchange, 25, weighted=False)
    x, ids = case.x[0].to(group.device), case.ids[0].to(group.device)

    def kept_widths():
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t), lambda t: t):
            experts(x, ids, None)
        return sorted(t.shape[1] for t in saved if t.dim() == 2 and t.dtype is exchange.dtype)

    assert kept_widths() == [exchange.hidden, 2 * INTERMEDIATE]
    experts.down_proj.requires_grad_(False)
    assert kept_widths() == [exchange.hidden, 2 * INTERMEDIATE]
    experts.gate_up_proj.requires_grad_(False)
    assert kept_widths() == [2 * INTERMEDIATE]
    with torch.no_grad():
        experts(x, ids, None)
    assert [gemm.preactivation is None for gemm in engine.seen[::2]] == [False] * 3 + [True]


@on_ranks(2)
def test_experts_without_a_gate(group, tmp_path):
    exchange = make_exchange(group, dtype=F32)

    def build(seed):
        torch.manual_seed(seed)
        return ep.MoE(exchange, INTERMEDIATE, shared=16, activation="relu2", bias=True)

    moe, twin = build(0), build(1)
    names = ("up_proj", "down_proj", "up_proj_bias", "down_proj_bias")
    for child in (moe.experts, moe.shared):
        assert tuple(name for name, _ in child.named_parameters()) == names
    assert moe.experts.up_proj.shape[1:] == (INTERMEDIATE, exchange.hidden)
    save_safetensors(moe, tmp_path)
    state = whole_state(moe)  # which also waits for the other rank's file
    load_safetensors(twin, tmp_path)

    x = normal((9, exchange.hidden), group.rank)
    routing = [part.detach().cpu() for part in moe.router(x.to(group.device))]
    numbers = range(exchange.num_experts)
    routed = {n: torch.stack([state[f"experts.{e}.{n}"] for e in numbers]) for n in names}
    shared = {name: state[f"shared.{name}"][None] for name in names}
    expected = feed_forward(routed, x, *routing, ACTIVATIONS["relu2"])
    expected += feed_forward(shared, x, torch.zeros(9, 1), None, ACTIVATIONS["relu2"])
    assert_near_overall(twin(x.to(group.device)), expected, F32, "the result")
    with pytest.raises(ep.InputError, match="needs gate_up_proj; it must suit up_proj"):
        moe.experts.activation = "swiglu"


@pytest.mark.parametrize("engine", ["lt", "grouped", "triton"] if ON_GPU else ["cpu"])
@on_ranks(2)
def test_forced_engines(group, engine):
    exchange = make_exchange(group)
    ExpertsStep(*make_layer(exchange, bias=True, engine=engine), make_case(exchange, 20)).run()


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@on_ranks(2)
def test_an_engine_that_cannot_run_raises_on_all(group, compiled):
    """Rank 1 has no experts, so it hears of the failure only from its peer."""
    exchange = make_exchange(group, num_experts=4, placement=[0] * 4)
    case, wrong = make_case(exchange, 6), "cpu" if ON_GPU else "lt"
    for engine in (wrong, Watched(backward=False).name):
        step = ExpertsStep(*make_layer(exchange, engine=engine), case)
        torch.compiler.reset()
        call = compile_once(step.experts) if compiled else step.experts
        with pytest.raises(ep.InputError, match=f"on rank 0: the {engine} engine does not support"):
            step.run(call, static=False)
        ExpertsStep(*make_layer(exchange), case).run()
    with pytest.raises(ep.InputError, match=r"engine is 'fast'; it must be.*'grouped'"):
        ep.MoE(exchange, 8, engine="fast")


@on_ranks(2)
def test_lt_cannot_run_a_static_call(group):
    exchange = make_exchange(group, max_tokens=6)
    step = ExpertsStep(*make_layer(exchange, engine="lt"), make_case(exchange, 6))
    with pytest.raises(Unsupported, match="the lt engine"):
        step.run(static=True)
    step.experts.engine = None
    step.run(static=True)
    exchange.check()


@on_ranks(2)
def test_a_failure_in_a_static_backward_pass_reaches_the_peer(group):
    exchange, engine = make_exchange(group, max_tokens=6), Watched(backward=group.rank == 0)
    step = ExpertsStep(*make_layer(exchange, engine=engine.name), make_case(exchange, 6))
    out = step.experts(step.x, step.ids, step.topk_weights, static=True)
    text = ["an earlier static call failed on rank 1", "transposed weights"][group.rank]
    with pytest.raises(ep.InputError, match=text):
        out.backward(step.grad)
        exchange.check()
    assert group.rank == 1 or step.x.grad.isnan().all()
    ExpertsStep(*make_layer(exchange), make_case(exchange, 6)).run()


@on_ranks(2)
def test_a_replayed_step_with_biases_is_as_an_eager_one(group):
    exchange = make_exchange(group, max_tokens=12)
    experts, weights = make_layer(exchange, bias=True, activation="clamped_glu")
    held = ExpertsStep(experts, weights, make_case(exchange, 12))

    def both_passes():
        out = experts(held.x, held.ids, held.topk_weights, static=True)
        return out.detach(), *torch.autograd.grad(out, [held.x, *experts.parameters()], held.grad)

    replay = capture(both_passes)
    for case in (
        make_case(exchange, 12, seed=1),
        make_case(exchange, ids=[[[0, 1, 2, 3]] * 12] * 2),
    ):
        step = ExpertsStep(experts, weights, case, clamped_glu)
        for name in ("x", "ids", "topk_weights"):
            getattr(held, name).detach().copy_(getattr(step, name).detach())
        names = ["out", "x", *dict(experts.named_parameters())]
        for name, found, eager in zip(names, replay(), both_passes(), strict=True):
            assert_near_overall(found, step.expected[name], exchange.dtype, name)
            assert_same(found, eager, name)


class Calls(TorchDispatchMode):
    def __init__(self, *ops):
        super().__init__()
        self.ops, self.seen = [op.overload for op in ops], []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op in self.ops:
            self.seen.append((op, args))
        return op(*args, **(kwargs or {}))


@on_ranks(1)
def test_the_ops_of_an_own_activation_pass_opcheck(group):
    exchange = make_exchange(group, num_experts=4, dtype=F32)
    layer = make_layer(exchange, bias=True, activation=plain_swiglu)
    with Calls(linear._op, linear._backward_op) as calls:
        ExpertsStep(*layer, make_case(exchange)).run()
    assert len(calls.seen) == 4
    job.cleanup.callback(torch.compiler.reset)

    def copied(value, trained):
        if not isinstance(value, torch.Tensor):
            return value
        return value.detach().clone().requires_grad_(trained and value.is_floating_point())

    for op, args in calls.seen:
        trained = op is linear._op.overload
        torch.library.opcheck(op, tuple(map(functools.partial(copied, trained=trained), args)))
