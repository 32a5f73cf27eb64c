"""Between nodes, a large batch goes in halves that overlap each other's GEMMs."""

import functools
from unittest import mock

import pytest
import torch
from layer_steps import (
    ExpertsStep,
    MoEStep,
    all_results,
    assert_all_same,
    compile_once,
    make_layer,
    make_moe,
)
from support import job, topology
from support.pool import on_ranks
from support.trips import assert_same, make_case, make_exchange
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import ep
from ep.gemm import plans

LIMIT = 10
both_sums = pytest.mark.parametrize("exact", [False, True], ids=["usual", "exact"])
both_savings = pytest.mark.parametrize("again", [False, True], ids=["rows", "input"])


def splitting(group, **settings):
    exchange = make_exchange(topology.regroup(group, f"2x{group.size // 2}"), **settings)
    exchange._layer.split_above = LIMIT
    return exchange


def count_gemms(call):
    with mock.patch.object(plans, "run", wraps=plans.run) as run:
        call()
    return run.call_count


@both_savings
@both_sums
@on_ranks(4)
def test_all_ranks_split_if_any_batch_is_large(group, exact, again):
    exchange = splitting(group, exact=exact)
    layer = make_layer(exchange, recompute_dispatch=again)
    for tokens, halves in ([31, 0, 3, 20], 2), ([LIMIT, 0, 3, 7], 1), ([0, 0, 0, LIMIT + 1], 2):
        assert count_gemms(ExpertsStep(*layer, make_case(exchange, tokens)).run) == 6 * halves


@pytest.mark.parametrize("quantize", [None, "fp8"])
@both_sums
@on_ranks(2)
def test_only_the_parameters_gradients_show_the_split(group, exact, quantize):
    exchange = splitting(group, exact=exact, hidden=128)
    layer = make_layer(exchange, bias=True, quantize=quantize)
    step = ExpertsStep(*layer, make_case(exchange, [45, 24]))
    halves, rows = all_results(step), sum(exchange.traffic())
    assert_all_same(all_results(step), halves)
    exchange._layer.split_above = 1000
    whole = all_results(step)
    assert sum(exchange.traffic()) == 3 * rows
    assert_all_same(halves[:3], whole[:3])
    for found, expected in zip(halves[3:], whole[3:], strict=True):
        torch.testing.assert_close(found, expected, rtol=0, atol=0.02 * float(expected.abs().max()))


@on_ranks(2)
def test_a_whole_layer_with_its_shared_expert(group):
    MoEStep(make_moe(splitting(group)), [33, 12]).run()


@on_ranks(2)
def test_frozen_experts_and_a_pass_for_the_weights_alone(group):
    exchange = splitting(group)
    step = ExpertsStep(*make_layer(exchange), make_case(exchange, [21, 12]))
    expected = all_results(step)
    out = step.experts(step.x, step.ids, step.topk_weights)
    assert_same(torch.autograd.grad(out, step.experts.down_proj, step.grad)[0], expected[-1])
    step.experts.requires_grad_(group.rank == 0)
    step.run()


@pytest.mark.parametrize("tokens", [[21, 4], [6, 4]])
@pytest.mark.parametrize("how", ["compiled", "selective checkpoint"])
@on_ranks(2)
def test_under_torchs_tools(group, how, tokens):
    exchange = splitting(group)
    step = ExpertsStep(*make_layer(exchange), make_case(exchange, tokens))
    if how == "compiled":
        step.run(compile_once(step.experts, backend="inductor"), static=False)
        return
    saved = functools.partial(create_selective_checkpoint_contexts, list(ep.COMMUNICATION_OPS))
    step.run(functools.partial(checkpoint, step.experts, use_reentrant=False, context_fn=saved))


@both_savings
@on_ranks(2)
def test_whichever_gemm_fails_all_ranks_raise_and_go_on(group, again):
    exchange, run = splitting(group), plans.run
    step = ExpertsStep(*make_layer(exchange, recompute_dispatch=again), make_case(exchange, 20))

    def faulty(numbers, failing, *arguments):
        if next(numbers) == failing and group.rank == 1:
            raise ZeroDivisionError("no good")
        run(*arguments)

    for failing in range(12):
        patch = mock.patch.object(plans, "run", functools.partial(faulty, iter(range(12)), failing))
        with job.noting(f"GEMM {failing}"), patch, pytest.raises(ep.Error, match="rank 1: Zero"):
            all_results(step)
    step.run()


@on_ranks(2)
def test_errors_speak_of_the_whole_batch(group):
    exchange = splitting(group)
    step = ExpertsStep(*make_layer(exchange), make_case(exchange, 20))
    rows, ids = job.gather(len(exchange.dispatch(step.x, step.ids).x))[1], step.ids.clone()
    capacity = rows - 1 if group.rank == 1 else None
    with pytest.raises(ep.InputError, match=f"capacity is {rows - 1}; this routing needs {rows} "):
        step.run(static=False, capacity=capacity)
    ids[17, 2] = 99 if group.rank == 1 else 0
    with pytest.raises(ep.InputError, match=r"topk_idx\[17, 2\] is 99"):
        step.experts(step.x, ids, step.topk_weights)
    with pytest.raises(ep.InputError, match="x has 20 rows; max_tokens is 15"):
        step.run(static=False, max_tokens=15)
    step.run()
