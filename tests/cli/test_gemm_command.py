"""`ep gemm`, in this process wherever it can be."""

import json

import pytest
import torch
from in_ranks import TORCHRUN
from support.compilers import EXAMPLE, for_this_gpu
from support.environment import DEVICE, ON_GPU, cpu_only, gpu_only

import ep
from ep.bench.gemm import sparse
from ep.cli.main import main
from ep.gemm import plans
from ep.gemm.planning import registry
from ep.testing import machine
from ep.testing.models import MODELS, Model
from ep.testing.operands import Maker, Types

SIZES = "--m 24 --n 64 --k 128 --experts 3"
# Neither compiles anything, so they keep the tests quick.
PLAIN_ENGINE = "lt" if ON_GPU else "cpu"
TINY = Model(64, 32, 4, 2, "clamped_glu", bias=True)


@pytest.fixture(autouse=True)
def isolated(monkeypatch):
    for name in ("EP_GEMM_PLANS", "EP_GEMM_TUNE", "EP_GEMM_ENGINE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(registry, "_engines", dict(registry._engines))
    monkeypatch.setattr(machine, "_CPU_CACHE_BYTES", 1 << 20)
    monkeypatch.setitem(MODELS, "tiny", TINY)
    plans.clear()
    yield
    plans.clear()


@pytest.fixture
def gemm(tmp_path):
    def run(flags, *more, status=0):
        path = tmp_path / "report.json"
        words = ["gemm", *flags.split(), *map(str, more), "--device", DEVICE, "--json", str(path)]
        assert main(words) == status
        return json.loads(path.read_text()) if status < 2 else None

    return run


class Watched:
    """The plain engine, and then `after`."""

    name = "watched"

    def __init__(self, after):
        self._inner, self._after = registry.engine_named(PLAIN_ENGINE), after

    def plan(self, problem, requested):
        return self._inner.plan(problem, requested)

    def candidates(self, problem):
        return []

    def run(self, problem, traits):
        self._inner.run(problem, traits)
        self._after(problem)


def test_the_figures_follow_from_the_shape(gemm, capsys):
    report = gemm(f"--counts 0,1,0,17 --n 64 --k 128 --repeats 3 --engine {PLAIN_ENGINE}")
    [row] = report["measurements"]
    assert report["right"] and 0 < row["error"] <= 2**-8 < row["tolerance"] < 1e-2
    assert (row["engine"], row["repeats"], row["flops"]) == (PLAIN_ENGINE, 3, 2 * 18 * 64 * 128)
    assert row["bytes"] == 2 * (18 * 128 + 2 * 64 * 128 + 18 * 64)
    assert row["teraflops"] * row["microseconds"] == pytest.approx(row["flops"] / 1e6)
    assert row["gigabytes_per_second"] * row["microseconds"] == pytest.approx(row["bytes"] / 1e3)
    shown = capsys.readouterr().out
    assert all(word in shown for word in ("TFLOP/s", "GB/s", "OK"))


@pytest.mark.parametrize(
    "flags",
    [
        "--dtype f32 --counts ragged --lda 131 --ldb 136 --ldc 70",
        "--dtype float16 --layout input-gradient --ldb 72 --init monotonic",
        "--dtype f32 --layout weight-gradient --lda 130 --ldb 72 --ldc 136 --init constant",
        "--init zero --epilogue bias",
        "--no-graph --warmup 0",
        "--epilogue bias swiglu preactivation",
        "--epilogue relu2 --init constant",
        "--epilogue clamped_glu interleaved backward --layout input-gradient",
    ],
)
def test_gemms(gemm, flags):
    assert gemm(f"{SIZES} {flags} --engine {PLAIN_ENGINE}")["right"]


@pytest.mark.parametrize(
    ("flags", "row_bytes", "weight_bytes"),
    [
        ("--dtype fp8", 256, 64 * 128 + 4),
        ("--dtype fp8 --row-dtype fp8 --static", 128 + 4, 64 * 128 + 4),
        ("--dtype int4 --group-size 32 --row-dtype f16", 256, 64 * (64 + 4 * 2)),
        ("--dtype mxfp4", 256, 64 * (64 + 4)),
    ],
)
def test_quantised_weights(gemm, flags, row_bytes, weight_bytes):
    [row] = gemm(f"{SIZES} {flags}")["measurements"]
    assert row["right"] and row["error"] > 0
    assert row["bytes"] == 3 * (24 * (row_bytes + 128) + weight_bytes)


@pytest.mark.parametrize("flags", ["--layout weight-gradient", "--epilogue swiglu backward"])
def test_the_gemms_of_fp8_training(gemm, flags):
    [row] = gemm(f"{SIZES} --dtype fp8 --row-dtype fp8 --counts ragged {flags}")["measurements"]
    assert row["right"] and row["error"] > 0


def test_a_model_in_fp8(gemm):
    report = gemm(
        "--model tiny --tokens 16 --no-static --only training --precision fp8 --repeats 1"
    )
    layouts = [row["layout"] for row in report["measurements"]]
    assert report["right"] and layouts.count("weight-gradient") >= 2
    assert "input-gradient" not in layouts  # its weights are transposed as they are cast


def test_traits_reach_the_engine_and_the_table(gemm, capsys):
    [row] = gemm(f"{SIZES} --split-k 2 --engine {'triton' if ON_GPU else 'cpu'}")["measurements"]
    assert row["right"] and row["traits"]["split_k"] == 2
    assert "split_k=2" in capsys.readouterr().out


@cpu_only
def test_more_parts_than_terms(gemm):
    assert gemm(f"{SIZES} --split-k {10**20} --repeats 1")["right"]


def test_the_engine_gets_the_strides_and_copies_of_the_operands(gemm):
    seen = []
    plans.register_engine("watched", Watched(seen.append))
    report = gemm(f"{SIZES} --counts ragged --lda 136 --ldb 144 --ldc 72 --engine watched")
    strides = {(p.x.stride(0), p.weights.stride(1), p.out.stride(0)) for p in seen}
    assert strides == {(136, 144, 72)}
    assert len({p.weights.data_ptr() for p in seen}) == report["measurements"][0]["repeats"]
    counts = seen[0].groups.host_counts
    assert sum(counts) == 72 and len(set(counts)) == 3


def test_initial_values():
    def made(init):
        return Maker(torch.device(DEVICE), Types(torch.float32), init).weights(2, 3, 4).flatten()

    assert (made("monotonic").diff() > 0).all()
    assert made("constant").tolist() == [0.5] * 24
    assert made("zero").tolist() == [0] * 24
    assert made("uniform").min() < 0 < made("uniform").max()


@pytest.mark.parametrize(
    ("flags", "damage"),
    [
        ("", lambda p: p.out[70:71, 63:].add_(0.125)),
        ("--init zero", lambda p: p.out[-1].fill_(1e-20)),
        ("--dtype f32", lambda p: p.out.copy_(p.out.half())),
        ("--layout weight-gradient", lambda p: p.out[2].mul_(1.03)),
        ("--epilogue geglu preactivation", lambda p: p.preactivation[5].zero_()),
        ("--ldc 72", lambda p: p.out.as_strided((1,), (1,), 64).zero_()),
    ],
)
def test_a_wrong_engine_is_caught(gemm, capsys, flags, damage):
    plans.register_engine("[red]bad", Watched(damage))
    report = gemm(f"{SIZES} {flags} --engine {PLAIN_ENGINE} [red]bad", status=1)
    assert [row["right"] for row in report["measurements"]] == [True, False]
    assert "WRONG: the results of [red]bad" in capsys.readouterr().out


def test_an_idle_engine_cannot_pass_on_the_result_before_it(gemm, capsys):
    idle = Watched(None)
    idle.run = lambda problem, traits: None
    plans.register_engine("idle", idle)
    report = gemm(f"{SIZES} --no-graph --engine {PLAIN_ENGINE} idle", status=1)
    assert [row["right"] for row in report["measurements"]] == [True, False]
    assert gemm(f"{SIZES} --no-graph --no-verify --engine idle")["right"] is None
    assert "Not verified" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (f"--engine {PLAIN_ENGINE} --stages 3", f"{PLAIN_ENGINE} engine does not support stages=3"),
        (f"--engine {PLAIN_ENGINE} --no-padding", "does not support padding=False"),
        ("--engine fast", "--engine is 'fast'; it must be one of"),
        ("--dtype int4 --layout input-gradient", "int4 weights in the input-gradient layout"),
        ("--dtype int4 --row-dtype fp8", "fp8 rows with int4 weights"),
        ("--dtype int4 --k 96", "a multiple of the group size, which is 128"),
        ("--dtype fp8 --ldb 2048", "a leading stride (--ldb) of fp8 weights"),
        ("--layout weight-gradient --epilogue bias", "an epilogue in the weight-gradient layout"),
        ("--epilogue swiglu relu2", "it can have one activation"),
        ("--epilogue backward", "--epilogue has backward, which needs"),
        ("--epilogue swiglu --n 7", "must be even"),
        ("--lda 100", "--lda is 100; it must be at least 1024"),
        ("--counts 1,2 --m 4", "leave out --m"),
        ("--n 10000000 --k 10000000", "choose smaller sizes"),
        ("--group-size 32", "--group-size needs --dtype int4"),
        ("--row-dtype fp8", "--row-dtype needs --dtype fp8, int4 or mxfp4"),
        ("--shared-bytes 0", "--shared-bytes needs --kernel"),
        ("--kernel absent.cubin gemm", "'absent.cubin' was not found"),
        ("--plans absent.json", "which is no file"),
        ("--tune --plans absent/", "it must name a file"),
        ("--tune --plans .", "it must name a file"),
        ("--tune --sparse", "--tune with --sparse needs --engine"),
        ("--epilogue swiglu preactivation backward", "it can have one of them"),
        ("--tokens 8", "--tokens needs --model"),
        ("--model tiny --k 8", "--k is for one GEMM"),
        ("--model tiny --tune", "give --plans, or set EP_GEMM_PLANS"),
        ("--model tiny --dtype fp8 --only training", "training with fp8 weights"),
        ("--model kimi-k2 --tokens 100000000", "give more --ranks or fewer --tokens"),
    ],
)
def test_refusals(gemm, capsys, flags, message):
    gemm(flags, status=2)
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("flags", ["--tile 64x64", "--counts 0,0", "--counts 1,-1", "--m 0"])
def test_malformed_values(gemm, capsys, flags):
    with pytest.raises(SystemExit, match="2"):
        gemm(flags)
    assert f"{flags.split()[1]!r} is not" in capsys.readouterr().err


