"""The experts' matrix products, and on a GPU the cache of their plans."""

import random

import pytest
import torch
from support import job
from support.environment import PLATFORM, gpu_only
from support.pool import on_ranks
from support.trips import DTYPES, assert_same

from ep import backends
from ep.gemm.linear import Groups, expert_linear


def groups_of(counts, device):
    offsets = torch.tensor([0, *counts]).cumsum(0).to(device, torch.int32)
    return Groups(offsets, counts)


def small_integers(*shape, dtype, device):
    """Their sums of products are exact in f32, so any algorithm must give the same bits."""
    return torch.randint(-2, 3, shape).to(device, dtype)


def make_operands(counts, inputs, outputs, dtype, device, bias=True):
    options = {"dtype": dtype, "device": device}
    return (
        small_integers(sum(counts), inputs, **options),
        small_integers(len(counts), outputs, inputs, **options),
        small_integers(len(counts), outputs, **options) if bias else None,
    )


def reference(x, weights, bias, counts):
    parts = []
    for expert, rows in enumerate(x.cpu().double().split(counts)):
        product = rows @ weights[expert].cpu().double().T
        parts.append(product if bias is None else product + bias[expert].cpu().double())
    return torch.cat(parts).to(x.dtype)


def assert_equal(found, expected):
    assert_same(found + 0.0, expected + 0.0)  # the sign of a zero is the library's to choose


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("inputs", "outputs"), [(64, 96), (37, 19), (8, 1), (1, 8)])
@on_ranks(1)
def test_products(group, dtype, inputs, outputs):
    torch.manual_seed(0)
    for counts in ([0, 1, 0, 17], [15, 16, 300], [0, 0]):
        for bias in (False, True):
            operands = make_operands(counts, inputs, outputs, dtype, group.device, bias)
            guarded = operands[0].new_full((sum(counts) + 2, outputs), torch.nan)
            out = guarded[1:-1]
            with job.noting(f"counts={counts}, bias={bias}"):
                assert expert_linear(*operands, groups_of(counts, group.device), out) is out
                assert_equal(out, reference(*operands, counts))
                assert guarded[[0, -1]].isnan().all()


@on_ranks(1)
def test_f32_keeps_its_precision(group):
    """TF32 would lose the last bit here."""
    x = torch.full((64, 64), 1 + 2**-20, device=group.device)
    weights = torch.eye(64, device=group.device)[None]
    assert_same(
        expert_linear(x, weights, None, groups_of([64], group.device), torch.empty_like(x)), x
    )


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
    streams = [torch.cuda.Stream(), torch.cuda.Stream()]
    torch.cuda.synchronize()
    for repeat in range(repeats):
        for stream, operands, out in zip(streams, work, outs, strict=True):
            with torch.cuda.stream(stream):
                if repeat == 1:
                    torch.cuda._sleep(20_000_000)  # so that both queues fill, then run together
                expert_linear(*operands, groups_of(counts, group.device), out[repeat])
    torch.cuda.synchronize()
    for operands, out in zip(work, outs, strict=True):
        assert_equal(out, reference(*operands, counts).expand_as(out))
