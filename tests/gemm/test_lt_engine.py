"""The Lt engine's own code, on stand-ins for cuBLASLt and hipBLASLt. It needs no GPU."""

import contextlib
import dataclasses
import itertools
import json
import random
from concurrent.futures import ThreadPoolExecutor

import fake_library
import pytest
import torch
from cases import Case, Operands, check
from toy_engines import capturing, install, isolated, simple_gemm

import ep
from ep._base import backends
from ep.gemm import Activation, plans, statistics, tuning
from ep.gemm.engine import Traits, Unsupported
from ep.gemm.planning import machine

SMALL = Case(inputs=24, outputs=16, on_host=True)
KINDS = [{"bias": True}, {"bias": True, "transposed": True}, {}, {"weight_gradient": True}]
PLATFORMS = ["hip"] if fake_library.ROCM_INCLUDE else ["cuda", "hip"]
cuda_only = pytest.mark.parametrize("built", ["cuda"], indirect=True)
hip_only = pytest.mark.parametrize("built", ["hip"], indirect=True)


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    folders = {platform: tmp_path_factory.mktemp(platform) for platform in PLATFORMS}
    with ThreadPoolExecutor() as pool:
        return dict(
            zip(folders, pool.map(fake_library.build, folders.values(), folders), strict=True)
        )


@pytest.fixture(params=PLATFORMS)
def built(request, libraries):
    return libraries.get(request.param) or pytest.skip("this run is for ROCm's headers")


@pytest.fixture
def lt(built, monkeypatch):
    monkeypatch.setattr(machine, "flush_buffer", lambda device: torch.empty(64, dtype=torch.uint8))
    with isolated():
        engine = install(fake_library.FakeLt(built))
        yield engine
    assert engine.controls.misuse == b""
    assert engine.controls.live == 0


def run(*counts, requested=None, **options):
    case = dataclasses.replace(SMALL, counts=counts, **options)
    check(
        lambda problem: plans.choose(problem, "lt", requested or Traits()).run(problem), "cpu", case
    )


@contextlib.contextmanager
def capture(lt):
    lt.controls.capturing = 1
    with capturing():
        yield
    lt.controls.capturing = 0


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_gemms(lt, dtype):
    routings = [(0, 1, 0, 17), (3, 3, 3, 3, 3, 0, 0, 2, 2)]
    sizes = [(24, 16, 0), (24, 16, 8), (7, 5, 0), (8, 8, 3), (1, 4, 0), (4, 1, 0)]
    for counts, (inputs, outputs, gap), kind in itertools.product(routings, sizes, KINDS):
        run(*counts, inputs=inputs, outputs=outputs, gap=gap, dtype=dtype, **kind)
    assert statistics().lt_empty_queries == 0 < statistics().lt_queries


def test_activations_are_a_pass_of_their_own(lt):
    for options in ({}, {"keep": True}, {"backward": True, "transposed": True}):
        run(0, 1, 0, 17, activation=Activation("swiglu"), **options)


def test_expanded_operands(lt):
    problem = simple_gemm([3, 3])
    problem.x = torch.arange(8.0).expand(6, 8)
    problem.weights = torch.ones(8).expand(2, 4, 8)
    plans.run(problem, "lt")
    assert problem.out.eq(28).all()


def test_what_it_lacks_is_refused_by_name(lt):
    with pytest.raises(Unsupported, match="lt engine does not support counts that stay"):
        run(4, on_host=False)
    with pytest.raises(Unsupported, match="quantised weights"):
        run(4, weights="fp8")
    with pytest.raises(Unsupported, match="stages=3"):
        run(4, requested=Traits(stages=3))


def test_equal_counts_share_a_call(lt):
    run(5, 5, 5, 5, 5, 5, 5, 0, 9)
    assert lt.controls.launches == 4  # of 4, 2, 1 and 1 experts
    run(5, 5, 5, 5, 5, 5, 5, 0, 9, requested=Traits(batched=False))
    assert lt.controls.launches == 4 + 8


def test_a_batch_without_an_algorithm_goes_expert_by_expert(lt):
    lt.controls.batches = 0
    run(5, 5, 5, 5)
    assert lt.controls.launches == 4


@cuda_only
def test_each_expert_of_a_batch_has_its_own_bias(lt):
    run(5, 5, 5, 5, bias=True)
    assert lt.controls.launches == 1


@hip_only
def test_what_hipblaslt_lacks(lt):
    with pytest.raises(Unsupported, match="batched=True with a bias"):
        run(5, 5, bias=True, requested=Traits(batched=True))
    with pytest.raises(Unsupported, match="split_k=2"):
        run(5, requested=Traits(split_k=2))


def test_streams(lt, monkeypatch):
    """The stand-in for hipBLASLt objects if they share a handle, or use one too soon."""
    for stream in (16, 32, 16):
        monkeypatch.setattr(backends, "current_stream", lambda device, stream=stream: stream)
        run(5)
    assert statistics().lt_queries == 1


