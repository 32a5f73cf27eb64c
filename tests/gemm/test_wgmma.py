"""The Hopper engine: every form of GEMM, every height of tile, and its shared counter."""

import dataclasses
import itertools

import pytest
import torch
from cases import WEIGHTINGS, Case, Operands, check
from support.environment import ON_GPU
from support.pool import on_ranks

from ep.gemm.activations import KINDS, Activation
from ep.gemm.engine import Traits, Unsupported
from ep.gemm.wgmma import WgmmaEngine, is_hopper

hopper_only = pytest.mark.skipif(
    not (ON_GPU and is_hopper(torch.device("cuda", 0))), reason="needs a GPU of sm_90"
)
ENGINE = WgmmaEngine()
# Each height has a loop of its own, and the last expert has several bands of tiles.
EVERY_HEIGHT = (0, 1, *range(17, 257, 16), 256, 0, 257, 3500)
FORMS = {
    "plain": Case(bias=True),
    "transposed": Case(transposed=True, bias=True),
    "weight_gradient": Case(weight_gradient=True),
    "fp8_weight_gradient": Case(weight_gradient=True, fp8_rows="row"),
    "fp8_weights": Case(weights="fp8", bias=True),
    "fp8_by_row": Case(weights="fp8", fp8_rows="row"),
    "fp8_by_column": Case(weights="fp8", fp8_rows="column", bias=True),
    "int4_32": Case(weights="int4", group=32, inputs=576),
    "int4_64": Case(weights="int4", group=64, inputs=640, bias=True),
    "int4_128": Case(weights="int4", group=128, inputs=768),
    "mxfp4": Case(weights="mxfp4", inputs=512, bias=True),
    "mxfp4_odd": Case(weights="mxfp4", inputs=608),  # its rows of scales start at any address
}
ACTIVATIONS = [
    Activation(kind, interleaved)
    for kind, interleaved in itertools.product(KINDS, (False, True))
    if kind != "relu2" or not interleaved
]
each_form = pytest.mark.parametrize("form", FORMS)


@hopper_only
@each_form
@on_ranks(1)
def test_every_height(group, form):
    for dtype, cluster in itertools.product((torch.bfloat16, torch.float16), (1, 2)):
        case = dataclasses.replace(FORMS[form], counts=EVERY_HEIGHT, dtype=dtype, gap=16)
        check(ENGINE, group.device, case, Traits(cluster=cluster))


@hopper_only
@each_form
@on_ranks(1)
def test_counts(group, form):
    """With hundreds of experts, blocks take many tiles each and look past 32 experts."""
    many = tuple(
        expert * 7 % 23 if expert % 5 and expert // 64 != 1 else 0 for expert in range(300)
    )
    for counts in ((0, 1, 0, 17), (0, 0), (1,), many):
        check(ENGINE, group.device, dataclasses.replace(FORMS[form], counts=counts))


@hopper_only
@each_form
@on_ranks(1)
def test_every_candidate_and_the_least_pipeline(group, form):
    case = dataclasses.replace(FORMS[form], counts=(700, 0, 33), outputs=1040)
    candidates = ENGINE.candidates(Operands(case, group.device).problem)
    assert len(set(candidates)) == 4
    least = Traits(tile=(64, *candidates[0].tile[1:]), stages=2)
    uneven = [] if case.weight_gradient else [Traits(tile=(112, *least.tile[1:]), stages=2)]
    for traits in (*candidates, least, *uneven):
        check(ENGINE, group.device, case, traits)


@hopper_only
@pytest.mark.parametrize("sizes", [(8, 8), (8, 4104), (4104, 8), (64, 128), (200, 72)], ids=str)
@on_ranks(1)
def test_sizes_around_a_tile(group, sizes):
    for form in ("plain", "transposed", "weight_gradient"):
        case = dataclasses.replace(
            FORMS[form], counts=(70, 0, 3), inputs=sizes[0], outputs=sizes[1]
        )
        check(ENGINE, group.device, case)


