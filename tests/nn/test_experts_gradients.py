"""The expert layer's gradients against one process in f64."""

import functools

import pytest
import torch
from layer_steps import INTERMEDIATE, ExpertsStep, both_paths, make_layer
from support import job
from support.layers import assert_near_overall, leaf
from support.pool import on_ranks
from support.trips import is_peer_visible, make_case, make_exchange
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import ep
from ep.exchange.fp8 import native_dtype
from ep.gemm import plans

both_kinds = pytest.mark.parametrize("static", [False, True], ids=["dynamic", "static"])


@both_kinds
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@on_ranks(1, 4)
def test_gradients(group, dtype, static):
    exchange = make_exchange(group, dtype=dtype, max_tokens=40)
    tokens = [40, 0, 3, 21][: group.size]
    for bias, weighted in ((True, False), (False, True)):
        with job.noting(f"bias={bias}, weighted={weighted}"):
            case = make_case(exchange, tokens, weighted=weighted, skip=0.2)
            step = ExpertsStep(*make_layer(exchange, bias=bias), case)
            step.run(static=static)
    assert not step.topk_weights.grad[step.ids < 0].any()


@both_kinds
@on_ranks(4)
def test_ranks_that_send_or_receive_nothing(group, static):
    placement = [1, 1, 1, 1, 3, 3, 3, 3]
    exchange = make_exchange(group, num_experts=8, top_k=1, placement=placement, max_tokens=10)
    experts, weights = make_layer(exchange, bias=True)
    for ids in ([[3] * 10, [], [1], []], [[]] * 4, [[-1], [5], [], [0, 4]]):
        step = ExpertsStep(experts, weights, make_case(exchange, ids=ids))
        if not ids[group.rank]:  # as callers make them: with no need of a gradient
            step.x, step.topk_weights = step.x.detach(), step.topk_weights.detach()
        step.run(static=static)
        used = {expert for part in ids for expert in part}
        idle = [i for i, expert in enumerate(exchange.local_experts) if expert not in used]
        assert not any(parameter.grad[idle].any() for parameter in experts.parameters())


@on_ranks(2)
def test_f32_masters_and_inputs_under_autocast(group):
    exchange = make_exchange(group)
    experts, weights = make_layer(exchange, bias=True, dtype=torch.float32)
    step = ExpertsStep(experts, weights, make_case(exchange, 30))
    step.x = step.x.detach().float().requires_grad_()
    with pytest.raises(ep.InputError, match=r"x has dtype torch\.float32"):
        step.run()
    step.run(torch.autocast(group.device.type, torch.bfloat16)(experts))
    assert {leaf.grad.dtype for leaf in (step.x, *experts.parameters())} == {torch.float32}


@on_ranks(2)
def test_autocast_leaves_an_f32_exchange_its_precision(group):
    exchange = make_exchange(group, dtype=torch.float32)
    step = ExpertsStep(*make_layer(exchange), make_case(exchange, 30))
    with torch.autocast(group.device.type, torch.bfloat16):
        step.run()


@both_paths
@on_ranks(2)
def test_a_split_backward_pass_computes_each_gradient_once(group, activation):
    exchange = make_exchange(group, dtype=torch.float32)
    experts, weights = make_layer(exchange, activation=activation)
    step = ExpertsStep(experts, weights, make_case(exchange, 30))
    out, kinds, run = experts(step.x, step.ids, step.topk_weights), [], plans.run
    patch = job.cleanup.enter_context(pytest.MonkeyPatch.context())
    patch.setattr(plans, "run", lambda *a: kinds.append(type(a[0]).__name__) or run(*a))

    (for_x,) = torch.autograd.grad(out, step.x, step.grad, retain_graph=True)
    assert kinds == ["GroupedGemm"] * 2
    out.backward(step.grad, inputs=list(experts.parameters()))
    assert sorted(kinds[2:]) == ["GroupedGemm", "WeightGradient", "WeightGradient"]
    assert_near_overall(for_x, step.expected["x"], torch.float32)
    for name, parameter in experts.named_parameters():
        assert_near_overall(parameter.grad, step.expected[name], torch.float32, name)


class Normed(nn.Module):
    """Has a parameter, and no derivative at a row of zeros."""

    def __init__(self, gain):
        super().__init__()
        self.gain = nn.Parameter(gain)

    def forward(self, gate_up):
        gate, up = gate_up.chunk(2, 1)
        return (gate * self.gain).tanh() * up / up.norm(dim=1, keepdim=True)