def test_a_file_that_holds_no_plans_is_left_alone(gemm, capsys, tmp_path):
    path = tmp_path / "thesis.txt"
    path.write_text("my only copy")
    gemm("--model tiny --tune --plans", path, status=2)
    assert "cannot save plans" in capsys.readouterr().err
    assert path.read_text() == "my only copy"


def test_the_report_cannot_replace_the_plan_file(gemm, capsys, tmp_path):
    (link := tmp_path / "plans.json").symlink_to("report.json")
    gemm(f"{SIZES} --tune --plans", link, status=2)
    assert "the plan file; it must be another" in capsys.readouterr().err


def test_the_home_of_an_unknown_user(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["gemm", "--json", "~no-such-user/report.json"])
    assert "is not a file in a folder that exists" in capsys.readouterr().err


def test_a_terminals_progress_line_takes_no_markup(gemm, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    plans.register_engine("[/odd]", Watched(lambda problem: None))
    assert gemm(f"{SIZES} --engine [/odd]")["right"]


def followed_plans(monkeypatch, static, tokens=16, **options):
    """Those of one rank's layer in inference, and in training unless its weights are quantised."""
    followed = []

    def run(problem, engine=None):
        followed.append(plans.choose(problem, engine))
        followed[-1].run(problem)

    monkeypatch.setattr(plans, "run", run)
    shape = {"num_experts": TINY.experts, "hidden": TINY.hidden, "top_k": TINY.top_k}
    with ep.Exchange(ep.init(DEVICE), **shape, max_tokens=tokens) as exchange:
        experts = ep.Experts(
            exchange, TINY.intermediate, activation=TINY.activation, bias=True, **options
        )
        x = torch.randn(tokens, TINY.hidden, dtype=exchange.dtype, device=DEVICE)
        weights, ids = torch.rand(tokens, TINY.experts, device=DEVICE).topk(TINY.top_k)
        with torch.no_grad():
            experts(x, ids, weights, static=static)
        if not options:
            experts(x.requires_grad_(), ids, weights, static=static).sum().backward()
    return followed


@cpu_only  # a GPU would compile every candidate
@pytest.mark.parametrize("static", [False, True])
def test_a_layer_follows_the_plans_that_were_tuned_for_it(gemm, monkeypatch, tmp_path, static):
    path = tmp_path / "my plans.json"
    report = gemm("--model tiny --tokens 16 --repeats 1 --tune --plans", path)
    assert report["right"] and report["newly_tuned"] == 2 * 9
    assert gemm("--model tiny --tokens 16 --repeats 1 --tune --plans", path)["newly_tuned"] == 0

    assert not any(plan.tuned for plan in followed_plans(monkeypatch, static))
    monkeypatch.setenv("EP_GEMM_PLANS", str(path))
    plans.clear()
    assert [plan.tuned for plan in followed_plans(monkeypatch, static)] == [True] * 10
    assert not any(plan.tuned for plan in followed_plans(monkeypatch, static, tokens=64))


@cpu_only
@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("--dtype fp8 --row-dtype fp8", {"weight_format": "fp8", "quantize": "fp8"}),
        ("--precision fp8 --only inference", {"precision": "fp8"}),
        ("--dtype int4 --group-size 32", {"weight_format": "int4", "weight_group": 32}),
    ],
)
def test_so_does_a_quantised_layer(gemm, monkeypatch, tmp_path, flags, options):
    monkeypatch.setenv("EP_GEMM_PLANS", str(tmp_path / "plans.json"))
    assert gemm(f"--model tiny --tokens 16 --no-static --repeats 1 --tune {flags}")["right"]
    plans.clear()
    assert [plan.tuned for plan in followed_plans(monkeypatch, False, **options)] == [True] * 2


