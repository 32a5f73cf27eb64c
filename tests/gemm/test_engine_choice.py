"""How plans are chosen, kept and tuned, on small engines. It needs no GPU."""

import dataclasses
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from cases import Case, Operands
from toy_engines import Toy, capturing, install, isolated, simple_gemm

import ep
from ep import _core
from ep.gemm import Activation, plans, statistics, tuning
from ep.gemm.engine import Traits, Unsupported, typical_rows
from ep.gemm.planning import records


@pytest.fixture(autouse=True)
def afresh():
    with isolated():
        yield


def gpu_engines(wgmma=None, lt=None, triton=None):
    return install(
        Toy("wgmma", {1: 3.0, 2: 2.5}, error=wgmma),
        Toy("lt", {1: 2.0}, needs_counts=True, error=lt),
        Toy("triton", {1: 5.0, 2: 2.2, 3: 4.0, 4: None}, error=triton),
    )


def choice(engine=None, counts=(4, 4), requested=None, **options):
    plan = plans.choose(simple_gemm(counts, on_gpu=True, **options), engine, requested or Traits())
    return plan.name, plan.traits.stages


def test_the_fixed_rule():
    assert plans.choose(simple_gemm([4])).name == "cpu"
    gpu_engines()
    assert choice() == choice("grouped") == choice(on_host=False) == ("wgmma", 1)
    assert choice("triton") == ("triton", 1)
    assert choice(requested=Traits(stages=3)) == ("triton", 3)
    ep.gemm.clear()
    gpu_engines(wgmma=Unsupported("wgmma", "this GPU"))
    assert choice() == ("lt", 1)
    assert choice("grouped") == choice(on_host=False) == ("triton", 1)


def test_a_refusal_gives_each_engines_reason():
    gpu_engines(wgmma=Unsupported("wgmma", "f32"), triton=Unsupported("triton", "this machine"))
    with pytest.raises(Unsupported, match=r"wgmma .* f32; the triton .* this machine"):
        choice("grouped")
    with pytest.raises(Unsupported, match=r"^the lt engine does not support counts on the device$"):
        choice("lt", on_host=False)


def test_a_missing_library_is_warned_of_once():
    gpu_engines(wgmma=ep.Error("no libwgmma"), lt=ep.Error("no liblt"))
    with pytest.warns(RuntimeWarning) as caught:
        for rows in (1, 10, 100):
            assert choice(counts=[rows]) == ("triton", 1)
    assert [str(each.message).split()[-1] for each in caught] == ["libwgmma", "liblt"]
    with pytest.raises(ep.Error, match="no liblt"):
        choice("lt")


def test_gemms_on_the_cpu_import_no_gpu_engine(monkeypatch):
    for module in ("ep.gemm.wgmma", "ep.gemm.portable.engine"):
        monkeypatch.setitem(sys.modules, module, None)
    with tuning():
        assert plans.choose(simple_gemm([4])).tuned
    with pytest.raises(ep.Error, match="the triton engine does not load"):
        choice("triton")


@pytest.mark.parametrize("counts", [[4], [0]])
@pytest.mark.parametrize("name", ["Lt", "", 3])
def test_an_unknown_engine(name, counts):
    ep.gemm.register_engine("mine", Toy("mine"))
    with pytest.raises(ep.InputError, match=f"engine is {name!r}; .*'grouped', 'lt'.*'mine'"):
        plans.run(simple_gemm(counts), name)


def test_registering():
    for name, engine in [("lt", Toy("lt")), ("grouped", Toy("a")), ("", Toy("a")), (1, Toy("a"))]:
        with pytest.raises(ep.InputError, match="name is"):
            ep.gemm.register_engine(name, engine)
    for engine in (Toy, print):
        with pytest.raises(ep.InputError, match="plan, candidates and run"):
            ep.gemm.register_engine("mine", engine)
    for engine in (Toy("old"), Toy("new")):
        ep.gemm.register_engine("mine", engine)
        problem = simple_gemm([4])
        plans.run(problem, "mine")
        plans.run(problem)
        assert engine.runs == [1] and problem.out.eq(8).all()


def test_the_environment(monkeypatch):
    gpu_engines()
    monkeypatch.setenv("EP_GEMM_ENGINE", "triton")
    monkeypatch.setenv("EP_GEMM_TUNE", "1")
    assert choice() == ("triton", 2)
    assert choice("wgmma") == ("wgmma", 2)
    with tuning(False):
        assert choice(counts=[100]) == ("triton", 1)


@pytest.mark.parametrize("name", ["EP_GEMM_ENGINE", "EP_GEMM_TUNE"])
def test_a_wrong_variable(monkeypatch, name):
    monkeypatch.setenv(name, "fast")
    for _ in range(2):
        with pytest.raises(ep.InputError, match=f"{name} is 'fast'"):
            plans.run(simple_gemm([4]))


@pytest.mark.parametrize(
    ("counts", "rows"),
    [([1, 0, 0], 1), ([23], 16), ([24], 32), ([0, 2068], 1024), ([1419], 1024), ([1536], 2048)],
)
def test_buckets(counts, rows):
    assert typical_rows(simple_gemm(counts, capacity=9999)) == rows
    assert typical_rows(simple_gemm(counts, capacity=64 * len(counts), on_host=False)) == 64
    assert _core.gemm_key(simple_gemm(counts, capacity=9999))[0] == rows