@both_kinds
@on_ranks(2)
def test_a_custom_activation_is_differentiated_without_the_surplus_rows(group, static):
    exchange = make_exchange(group, dtype=torch.float32, max_tokens=30)
    gain = torch.linspace(0.5, 1.5, INTERMEDIATE)
    own, twin = Normed(gain.to(group.device, copy=True)), Normed(leaf(gain))
    experts, weights = make_layer(exchange, activation=own)
    assert not any(parameter is own.gain for parameter in ep.expert_parameters(experts))
    case = make_case(exchange, [30, 4])
    step = ExpertsStep(experts, weights, case, lambda *halves: twin(torch.cat(halves, 1)))
    job.cleanup.callback(torch.use_deterministic_algorithms, False)
    torch.use_deterministic_algorithms(True, warn_only=True)  # fills new tensors with NaN
    step.run(static=static)
    assert_near_overall(sum(job.gather(own.gain.grad.cpu())), twin.gain.grad, torch.float32)


@both_paths
@on_ranks(2)
def test_frozen_weights_pass_gradients_on(group, activation):
    exchange = make_exchange(group)
    experts, weights = make_layer(exchange, bias=True, activation=activation)
    experts.gate_up_proj.requires_grad_(False)
    experts.down_proj_bias.requires_grad_(False)
    ExpertsStep(experts, weights, make_case(exchange, 20)).run()
    assert experts.gate_up_proj.grad is None


@both_kinds
@on_ranks(2)
def test_fp8_tokens_carry_gradients_straight_through(group, static):
    exchange = make_exchange(group, hidden=128, dtype=torch.float32, max_tokens=20)
    fp8 = native_dtype(group.device)

    def travel(x):
        scales = x.abs().amax(1, keepdim=True).float() / torch.finfo(fp8).max
        return (x.float() / scales).to(fp8).double() * scales

    layer = make_layer(exchange, quantize="fp8")
    ExpertsStep(*layer, make_case(exchange, 20), travel=travel).run(static=static)


@pytest.mark.parametrize("reentrant", [False, True])
@on_ranks(2)
def test_activation_checkpointing(group, reentrant):
    exchange = make_exchange(group)
    experts, weights = make_layer(exchange)
    call = functools.partial(checkpoint, experts, use_reentrant=reentrant)
    for weighted in (True, False):  # a recomputation ends at the last tensor that was saved
        ExpertsStep(experts, weights, make_case(exchange, [20, 0], weighted=weighted)).run(call)


@both_paths
@on_ranks(2)
def test_rows_for_a_combine_are_made_where_peers_can_read_them(group, activation):
    exchange = make_exchange(group, exact=True)  # or the fused layer's sums would be sent
    step = ExpertsStep(*make_layer(exchange, activation=activation), make_case(exchange, 20))
    layer, visible = exchange._layer, []
    exchange._communicator.smallest_visible_bytes, combine = 0, layer.combine

    def watched_combine(route, y, *args, **options):
        visible.append(is_peer_visible(exchange, y))
        return combine(route, y, *args, **options)

    layer.combine = watched_combine
    step.run()
    assert visible == [True, True]


@on_ranks(2)
def test_the_experts_are_one_autograd_node(group):
    exchange = make_exchange(group)
    step = ExpertsStep(*make_layer(exchange, bias=True), make_case(exchange))
    out = step.experts(step.x, step.ids, step.topk_weights)
    leaves = [node.variable for node, _ in out.grad_fn.next_functions if node is not None]
    expected = step.x, step.topk_weights, *step.experts.parameters()
    assert sorted(map(id, leaves)) == sorted(map(id, expected))


@on_ranks(2)
def test_a_selective_checkpoint_sends_nothing_again(group):
    exchange = make_exchange(group)
    step = ExpertsStep(*make_layer(exchange), make_case(exchange, 20))
    saved = functools.partial(create_selective_checkpoint_contexts, list(ep.COMMUNICATION_OPS))
    step.run()
    usual = sum(exchange.traffic())
    step.x.grad = step.topk_weights.grad = None
    step.run(functools.partial(checkpoint, step.experts, use_reentrant=False, context_fn=saved))
    assert sum(exchange.traffic()) == 2 * usual > 0
