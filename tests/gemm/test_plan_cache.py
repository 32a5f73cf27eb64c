"""The Lt engine's cache of plans, and its workspaces."""

import random

import torch
from products import assert_equal, groups_of, small_integers
from support.environment import PLATFORM, gpu_only
from support.pool import on_ranks

from ep import backends
from ep.gemm.linear import expert_linear


def make_operands(counts, inputs, outputs, dtype, device):
    options = {"dtype": dtype, "device": device}
    return (
        small_integers(sum(counts), inputs, **options),
        small_integers(len(counts), outputs, inputs, **options),
        small_integers(len(counts), outputs, **options),
    )


def reference(x, weights, bias, counts):
    parts = []
    for expert, rows in enumerate(x.cpu().double().split(counts)):
        product = rows @ weights[expert].cpu().double().T
        parts.append(product + bias[expert].cpu().double())
    return torch.cat(parts).to(x.dtype)


@gpu_only
@on_ranks(1)
def test_queries_are_bounded_by_the_row_buckets(group):
    torch.manual_seed(0)
    dice, engine = random.Random(0), backends.load_gemm_engine(PLATFORM)
    x, weights, bias = make_operands([4096], 72, 136, torch.bfloat16, group.device)
    expected = reference(x, weights, bias, [4096]).to(group.device)
    out = torch.empty_like(expected)
    wrong = torch.zeros((), dtype=torch.bool, device=group.device)
    before, calls = engine.statistics(), 10_000
    for call in range(calls):
        rows = dice.randint(1, 1 << dice.randint(1, 12))
        checked = call % 10 == 0
        if checked:
            out.fill_(torch.nan)
        expert_linear(x[:rows], weights, bias, groups_of([rows], group.device), out[:rows])
        if checked:
            wrong |= (out[:rows] != expected[:rows]).any() | ~out[rows:].isnan().all()
    assert not wrong
    after = engine.statistics()
    queries = after.queries - before.queries
    assert 0 < queries <= 17  # 16 rows, then two buckets for each doubling up to 4,096
    assert after.hits - before.hits == calls - queries
    assert after.plans - before.plans <= queries


@gpu_only
@on_ranks(1)
def test_the_plan_cache_is_bounded(group):
    engine = backends.load_gemm_engine(PLATFORM)
    ones = torch.ones(1 << 18, dtype=torch.bfloat16, device=group.device)
    out = torch.empty_like(ones)
    before = engine.statistics()
    shapes = [(8 * i, 8 * o) for i in range(1, 33) for o in range(1, 35)]
    for inputs, outputs in [*shapes, shapes[0]]:
        weights = ones[: inputs * outputs].view(1, outputs, inputs)
        result = expert_linear(
            ones[None, :inputs], weights, None, groups_of([1], group.device), out[None, :outputs]
        )
    assert result.eq(shapes[0][0]).all()  # from a plan that was dropped and made again
    after = engine.statistics()
    assert after.plans <= 1024 < after.queries - before.queries


@gpu_only
@on_ranks(1)
def test_two_streams_at_once(group):
    """Long, thin products are split along their inputs, and so use the workspace."""
    torch.manual_seed(0)
    counts, repeats = [16, 3, 40], 50
    work = [make_operands(counts, 16384, 64, torch.float32, group.device) for _ in range(2)]
    outs = torch.full((2, repeats, sum(counts), 64), torch.nan, device=group.device)
    groups = groups_of(counts, group.device)
    streams = [torch.cuda.Stream(), torch.cuda.Stream()]
    torch.cuda.synchronize()
    for repeat in range(repeats):
        for stream, operands, out in zip(streams, work, outs, strict=True):
            with torch.cuda.stream(stream):
                if repeat == 1:
                    torch.cuda._sleep(20_000_000)  # so that both queues fill, then run together
                expert_linear(*operands, groups, out[repeat])
    torch.cuda.synchronize()
    for operands, out in zip(work, outs, strict=True):
        assert_equal(out, reference(*operands, counts).expand_as(out))
