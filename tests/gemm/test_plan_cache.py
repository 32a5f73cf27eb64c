"""Plans on real engines and libraries: their cache, workspaces, tuning and files."""

import itertools
import random

import pytest
import torch
from cases import Case, Operands, check, groups_of
from exact_gemms import ALIGNED, Layer, assert_equal, each_engine, small_integers
from support import job
from support.environment import ON_GPU, PLATFORM, gpu_only
from support.pool import on_ranks
from toy_engines import isolated

import ep
from ep import _core
from ep.gemm import Activation, plans, statistics, tuning
from ep.gemm.engine import Traits
from ep.gemm.lt import LtEngine
from ep.gemm.problems import GroupedGemm

LIBRARY = "lt" if ON_GPU else "cpu"
KINDS = [{"bias": True}, {"bias": True, "transposed": True}, {"weight_gradient": True}]
# Long, thin GEMMs are split along their inputs, and so use the workspace.
THIN = (16384, 64)


def start_afresh():
    """The ranks serve other tests too, which may have left plans and engines."""
    job.cleanup.enter_context(isolated())


@gpu_only
@on_ranks(1)
def test_queries_are_bounded_by_the_row_buckets(group):
    start_afresh()
    torch.manual_seed(0)
    dice, calls = random.Random(0), 10_000
    options = {"dtype": torch.bfloat16, "device": group.device}
    x, weights, bias = (small_integers(*s, **options) for s in [(4096, 72), (1, 136, 72), (1, 136)])
    expected = (x.double() @ weights[0].double().T + bias).to(x.dtype)
    out = torch.empty_like(expected)
    wrong = torch.zeros((), dtype=torch.bool, device=group.device)
    for call in range(calls):
        rows = dice.randint(1, 1 << dice.randint(1, 12))
        checked = call % 10 == 0
        if checked:
            out.fill_(torch.nan)
        groups = groups_of([rows], group.device, on_host=True)
        plans.run(GroupedGemm(x[:rows], weights, groups, out[:rows], bias), "lt")
        if checked:
            wrong |= (out[:rows] != expected[:rows]).any() | ~out[rows:].isnan().all()
    assert not wrong
    found = statistics()
    assert 0 < found.lt_queries <= 17  # 16 rows, then two buckets for each doubling up to 4,096
    assert found.lt_hits == calls - found.lt_queries
    assert (found.plans, found.hits) == (13, calls - 13)


@gpu_only
@on_ranks(1)
def test_lt_takes_strides_batches_and_activations(group):
    start_afresh()
    counts = (40, 40, 40, 40, 40, 0, 1, 1, 7)
    for dtype, gap, kind in itertools.product((torch.bfloat16, torch.float32), (0, 8, 3), KINDS):
        check(LtEngine(), group.device, Case(counts, dtype=dtype, gap=gap, on_host=True, **kind))
    check(LtEngine(), group.device, Case(on_host=True, activation=Activation("swiglu"), keep=True))


@pytest.mark.skipif(PLATFORM != "cuda", reason="needs cuBLASLt")
@on_ranks(1)
def test_lt_splits_sums(group):
    start_afresh()
    for parts in (1, 4):
        case = Case((16, 40), inputs=4096, outputs=64, dtype=torch.float32, on_host=True)
        check(LtEngine(), group.device, case, Traits(split_k=parts))


@gpu_only
@on_ranks(1)
def test_the_fallback_is_exact_whatever_torch_allows(group):
    """No real shape is known to lack an algorithm, so the library's answer is made up."""
    start_afresh()
    nothing = [0], [], 0  # the first expert is unserved, and none is tuned or rejected
    patch = job.cleanup.enter_context(pytest.MonkeyPatch.context())
    patch.setattr(_core.GemmEngine, "run", lambda *arguments: nothing)
    job.cleanup.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
    torch.set_float32_matmul_precision("high")
    x = torch.full((64, 64), 1 + 2**-20, device=group.device)
    weights = torch.eye(64, device=group.device)[None]
    problem = GroupedGemm(x, weights, groups_of([64], group.device, True), torch.zeros_like(x))
    with pytest.warns(RuntimeWarning, match="no algorithm"):
        plans.run(problem, "lt")
    assert_equal(problem.out, x)


