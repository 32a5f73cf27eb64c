"""Layers that even out each call's rows with copies of the busy experts."""

import functools
import random
import time
from unittest import mock

import numpy as np
import pytest
import torch
from layer_steps import (
    ExpertsStep,
    all_results,
    assert_all_same,
    compile_once,
    make_layer,
    plain_swiglu,
)
from support import job, topology
from support.capture import capture
from support.environment import ON_GPU, gpu_only, one_node
from support.pool import on_ranks
from support.trips import assert_same, make_case
from test_experts_overlap import both_kinds, both_savings, with_links
from test_fp8_training import assert_close, named_results
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import ep
from ep import _core
from ep.balance.replicas import Replicas
from ep.gemm import chunks, plans
from ep.testing.routing import GRANITE_PROSE

F32 = torch.float32


def balancing(group, replicas=2, **settings):
    exchange = with_links(group, replicas=replicas, **{"max_tokens": 60} | settings)
    exchange._communicator.least_replica_rows = 2
    return exchange


def skewed(exchange, tokens, seed=0):
    """A few experts take most slots, and the seed chooses which."""
    random = torch.Generator().manual_seed(seed)
    logits = 2 * torch.randn(exchange.num_experts, generator=random)
    tokens = [tokens] * exchange.group.size if isinstance(tokens, int) else tokens
    noise = (-(-torch.rand(n, len(logits), generator=random).log()).log() for n in tokens)
    ids = [(logits + each).topk(exchange.top_k).indices for each in noise]
    case = make_case(exchange, tokens, seed=seed)
    case.ids = [
        new.to(old.dtype).masked_fill(old < 0, -1) for new, old in zip(ids, case.ids, strict=True)
    ]
    return case


def loads_of(case):
    ids = torch.cat(case.ids).flatten().long()
    return case.placement[ids[ids >= 0]].bincount(minlength=len(case.x)).tolist()


def assert_balanced(experts, case):
    """The same on all ranks, and what the host's copy of the planner finds."""
    exchange, found = experts.exchange, experts.rank_load.tolist()
    ids = torch.cat(case.ids).flatten().long()
    counts = ids[ids >= 0].bincount(minlength=exchange.num_experts)
    by_rank = [counts[case.placement == rank].tolist() for rank in range(len(found))]
    assert found == _core.balanced_loads(by_rank, exchange.group._nodes, exchange.replicas, 2)
    assert max(found) <= max(loads_of(case))
    return found != loads_of(case)


@one_node
@both_savings
@both_kinds
@pytest.mark.parametrize("links", [False, True], ids=["one GPU", "links"])
@on_ranks(2, 4)
def test_results_and_gradients(group, links, static, again):
    exchange = balancing(group)
    exchange._communicator.has_links = links
    layer, gains = make_layer(exchange, bias=True, recompute_dispatch=again), []
    for seed in range(4):
        step = ExpertsStep(*layer, case := skewed(exchange, [60, 41, 0, 13][: group.size], seed))
        step.run(static=static)
        gains.append(assert_balanced(step.experts, case))
        with torch.no_grad():
            out = step.experts(step.x, step.ids, step.topk_weights, static=static)
        assert_same(out, all_results(step, static=static)[0])
    assert sum(gains) >= 3


@on_ranks(3, 4)
def test_random_shapes_and_placements(group):
    draw, gains = random.Random(group.size), 0
    for seed in range(4 if ON_GPU else 16):
        experts = draw.choice([1, 3, 8, 40, 1030])
        settings = {"num_experts": experts, "top_k": min(draw.choice([1, 2, 5]), experts)}
        hidden = 7 if experts > 99 else draw.choice([7, 72, 264])  # spares the reference
        settings |= {"hidden": hidden, "replicas": draw.choice([1, 2, 5])}
        settings["placement"] = [draw.randrange(group.size) for _ in range(experts)]
        settings["dtype"] = draw.choice([F32, torch.bfloat16])
        tokens = [draw.choice([0, 12, 60]) for _ in range(group.size)]
        options = {"bias": draw.random() < 0.5, "recompute_dispatch": draw.random() < 0.5}
        with job.noting(f"{settings}, {tokens}, {options}"):
            exchange = balancing(group, **settings)
            layer = make_layer(exchange, 8 if experts > 99 else draw.choice([9, 136]), **options)
            for static in (False, True):
                step = ExpertsStep(*layer, case := skewed(exchange, tokens, seed))
                step.run(static=static)
                gains += assert_balanced(step.experts, case)
            exchange.close()
    assert gains