@cuda_only
def test_split_sums(lt):
    lt.controls.splitting = 1 << 3
    for options in ({}, {"activation": Activation("swiglu")}, {"weight_gradient": True}):
        run(20, requested=Traits(split_k=4), **options)
        assert (lt.controls.last_number, lt.controls.last_split_k) == (3, 4)
    assert lt.controls.launches == 3  # planning launches nothing
    with pytest.raises(Unsupported, match=r"split_k=64 for .* 24 inputs and 16 outputs"):
        plans.choose(Operands(SMALL, "cpu").problem, "lt", Traits(split_k=64))


def test_queries_are_bounded_by_the_row_buckets(lt):
    dice, calls = random.Random(0), 10_000
    whole = simple_gemm([4096], inputs=2, outputs=1)
    lt.controls.even_only = 0b11
    for _ in range(calls):
        rows = dice.randint(1, 1 << dice.randint(1, 12))
        groups = whole.groups._replace(host_counts=[rows])
        plans.run(dataclasses.replace(whole, groups=groups), "lt")
        assert lt.controls.last_number == 2 * (rows % 2)
    found = statistics()
    assert found.lt_queries == found.lt_plans == 17  # 16 rows, then two for each doubling
    assert found.lt_hits == calls - 17
    assert (found.plans, found.misses, found.hits) == (13, 13, calls - 13)


def test_the_cache_is_bounded(lt):
    for inputs in [*range(1, 1101), 1]:
        problem = simple_gemm([1], inputs=inputs, outputs=1)
        plans.run(problem, "lt")
        assert problem.out.item() == inputs
    assert (statistics().lt_plans, statistics().lt_queries) == (1024, 1101)
    ep.gemm.clear()
    assert not any(dataclasses.astuple(statistics()))


def test_an_algorithm_that_is_turned_down_at_launch_gives_way(lt):
    lt.controls.turns_down = 0b111
    run(5)
    assert lt.controls.last_number == 3
    lt.controls.turns_down = -1
    with pytest.raises(ep.Error, match=r"LtMatmul failed .* 5 rows, 24 inputs and 16 outputs"):
        run(5)


def test_rows_that_their_bucket_cannot_serve_get_their_own_plan(lt):
    lt.controls.even_only = 0xFF
    for _ in range(2):
        run(19)
    assert (lt.controls.last_number, statistics().lt_queries) == (8, 2)


@pytest.mark.parametrize("status", [0, fake_library.NOT_SUPPORTED])
@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_no_algorithm(lt, status, kind):
    lt.controls.offers = 0
    if status:
        lt.fail("MatmulAlgoGetHeuristic", status=status)
    with pytest.warns(RuntimeWarning, match="no algorithm .* 24 inputs and 16 outputs") as caught:
        for rows in (17, 18, 24):
            with torch.autocast("cpu", torch.float16):
                run(0, 1, 0, rows, **kind)
    assert len(caught) == 1
    assert statistics().lt_queries == statistics().lt_empty_queries == 2
    assert lt.controls.launches == 0


@pytest.mark.parametrize(
    ("call", "named"),
    [
        *((call, f"Lt{call} ") for call in ("Create", "MatmulDescCreate", "MatrixLayoutCreate")),
        *((call, f"Lt{call} ") for call in ("MatmulDescSetAttribute", "MatrixLayoutSetAttribute")),
        *((call, f"Lt{call} ") for call in ("MatmulPreferenceCreate", "MatmulAlgoGetHeuristic")),
        *((call, f"Lt{call} ") for call in ("MatmulPreferenceSetAttribute", "Matmul")),
        ("Check", "(AlgoCheck|IsAlgoSupported) "),
        ("StreamIsCapturing", "capture"),
        ("MemsetAsync", "caches"),
        *((f"Event{call}", "event") for call in ("Create", "Record", "Synchronize", "ElapsedTime")),
    ],
)
def test_a_failed_call_is_named_and_leaks_nothing(lt, call, named):
    for spared in range(1 if call == "Create" else 2 if "Event" in call else 4):
        ep.gemm.clear()
        lt.fail(call, spared)
        with tuning(), pytest.raises(ep.Error, match=f"{named}.* 24 inputs and 16 outputs"):
            run(3, 3, 20, 20, 30, 30, 40, 40)
        assert lt.controls.live == 0
    lt.fail("")
    run(3, 3, 20)


@cuda_only
@pytest.mark.parametrize("call", ["MatmulAlgoCapGetAttribute", "MatmulAlgoConfigSetAttribute"])
def test_a_failure_while_splitting_sums(lt, call):
    lt.controls.splitting = -1
    lt.fail(call)
    with pytest.raises(ep.Error, match=f"cublasLt{call} failed with status 14 for .* 24 inputs"):
        run(5, requested=Traits(split_k=2))


