"""`ep.rebalance` on plain layers. tests/parallel has it after `ep.parallelize`."""

import contextlib
import copy
import functools
import gc
import random
import time
from unittest import mock

import numpy as np
import pytest
import torch
from layer_steps import (
    ExpertsStep,
    all_results,
    both_paths,
    compile_once,
    make_layer,
    whole_state,
)
from support import job, topology
from support.capture import capture
from support.layers import assert_near_overall
from support.pool import Pool, on_ranks
from support.trips import assert_same, make_case
from test_experts_overlap import both_kinds
from test_replicas import balancing, skewed
from torch import nn
from torch.utils.checkpoint import checkpoint

import ep
from ep import _core
from ep.balance import transfer
from ep.balance.placement import choose_copies, swap_experts
from ep.nn.checkpoint import OptimizerState, load_safetensors, save_safetensors
from ep.nn.rebalancing.relocation import Relocation
from ep.testing.routing import GRANITE_PROSE

F32 = torch.float32


@pytest.fixture
def pool(mesh_pool):
    """Three of its ranks leave no room for a second exchange."""
    return mesh_pool


def on_first_rank(exchange, tokens=60):
    """Experts 0 to 3 get all slots."""
    ids = [[token % 2, 2 + token % 2] for token in range(tokens)]
    return make_case(exchange, ids=[ids] * exchange.group.size)


def crowded(group, replicas=0, settings=None, **options):
    exchange = balancing(group, replicas, top_k=2, **settings or {})
    return ExpertsStep(*make_layer(exchange, bias=True, **options), on_first_rank(exchange))


def serve(step, call=None, **options):
    with torch.no_grad():
        return (step.experts if call is None else call)(
            step.x, step.ids, step.topk_weights, **options
        )


def assert_serves(step, call=None, **options):
    assert_near_overall(serve(step, call, **options), step.expected["out"], step.x.dtype)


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


def one_busy_expert(group, hidden=72, rows=torch.bfloat16, **options):
    exchange = balancing(group, 1, top_k=1, hidden=hidden, dtype=rows)
    exchange._communicator.least_replica_rows = 256  # as in decode, where no replica pays
    layer = make_layer(exchange, 128, bias=True, **options)
    return ExpertsStep(*layer, make_case(exchange, ids=[[[9]] * 8] * group.size))


@both_kinds
@pytest.mark.parametrize("nodes", ["1x4", "2x2"])
@pytest.mark.parametrize("form", ["plain", "transposed", "fp8", "int4", "mxfp4", "precision"])
@on_ranks(4)
def test_lasting_copies(group, form, nodes, static):
    options = {"precision": "fp8"} if form == "precision" else {}
    experts = (step := one_busy_expert(topology.regroup(group, nodes), 128, **options)).experts
    if form == "transposed":
        experts.down_proj = nn.Parameter(experts.down_proj.detach().mT.contiguous().mT)
    elif form not in ("plain", "precision"):
        experts.quantize_weights(form)
    before = serve(step, static=static)
    assert experts.rank_load.tolist() == [0, 0, 32, 0]
    for _ in range(2):  # the second time from the copies' load
        ep.rebalance(experts)
        sent = experts.exchange.traffic()
        with mock.patch.object(_core, "serve_replicas", side_effect=AssertionError):
            assert_near_overall(serve(step, static=static), before.cpu().double(), step.x.dtype)
        assert experts.rank_load.tolist() == [8] * 4 and experts.exchange.traffic() == sent
    if form == "plain":
        step.run(static=static)
        assert experts.rank_load.tolist() == [0, 0, 32, 0]


@on_ranks(4)
def test_a_graph_with_lasting_copies_follows_new_ones(group):
    step = one_busy_expert(group)
    experts, weights = step.experts, make_layer(step.experts.exchange, 128, bias=True)[1]
    serve(step)
    ep.rebalance(experts)
    replay, memory = capture(functools.partial(serve, step, static=True)), experts._placement.copies
    other = ExpertsStep(experts, weights, make_case(experts.exchange, ids=[[[2]] * 8] * 4))
    step.ids.copy_(other.ids)
    ep.rebalance(experts)
    replay()
    ep.rebalance(experts)
    assert_near_overall(replay(), other.expected["out"], step.x.dtype)
    assert experts.rank_load.tolist() == [8] * 4
    assert all(experts._placement.copies[key] is tensor for key, tensor in memory.items())