@both_savings
@both_kinds
@pytest.mark.parametrize("nodes", ["2x2", "0,0,0,1", "4x1"])
@on_ranks(4)
def test_across_nodes(group, nodes, static, again):
    exchange = balancing(group := topology.regroup(group, nodes))
    layer = make_layer(exchange, bias=True, recompute_dispatch=again)
    gains = 0
    for seed in range(3):
        step = ExpertsStep(*layer, case := skewed(exchange, 40, seed))
        step.run(static=static)
        gains += assert_balanced(step.experts, case)
    assert bool(gains) == (nodes != "4x1")


@one_node
@both_kinds
@on_ranks(4)
def test_every_token_to_one_expert(group, static):
    exchange = balancing(group, 1, top_k=1)
    step = ExpertsStep(*make_layer(exchange), make_case(exchange, ids=[[[9]] * 60] * 4))
    step.run(static=static, **{"capacity": 66} if static else {})
    assert step.experts.rank_load.tolist() == [60] * 4


@pytest.mark.parametrize("tokens", [512, 4096])
def test_the_plan_for_granites_routing(tokens):
    for ids in np.load(GRANITE_PROSE)["topk_idx"]:
        counts = np.bincount(np.resize(ids, 8 * tokens * 8), minlength=32).reshape(8, 4)
        loads = _core.balanced_loads(counts.tolist(), [0] * 8, 2, tokens // 16)
        assert sum(loads) == counts.sum() and max(loads) <= 1.05 * np.mean(loads)


def test_a_replica_that_would_not_pay_is_not_made():
    assert _core.balanced_loads([[300, 10], [50]], [0, 0], 2, 256) == [310, 50]
    assert _core.balanced_loads([[30300], [29700]], [0, 0], 2, 256) == [30300, 29700]
    assert _core.balanced_loads([[600, 10], [50]], [0, 0], 2, 256) == [330, 330]
    assert _core.balanced_loads([[600, 10], [50]], [0, 1], 2, 256) == [610, 50]


@both_kinds
@on_ranks(3)
def test_exact_sums_have_the_bits_of_a_layer_without(group, static):
    found = []
    for replicas in (0, 2):
        exchange = balancing(group, replicas, exact=True)
        step = ExpertsStep(*make_layer(exchange, bias=True), case := skewed(exchange, 60))
        step.run(static=static)
        found.append(all_results(step, static=static)[0])
    assert assert_balanced(step.experts, case)
    assert_same(*found)


@on_ranks(3)
def test_layers_share_the_memory_and_delays_change_no_bit(group):
    exchange, draw, run = balancing(group), random.Random(group.rank), plans.run
    layers = [make_layer(exchange, size, seed=size, bias=True) for size in (16, 48, 48, 24)]
    (memory,) = exchange._communicator.replica_memories
    assert memory.size < 1.2 * 2 * (3 * 48 * exchange.hidden * 2)
    steps = [ExpertsStep(*layer, skewed(exchange, 60, seed)) for seed, layer in enumerate(layers)]
    for step in steps:
        step.run()
    expected = [all_results(step) for step in steps]

    def late(*arguments):
        if draw.random() < 0.1:
            torch.cuda._sleep(500_000) if ON_GPU else time.sleep(draw.random() * 1e-3)
        run(*arguments)

    job.cleanup.enter_context(mock.patch.object(plans, "run", late))
    for number in range(30):
        outs = [s.experts(s.x, s.ids, s.topk_weights, static=number % 3 == 0) for s in steps]
        for step, out, wanted in list(zip(steps, outs, expected, strict=True))[::-1]:
            leaves = step.x, step.topk_weights, *step.experts.parameters()
            assert_all_same([out.detach(), *torch.autograd.grad(out, leaves, step.grad)], wanted)
    assert exchange._communicator.replica_memories == [memory]


@both_savings
@both_kinds
@on_ranks(3)
def test_fp8(group, static, again):
    exchange = balancing(group, hidden=272, max_tokens=200)
    options = {"precision": "fp8", "quantize_combine": True, "recompute_dispatch": again}
    step = ExpertsStep(
        *make_layer(exchange, 144, bias=True, **options), case := skewed(exchange, 200)
    )
    assert_close(named_results(step, static=static), step.expected)
    assert assert_balanced(step.experts, case)


@pytest.mark.parametrize("weight_format", ["fp8", "int4", "mxfp4"])
@on_ranks(3)
def test_quantised_weights(group, weight_format):
    found = []
    for replicas in (0, 2):
        exchange = balancing(group, replicas, hidden=256)
        step = ExpertsStep(*make_layer(exchange, 256), case := skewed(exchange, 60))
        out = step.experts.quantize_weights(weight_format)(step.x, step.ids, step.topk_weights)
        found.append({"out": out.detach(), "x": torch.autograd.grad(out, step.x, step.grad)[0]})
    assert assert_balanced(step.experts, case)
    assert_close(found[1], {name: value.cpu().double() for name, value in found[0].items()}, 0.01)


@pytest.mark.parametrize("static", [False, True] if ON_GPU else [False])
@on_ranks(3)
def test_other_engines_and_transposed_weights(group, static):
    exchange = balancing(group)
    experts, weights = make_layer(exchange, engine="triton" if ON_GPU else "cpu")
    for name, value in list(experts.named_parameters()):
        setattr(experts, name, torch.nn.Parameter(value.detach().mT.contiguous().mT))
    job.cleanup.enter_context(mock.patch.object(chunks, "LEAST_BYTES", 0))
    ExpertsStep(experts, weights, case := skewed(exchange, 60)).run(static=static)
    assert assert_balanced(experts, case)


@pytest.mark.parametrize("precision", [None, "fp8"])
@pytest.mark.parametrize("way", ["reentrant", "plain", "selective", "compiled", "compiled static"])
@on_ranks(3)
def test_checkpointing_and_compiling(group, way, precision):
    exchange = balancing(group)
    layer = make_layer(exchange, bias=True, precision=precision)
    step = ExpertsStep(*layer, case := skewed(exchange, 60))
    expected, experts = all_results(step), step.experts
    policy = functools.partial(create_selective_checkpoint_contexts, list(ep.COMMUNICATION_OPS))
    options = {"use_reentrant": way == "reentrant"} | (
        {"context_fn": policy} if way == "selective" else {}
    )
    call = functools.partial(checkpoint, experts, **options)
    if way.startswith("compiled"):
        call = functools.partial(compile_once(experts), static=way.endswith("static"))
    experts.rank_load.zero_()
    (out := call(step.x, step.ids, step.topk_weights)).backward(step.grad)
    leaves = step.x, step.topk_weights, *experts.parameters()
    assert_all_same([out.detach(), *(leaf.grad for leaf in leaves)], expected)
    assert assert_balanced(experts, case)


class Adapter(torch.nn.Module):
    def __init__(self, experts, hidden):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.ones(experts, hidden, 1))

    def forward(self, weight):
        return weight * self.gain


