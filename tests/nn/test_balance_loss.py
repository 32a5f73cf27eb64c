"""ep.balance_loss counts once, and whatever scales the user's loss scales it."""

import functools

import pytest
import torch
from layer_steps import compile_once, normal
from support import job
from support.capture import capture
from support.environment import gpu_only
from support.layers import assert_near_overall, balance_loss, leaf, route
from support.pool import on_ranks
from support.trips import make_exchange
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import ep

F32 = torch.float32
BALANCE, Z = 0.5, 0.25


class Routed(nn.Module):
    def __init__(self, group, **options):
        super().__init__()
        exchange = make_exchange(group, dtype=F32)
        self.router = ep.Router(
            exchange, balance_coefficient=BALANCE, z_loss_coefficient=Z, **options
        )
        self.router.weight.detach().copy_(normal((16, 64), 7) * 0.2)

    def forward(self, x):
        return self.router(x)[1]


def reference(weight, x):
    """A loss of the routing weights, and the router's own two."""
    ids, weights, probabilities = route(weight, x, 4)
    z = (x.double() @ weight.T).logsumexp(1).square().mean()
    return weights.square().sum(), BALANCE * balance_loss(ids, probabilities) + Z * z


def recomputed(model, reentrant):
    return functools.partial(checkpoint, model, use_reentrant=reentrant)


WAYS = {
    "eager": lambda model: model,
    "checkpointed": lambda model: recomputed(model, False),
    "reentrant": lambda model: recomputed(model, True),
    "compiled": compile_once,
    "compiled checkpoint": lambda model: compile_once(lambda x: recomputed(model, False)(x)),
}
all_ways = pytest.mark.parametrize("way", WAYS)


def prepare(group, way):
    model = Routed(group)
    batches = [normal((9, 64), seed) for seed in range(3)]
    on_device = [x.to(group.device, copy=True).requires_grad_() for x in batches]
    return model, WAYS[way](model), leaf(model.router.weight), batches, on_device


@all_ways
@on_ranks(1)
def test_each_sum_has_its_own_factor(group, way):
    model, call, weight, batches, xs = prepare(group, way)
    (a, a_own), (b, b_own), (c, c_own) = (reference(weight, x) for x in batches)
    (0.25 * (a + b + a_own + b_own) + 1024 * (c + c_own)).backward()

    first = call(xs[0]).square().sum() + call(xs[1]).square().sum()
    both = ep.balance_loss(model)
    second = call(xs[2]).square().sum() + ep.balance_loss(model)
    assert ep.balance_loss(model) == 0
    assert_near_overall(both, (a_own + b_own).detach(), F32)
    (0.25 * (first + both) + 1024 * second).backward()
    assert_near_overall(model.router.weight.grad, weight.grad, F32)
    assert ep.balance_loss(model) == 0 and model.router.load.sum() == 3 * 9 * 4


@all_ways
@on_ranks(1)
def test_two_backward_passes_over_one_graph(group, way):
    job.cleanup.enter_context(torch._functorch.config.patch(donated_buffer=False))
    model, call, weight, batches, xs = prepare(group, way)
    main, own = reference(weight, batches[0])
    (3 * main + own / 4).backward()

    loss = call(xs[0]).square().sum()
    (loss + ep.balance_loss(model) / 4).backward(retain_graph=True)
    (2 * loss).backward()
    assert_near_overall(model.router.weight.grad, weight.grad, F32)


@all_ways
@on_ranks(1)
def test_the_loss_on_its_own(group, way):
    model, call, weight, batches, xs = prepare(group, way)
    reference(weight, batches[0])[1].backward()
    call(xs[0])
    if way in ("eager", "checkpointed"):
        ep.balance_loss(model).backward()
        assert_near_overall(model.router.weight.grad, weight.grad, F32)
    else:
        with pytest.raises(ep.InputError, match="Add it to your loss"):
            ep.balance_loss(model).backward()


@pytest.mark.parametrize("way", [way for way in WAYS if way != "reentrant"])
@on_ranks(1)
def test_autograd_grad(group, way):
    model, call, weight, batches, xs = prepare(group, way)
    sum(reference(weight, batches[0])).backward()
    loss = call(xs[0]).square().sum() + ep.balance_loss(model)
    assert_near_overall(*torch.autograd.grad(loss, model.router.weight), weight.grad, F32)


@all_ways
@on_ranks(1)
def test_it_is_needed_unless_loss_scale_serves(group, way):
    model, call, weight, batches, xs = prepare(group, way)
    with pytest.raises(ep.InputError, match=r"ep\.balance_loss\(model\).*router\.loss_scale"):
        call(xs[0]).sum().backward()
    ep.balance_loss(model)

    main, own = reference(weight, batches[0])
    (main + own / 2).backward()
    model.router.loss_scale = 0.5
    for asks in (False, True):  # with both, it still counts once
        model.zero_grad()
        (call(xs[0]).square().sum() + (ep.balance_loss(model) / 2 if asks else 0)).backward()
        assert_near_overall(model.router.weight.grad, weight.grad, F32)


