"""The layer whose rows move while its GEMMs run: its bits, its traffic and its memory."""

import functools
import random
import time
from unittest import mock

import pytest
import torch
from layer_steps import (
    INTERMEDIATE,
    ExpertsStep,
    all_results,
    assert_all_same,
    make_layer,
    plain_swiglu,
)
from support import job, topology
from support.capture import capture
from support.environment import ON_GPU, gpu_only
from support.pool import on_ranks
from support.trips import assert_same, make_case, make_exchange

import ep
from ep.gemm import chunks, ffn, plans
from ep.moe.operands import groups_of

OTHER_ENGINES = (
    [("lt", False), ("triton", False), ("triton", True)]
    if ON_GPU
    else [("cpu", False), ("cpu", True)]
)
both_kinds = pytest.mark.parametrize("static", [False, True], ids=["dynamic", "static"])
both_savings = pytest.mark.parametrize("again", [False, True], ids=["rows", "input"])


def with_links(group, **settings):
    """Ranks on one GPU would not overlap their eager calls."""
    exchange = make_exchange(group, **settings)
    exchange._communicator.has_links = True
    return exchange


def in_three_calls(experts, x, ids, weights):
    exchange = experts.exchange
    batch = exchange.dispatch(x, ids, weights)
    network = ffn.Network(experts.gate_up_proj, experts.down_proj, experts.activation)
    groups, y = groups_of(exchange._layer, batch.route.plan, batch.route.host_counts), batch.x * 0
    ffn.feed_forward(batch.x, network, groups, y, engine=experts.engine)
    return exchange.combine(y, batch.route, weights=batch.weights)


@pytest.mark.parametrize(("top_k", "exact"), [(2, False), (6, False), (100, False), (6, True)])
@on_ranks(1, 3)
def test_the_bits_and_the_traffic_of_separate_calls(group, top_k, exact):
    exchange = with_links(group, top_k=top_k, exact=exact, max_tokens=300)
    experts, _ = make_layer(exchange)
    case = make_case(exchange, [300, 0, 41][: group.size])
    inputs = [part[group.rank].to(group.device) for part in (case.x, case.ids, case.weights)]
    with torch.no_grad():
        expected, rows = in_three_calls(experts, *inputs), sum(job.gather(sum(exchange.traffic())))
        for calls, static in enumerate((False, True, False, True), 2):
            assert_same(experts(*inputs, static=static), expected)
            assert sum(job.gather(sum(exchange.traffic()))) == calls * rows


@both_savings
@on_ranks(1, 3)
def test_links_change_no_bit(group, again):
    exchange = with_links(group)
    case = make_case(exchange, [70, 0, 41][: group.size])
    step = ExpertsStep(*make_layer(exchange, bias=True, recompute_dispatch=again), case)
    expected = all_results(step)
    exchange._communicator.has_links = False
    assert_all_same(all_results(step), expected)
    with torch.no_grad():
        assert_same(step.experts(step.x, step.ids, step.topk_weights), expected[0])


@on_ranks(2, 4)
def test_random_shapes_and_routings(group):
    draw = random.Random(group.size)
    for seed in range(8):
        experts, top_k = draw.choice([1, 3, 8, 40]), draw.choice([1, 2, 5, 9])
        settings = {"num_experts": experts, "top_k": top_k, "hidden": draw.choice([8, 72, 264])}
        placement = [draw.randrange(group.size) for _ in range(experts)]
        tokens = [draw.choice([0, 12, 30, 150]) for _ in range(group.size)]
        options = {"bias": draw.random() < 0.5, "recompute_dispatch": draw.random() < 0.5}
        with job.noting(f"{settings}, {placement}, {tokens}, {options}"):
            most = draw.choice([None, 150])
            exchange = with_links(group, **settings, placement=placement, max_tokens=most)
            layer = make_layer(exchange, draw.choice([8, 136]), **options)
            case = make_case(exchange, tokens, seed=seed, skip=draw.choice([0, 0.5]))
            for static in (False, True)[: 2 if most else 1]:
                ExpertsStep(*layer, case).run(static=static)