@pytest.mark.parametrize("way", ["in place", "assigned", "state dict", "file", "fused step"])
@on_ranks(4)
def test_lasting_copies_are_never_outdated(group, tmp_path, way):
    step = one_busy_expert(group, rows=F32)
    experts, (other, weights) = step.experts, make_layer(step.experts.exchange, 128, True, 1)
    save_safetensors(other, tmp_path)
    serve(step)
    ep.rebalance(experts)
    with pytest.warns(RuntimeWarning, match="does without its lasting copies"), torch.no_grad():
        if way == "state dict":
            experts.load_state_dict(weights)
        elif way == "file":
            load_safetensors(experts, tmp_path)
        for name, old in list(experts.named_parameters()):
            new = weights[name][experts.local_experts].to(old)
            if way == "in place":
                old.copy_(new)
            elif way == "assigned":
                setattr(experts, name, nn.Parameter(new))
            old.grad = old - new
        if way == "fused step":
            torch.optim.SGD(experts.parameters(), 1.0, fused=True).step()
        out = serve(step)
    assert_near_overall(out, serve(step, other).cpu().double(), step.x.dtype)
    assert experts.rank_load.tolist() == [0, 0, 32, 0]
    if way != "fused step":
        ep.rebalance(experts)
        assert_near_overall(serve(step), out.cpu().double(), step.x.dtype)
        assert experts.rank_load.tolist() == [8] * 4


@on_ranks(4)
def test_weights_that_each_call_casts_get_no_lasting_copies(group):
    step = one_busy_expert(group, dtype=F32)
    serve(step)
    ep.rebalance(step.experts)
    assert_serves(step)
    assert not step.experts._placement.copies


@on_ranks(4)
def test_a_slots_id_is_no_expert(group):
    step = one_busy_expert(group)
    serve(step)
    ep.rebalance(step.experts)
    ids = step.ids.masked_fill(torch.tensor(group.rank == 1, device=group.device), 16)
    with pytest.raises(ep.InputError, match="from 0 to 15"), torch.no_grad():
        step.experts(step.x, ids, step.topk_weights)
    assert_serves(step)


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