@pytest.mark.parametrize("way", ["eager", "reentrant", "compiled"])
@on_ranks(1, 2, 4)
def test_the_global_loss_is_that_of_one_process(group, way):
    model, batch = Routed(group, balance_over="global"), normal((30, 64), 0)
    weight = leaf(model.router.weight)
    _, expected = reference(weight, batch)
    expected.backward()

    x = batch.tensor_split([19, 19, 23][: group.size - 1])[group.rank]
    out = WAYS[way](model)(x.to(group.device, copy=True).requires_grad_())
    loss = ep.balance_loss(model)
    (0 * out.sum() + loss).backward()
    router = model.router
    assert_near_overall(loss, expected.detach(), F32)
    assert_near_overall(BALANCE * router.balance_loss + Z * router.z_loss, expected.detach(), F32)
    mean = sum(job.gather(router.weight.grad.cpu())) / group.size
    assert_near_overall(mean, weight.grad, F32)


@on_ranks(2)
def test_sequences_are_balanced_alone_and_weighed_over_all_ranks(group):
    model, xs = (
        Routed(group, balance_over="sequence"),
        [normal((2, 7, 64), 0), normal((3, 2, 64), 1)],
    )
    weight = leaf(model.router.weight)
    expected = sum(len(each) * reference(weight, each)[1] for x in xs for each in x) / 20
    expected.backward()

    model.router._auxiliary.process_group = job.subgroups[2]  # as `ep.parallelize` does
    model(xs[group.rank].to(group.device))
    loss = ep.balance_loss(model)
    loss.backward()
    assert_near_overall(loss, expected.detach(), F32)
    assert_near_overall(sum(job.gather(model.router.weight.grad.cpu())) / 2, weight.grad, F32)


@pytest.mark.parametrize("is_saved", [False, True])
@on_ranks(1)
def test_under_a_selective_checkpoint(group, is_saved):
    model, _, weight, batches, xs = prepare(group, "eager")
    sum(reference(weight, batches[0])).backward()
    saved = [torch.ops.ep.route.default] if is_saved else []
    contexts = functools.partial(create_selective_checkpoint_contexts, saved)
    out = checkpoint(model, xs[0], use_reentrant=False, context_fn=contexts)
    (out.square().sum() + ep.balance_loss(model)).backward()
    assert_near_overall(model.router.weight.grad, weight.grad, F32)
    assert ep.balance_loss(model) == 0 and model.router.load.sum() == 9 * 4


@on_ranks(1)
def test_compiled_code_follows_the_shapes_and_the_coefficient(group):
    job.cleanup.callback(torch.compiler.reset)
    model = Routed(group, balance_over="sequence")
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager", dynamic=True)
    for shape, coefficient in (((2, 7, 64), 0.5), ((5, 3, 64), 0.5), ((3, 9, 64), 0.125)):
        model.router.balance_coefficient = coefficient
        x, results = normal(shape, 0).to(group.device), []
        for call in (model, compiled):
            loss = call(x).square().sum() + ep.balance_loss(model)
            results.append((loss.detach(), *torch.autograd.grad(loss, model.router.weight)))
        assert all(map(torch.equal, *results))


@on_ranks(2)
def test_a_wrong_input_on_one_rank_does_not_hold_up_the_global_loss(group):
    exchange = make_exchange(group, dtype=F32)
    router = ep.Router(exchange, balance_coefficient=1.0, balance_over="global")
    moe, x = ep.MoE(exchange, 8, router=router), normal((5, 64), 0).to(group.device)
    with pytest.raises(ep.InputError, match="on rank 1: x has shape"):
        moe(x[:, : 64 - group.rank])
    assert moe(x).isfinite().all()


@gpu_only
@pytest.mark.parametrize("way", ["eager", "reentrant", "reduce-overhead"])
@on_ranks(1)
def test_in_a_cuda_graph(group, way):
    model, _, weight, batches, xs = prepare(group, "eager")
    call = compile_once(model, "inductor", mode=way) if "-" in way else WAYS[way](model)
    x, factor = xs[0].detach().clone().requires_grad_(), torch.ones((), device=group.device)
    model.router.weight.grad = torch.zeros_like(model.router.weight)

    def step():
        model.zero_grad(set_to_none=False)
        x.grad = None
        ((call(x).square().sum() + ep.balance_loss(model)) * factor).backward()

    if "-" not in way:
        step = capture(step)
    for scale, batch in enumerate(batches * 2, 2):
        x.detach().copy_(batch)
        factor.fill_(scale)
        step()
        (expected,) = torch.autograd.grad(scale * sum(reference(weight, batch)), weight)
        assert_near_overall(model.router.weight.grad, expected, F32)