@one_node
@pytest.mark.parametrize("shard", [False, True])
@on_ranks(3)
def test_parallel_training_with_adapters(group, shard):
    losses, mesh = [], DeviceMesh.from_group(job.subgroups[3], group.device.type)
    for replicas in (0, 2):
        exchange = balancing(group, replicas, dtype=F32)  # whose 16 experts must move into chunks
        experts = make_layer(exchange, bias=True)[0]
        adapter = Adapter(len(exchange.local_experts), exchange.hidden).to(group.device)
        parametrize.register_parametrization(experts, "down_proj", adapter)
        optimizer = torch.optim.SGD(ep.parallelize(experts, mesh, shard=shard).parameters(), 0.1)
        for seed in range(5):
            case = skewed(exchange, 60, seed)
            inputs = (
                part[group.rank].to(group.device) for part in (case.x, case.ids, case.weights)
            )
            losses.append(experts(*inputs).square().mean())
            losses[-1].backward()
            optimizer.step()
            optimizer.zero_grad()
    assert experts.rank_load.max() < 1.1 * experts.rank_load.float().mean()
    torch.testing.assert_close(losses[5:], losses[:5], rtol=1e-5, atol=0)


@gpu_only
@on_ranks(3)
def test_a_captured_step_follows_the_hot_experts(group):
    exchange = balancing(group)
    step = ExpertsStep(*make_layer(exchange, bias=True), skewed(exchange, 60))
    replay = capture(functools.partial(all_results, step, static=True))
    for seed in range(5):
        step.ids.copy_((case := skewed(exchange, 60, seed)).ids[group.rank])
        found = replay()
        assert_balanced(step.experts, case)
        assert_all_same(found, all_results(step, static=True))