def test_a_models_calls_cover_uneven_shares_and_loads(gemm):
    flags = (
        f"--model tiny --ranks 3 --tokens 16 --only inference --no-static --engine {PLAIN_ENGINE}"
    )
    report = gemm(flags)
    calls = [(row["experts"], row["rows"]) for row in report["measurements"][::2]]
    assert report["right"] and calls == [(1, 16), (1, 24), (2, 31), (2, 48)]


@cpu_only
def test_ranks_of_a_launcher_and_its_own(command):
    report, shown, _ = command("gemm", *SIZES.split(), "--ranks", 2)
    assert report["machine"]["ranks"] == 2 and shown.count("OK") == 1
    flags = "gemm --model granite-1b --tokens 1 --only inference --static --repeats 1"
    report, shown, _ = command(*flags.split(), start=[*TORCHRUN, "-m", "ep"])
    assert shown.count("OK") == 1
    rows = report["measurements"]
    assert [(row["experts"], row["rows"]) for row in rows] == [(16, 8)] * 2


def test_pruning_keeps_the_two_largest_of_four():
    weights = torch.tensor([[[1.0, -4, 3, 2, 5, 5, 5, 5]]], device=DEVICE)
    sparse.prune(weights)
    assert weights.flatten().tolist() == [0, -4, 3, 0, 0, 0, 5, 5]


