"""The copies that `ep.rebalance` gives a layer that only serves."""

import functools
from unittest import mock

import pytest
import torch
from layer_steps import ExpertsStep, make_layer
from rebalance_steps import F32, assert_serves, serve
from support import topology
from support.capture import capture
from support.layers import assert_near_overall
from support.pool import on_ranks
from support.trips import make_case
from test_experts_overlap import both_kinds
from test_replicas import balancing
from torch import nn

import ep
from ep import _core
from ep.nn.checkpoint import load_safetensors, save_safetensors


@pytest.fixture
def pool(mesh_pool):
    """Three of its ranks leave no room for a second exchange."""
    return mesh_pool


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
