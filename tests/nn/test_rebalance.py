"""`ep.rebalance` on plain layers. tests/parallel has it after `ep.parallelize`."""

import copy
import functools
import random

import numpy as np
import pytest
import torch
from layer_steps import ExpertsStep, both_paths, compile_once, make_layer, whole_state
from rebalance_steps import F32, assert_serves, crowded, on_first_rank, serve, train, trained
from support import job, topology
from support.capture import capture
from support.layers import assert_near_overall
from support.pool import on_ranks
from support.trips import assert_same, make_case
from test_experts_overlap import both_kinds
from test_replicas import balancing, skewed
from torch import nn

import ep
from ep.balance.placement import choose_copies, swap_experts
from ep.nn.checkpoint import load_safetensors, save_safetensors
from ep.testing.routing import GRANITE_PROSE


@pytest.fixture
def pool(mesh_pool):
    """Three of its ranks leave no room for a second exchange."""
    return mesh_pool


def over_mean(experts):
    return (experts.rank_load.max() / experts.rank_load.float().mean()).item()


def assert_holds(experts, weights):
    """Each expert is on one rank, under its number."""
    held = job.gather(experts.local_experts)
    assert sorted(e for own in held for e in own) == list(range(experts.exchange.num_experts))
    for name, value in experts.named_parameters():
        assert torch.equal(value.cpu(), weights[name][experts.local_experts].to(value.dtype))


@both_paths
@both_kinds
@pytest.mark.parametrize("nodes", ["1x4", "2x2", "4x1"])
@on_ranks(4)
def test_the_load_evens_out_and_gradients_follow(group, nodes, static, activation):
    exchange = balancing(topology.regroup(group, nodes), 0, top_k=2)
    exchange._layer.split_above = 16
    experts, weights = make_layer(exchange, bias=True, activation=activation)
    (step := ExpertsStep(experts, weights, on_first_rank(exchange))).run(static=static)
    assert experts.rank_load.tolist() == [480, 0, 0, 0]
    before = {
        name: dict(
            each
            for own in job.gather([*zip(experts.local_experts, p.grad.cpu(), strict=True)])
            for each in own
        )
        for name, p in experts.named_parameters()
    }
    ep.rebalance(experts)
    assert_holds(experts, weights)
    for name, parameter in experts.named_parameters():
        step.expected[name] = torch.stack([before[name][e] for e in experts.local_experts]).double()
        assert torch.equal(parameter.grad.cpu().double(), step.expected[name])
    step.x.grad = step.topk_weights.grad = None
    step.run(static=static)
    assert experts.rank_load.tolist() == [120] * 4
    assert exchange.local_experts == list(range(4 * group.rank, 4 * group.rank + 4))


@on_ranks(1, 3, 4)
def test_random_shapes_placements_and_routings(group):
    draw, moves = random.Random(group.size), 0
    for seed in range(12):
        count = draw.choice([1, 3, 8, 40])
        settings = {"num_experts": count, "top_k": min(draw.choice([1, 2, 5]), count)}
        settings |= {"hidden": draw.choice([7, 72]), "replicas": draw.choice([0, 1, 3])}
        settings |= {"placement": [draw.randrange(group.size) for _ in range(count)]}
        with job.noting(str(settings)):
            exchange = balancing(group, dtype=draw.choice([F32, torch.bfloat16]), **settings)
            experts, weights = make_layer(exchange, 9, bias=True)
            for routing in range(3):
                tokens = [draw.choice([0, 12, 60]) for _ in range(group.size)]
                case = skewed(exchange, tokens, 3 * seed + routing)
                step = ExpertsStep(experts, weights, case)
                for static in (False, True):
                    assert_serves(step, static=static)
                    ep.rebalance(experts)
                    assert_serves(step, static=static)
                ExpertsStep(experts, weights, case).run()
                assert_holds(experts, weights)
                moves += experts._placement.has_moved
            exchange.close()
    assert bool(moves) == (group.size > 1)


