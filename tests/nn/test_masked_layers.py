"""Layers that lose a rank, and get a new one. The rank that left plays the new process."""

import functools
import warnings
from unittest import mock

import pytest
import torch
from layer_steps import ExpertsStep, both_paths, make_layer
from rebalance_steps import assert_serves, serve
from support import job, topology
from support.capture import capture
from support.layers import assert_near_overall
from support.masks import TOPOLOGIES, admit_one, masked_ranks, masking, shared_store, without
from support.pool import on_ranks
from support.trips import Trip, assert_same, make_case
from test_experts_overlap import both_kinds

import ep
from ep.balance.placement import choose_copies
from ep.comm import rejoin
from ep.exchange import admission

on_topologies = pytest.mark.parametrize("nodes", TOPOLOGIES)


def with_copies(group, nodes, **options):
    """Each expert has one on another rank."""
    exchange = masking(group, nodes, replicas=4, hidden=128)
    experts, weights = make_layer(exchange, 128, bias=True, **options)
    step = ExpertsStep(experts, weights, make_case(exchange))
    serve(step)
    ep.rebalance(experts)
    return step, weights


@both_kinds
@both_paths
@on_topologies
@on_ranks(4)
def test_a_layer_skips_lost_experts_and_trains_on(group, nodes, activation, static):
    exchange = masking(group, nodes)
    layer, case = make_layer(exchange, bias=True, activation=activation), make_case(exchange)
    whole, after = ExpertsStep(*layer, case), ExpertsStep(*layer, without(case, {2}))
    whole.run(static=static)
    if group.rank == 2:
        return exchange.close()
    after.ids = whole.ids
    for _ in range(2):
        after.x.grad = after.topk_weights.grad = None
        after.run(static=static)
    assert exchange.lost_experts == [8, 9, 10, 11]


@both_kinds
@pytest.mark.parametrize("recompute_dispatch", [False, True])
@on_topologies
@on_ranks(4)
def test_a_rank_that_leaves_before_the_backward_pass(group, nodes, recompute_dispatch, static):
    exchange = masking(group, nodes)
    layer = make_layer(exchange, bias=True, recompute_dispatch=recompute_dispatch)
    step = ExpertsStep(*layer, without(case := make_case(exchange), {2}))
    ids = case.ids[group.rank].to(group.device)
    out = step.experts(step.x, ids, step.topk_weights, static=static)
    exchange.check()
    if group.rank == 2:
        return exchange.close()
    out.backward(step.grad)
    leaves = {
        "x": step.x,
        "topk_weights": step.topk_weights,
        **dict(step.experts.named_parameters()),
    }
    for name, leaf in leaves.items():
        assert_near_overall(leaf.grad, step.expected[name], exchange.dtype, name)


@both_kinds
@on_topologies
@on_ranks(4)
def test_fp8_routes_from_before_a_rank_left(group, nodes, static):
    """Their gradients have the bits of a step that never had that rank."""
    exchange = masking(group, nodes, hidden=256)
    layer = make_layer(exchange, 128, precision="fp8", quantize_combine=True)
    step = ExpertsStep(*layer, make_case(exchange))

    def forward():
        return step.experts(step.x, step.ids, step.topk_weights, static=static)

    outs = [forward(), forward()]
    exchange.check()
    if group.rank == 2:
        return exchange.close()
    for out in outs:
        found = torch.autograd.grad(out, (step.x, step.experts.down_proj), step.grad)
        assert found[1].isfinite().all()
        assert_same(found[0], torch.autograd.grad(forward(), step.x, step.grad)[0])