@both_savings
@on_ranks(2)
def test_many_tiles(group, again):
    """More rows than 256 counters have at their smallest, and than all warps take at once."""
    exchange = with_links(group, num_experts=6, hidden=520, top_k=4, max_tokens=2500)
    layer, case = make_layer(exchange, 264, recompute_dispatch=again), make_case(exchange, 2500)
    step = ExpertsStep(*layer, case)
    step.run()
    expected = all_results(step)
    assert_all_same(all_results(step, static=True), expected)
    # With 8 SMs one cluster sends. It pauses often, unless the link holds it up.
    for limits in ((8, 1e12), (8, 2e9), (3, 2e9))[0 if ON_GPU else 2 :]:
        exchange._communicator.gemm_sms, exchange._communicator.link_rate = limits
        assert_all_same(all_results(step), expected)


@both_savings
@pytest.mark.parametrize(("engine", "static"), OTHER_ENGINES)
@on_ranks(2)
def test_other_engines_overlap_in_chunks(group, engine, static, again):
    exchange = with_links(group, max_tokens=70)
    layer = make_layer(exchange, bias=not ON_GPU, engine=engine, recompute_dispatch=again)
    job.cleanup.enter_context(mock.patch.object(chunks, "LEAST_BYTES", 0))
    parts = job.cleanup.enter_context(mock.patch.object(chunks, "_parts", wraps=chunks._parts))
    step = ExpertsStep(*layer, make_case(exchange, [70, 9]))
    step.run(static=static)
    assert parts.call_count == (0 if static and engine == "cpu" else 3 + again)
    if static:
        assert_all_same(
            capture(functools.partial(all_results, step, static=True))(),
            all_results(step, static=True),
        )


@both_savings
@both_kinds
@pytest.mark.parametrize("where", ["exact", "2x2"])
@on_ranks(4)
def test_calls_that_move_their_own_rows(group, where, static, again):
    if where != "exact":
        group = topology.regroup(group, where)
    exchange = with_links(group, exact=where == "exact", max_tokens=30)
    layer = make_layer(exchange, bias=True, recompute_dispatch=again)
    step = ExpertsStep(*layer, make_case(exchange, [30, 0, 3, 21]))
    step.run(static=static)
    out = step.experts(step.x, step.ids, step.topk_weights, static=static)
    (found,) = torch.autograd.grad(out, step.experts.down_proj, step.grad)
    assert_same(found, step.experts.down_proj.grad)


@both_kinds
@on_ranks(2)
def test_fp8_rows_are_sent_again_as_they_were(group, static):
    exchange = with_links(group, hidden=128, max_tokens=20)
    step = ExpertsStep(*make_layer(exchange, quantize="fp8"), make_case(exchange, 20))
    expected = all_results(step, static=static)
    step.experts.recompute_dispatch = True
    assert_all_same(all_results(step, static=static), expected)


@both_savings
@both_kinds
@on_ranks(2)
def test_what_is_kept(group, static, again):
    exchange = with_links(group, top_k=8, max_tokens=50)
    step = ExpertsStep(*make_layer(exchange, recompute_dispatch=again), make_case(exchange, 40))
    batch, saved = exchange.dispatch(step.x.detach(), step.ids), []
    arrivals, rows = (100, 800) if static else (int(batch.rank_counts.sum()), len(batch.x))
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t), lambda t: t):
        step.experts(step.x, step.ids, step.topk_weights, static=static)
    kept = [t for t in saved if t.dim() == 2 and t.dtype is exchange.dtype]
    assert sorted(t.shape for t in kept) == [
        (40 if again else arrivals, exchange.hidden),
        (rows, 2 * INTERMEDIATE),
    ]
    assert all(t.untyped_storage().nbytes() == t.nbytes for t in kept)