def test_gemms_that_engines_could_tell_apart_have_their_own_keys():
    swiglu = Activation("swiglu")
    changes = [
        *({}, {"dtype": torch.float16}, {"inputs": 128}, {"outputs": 32}, {"on_host": True}),
        *({"counts": (1, 17, 0, 0, 0)}, {"counts": (0, 100, 0, 0)}, {"gap": 4}, {"bias": True}),
        *({"transposed": True}, {"weight_gradient": True}, {"activation": swiglu}),
        *({"activation": swiglu, "keep": True}, {"activation": swiglu, "backward": True}),
        *({"activation": Activation("geglu")}, {"activation": Activation("swiglu", True)}),
        *({"weights": "int4"}, {"weights": "int4", "group": 64}, {"weights": "fp8"}),
        {"weights": "fp8", "fp8_rows": "row"},
        *({"weights": "mxfp4"}, {"weights": "int4", "group": 32}),
    ]
    cases = [Case(**{"inputs": 256, "outputs": 256, **change}) for change in changes]
    problems = [Operands(case, "cpu").problem for case in cases]
    shifted = torch.empty(problems[0].x.numel() + 1, dtype=torch.bfloat16)[1:]
    problems.append(dataclasses.replace(problems[0], x=shifted.view_as(problems[0].x)))
    problems.append(dataclasses.replace(problems[0], x=problems[0].x.repeat(1, 3)[:, 1:257]))
    assert len({_core.gemm_key(problem) for problem in problems}) == len(problems)
    assert (
        len({str(records.describe(each, None, Traits())) for each in problems}) == len(problems) - 1
    )


def test_the_cache_is_bounded_and_keeps_what_is_in_use():
    toy = install(Toy("wgmma"))
    for inputs in range(2, 1200):
        choice(inputs=1)
        choice(inputs=inputs)
    found = statistics()
    assert (found.plans, found.misses, found.hits, toy.plans) == (1024, 1199, 1197, 1199)


def test_tuning_keeps_the_fastest_and_ignores_compiles():
    engines = gpu_engines()
    assert choice() == ("wgmma", 1)
    with tuning():
        assert choice() == ("lt", 1)
        assert statistics().timings == 6
        assert choice(on_host=False) == choice("grouped") == ("triton", 2)
        assert choice("wgmma") == ("wgmma", 2)
        assert choice(requested=Traits(stages=1), on_host=False) == ("wgmma", 1)
        runs = [len(engine.runs) for engine in engines]
        assert choice(counts=(5, 4)) == ("lt", 1)
    assert choice() == ("lt", 1)
    assert choice(counts=(400, 400)) == ("wgmma", 1)
    assert [len(engine.runs) for engine in engines] == runs


def test_a_tie_goes_to_the_fixed_rule():
    gpu_engines()
    install(Toy("wgmma", {1: 2.02, 2: 2.0}))
    with tuning():
        assert choice() == ("wgmma", 1)


def test_a_registered_engine_is_timed_and_its_result_is_right():
    ep.gemm.register_engine("mine", Toy("mine", {1: 2.0, 2: 1.0}))
    operands = Operands(Case(bias=True), "cpu")
    with tuning():
        plans.run(operands.problem)
    operands.verify()
    plan = plans.choose(operands.problem)
    assert (plan.name, plan.traits, plan.tuned) == ("mine", Traits(stages=2), True)
    plan.run(simple_gemm([0, 0]))  # which must not reach the engine
    assert statistics().tuned == 1


def test_tuned_plans_outlive_the_cache():
    gpu_engines()
    with tuning():
        choice()
    for inputs in range(9, 1100):
        choice(inputs=inputs)
    assert choice() == ("lt", 1)


def test_an_empty_static_call_is_not_timed():
    gpu_engines()
    with tuning():
        assert choice(counts=(0, 0), capacity=64, on_host=False) == ("wgmma", 1)
        assert statistics().timings == 0
        assert choice(counts=(1, 7), capacity=64, on_host=False) == ("triton", 2)


def test_a_capture_times_and_remembers_nothing():
    engines = gpu_engines(wgmma=Unsupported("wgmma", "this GPU"))
    with tuning():
        with capturing():
            assert choice() == choice(on_host=False) == ("triton", 1)
        assert not any(engine.runs for engine in engines) and statistics().plans == 0
        assert choice() == ("lt", 1)


@pytest.mark.parametrize("static", [False, True])
def test_a_capture_finds_what_its_warm_up_tuned(static, tmp_path):
    gpu_engines()
    captured = {"capacity": 64, "on_host": False}
    with tuning():
        choice(**captured if static else {})
    for _ in range(2):
        with capturing():
            assert choice(**captured) == ("triton", 2)
            assert choice(**captured, inputs=16) == ("wgmma", 1)
        ep.gemm.save_plans(tmp_path / "plans.json")
        ep.gemm.clear()
        ep.gemm.load_plans(tmp_path / "plans.json")
        if not static:
            choice()


def test_tuning_holds_for_all_threads_and_a_key_is_tuned_once():
    gpu_engines()
    together = threading.Barrier(8)

    def work(_):
        together.wait()
        return {choice(counts=[1 << power]) for power in range(10) for _ in range(20)}

    with tuning(), ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(8))) == [{("lt", 1)}] * 8
    found = statistics()
    assert (found.misses, found.hits, found.tuned, found.timings) == (10, 1590, 10, 60)


def test_tuning_ends_with_its_block():
    gpu_engines()
    first, second = tuning(), tuning()
    first.__enter__(), second.__enter__()
    first.__exit__(None, None, None), second.__exit__(None, None, None)
    with pytest.raises(KeyError), tuning():
        raise KeyError
    assert choice() == ("wgmma", 1)
    with pytest.raises(ep.InputError, match="on is 'yes'"), tuning("yes"):
        choice()