@on_ranks(3)
def test_each_layer_has_its_own_placement_from_the_load_since_the_last_call(group):
    exchange = balancing(group, 0, top_k=1, num_experts=9)
    layers = [make_layer(exchange, seed=seed) for seed in range(2)]
    model = nn.ModuleList(experts for experts, _ in layers)

    def run(number, busy, tokens):
        case = make_case(exchange, ids=[[[expert] for expert in busy] * tokens] * 3)
        assert_serves(ExpertsStep(*layers[number], case))
        return model[number].rank_load.tolist()

    run(0, [0, 1, 2], 20), run(1, [6, 7, 8], 20)
    ep.rebalance(model)
    assert run(0, [0, 1, 2], 1) == run(1, [6, 7, 8], 1) == [3, 3, 3]
    ep.rebalance(model)
    together = job.gather(model[0].local_experts)[1]
    assert run(0, together, 1) == [0, 9, 0]
    kept = model[1].local_experts
    ep.rebalance(model)
    assert run(0, together, 1) == [3, 3, 3] and model[1].local_experts == kept


@on_ranks(4)
def test_replicas_do_not_hide_the_load_and_go_on_working(group):
    step = crowded(group, 1)
    step.run()
    ep.rebalance(step.experts)
    assert len({*step.experts.local_experts} & {0, 1, 2, 3}) == 1
    assert not step.experts._placement.copies  # since it trains
    exchange = step.experts.exchange
    weights = make_layer(exchange, bias=True)[1]
    ExpertsStep(step.experts, weights, make_case(exchange, ids=[[[3, -1]] * 60] * 4)).run()
    assert over_mean(step.experts) == 1


@on_ranks(3)
def test_exact_sums_keep_their_bits(group):
    step = crowded(group, 2, {"exact": True})
    before = serve(step)
    ep.rebalance(step.experts)
    assert step.experts._placement.has_moved and step.experts._placement.copies
    assert_same(serve(step), before)


@pytest.mark.parametrize("way", ["compiled", "inductor", "captured"])
@pytest.mark.parametrize("replicas", [0, 1])
@on_ranks(3)
def test_graphs_count_the_load_and_stay_valid(group, replicas, way):
    step = crowded(group, replicas)
    experts, call = step.experts, functools.partial(serve, step, static=True)
    if way == "captured":
        call = capture(call)
    else:
        compiled = compile_once(experts, "inductor" if way == "inductor" else "aot_eager")
        call = functools.partial(serve, step, compiled, static=True)
    call()
    ep.rebalance(experts)
    assert experts._placement.has_moved
    assert_near_overall(call(), step.expected["out"], step.x.dtype)
    assert over_mean(experts) <= (1.25 if replicas else 1.5)


@on_ranks(3)
def test_serving_goes_on_between_the_layers_in_inference_mode(group):
    with torch.inference_mode():
        exchange = balancing(group, 1, top_k=2)
        layers = {name: make_layer(exchange, bias=True) for name in "abc"}
    steps = [ExpertsStep(*layer, on_first_rank(exchange)) for layer in layers.values()]
    model, moved = nn.ModuleDict({name: layer[0] for name, layer in layers.items()}), []
    with torch.inference_mode():
        for step in steps:
            serve(step)
        for name in ep.rebalance(model, stepwise=True):
            moved.append(name)
            for step in steps:
                assert_serves(step)
            assert [key for key, each in model.items() if each._placement.has_moved] == moved
    assert moved == ["a", "b", "c"]
    ep.rebalance(model)
    assert_serves(steps[0])


@on_ranks(3)
def test_a_served_layer_is_saved_and_loaded_where_it_lies(group, tmp_path):
    step = crowded(group)
    experts, before = step.experts, whole_state(step.experts)
    serve(step)
    ep.rebalance(experts)
    if group.rank == 1:
        assert f"{experts.local_experts[0]}.down_proj" in experts.state_dict()
    torch.testing.assert_close(whole_state(experts), before, rtol=0, atol=0)
    save_safetensors(experts, tmp_path)
    twin = copy.deepcopy(experts)
    fresh = make_layer(experts.exchange, bias=True, seed=1)[0]
    for layer in (fresh, twin):
        layer.reset_parameters()
        load_safetensors(layer, tmp_path)
        assert_serves(step, layer)
    assert twin.local_experts == experts.local_experts != fresh.local_experts
    assert over_mean(twin) == 1.5 and twin.rank_load.data_ptr() != experts.rank_load.data_ptr()