@on_ranks(3)
def test_a_thousand_steps_with_random_delays_give_the_same_bits(group):
    exchange = with_links(group, max_tokens=60)
    layer, draw, run = make_layer(exchange), random.Random(group.rank), plans.run
    cases = [make_case(exchange, n, seed=sum(n)) for n in ([60, 0, 7], [3, 20, 44])]
    steps = [ExpertsStep(*layer, case) for case in cases]
    expected = [all_results(step) for step in steps]

    def late(*arguments):
        if draw.random() < 0.1:
            seconds = draw.random() * 5e-4
            torch.cuda._sleep(int(seconds * 1e9)) if ON_GPU else time.sleep(seconds)
        run(*arguments)

    job.cleanup.enter_context(mock.patch.object(plans, "run", late))
    for number in range(1000):
        layer[0].recompute_dispatch = number % 5 == 0
        found = all_results(steps[number % 2], static=number % 7 < 3)
        assert all(map(torch.equal, found, expected[number % 2])), f"step {number}"


@both_savings
@pytest.mark.parametrize("failing", range(6))
@on_ranks(2)
def test_whichever_gemm_fails_all_ranks_raise_and_go_on(group, failing, again):
    exchange = with_links(group)
    step = ExpertsStep(*make_layer(exchange, recompute_dispatch=again), make_case(exchange, 20))
    numbers, run = iter(range(6)), plans.run

    def faulty(*arguments):
        if next(numbers) == failing and group.rank == 1:
            raise ZeroDivisionError("no good")
        run(*arguments)

    with mock.patch.object(plans, "run", faulty), pytest.raises(ep.Error, match="rank 1: Zero"):
        all_results(step)
    step.run()


@gpu_only
@on_ranks(2)
def test_an_eager_call_returns_before_its_gemms_have_run(group):
    exchange, ended, run = with_links(group), torch.cuda.Event(), plans.run
    step = ExpertsStep(*make_layer(exchange), make_case(exchange, 20))
    expected = all_results(step)[0]

    def slow(*arguments):
        torch.cuda._sleep(500_000_000)
        ended.record()
        run(*arguments)

    with mock.patch.object(plans, "run", slow):
        out = step.experts(step.x, step.ids, step.topk_weights)
    assert not ended.query()
    assert_same(out, expected)


@gpu_only
@on_ranks(2)
def test_a_failure_after_the_call_has_returned_gives_nan(group):
    exchange, run = with_links(group, timeout=1.0), plans.run
    step = ExpertsStep(*make_layer(exchange), make_case(exchange, 20))
    step.run()

    def stuck(*arguments):
        torch.cuda._sleep(1_500_000_000 * group.rank)
        run(*arguments)

    with mock.patch.object(plans, "run", stuck):
        out = step.experts(step.x, step.ids, step.topk_weights)
    if group.rank == 0:
        assert out.isnan().all()
        with pytest.raises(ep.PeerError, match="rank 1"):
            exchange.check()
    torch.cuda.synchronize()


@on_ranks(2)
def test_ranks_that_want_different_gradients_raise_at_once(group):
    exchange = with_links(group)
    step = ExpertsStep(*make_layer(exchange), make_case(exchange, 20))
    out = step.experts(step.x, step.ids, step.topk_weights)
    with pytest.raises(ep.PeerError):
        torch.autograd.grad(out, step.experts.down_proj if group.rank else step.x, step.grad)


@gpu_only
@both_savings
@on_ranks(2)
def test_a_captured_step_follows_its_routing(group, again):
    exchange = with_links(group, max_tokens=200)
    layer = make_layer(exchange, bias=True, recompute_dispatch=again)
    step, other = (ExpertsStep(*layer, make_case(exchange, 200, seed=seed)) for seed in (0, 1))
    replay = capture(functools.partial(all_results, step, static=True))
    for ids in (other.ids, torch.full_like(other.ids, -1), other.ids % 3):
        step.ids.copy_(ids)
        assert_all_same(replay(), all_results(step))


@on_ranks(1)
def test_sending_again_needs_a_fused_activation(group):
    exchange = with_links(group)
    with pytest.raises(ep.InputError, match="recompute_dispatch is True, but the activation is"):
        ep.MoE(exchange, 8, activation=plain_swiglu, recompute_dispatch=True)
    with pytest.raises(ep.InputError, match="recompute_dispatch is 1; it must be True or False"):
        ep.Experts(exchange, 8, recompute_dispatch=1)
