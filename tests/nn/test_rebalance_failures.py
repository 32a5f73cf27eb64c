"""What `ep.rebalance` refuses, and what is left after a rank fails."""

import contextlib
import copy
import functools
import gc
import time
from unittest import mock

import pytest
import torch
from layer_steps import all_results, both_paths, compile_once
from rebalance_steps import F32, assert_serves, crowded, serve, train, trained
from support import job
from support.pool import Pool, on_ranks
from test_replicas import skewed
from torch import nn
from torch.utils.checkpoint import checkpoint

import ep
from ep.balance import transfer
from ep.nn.checkpoint import OptimizerState
from ep.nn.rebalancing.relocation import Relocation


@pytest.fixture
def pool(mesh_pool):
    """Three of its ranks leave no room for a second exchange."""
    return mesh_pool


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


def owner_of(stage):
    return Relocation if hasattr(Relocation, stage) else transfer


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
    before, owner = everything(step, optimizer), owner_of(stage)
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
    owner = owner_of(stage)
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