@cpu_only
def test_sparsity_is_refused_on_the_cpu(gemm, capsys):
    gemm("--sparse", status=2)
    assert "does not support the CPU: 2:4 sparsity" in capsys.readouterr().err


@gpu_only
def test_sparsity(gemm, capsys):
    if not torch.version.hip and not torch.backends.cusparselt.is_available():
        pytest.skip("needs cuSPARSELt")
    report = gemm("--sparse --counts 32,0,64 --n 128 --k 256 --epilogue bias --engine lt")
    assert report["right"]
    assert [row["engine"] for row in report["measurements"]] == ["lt", sparse.LIBRARY]
    gemm("--sparse --m 30", status=2)
    assert "row counts that are not multiples of 8" in capsys.readouterr().err


@gpu_only
def test_a_code_object_as_the_engine(gemm, tmp_path):
    path = tmp_path / "simple gemm.cubin"
    path.write_bytes(for_this_gpu(EXAMPLE))
    [row] = gemm(f"{SIZES} --static --block 64 --kernel", path, "simple_gemm")["measurements"]
    assert row["right"] and row["engine"] == "simple_gemm"


@gpu_only
def test_tuning_one_gemm(gemm, tmp_path):
    path = tmp_path / "plans.json"
    assert gemm(f"{SIZES} --engine lt --tune --plans", path)["newly_tuned"] > 0
    [row] = gemm(f"{SIZES} --engine lt --plans", path)["measurements"]
    assert row["right"] and row["tuned"]