@hopper_only
@pytest.mark.parametrize("activation", ACTIVATIONS, ids=lambda a: f"{a.kind}-{a.interleaved}")
@on_ranks(1)
def test_activations(group, activation):
    common = {"counts": (0, 1, 300, 17, 130), "activation": activation}
    weighted = [{"backward": True, "weighting": parts} for parts in WEIGHTINGS]
    for dtype, transposed in ((torch.bfloat16, False), (torch.float16, True)):
        for more in (
            {"bias": True},
            {"keep": True, "gap": 8},
            {"backward": True, "gap": 8},
            *weighted,
        ):
            check(ENGINE, group.device, Case(**common, **more, dtype=dtype, transposed=transposed))
    for form in ("fp8_weights", "fp8_by_column", "int4_64", "mxfp4_odd"):
        check(ENGINE, group.device, dataclasses.replace(FORMS[form], **common))
    casts = [{"cast": True, "keep": True, "outputs": outputs} for outputs in (288, 512, 1040)]
    for more in (*casts, {"cast": True, "bias": True}, weighted[0]):
        case = dataclasses.replace(FORMS["fp8_by_row"], **common, **more)
        for cluster in (1, 2):
            check(ENGINE, group.device, case, Traits(cluster=cluster))


@hopper_only
@on_ranks(1)
def test_a_cast_over_many_tiles(group):
    """A block may be a tile ahead of the other."""
    more = {"activation": Activation("swiglu"), "cast": True, "outputs": 2064}
    operands = Operands(
        dataclasses.replace(FORMS["fp8_by_row"], counts=EVERY_HEIGHT, **more), group.device
    )
    for operands.problem.sms in (2, None):
        operands.refill(EVERY_HEIGHT)
        ENGINE.run(operands.problem, ENGINE.plan(operands.problem, Traits()))
        operands.verify()


@hopper_only
@on_ranks(1)
def test_every_fp8_value_is_dequantized_exactly(group):
    for dtype in (torch.bfloat16, torch.float16):
        case = Case((128,), 0, inputs=128, outputs=8, dtype=dtype, weights="fp8")
        operands = Operands(case, group.device)
        codes = torch.arange(1024, device=group.device).view(8, 128) % 256
        operands.problem.weights.values.view(torch.uint8).copy_(codes * (codes % 128 != 127))
        operands.problem.x.copy_(torch.eye(128))
        ENGINE.run(operands.problem, ENGINE.plan(operands.problem, Traits()))
        operands.verify()


@hopper_only
@on_ranks(1)
def test_fp8_weights_are_not_rounded_by_their_scales(group):
    torch.manual_seed(0)
    for dtype, rows in itertools.product((torch.bfloat16, torch.float16), (40, 300)):
        case = Case((rows,), 0, inputs=2048, outputs=256, dtype=dtype, weights="fp8")
        problem = Operands(case, group.device).problem
        scales = problem.weights.scales
        scales.copy_(torch.randn(scales.shape) * 2.0 ** torch.randint(-10, 2, scales.shape))
        scales[0, 0, 3], scales[0, 1, 7] = 0, torch.finfo(torch.float32).tiny
        ENGINE.run(problem, ENGINE.plan(problem, Traits()))
        x, weights = problem.x.double(), problem.weights.dequantize(torch.float32)[0].double().T
        expected = x @ weights
        bound = torch.finfo(dtype).eps / 2 * expected.abs() + 2**-18 * (x.abs() @ weights.abs())
        assert ((problem.out - expected).abs() <= bound).all()


@hopper_only
@on_ranks(1)
def test_int4_weights_are_rounded_once(group):
    """Scales of any mantissa and size, and of both signs, give the bits that torch gives."""
    torch.manual_seed(0)
    for dtype, exponents in ((torch.bfloat16, (-40, 20)), (torch.float16, (-20, 10))):
        case = Case((256,), 0, inputs=256, outputs=128, dtype=dtype, weights="int4", group=32)
        problem = Operands(case, group.device).problem
        scales = problem.weights.scales
        scales.copy_(torch.randn(scales.shape) * 2.0 ** torch.randint(*exponents, scales.shape))
        problem.x.copy_(torch.eye(256))
        ENGINE.run(problem, ENGINE.plan(problem, Traits()))
        assert torch.equal(problem.out, problem.weights.dequantize(dtype)[0].T)