@pytest.mark.parametrize("kind", ["AdamW", "SGD", "not given"])
@on_ranks(3)
def test_training_has_the_losses_of_a_run_without(group, kind):
    options = {"SGD": {"momentum": 0.9}}.get(kind, {"eps": 1e-4})
    made = functools.partial(
        trained, group, getattr(torch.optim, kind, torch.optim.Adam), **options
    )
    expected, (step, optimizer), seen = train(*made(), range(100)), made(), set()

    def rebalance(number):
        if number % 10 == 9:
            ep.rebalance(step.experts, None if kind == "not given" else optimizer)
            seen.add(tuple(step.experts._placement.experts))

    found = train(step, optimizer, range(100), rebalance)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=0)
    assert len(seen) > 3 and found[-1] < found[0]


@on_ranks(3)
def test_a_compiled_optimizer_step(group):
    expected, (step, optimizer) = train(*trained(group), range(6)), trained(group)
    job.cleanup.callback(torch.compiler.reset)
    own_step = optimizer.step
    optimizer.step = torch.compile(lambda: own_step(), backend="aot_eager")

    def disturb(number):
        return ep.rebalance(step.experts) if number == 1 else step.experts.state_dict()

    torch.testing.assert_close(
        train(step, optimizer, range(6), disturb), expected, rtol=1e-4, atol=0
    )
    assert step.experts._placement.has_moved


@pytest.mark.parametrize("closed", [False, True])
@on_ranks(3)
def test_each_ranks_own_files_resume_without_the_placement(group, closed):
    expected, (step, optimizer) = train(*trained(group), range(9)), trained(group)
    train(step, optimizer, range(3))
    ep.rebalance(step.experts, optimizer)
    chosen = step.experts._placement.experts
    train(step, optimizer, range(3, 6))
    if closed:
        step.experts.exchange.close()
    saved = copy.deepcopy([step.experts.state_dict(), optimizer.state_dict()])
    assert chosen != step.experts._placement.experts == sorted(chosen)
    again, new = trained(group)
    again.experts.load_state_dict(saved[0])
    new.load_state_dict(saved[1])
    torch.testing.assert_close(train(again, new, range(6, 9)), expected[6:], rtol=1e-4, atol=0)
    if not closed:
        found = train(step, optimizer, range(6, 9))
        torch.testing.assert_close(found, expected[6:], rtol=1e-4, atol=0)
        assert step.experts._placement.experts == chosen


def test_the_plans_for_granites_routing():
    ranks, worst = [expert // 4 for expert in range(32)], np.zeros(3)
    for ids in np.load(GRANITE_PROSE)["topk_idx"]:
        load = np.bincount(ids.flatten(), minlength=32)
        placed = swap_experts(load.tolist(), range(32), ranks, [0] * 8)
        assert sorted(placed) == list(range(32))
        assert swap_experts(load.tolist(), placed, ranks, [0] * 8) == placed
        owners = np.argsort(placed) // 4
        copies, served = choose_copies(load.tolist(), owners.tolist(), [0] * 8, 2), np.zeros(8)
        for expert, owner in enumerate(owners):
            for target in copies.targets.get(expert, [owner] * 8):
                assert target == owner or expert in copies.experts[target]
                served[target] += load[expert] / 8
        assert max(map(len, copies.experts)) <= 2
        each = load.reshape(8, 4).sum(1), load[placed].reshape(8, 4).sum(1), served
        worst = np.maximum(worst, [own.max() / own.mean() for own in each])
    assert worst[0] > 1.5 and worst[1] < 1.05 and worst[2] < 1.02


def test_experts_stay_in_their_node_if_that_is_enough():
    ranks, nodes = [0, 0, 1, 1, 2, 2, 3, 3], [0, 0, 1, 1]
    placed = swap_experts([9, 9, 1, 1, 9, 9, 1, 1], range(8), ranks, nodes)
    assert sorted(placed[:4]) == [0, 1, 2, 3] and placed != list(range(8))