@both_kinds
@on_topologies
@pytest.mark.parametrize("leaving", [0, 3])
@on_ranks(4)
def test_copies_serve_a_lost_ranks_experts(group, leaving, nodes, static):
    step, _ = with_copies(group, nodes)
    exchange = step.experts.exchange
    replay = capture(functools.partial(serve, step, static=True))
    if group.rank == leaving:
        return exchange.close()
    serve(step, static=static)  # the call in flight
    assert_serves(step, static=static)
    assert_near_overall(replay(), step.expected["out"], exchange.dtype)
    assert (masked_ranks(exchange), exchange.lost_experts) == ({leaving}, [])
    with pytest.warns(RuntimeWarning, match="leaves the lasting copies as they are"):
        ep.rebalance(step.experts)
    assert_serves(step, static=static)


@pytest.mark.parametrize("nodes", [(0,) * 5, (0, 0, 1, 1), (0, 0, 0, 1, 1, 1, 2, 2, 2)], ids=str)
@pytest.mark.parametrize("each", [1, 3, 8])
def test_every_expert_gets_a_copy_in_another_node(nodes, each):
    owners = [rank for rank in range(len(nodes)) for _ in range(each)]
    load = torch.randint(100, (len(owners),), generator=torch.Generator().manual_seed(0)).tolist()
    copies = choose_copies(load, owners, nodes, each, spares=True)
    assert all(len(held) == each for held in copies.experts)
    holders = {expert: rank for rank, held in enumerate(copies.experts) for expert in held}
    parts = nodes if any(nodes) else range(len(nodes))
    assert all(parts[holders[expert]] != parts[owner] for expert, owner in enumerate(owners))


@on_topologies
@pytest.mark.parametrize("weight_format", [None, "int4"])
@on_ranks(4)
def test_each_rank_in_turn_is_replaced_and_gets_its_weights(group, weight_format, nodes):
    def build(group):
        exchange = masking(group, replicas=4, hidden=128)
        moe = ep.MoE(exchange, 128, shared=32)
        if weight_format:
            moe.experts.quantize_weights(weight_format)
        return exchange, moe

    store = shared_store()
    torch.manual_seed(0)
    exchange, moe = build(topology.regroup(group, nodes))
    x = make_case(exchange).x[group.rank].to(group.device)
    job.cleanup.enter_context(torch.no_grad())
    expected = moe(x).cpu().double()
    ep.rebalance(moe)
    replay = capture(lambda: moe(x, static=True))
    for leaving in range(4):
        assert ep.admit(moe, store) is None
        if group.rank == leaving:
            exchange.close()
            torch.manual_seed(1 + leaving)
            exchange, moe = build(ep.rejoin(store, leaving, group.device))
            assert masked_ranks(exchange) == set(range(4)) - {leaving}
            assert ep.admit(moe, store) == leaving
            replay = functools.partial(moe, x, static=True)
        else:
            assert admit_one(moe, store) == leaving
        for out in (moe(x), replay()):
            assert_near_overall(out, expected, exchange.dtype)
        assert not masked_ranks(exchange)
    ep.rebalance(moe)
    assert_near_overall(replay(), expected, exchange.dtype)


@on_topologies
@on_ranks(4)
def test_two_new_ranks_that_have_loaded_their_weights(group, nodes):
    step, weights = with_copies(group, nodes)
    store, case = shared_store(), make_case(step.experts.exchange)
    if group.rank in (0, 2):
        step.experts.exchange.close()
        exchange = masking(ep.rejoin(store, group.rank, group.device), replicas=4, hidden=128)
        step = ExpertsStep(make_layer(exchange, 128, bias=True)[0], weights, case)
        ep.admit(step.experts, store, loaded=True, timeout=60)
    else:
        admit_one(step.experts, store)
    while admission.has_masked_ranks(step.experts.exchange._communicator):
        admit_one(step.experts, store)
    assert_serves(step)
    assert step.experts.exchange.lost_experts == []


@on_topologies
@on_ranks(4)
def test_a_bare_exchange_gets_a_new_rank(group, nodes):
    exchange, store = masking(group, nodes), shared_store()
    case = make_case(exchange)
    Trip(exchange, case).run()
    if group.rank == 1:
        exchange.close()
        exchange = masking(ep.rejoin(store, 1, group.device))
        Trip(exchange, without(case, {0, 2, 3}), static=True).run()  # alone
    assert admit_one(exchange, store) == 1
    for static in (False, True):
        Trip(exchange, case, static=static).run()