def test_a_device_that_cannot_be_selected(lt):
    lt.fail("SetDevice")
    with pytest.raises(ep.Error, match=r"selecting the device for .* 24 inputs"):
        run(5)
    lt.fail("")
    run(5)


@hip_only
@pytest.mark.parametrize(
    ("call", "named"),
    [("GetDevice", "current device"), ("Create", "LtCreate"), ("GetVersion", "LtGetVersion")],
)
def test_a_failure_while_asking_for_the_version(lt, call, named):
    lt.fail(call)
    with pytest.raises(RuntimeError, match=f"{named} failed"):
        lt.library(None).version()


def test_nothing_is_queried_or_timed_during_a_capture(lt):
    for known in (False, True):  # whether it has a handle
        with capture(lt), pytest.raises(ep.Error, match=r"40 rows.* once before the capture"):
            run(40)
        assert statistics().lt_queries == known
        run(20)
    with capture(lt), tuning():
        run(21)
    found = statistics()
    assert (found.lt_queries, found.lt_timings, found.tuned) == (1, 0, 0)


def test_tuning_times_eight_algorithms_with_empty_caches(lt):
    lt.controls.fastest = 5
    run(20, bias=True)
    assert (lt.controls.last_number, statistics().lt_timings) == (0, 0)
    with tuning():
        for rows in (20, 21):
            run(rows, bias=True)
    run(22, bias=True)
    assert (lt.controls.last_number, statistics().lt_timings) == (5, 8)
    ep.gemm.clear()
    run(22, bias=True)
    assert lt.controls.last_number == 0


def run_thin(rows):
    """Tuning runs it some 70 times, on a stand-in that is slow."""
    run(rows, inputs=2, outputs=2, bias=True)


def tune_and_restart(lt, path):
    lt.controls.fastest = 5
    with tuning():
        run_thin(1034)
    assert ep.gemm.save_plans(path) == 2
    ep.gemm.clear()
    return install(fake_library.FakeLt(lt.path))


def test_saved_algorithms_serve_their_bucket(lt, tmp_path):
    lt = tune_and_restart(lt, tmp_path / "plans.json")
    assert ep.gemm.load_plans(tmp_path / "plans.json") == 2
    with tuning():
        for rows in (1034, 1419):
            run_thin(rows)
            assert lt.controls.last_number == 5
    found = statistics()
    assert (found.lt_queries, found.lt_timings, found.timings, found.tuned) == (0, 0, 0, 0)


def test_a_saved_algorithm_is_checked_for_each_row_count(lt, tmp_path):
    lt = tune_and_restart(lt, tmp_path / "plans.json")
    lt.controls.even_only = 1 << 5
    ep.gemm.load_plans(tmp_path / "plans.json")
    for rows, number in [(1034, 5), (1419, 0), (1420, 5)]:
        run_thin(rows)
        assert lt.controls.last_number == number


@pytest.mark.parametrize("digits", ["00" * 20, "00" * 24, "ab", ""])
def test_a_saved_algorithm_that_the_library_rejects(lt, tmp_path, digits):
    path = tmp_path / "plans.json"
    lt = tune_and_restart(lt, path)
    document = json.loads(path.read_text())
    document["machines"][0]["algorithms"][0]["algorithm"] = digits
    path.write_text(json.dumps(document))
    ep.gemm.load_plans(path)
    with pytest.warns(RuntimeWarning, match="rejects a loaded algorithm"):
        run_thin(1034)
    assert lt.controls.last_number == 0


def test_a_new_bucket_of_a_tuned_plan_reaches_the_file(lt, tmp_path, monkeypatch):
    monkeypatch.setenv("EP_GEMM_PLANS", str(tmp_path / "plans.json"))
    with tuning():
        run(30, 34)
        run(4, 60)
    [saved] = json.loads((tmp_path / "plans.json").read_text())["machines"]
    assert len(saved["plans"]) == 1
    assert sorted(entry["product"]["rows"] for entry in saved["algorithms"]) == [16, 32, 48, 64]


def test_threads_run_while_another_clears(lt):
    def work(seed):
        for rows in random.Random(seed).choices(range(1, 50), k=10):
            run(rows, rows, 3, inputs=4, outputs=4, bias=True)

    with ThreadPoolExecutor(4) as pool, tuning():
        jobs = [pool.submit(work, seed) for seed in range(4)]
        while not all(job.done() for job in jobs):
            ep.gemm.clear()
            with contextlib.suppress(TimeoutError):
                jobs[-1].result(0.002)
        for job in jobs:
            job.result()


def test_the_version_is_the_librarys(lt, built):
    assert lt.library(None).version() == (130100 if "cuda" in built.parent.name else 100100)
