"""The GEMMs of FP8 training and their casts, through the plan cache."""

import dataclasses
import functools
from unittest import mock

import fp8_casts
import pytest
import torch
from cases import WEIGHTINGS, Case, check, groups_of
from fp8_casts import awkward
from support import emulation, job
from support.environment import ON_GPU, cpu_only
from support.pool import nodes_pool, on_ranks
from support.trips import DTYPES

from ep.exchange.fp8 import weights_dtype
from ep.gemm import Activation, casts, plans, weight_cache
from ep.gemm.problems import GroupedGemm, WeightGradient, rows_of, spans
from ep.gemm.quantized import Fp8Rows

each_engine = pytest.mark.parametrize("engine", ["wgmma", "triton"] if ON_GPU else ["cpu"])
BF16 = torch.bfloat16
# Hopper's tensor cores cut each of a block's 128 terms off about 14 bits below the largest.
SUM_ERROR = 2**-7 if ON_GPU else 2**-20


@each_engine
@on_ranks(1)
def test_each_form(group, engine):
    base = Case(
        (0, 1, 300, 128, 17), weights="fp8", fp8_rows="row", fp8=weights_dtype(group.device)
    )
    swiglu = Activation("swiglu")
    forms = [
        {"weight_gradient": True},
        {"activation": swiglu, "cast": True, "keep": True, "bias": True},
        {"activation": Activation("clamped_glu", True), "cast": True, "outputs": 400},
        {"activation": Activation("relu2"), "cast": True},
        {"activation": swiglu, "backward": True, "weighting": WEIGHTINGS[0]},
    ]
    for form in forms:
        case = dataclasses.replace(base, **form)
        check(functools.partial(plans.run, engine=engine), group.device, case)


def assert_is_product(found, left, right):
    left, right = left.double(), right.double()
    expected = left @ right
    bound = 2**-8 * expected.abs() + SUM_ERROR * (left.abs() @ right.abs()) + 1e-37
    assert ((found - expected).abs() <= bound).all()


@each_engine
@pytest.mark.parametrize(("inputs", "outputs"), [(272, 144), (400, 336)])
@on_ranks(1)
def test_outliers_and_zero_blocks(group, engine, inputs, outputs):
    counts, fp8 = (130, 0, 1, 256, 77), weights_dtype(group.device)
    groups = groups_of(counts, group.device)
    x, grad, plain = (
        awkward(*shape, dtype=BF16, seed=seed).to(group.device)
        for seed, shape in enumerate([(500, inputs), (500, outputs), (5, outputs, inputs)])
    )
    x[sum(counts) :] = grad[sum(counts) :] = torch.nan
    for rows, view in ((x, plain), (grad, plain.mT)):
        rows, weights = casts.to_rows(rows, groups, fp8), casts.to_weights(view, fp8)
        out = x.new_empty(500, view.shape[1])
        plans.run(GroupedGemm(rows, weights, groups, out), engine)
        for expert, own in spans(counts):
            wide = (each.dequantize(torch.float32) for each in (rows[own], weights[expert]))
            assert_is_product(out[own], next(wide), next(wide).T)
    left, right = (casts.to_columns(each, groups, fp8) for each in (grad, x))
    out = torch.full_like(plain, torch.nan)
    plans.run(WeightGradient(left, right, groups, out), engine)
    for expert, own in spans(counts):
        assert_is_product(out[expert], rows_of(left, expert, own).T, rows_of(right, expert, own))


@on_ranks(1)
def test_a_cast_errs_by_half_a_step_at_any_magnitude(group):
    counts, fp8 = fp8_casts.COUNTS, weights_dtype(group.device)
    groups = groups_of(counts, group.device)
    x = awkward(sum(counts), 200, dtype=torch.float32).to(group.device)
    found = casts.to_rows(x, groups, fp8).dequantize(torch.float32)
    assert ((found - x).abs() <= x.abs() / 16 + x.abs().amax(1, keepdim=True) * 2**-17).all()
    columns = casts.to_columns(x, groups, fp8)
    for expert, own in spans(counts):
        bound = x[own].abs() / 16 + x[own].abs().sum(0) * 2**-17
        assert ((rows_of(columns, expert, own) - x[own]).abs() <= bound).all()


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@on_ranks(1)
def test_a_cast_hides_no_overflow(group, value):
    x, groups = torch.ones(3, 256, device=group.device), groups_of([3], group.device)
    x[1, 130] = value
    found = casts.to_rows(x, groups, weights_dtype(group.device)).dequantize(torch.float32)
    assert not found[1, 130].isfinite()
    assert (found[::2] == 1).all() and (found[:, :128] == 1).all()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("width", fp8_casts.WIDTHS)
@on_ranks(1)
def test_casts_have_the_bits_of_torch(group, dtype, width):
    fp8_casts.check_casts(group, dtype, width)


@cpu_only
@pytest.mark.parametrize("architecture", emulation.ARCHITECTURES)
def test_casts_on_amd_wavefronts(architecture):
    if not emulation.library_of(architecture).exists():
        pytest.skip("needs `make native-tests`, on x86-64")
    with nodes_pool("1x1", EP_TEST_EMULATE=architecture) as pool:
        for dtype, width in zip(DTYPES, fp8_casts.WIDTHS, strict=True):
            pool.run(1, fp8_casts.check_casts, dtype, width)


def step_of(optimizer, **options):
    def change(weights):
        weights.grad = torch.zeros_like(weights)
        weights.grad[1, 5, 7] = 1  # which no sample has
        optimizer([weights], 0.5, **options).step()

    return change


CHANGES = {
    "in place": lambda weights: weights.detach()[1, 5, 7].add_(1),
    "through data": lambda weights: weights.data.mul_(1.5),
    "one expert through data": lambda weights: weights.data[1].neg_(),
    "other data": lambda weights: setattr(weights, "data", weights.data + 1),
    "SGD": step_of(torch.optim.SGD),
    "fused AdamW": step_of(torch.optim.AdamW, fused=True, weight_decay=0),
}


@pytest.mark.parametrize("change", CHANGES)
@on_ranks(1)
def test_cached_weights_follow_a_change(group, change):
    fp8 = weights_dtype(group.device)
    weights = torch.nn.Parameter(torch.randn(2, 136, 64, device=group.device))
    first = [weight_cache.cast(view, fp8) for view in (weights, weights.mT)]
    assert weight_cache.cast(weights.mT, fp8) is first[1]
    before = first[0].dequantize(torch.float32)
    CHANGES[change](weights)
    for view in (weights.mT, weights):
        found = weight_cache.cast(view, fp8).dequantize(torch.float32)
        assert torch.equal(found, casts.to_weights(view.detach(), fp8).dequantize(torch.float32))
    assert not torch.equal(found, before)


@on_ranks(1)
def test_cached_weights_go_with_their_storage(group):
    entries = job.cleanup.enter_context(
        mock.patch.object(weight_cache, "_entries", type(weight_cache._entries)())
    )
    weights = torch.randn(2, 16, 16, device=group.device)
    weight_cache.cast(weights, weights_dtype(group.device))
    assert len(entries) == 1
    del weights
    assert not entries


def test_packed_rows_are_views():
    packed = torch.zeros(3, Fp8Rows.packed_bytes(130), dtype=torch.uint8)
    rows = Fp8Rows.of_packed(packed, 130, torch.float8_e4m3fn)
    rows.values.fill_(1)
    rows.scales.fill_(2)
    assert packed[2].tolist() == [0x38] * 130 + [0] * 14 + [0, 0, 0, 0x40] * 2 + [0] * 8
