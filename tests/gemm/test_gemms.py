"""The experts' GEMMs and gradients through the plan cache, on each engine."""

import functools

import pytest
import torch
from cases import WEIGHTINGS, Case, check, groups_of
from exact_gemms import ALIGNED, FORMS, ODD, ROUTINGS, Layer, check_gemms, each_engine
from support.environment import ON_GPU, gpu_only
from support.pool import on_ranks
from support.trips import DTYPES, assert_same

from ep.gemm import Activation, plans
from ep.gemm.problems import GroupedGemm, WeightGradient
from ep.gemm.unfused import sum_rows

WITH_COUNTS, WITHOUT_COUNTS = FORMS


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("sizes", [ALIGNED, ODD, (8, 1), (1, 8), (0, 8), (8, 0)], ids=str)
@on_ranks(1)
def test_counts_on_the_host(group, dtype, sizes):
    for bias in (False, True):
        check_gemms(ROUTINGS, sizes, dtype, group.device, *WITH_COUNTS, bias=bias)


# On a GPU each case may compile kernels, so there are few, and the later tests reuse them.
@pytest.mark.parametrize(
    ("dtype", "sizes"),
    [
        (torch.bfloat16, ALIGNED),
        (torch.float16, ODD),
        (torch.float32, ODD),
        (torch.bfloat16, (0, 8)),
        (torch.bfloat16, (8, 0)),
    ],
    ids=str,
)
@on_ranks(1)
def test_counts_on_the_device(group, dtype, sizes):
    routings = ROUTINGS[:1] if ON_GPU and sizes != ALIGNED else ROUTINGS
    check_gemms(routings, sizes, dtype, group.device, *WITHOUT_COUNTS)


@each_engine
@on_ranks(1)
def test_no_experts_or_no_rows(group, engine, on_host):
    routings = [([], 0), ([], 5), ([0, 0, 0], 0)]
    check_gemms(routings, ALIGNED, torch.bfloat16, group.device, engine, on_host)


@pytest.mark.parametrize("options", [{}, {"keep": True}, {"backward": True}], ids=str)
@on_ranks(1)
def test_an_activation_of_biases_alone(group, options):
    case = Case(inputs=0, bias=True, activation=Activation("swiglu"), **options)
    check(plans.run, group.device, case)


@each_engine
@on_ranks(1)
def test_every_engine_takes_a_weighting(group, engine, on_host):
    common = {"activation": Activation("swiglu"), "backward": True, "transposed": True}
    for parts in WEIGHTINGS[: 1 if ON_GPU else None]:
        case = Case((40, 0, 1, 17), on_host=on_host, weighting=parts, **common)
        check(functools.partial(plans.run, engine=engine), group.device, case)


@each_engine
@on_ranks(1)
def test_f32_keeps_its_precision(group, engine, on_host):
    """TF32 would lose the last bit here."""
    groups = groups_of([67], group.device, on_host)
    x = torch.full((67, 67), 1 + 2**-20, device=group.device)
    one = torch.eye(67, device=group.device)
    outs = torch.zeros(3, 67, 67, device=group.device)
    plans.run(GroupedGemm(x, one[None], groups, outs[0]), engine)
    plans.run(GroupedGemm(x, one[None].mT, groups, outs[1]), engine)
    plans.run(WeightGradient(x, one, groups, outs[2:]), engine)
    assert_same(outs, x.expand_as(outs))


@each_engine
@on_ranks(1)
def test_long_sums_are_rounded_once(group, engine, on_host):
    """Large terms cancel, so a partial sum that was rounded to bf16 would show."""
    torch.manual_seed(0)
    counts = [9001]
    layer = Layer(1, counts[0], ALIGNED, torch.bfloat16, group.device)
    layer.fill(counts)
    layer.x.abs_()
    layer.grad[:4500] += 2
    layer.grad[4500:] -= 2
    layer.run(groups_of(counts, group.device, on_host), engine)
    layer.check(counts)


@gpu_only
@on_ranks(1)
def test_a_graph_follows_the_offsets(group):
    torch.manual_seed(0)
    layer = Layer(4, 400, ALIGNED, torch.bfloat16, group.device)
    groups = groups_of([0, 1, 0, 17], group.device, on_host=False)
    layer.run(groups, None)  # compiles
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        layer.run(groups, None)
    for counts in ([200, 0, 135, 65], [0, 0, 0, 0], [0, 1, 0, 17]):
        groups.offsets.copy_(groups_of(counts, group.device).offsets)
        layer.fill(counts)
        graph.replay()
        layer.check(counts)


@gpu_only
@each_engine
@on_ranks(1)
def test_rows_beyond_32_bits(group, engine, on_host):
    torch.manual_seed(0)
    counts = [1 << 17] * 64 + [40]  # the last expert starts at element 2**31
    options = {"dtype": torch.bfloat16, "device": group.device}
    groups = groups_of(counts, group.device, on_host)
    x, out = torch.zeros(2, sum(counts), 256, **options)
    weights = torch.zeros(len(counts), 256, 256, **options)
    bias = torch.zeros(len(counts), 256, **options)
    last, weight = x[-40:].random_(-1, 2).double(), weights[-1].random_(-1, 2).double()

    plans.run(GroupedGemm(x, weights, groups, out, bias), engine)
    assert torch.equal(out[-40:].double(), last @ weight.T)
    plans.run(GroupedGemm(x, weights.mT, groups, out), engine)
    assert torch.equal(out[-40:].double(), last @ weight)
    plans.run(WeightGradient(x, x, groups, weights), engine)
    assert torch.equal(weights[-1].double(), last.T @ last)
    sum_rows(x, groups, bias)
    assert torch.equal(bias[-1].double(), last.sum(0))
    del x, out
    torch.cuda.empty_cache()  # the other ranks share this GPU