def train(step, optimizer, steps, before_step=lambda number: None):
    losses = []
    for number in steps:
        case = skewed(step.experts.exchange, 60, number // 15)
        ids = case.ids[step.experts.exchange.group.rank].to(step.x.device)
        losses.append((step.experts(step.x, ids, step.topk_weights) - step.grad).square().mean())
        losses[-1].backward()
        before_step(number)
        optimizer.step()
        optimizer.zero_grad()
    return torch.stack(losses).detach()


def trained(group, kind=torch.optim.AdamW, **options):
    step = crowded(group, settings={"dtype": F32})
    return step, kind(step.experts.parameters(), lr=0.01, **options)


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


@pytest.mark.parametrize("way", ["eager", "checkpoint", "compiled"])
@both_paths
@on_ranks(2)
def test_a_backward_pass_from_before_a_move_raises(group, activation, way):
    step = crowded(group, dtype=F32, activation=activation)  # whose casts autograd does not watch
    call = {
        "eager": step.experts,
        "checkpoint": functools.partial(checkpoint, step.experts, use_reentrant=False),
        "compiled": functools.partial(compile_once(step.experts), static=True),
    }[way]
    out = call(step.x, step.ids, step.topk_weights)
    ep.rebalance(step.experts)
    message = (
        "modified by an inplace" if way == "compiled" else "have moved since|Recomputed values"
    )
    with pytest.raises((ep.InputError, RuntimeError), match=message):
        out.backward(step.grad)
    assert_serves(step)


def everything(step, optimizer):
    """This rank's part of the state, under the experts' numbers."""
    state = OptimizerState(step.experts, optimizer).state_dict()["state"]
    return copy.deepcopy({"model": dict(step.experts.state_dict()), "optimizer": state})


@pytest.mark.parametrize("stage", ["_sends", "_as_rows", "_bytes", "_synchronize"])
@pytest.mark.parametrize("culprit", [0, 2])
@on_ranks(3)
def test_an_error_on_one_rank_changes_nothing(group, culprit, stage):
    step, optimizer = trained(group)
    train(step, optimizer, range(2))
    before, owner = (
        everything(step, optimizer),
        Relocation if hasattr(Relocation, stage) else transfer,
    )
    original, calls = getattr(owner, stage), []

    def failing(*arguments):
        calls.append(None)
        if group.rank == culprit and len(calls) == (1 if owner is Relocation else 5):
            raise MemoryError("no room")
        return original(*arguments)

    with mock.patch.object(owner, stage, failing), pytest.raises(ep.Error, match="no room"):
        ep.rebalance(step.experts, optimizer)
    assert not step.experts._placement.has_moved
    torch.testing.assert_close(everything(step, optimizer), before, rtol=0, atol=0)
    ep.rebalance(step.experts, optimizer)  # the load is still there too
    assert step.experts._placement.has_moved


def fail_on_the_way(group, stage, how):
    step = crowded(group, settings={"dtype": F32, "timeout": 1})
    optimizer = torch.optim.AdamW(step.experts.parameters())
    train(step, optimizer, range(2))
    before = job.gather(everything(step, optimizer))
    before = {key: {k: v for own in before for k, v in own[key].items()} for key in before[0]}
    ep.rebalance(step.experts, optimizer)
    held = step.experts.local_experts
    step.ids = skewed(step.experts.exchange, 60, 3).ids[group.rank].to(group.device)
    serve(step)
    owner = Relocation if hasattr(Relocation, stage) else transfer
    original = getattr(owner, stage)

    def failing(*arguments):
        if group.rank == group.size - 1:
            how()
        return original(*arguments)

    with mock.patch.object(owner, stage, failing), pytest.raises(ep.PeerError):
        ep.rebalance(step.experts, optimizer)
    assert step.experts.local_experts == held != step.experts.exchange.local_experts
    for key, own in everything(step, optimizer).items():
        assert {int(name.split(".")[0]) for name in own} == {*held}
        torch.testing.assert_close(own, {name: before[key][name] for name in own}, rtol=0, atol=0)


def be_late(group, stage):
    pauses = iter([5.5])
    fail_on_the_way(group, stage, lambda: time.sleep(next(pauses, 0)))


@pytest.mark.parametrize("stage", ["_as_rows", "_store"])
def test_a_late_rank_loses_no_expert_and_no_state(pool, stage):
    pool.run(3, be_late, stage)


def die(group, stage):
    fail_on_the_way(group, stage, job.die)


@pytest.mark.parametrize("stage", ["_as_rows", "_store"])
def test_survivors_keep_their_experts_and_state(shared_gpu, stage):
    with contextlib.closing(Pool(3)) as pool:
        pool.run(3, die, stage)


@on_ranks(3)
def test_refusals(group):
    def refused(message, *arguments):
        with pytest.raises(ep.InputError, match=message):
            ep.rebalance(*arguments)
        assert not experts._placement.has_moved

    experts = (step := crowded(group)).experts
    all_results(step)
    refused("model is a list", [experts])
    refused("optimizer is a list", experts, [])
    refused("has no experts", nn.Linear(1, 1))
    refused("does not hold gate_up_proj", experts, torch.optim.SGD(nn.Linear(1, 1).parameters()))
    (other := ep.Experts(experts.exchange, 48)).down_proj = experts.down_proj
    refused("1 shares down_proj with 0", nn.Sequential(experts, other))
    refused("is on meta", ep.Experts(experts.exchange, 8, device="meta"))
    experts.down_proj.grad = torch.zeros_like(experts.down_proj) if group.rank else None
    refused("ranks 1, 2 differ from rank 0's", experts)
    experts.zero_grad()
    experts.adapters = nn.ModuleList(nn.Linear(3, 3) for _ in experts.local_experts)
    refused("adapters.0.weight has shape", experts)
    del experts.adapters
    average = torch.optim.swa_utils.AveragedModel(experts)
    refused("an AveragedModel follows", experts)
    del average
    gc.collect()

    serve(step)
    ep.rebalance(experts)
    with pytest.raises(ep.InputError, match="an AveragedModel follows"):
        torch.optim.swa_utils.AveragedModel(experts)
    late = torch.optim.Adagrad(experts.parameters())
    with pytest.raises(ep.InputError, match="sum of gate_up_proj has not moved"):
        late.step()


@on_ranks(3)
def test_a_state_without_a_row_for_each_expert_is_refused(group):
    step, optimizer = trained(group, torch.optim.Adafactor)
    train(step, optimizer, range(1))
    with pytest.raises(ep.InputError, match=r"col_var of gate_up_proj_bias .* \[1, 96\]"):
        ep.rebalance(step.experts)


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
