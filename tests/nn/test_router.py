"""The router's choices, its balancing loss, its counters and its selection bias."""

import copy

import pytest
import torch
from layer_steps import normal
from support import job
from support.layers import assert_near_overall, balance_loss, leaf, route
from support.pool import on_ranks
from support.trips import assert_same, make_exchange

import ep
from ep.moe.router import route as route_op
from ep.nn import auxiliary

F32 = torch.float32
KINDS = {
    "mixtral": {},
    "olmoe": {"normalize": False},
    "deepseek_v2": {"normalize": False, "groups": 4, "top_groups": 2, "group_score": "max"},
    "deepseek_v3": {"score": "sigmoid", "scale": 2.5, "groups": 4, "top_groups": 2},
    "groups_of_one": {"groups": 16, "top_groups": 5},
}


def make_router(group, dtype=F32, **options):
    router = ep.Router(make_exchange(group, dtype=dtype), **options)
    router.weight.detach().copy_(normal((16, 64), 7) * 0.07)  # the same near ties on any device
    return router


def tokens(group, *shape, seed=0):
    return normal((*shape, 64), seed).to(group.device)


@pytest.mark.parametrize("kind", KINDS)
@on_ranks(1)
def test_choices_weights_and_gradients(group, kind):
    router = make_router(group, selection_bias=True, **KINDS[kind])
    for bias in (torch.zeros(16), normal(16, 1) * 0.05 - 1):  # the second makes scores negative
        router.selection_bias.copy_(bias)
        x, grad = tokens(group, 50).requires_grad_(), normal((50, 4), 2)
        leaves = leaf(router.weight), leaf(x)
        expected_ids, expected_weights, _ = route(*leaves, 4, bias=bias, **KINDS[kind])
        ids, weights = router(x)
        assert_same(ids, expected_ids)
        assert_near_overall(weights, expected_weights, F32, "the weights")
        found = torch.autograd.grad(weights, (router.weight, x), grad.to(group.device))
        expected = torch.autograd.grad(expected_weights, leaves, grad.double())
        for pair in zip(found, expected, strict=True):
            assert_near_overall(*pair, F32)


@on_ranks(1)
def test_it_computes_in_f32_whatever_the_types(group):
    router = make_router(group, torch.bfloat16)
    x = tokens(group, 200).bfloat16()
    with torch.autocast(group.device.type, torch.bfloat16):
        ids, weights = router(x)
    expected_ids, expected_weights, _ = route(leaf(router.weight), leaf(x), 4)
    assert_same(ids, expected_ids)
    assert weights.dtype is F32
    assert_near_overall(weights, expected_weights, F32, "the weights")


@on_ranks(1)
def test_sigmoids_that_underflow_give_no_nan(group):
    router = make_router(group, score="sigmoid", balance_coefficient=1.0)
    torch.nn.init.constant_(router.weight, -10)
    _, weights = router(torch.ones(3, 64, device=group.device))
    (weights.sum() + ep.balance_loss(router)).backward()
    assert not weights.any()
    assert router.weight.grad.isfinite().all()


@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
@pytest.mark.parametrize("over", ["batch", "sequence"])
@on_ranks(1)
def test_the_balancing_loss_and_the_load_leave_out_masked_tokens(group, score, over):
    router = make_router(group, score=score, balance_coefficient=0.1, balance_over=over)
    for lengths, scale in (([7, 7, 7], 1), ([7, 0, 3], 0.25), ([1, 2, 3], torch.tensor([8.0]))):
        mask = torch.arange(7) < torch.tensor(lengths)[:, None]
        x, weight = tokens(group, 3, 7), leaf(router.weight)
        expected_ids, _, probabilities = route(weight, x.cpu()[mask], 4, score=score)
        sets = lengths if over == "sequence" else [sum(lengths)]
        parts = zip(expected_ids.split(sets), probabilities.split(sets), strict=True)
        expected = sum(len(part[0]) * balance_loss(*part) for part in parts) / sum(lengths)
        (0.1 * float(scale) * expected).backward()

        router.zero_grad()
        router.load.zero_()
        router.loss_scale = scale
        x[~mask] = torch.nan
        ids, weights = router(x, None if mask.all() else mask.to(group.device))
        weights.backward(torch.zeros_like(weights))
        assert (ids[~mask] == -1).all() and not weights[~mask].any()
        assert_same(router.load, torch.bincount(expected_ids.flatten(), minlength=16))
        assert_near_overall(router.balance_loss, expected.detach(), F32, "the loss")
        assert_near_overall(router.weight.grad, weight.grad, torch.float16)  # terms cancel