@pytest.mark.parametrize("activation", ["swiglu", plain_swiglu], ids=["fused", "own"])
@pytest.mark.parametrize("nodes", ["1x3", "0,0,1"])
@both_kinds
@on_ranks(3)
def test_the_load_without_replicas(group, static, nodes, activation):
    exchange = balancing(topology.regroup(group, nodes), 0)
    exchange._layer.split_above = 16
    layer = make_layer(exchange, activation=activation)
    for seed in range(2):
        ExpertsStep(*layer, case := skewed(exchange, [60, 0, 21], seed)).run(static=static)
        assert layer[0].rank_load.tolist() == loads_of(case)


@both_kinds
@pytest.mark.parametrize("nodes", ["1x3", "0,0,1"])
@pytest.mark.parametrize("fault", ["a slot's id", "shape", "option", "capacity", "tokens"])
@on_ranks(3)
def test_bad_input_on_one_rank(group, fault, nodes, static):
    exchange = balancing(topology.regroup(group, nodes))
    step = ExpertsStep(*make_layer(exchange), skewed(exchange, 60))
    x, ids, options = step.x, step.ids.clone(), {"static": static}
    if group.rank == 1:
        if fault == "a slot's id":
            ids[3, 0] = exchange.num_experts
        x = x[:, 1:] if fault == "shape" else x
        options |= {
            "option": {"capacity": -1},
            "capacity": {"capacity": 3},
            "tokens": {"max_tokens": 9},
        }.get(fault, {})
    with pytest.raises(ep.InputError, match="from 0 to 15" if fault == "a slot's id" else None):
        step.experts(x, ids, step.topk_weights, **options)
        exchange.check()
    step.run(static=static)


@pytest.mark.parametrize("failing", ["send", "run", "run_weight_gradient"])
@pytest.mark.parametrize("culprit", range(3))
@on_ranks(3)
def test_a_rank_that_fails_holds_up_no_replica(group, culprit, failing):
    exchange = balancing(group)
    step = ExpertsStep(*make_layer(exchange), skewed(exchange, 60))
    fault = ZeroDivisionError("no good") if group.rank == culprit else getattr(Replicas, failing)
    patch = mock.patch.object(Replicas, failing, autospec=True, side_effect=fault)
    with patch, pytest.raises(ep.Error, match=f"rank {culprit}: Zero"):
        all_results(step)
    step.run()


@one_node
@on_ranks(2)
def test_an_owner_that_is_late_with_its_weights_is_named(group):
    exchange, send = balancing(group, top_k=1, timeout=0.5), Replicas.send
    step = ExpertsStep(*make_layer(exchange), make_case(exchange, ids=[[[0]] * 60] * 2))

    def late(*arguments):
        time.sleep(2 * (group.rank == 0))
        return send(*arguments)

    message = "rank 0 .*replicas' weights" if group.rank else None
    with mock.patch.object(Replicas, "send", late), pytest.raises(ep.PeerError, match=message):
        step.experts(step.x, step.ids, step.topk_weights)
        exchange.check()


@one_node
@pytest.mark.parametrize("difference", ["shapes and types", "gradients wanted"])
@on_ranks(2)
def test_ranks_whose_experts_differ_raise(group, difference):
    exchange = balancing(group)
    size = 48 + 8 * group.rank * (difference == "shapes and types")
    step = ExpertsStep(*make_layer(exchange, size), skewed(exchange, 60))
    step.experts.down_proj.requires_grad_(group.rank == 0)
    with pytest.raises(ep.PeerError, match=difference):
        step.run()


@one_node
@on_ranks(2)
def test_refusals(group):
    with pytest.raises(ep.InputError, match="replicas is -1"):
        balancing(group, -1)
    with pytest.raises(ep.InputError, match="disagree on replicas"):
        balancing(group, group.rank)
    with pytest.raises(ep.InputError, match="has replicas, but the activation"):
        ep.Experts(balancing(group), 8, activation=plain_swiglu)
    with pytest.warns(RuntimeWarning), pytest.raises(ep.Error, match="raise max_arena_bytes"):
        ep.Experts(balancing(group, max_arena_bytes=0), 8)