@hopper_only
@pytest.mark.parametrize("form", ["plain", "transposed", "fp8_weights", "fp8_by_row", "int4_64"])
@on_ranks(1)
def test_bits_do_not_depend_on_the_batch(group, form):
    torch.manual_seed(0)
    case = dataclasses.replace(FORMS[form], counts=(700,), inputs=1024)
    problem = Operands(case, group.device).problem
    inexact = problem.x.scales if case.fp8_rows else problem.x
    inexact.copy_(torch.randn(inexact.shape) * 2.0 ** torch.randint(-8, 8, inexact.shape))
    ENGINE.run(problem, ENGINE.plan(problem, Traits()))
    expected = problem.out.clone()
    for rows, traits in zip((1, 40, 150, 699), ENGINE.candidates(problem), strict=True):
        problem.groups.offsets[1] = rows
        problem.out.fill_(torch.nan)
        ENGINE.run(problem, traits)
        assert torch.equal(problem.out[:rows], expected[:rows])


@hopper_only
@on_ranks(1)
def test_experts_may_share_their_weights(group):
    operands = Operands(Case(), group.device)
    problem = operands.problem
    problem.weights = problem.weights[:1].expand_as(problem.weights)
    ENGINE.run(problem, ENGINE.plan(problem, Traits()))
    operands.verify()


@hopper_only
@on_ranks(1)
def test_graphs_and_streams_at_once_have_counters_of_their_own(group):
    """The GEMMs are small enough to run side by side, and large enough to overlap."""
    case = Case((40,) * 3, inputs=8192, outputs=512)
    work = [Operands(case, group.device) for _ in range(4)]
    traits = ENGINE.plan(work[0].problem, Traits())
    graphs = [torch.cuda.CUDAGraph() for _ in range(2)]
    for graph, operands in zip(graphs, work, strict=False):
        with torch.cuda.graph(graph):
            ENGINE.run(operands.problem, traits)
    jobs = [graph.replay for graph in graphs]
    jobs += [lambda problem=operands.problem: ENGINE.run(problem, traits) for operands in work[2:]]
    streams = [torch.cuda.Stream() for _ in jobs]
    for counts in ((40, 40, 40), (0, 0, 0), (100, 0, 9)) * 5:
        for operands in work:
            operands.refill(counts)
        torch.cuda._sleep(2_000_000)
        for stream, job in zip(streams, jobs, strict=True):
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                job()
        torch.cuda.synchronize()
        for operands in work:
            operands.verify()


@pytest.mark.parametrize(
    ("case", "requested", "lack"),
    [
        (Case(dtype=torch.float32), Traits(), "torch.float32"),
        (Case(outputs=12), Traits(), "not a multiple of 8"),
        (Case(outputs=24, activation=Activation("swiglu")), Traits(), "not a multiple of 8"),
        (Case(gap=4), Traits(), "multiples of 16 bytes"),
        (Case(weights="int4", inputs=384), Traits(), "int4 scales"),
        (Case(), Traits(split_k=2), "split_k=2"),
        (Case(), Traits(stages=1), "stages=1"),
        (Case(), Traits(warps=4), "warps=4"),
        (Case(weights="fp8"), Traits(tile=(272, 128, 128)), r"tile=\(272, 128, 128\)"),
    ],
    ids=str,
)
def test_what_it_lacks_is_refused_by_name(monkeypatch, case, requested, lack):
    monkeypatch.setattr("ep.gemm.wgmma.is_hopper", lambda device: True)
    monkeypatch.setattr("ep._base.backends.load_wgmma_engine", lambda: None)
    with pytest.raises(Unsupported, match=f"the wgmma engine does not support .*{lack}"):
        ENGINE.plan(Operands(case, "cpu").problem, requested)


def test_stored_tiles_stay_valid_and_large_batches_get_a_deeper_pipeline(monkeypatch):
    monkeypatch.setattr("ep.gemm.wgmma.is_hopper", lambda device: True)
    monkeypatch.setattr("ep._base.backends.load_wgmma_engine", lambda: None)
    for form in ("fp8_weights", "fp8_by_row", "int4_64"):
        problem = Operands(FORMS[form], "cpu").problem
        for rows in range(16, 129, 16):
            tile = (rows, *ENGINE.plan(problem, Traits()).tile[1:])
            assert ENGINE.plan(problem, Traits(tile=tile)).tile == tile
    problems = (Operands(Case((rows,)), "cpu").problem for rows in (250, 600))
    assert [ENGINE.plan(problem, Traits()).tile[0] for problem in problems] == [256, 208]


def test_other_devices_are_refused():
    with pytest.raises(Unsupported, match=r"compute capability 9\.0"):
        ENGINE.plan(Operands(Case(), "cpu").problem, Traits())