@on_ranks(1)
def test_only_training_calls_count(group):
    router = make_router(group, balance_coefficient=1.0)
    router(tokens(group, 16))
    expected = ep.balance_loss(router).detach()
    router(tokens(group, 16))
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            router(tokens(group, 200))
    _, weights = router.eval()(tokens(group, 200))
    weights.backward(torch.zeros_like(weights))
    assert not router.weight.grad.any()
    assert router.load.sum() == 2 * 64
    assert ep.balance_loss(router) == expected


def choose(group, logits, top_k, **options):
    experts = len(logits)
    exchange = make_exchange(group, num_experts=experts, hidden=1, top_k=top_k, dtype=F32)
    router = ep.Router(exchange, **options)
    router.weight.detach().copy_(torch.tensor(logits)[:, None])
    return router(torch.ones(300, 1, device=group.device))[0].unique(dim=0).tolist()


@pytest.mark.parametrize("selection_bias", [False, True])
@on_ranks(1)
def test_scores_that_round_alike_go_by_their_logits(group, selection_bias):
    sigmoid = {"score": "sigmoid", "selection_bias": selection_bias}
    softmax = {"selection_bias": selection_bias}
    assert choose(group, [20, 30, 25, 40], 2, **sigmoid) == [[3, 1]]
    assert choose(group, [-400, -300, -350, -200], 2, **sigmoid) == [[3, 1]]
    assert choose(group, [-400, -300, 0, -200], 3, **softmax) == [[2, 3, 1]]
    halves = {"groups": 2, "top_groups": 1}
    assert choose(group, [90, 20, 30, 40], 2, **sigmoid, **halves) == [[3, 2]]
    assert choose(group, [30, 20, 25, 40], 2, **sigmoid, **halves, group_score="max") == [[3, 2]]
    thirds = {"groups": 3, "top_groups": 2}
    assert choose(group, [-400, -500, 0, -900, -300, -600], 2, **softmax, **thirds) == [[2, 4]]


@pytest.mark.parametrize("selection_bias", [False, True])
@on_ranks(1)
def test_true_ties_go_to_the_lower_number(group, selection_bias):
    options = {"selection_bias": selection_bias}
    assert choose(group, [0] * 200, 4, **options) == [[0, 1, 2, 3]]
    assert choose(group, [0, 1] * 100, 3, **options) == [[1, 3, 5]]
    assert choose(group, [0] * 200, 3, groups=100, top_groups=2, **options) == [[0, 1, 2]]


@pytest.mark.parametrize("over", ["batch", "sequence"])
@on_ranks(1)
def test_no_tokens(group, over):
    router = make_router(group, balance_coefficient=1.0, balance_over=over, **KINDS["deepseek_v3"])
    for shape in ((0,), (0, 5), (2, 0)):
        with job.noting(shape):
            router(tokens(group, 3))
            ids, weights = router(tokens(group, *shape))
            assert ids.shape == weights.shape == (*shape, 4)
            ep.balance_loss(router)
            weights.sum().backward()
            assert router.balance_loss == 0
            assert_same(router.weight.grad, torch.zeros(16, 64))


@on_ranks(1)
def test_updates_of_the_selection_bias_even_out_the_load(group):
    router = make_router(group, score="sigmoid", selection_bias=True)
    router.update_selection_bias(torch.tensor([9, 1] + [5] * 14, device=group.device), 0.25)
    assert router.selection_bias.tolist() == [-0.25, 0.25] + [0] * 14

    x, spreads = tokens(group, 400) + 1, []
    for _ in range(60):
        router.load.zero_()
        router(x)
        spreads.append(int(router.load.max() - router.load.min()))
        router.update_selection_bias(router.load, 0.01)
    assert spreads[0] > 200 and spreads[-1] < 50