@pytest.mark.parametrize(
    ("change", "text"),
    [
        ("nothing", "no active rank has a copy of expert 4. Load the model's weights"),
        ("hidden", "its hidden is 32, and that of the others 64"),
        ("intermediate", "its model differs from the others'"),
    ],
)
@on_ranks(4)
def test_a_new_rank_is_told_why_it_is_refused(group, change, text):
    exchange, store = masking(group), shared_store()
    step = ExpertsStep(*make_layer(exchange), without(make_case(exchange), {1}))
    if group.rank == 1:
        exchange.close()
        exchange = masking(
            ep.rejoin(store, 1, group.device), hidden=32 if change == "hidden" else 64
        )
        experts, _ = make_layer(exchange, 16 if change == "intermediate" else 48)
        with pytest.raises(ep.InputError, match=f"rank 1 was not admitted: {text}"):
            ep.admit(experts, store, loaded=change != "nothing")
        return store.set("refused", "")
    channel = exchange._communicator.channel
    while not all(each.value for each in channel.all_gather(store.check(["refused"]), "test")):
        assert ep.admit(step.experts, store) is None
    assert_serves(step)


@on_topologies
@pytest.mark.parametrize(
    "place",
    [
        "ep.comm.rejoin.Rendezvous.connect",
        "ep.exchange.admission._start_anew",
        "ep.nn.rebalancing.admission._Weights._send",
    ],
    ids=["connecting", "sharing", "weights"],
)
@on_ranks(4)
def test_the_others_serve_on_if_the_new_rank_fails(group, place, nodes):
    job.cleanup.enter_context(mock.patch.object(rejoin, "STEP_SECONDS", 3.0))
    step, _ = with_copies(group, nodes)
    store = shared_store()
    if group.rank == 0:
        step.experts.exchange.close()
        exchange = masking(ep.rejoin(store, 0, group.device), replicas=4, hidden=128)
        experts, _ = make_layer(exchange, 128, bias=True)
        with (
            mock.patch(place, side_effect=KeyboardInterrupt),
            pytest.raises(KeyboardInterrupt),
        ):
            ep.admit(experts, store)
        return
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", "ep: no rank could be admitted")
        while not caught:
            assert ep.admit(step.experts, store) is None
    assert_serves(step)
    assert masked_ranks(step.experts.exchange) == {0}


@on_ranks(4)
def test_nobody_is_admitted_while_a_masked_rank_may_still_write(group):
    exchange, store = masking(group), shared_store()
    if group.rank == 1:
        exchange.close()
        exchange = masking(ep.rejoin(store, 1, group.device))
        with pytest.raises(ep.Error, match="the old processes must have ended"):
            ep.admit(exchange, store, timeout=1)
        store.set("refused", "")
    elif group.rank != 2:
        channel = exchange._communicator.channel
        channel.masks.exclude(2)
        while not all(each.value for each in channel.all_gather(store.check(["refused"]), "test")):
            assert ep.admit(exchange, store) is None
    job.barrier()


@on_ranks(2)
def test_wrong_arguments(group):
    store, exchange = shared_store(), masking(group)
    for call, text in [
        (lambda: ep.admit(exchange, "localhost:1"), "store is a str; it must be a torch"),
        (lambda: ep.admit([], store), "model is a list"),
        (lambda: ep.admit(torch.nn.Linear(1, 1), store), "model must have experts"),
        (lambda: ep.admit(masking(group, on_failure="raise"), store), "on_failure='mask'"),
    ]:
        with pytest.raises(ep.InputError, match=text):
            call()
    with pytest.raises(ep.Error, match=r"after 0\.05 s, the ranks that serve have not called"):
        ep.rejoin(store, 0, timeout=0.05)