@gpu_only
@each_engine
@pytest.mark.parametrize("in_graphs", [False, True], ids=["eager", "graphs"])
@on_ranks(1)
def test_all_gemms_on_two_streams_at_once(group, engine, on_host, in_graphs):
    start_afresh()
    torch.manual_seed(0)
    counts = [16, 0, 3, 40]
    groups = groups_of(counts, group.device, on_host)
    layers = [Layer(len(counts), sum(counts), THIN, torch.bfloat16, group.device) for _ in range(2)]
    capture_stream = torch.cuda.Stream()  # shared, as torch's default one is
    steps = []
    for layer in layers:
        layer.fill(counts)
        steps.append(lambda layer=layer: layer.run(groups, engine))
    torch.cuda.synchronize()
    with torch.cuda.stream(capture_stream):
        steps[0]()
    if in_graphs:
        graphs = [torch.cuda.CUDAGraph() for _ in steps]
        for graph, step in zip(graphs, steps, strict=True):
            with torch.cuda.graph(graph, stream=capture_stream):
                step()
        ep.gemm.clear()  # graphs need nothing of the cache
        steps = [graph.replay for graph in graphs]
    streams = [torch.cuda.Stream() for _ in steps]
    for _ in range(3):
        torch.cuda.synchronize()
        for layer in layers:
            layer.fill(counts)
        torch.cuda.synchronize()
        for repeat, (stream, step) in itertools.product(range(8), zip(streams, steps, strict=True)):
            with torch.cuda.stream(stream):
                if repeat == 0:
                    torch.cuda._sleep(40_000_000)  # so that both queues fill, then run together
                step()
        torch.cuda.synchronize()
        for layer in layers:
            layer.check(counts)


@gpu_only
@on_ranks(1)
def test_nothing_is_queried_or_timed_during_a_capture(group):
    start_afresh()
    operands = Operands(Case(on_host=True, bias=True), group.device)
    plans.run(operands.problem, "grouped")  # compiles
    operands.refill(operands.case.counts)
    graph = torch.cuda.CUDAGraph()
    with tuning(), torch.cuda.graph(graph):
        with pytest.raises(ep.Error, match="before the capture"):
            plans.run(operands.problem, "lt")
        plans.run(operands.problem)
    graph.replay()
    operands.verify()
    found = statistics()
    assert (found.lt_queries, found.timings, found.tuned) == (0, 0, 0)


@gpu_only
@on_ranks(1)
def test_a_capture_finds_what_its_warm_up_tuned(group):
    start_afresh()
    operands = Operands(Case(surplus=100), group.device)
    with tuning():
        warmed_up = plans.choose(operands.problem)
        timings = statistics().timings
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            captured = plans.choose(operands.problem)
            captured.run(operands.problem)
    assert captured.tuned and captured == warmed_up
    assert statistics().timings == timings > 1
    operands.refill((50, 0, 60, 1))
    graph.replay()
    operands.verify()


@pytest.mark.parametrize("engine", [LIBRARY, None])
@on_ranks(2)
def test_saved_plans_serve_another_process(group, engine, tmp_path):
    start_afresh()
    path = tmp_path / "plans.json"

    def choice(rows):
        operands = Operands(Case((rows,), bias=True, on_host=True), group.device)
        plan = plans.choose(operands.problem, engine)
        operands.refill((rows,))
        plan.run(operands.problem)
        operands.verify()
        return plan.name, plan.traits, plan.tuned

    tuned = None
    if group.rank == 0:
        with tuning():
            tuned = choice(1034)
        assert statistics().lt_timings > 0 or not ON_GPU
        assert ep.gemm.save_plans(path) == 1 + ON_GPU
    tuned = job.gather(tuned)[0]
    if group.rank == 1:
        assert ep.gemm.load_plans(path) == 1 + ON_GPU
        with tuning():
            assert choice(1034) == choice(1419) == tuned
        found = statistics()
        assert (found.timings, found.tuned, found.lt_timings, found.lt_queries) == (0, 0, 0, 0)


@on_ranks(8)
def test_eight_ranks_save_at_once(group, tmp_path):
    start_afresh()
    path, rounds = tmp_path / "plans.json", 4
    for turn in range(rounds):
        ep.gemm.clear()  # so a later save cannot put back what an earlier one lost
        case = Case((8,), inputs=ALIGNED[0], outputs=8 * (1 + group.rank + 8 * turn), on_host=True)
        with tuning():
            check(lambda problem: plans.run(problem, LIBRARY), group.device, case)
        job.barrier()
        ep.gemm.save_plans(path)
    job.barrier()
    ep.gemm.clear()
    assert ep.gemm.load_plans(path) == 8 * rounds * (1 + ON_GPU)


@on_ranks(2)
def test_without_tuning_history_does_not_matter(group):
    """The ranks meet the same GEMMs in opposite orders."""
    start_afresh()
    rows = [1, 2, 5, 6, 11, 12, 20, 23, 24, 40, 47, 48, 95, 96, 190, 384, 600, 767, 768, 1535]
    choices = {}
    for on_host, count in itertools.product((True, False), rows[:: 1 - 2 * group.rank]):
        case = Case(counts=(count, count), surplus=0, on_host=on_host)
        plan = plans.choose(Operands(case, group.device).problem)
        choices[on_host, count] = plan.name, plan.traits
    first, second = job.gather(choices)
    assert first == second