@on_ranks(2)
def test_all_ranks_update_the_selection_bias_alike(group):
    router = make_router(group, selection_bias=True)
    router.load[:3] = torch.tensor([[40, 0, 0], [0, 23, 1]][group.rank])
    router.update_selection_bias(router.load, 1.0)
    assert router.selection_bias.tolist() == [-1, -1] + [1] * 14


@on_ranks(1)
def test_the_selection_bias_stays_f32(group):
    router = make_router(group, torch.bfloat16, selection_bias=True)
    bias = 1 + torch.arange(16) * 1e-4
    router.selection_bias.copy_(bias)
    assert_same(torch.nn.Sequential(router).half()[0].selection_bias, bias)
    assert router.weight.dtype is torch.float16
    state = router.state_dict()
    assert list(state) == ["weight", "selection_bias"]
    router.load_state_dict({key: value.bfloat16() for key, value in state.items()}, assign=True)
    assert_same(router.selection_bias, torch.ones(16))


@on_ranks(1)
def test_a_copy_made_after_a_call_counts_for_itself(group):
    router = make_router(group, balance_coefficient=1.0)
    router(tokens(group, 5))
    twin = copy.deepcopy(router)
    twin(tokens(group, 1))
    assert twin.exchange is router.exchange
    assert (router.load.sum(), twin.load.sum()) == (20, 24)


@on_ranks(1)
def test_the_ops_pass_opcheck(group):
    router = make_router(group)
    load, values = torch.arange(16, device=group.device), torch.ones(3, device=group.device)
    key = router._auxiliary.key
    torch.library.opcheck(
        auxiliary._record_op, (load, values, load + 1, values + 1, key, True, False)
    )
    x, weight = tokens(group, 2, 3).requires_grad_(), router.weight
    router.loss_scale = 1
    options = (4, True, True, 2.5, 4, 2, True, True, 0.5, 0.25)
    for losses in ((1, None, None, False, 0), (2, router.loss_scale, key, True, -1)):
        inputs = (x, weight, None, x[..., 0] > 0, options, *losses, None, None, True)
        torch.library.opcheck(route_op.overload, inputs)
    torch.library.opcheck(auxiliary._ranks_op, (values.double(), key))


@on_ranks(1)
def test_wrong_arguments(group):
    exchange = make_exchange(group)
    for options, text in (
        ({"score": "tanh"}, "score is 'tanh'; it must be 'softmax' or 'sigmoid'"),
        ({"normalize": 1}, "normalize is 1; it must be True or False"),
        ({"scale": float("nan")}, "scale is nan; it must be a finite number"),
        ({"balance_coefficient": -1}, "balance_coefficient is -1"),
        ({"balance_over": "rank"}, "balance_over is 'rank'"),
        ({"groups": 3}, "groups is 3; it must divide the 16 experts"),
        ({"groups": 4}, "top_groups is None; it must be an integer from 1 to 4"),
        ({"groups": 8, "top_groups": 1}, "top_groups is 1; it must be an integer from 2 to 8"),
        ({"top_groups": 2}, "top_groups is 2; it must be an integer from 1 to 1"),
    ):
        with pytest.raises(ep.InputError, match=text):
            ep.Router(exchange, **options)
    with pytest.raises(ep.InputError, match="top_k is 4; a router needs at most 3"):
        ep.Router(make_exchange(group, num_experts=3))

    router, x = ep.Router(exchange), tokens(group, 5)
    for wrong, text in (
        (lambda: router(x[:, :9]), r"x has shape \[5, 9\]; it must be \[5, 64\]"),
        (lambda: router(x, x[0] > 0), r"mask has shape \[64\]; it must be \[5\]"),
        (lambda: ep.Router(exchange, device="meta")(x), "the router's weight is on meta"),
        (lambda: router.update_selection_bias(router.load), "selection_bias is False"),
        (lambda: setattr(router, "loss_scale", x), r"loss_scale has shape \[5, 64\]"),
    ):
        with pytest.raises(ep.InputError, match=text):
            wrong()
