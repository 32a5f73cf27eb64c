"""`ep run`, `ep bench` and `ep doctor`."""

import os
import signal
import sys
import types
from unittest import mock

import numpy as np
import pytest
import torch
from in_ranks import TORCHRUN
from support.environment import ON_GPU, cpu_only

import ep
from ep._base import backends
from ep.bench import host
from ep.cli.main import main
from ep.compat.__main__ import FOLDER
from ep.gemm import ffn
from ep.gemm.quantized import Fp8Rows, Fp8Weights, Int4Weights
from ep.nn import activations
from ep.testing import facts
from ep.testing.models import MODELS
from ep.testing.routing import GRANITE_PROSE

FAST_TYPE = "bfloat16" if ON_GPU else "float32"  # for torch's grouped_mm
without_a_gpu = pytest.mark.skipif(bool(facts.vendors()), reason="needs a machine with no GPU")


@pytest.fixture(autouse=True)
def narrow_experts(monkeypatch):
    for name in ("granite-1b", "gpt-oss-120b"):
        monkeypatch.setitem(MODELS, name, MODELS[name]._replace(intermediate=64))


def test_run_on_the_recorded_routing(command):
    report, shown, _ = command("run", "--ranks", 3, "--tokens", 16)
    assert report["right"]
    assert 0 < report["error"] < 1e-2
    assert list(report["microseconds"]) == ["dispatch", "experts", "combine", "whole layer"]
    ids = np.load(GRANITE_PROSE)["topk_idx"][0, 0, :48]
    expected = np.histogram(ids, bins=[0, 11, 22, 32])[0].tolist()
    assert [load["rows"] for load in report["load"]] == expected
    assert "OK" in shown
    layers = report["balance"]["layers"]
    assert len(layers) == len(np.load(GRANITE_PROSE)["topk_idx"])
    assert layers[0]["before"] == expected == [load["rows_computed"] for load in report["load"]]


@pytest.mark.parametrize("replicas", [0, 1])
def test_run_shows_what_replicas_would_gain(command, tmp_path, replicas):
    ids = np.array([np.arange(8), np.arange(0, 32, 4)])[:, None, None]
    np.savez(routing := tmp_path / "routing.npz", topk_idx=ids)
    files = "--routing", routing, "--plot", (plot := tmp_path / "load.svg")
    report, shown, _ = command("run", "--ranks", 2, "--tokens", 32, "--replicas", replicas, *files)
    skewed, even = report["balance"]["layers"]
    assert (even["before"], even["after"], even["replicas_needed"]) == ([256] * 2, [256] * 2, 0)
    assert (skewed["before"], skewed["replicas_needed"]) == ([512, 0], 4)
    assert skewed["after"] == ([448, 64] if replicas else [256, 256])
    computed = [load["rows_computed"] for load in report["load"]]
    assert report["right"] and computed == skewed["after" if replicas else "before"]
    assert "needs replicas=4" in shown and "2.00 0.00" in shown
    assert "Without replicas" in plot.read_text()


def test_run_joins_torchrun_and_reads_a_routing_file(command, tmp_path):
    routing = tmp_path / "[bold]my routing.npz"
    np.savez(routing, topk_idx=np.array([[0, 1, 2, 3, 4, 5, 31, -1]], dtype=np.int16))
    report, shown, _ = command(
        "run", "--tokens", 2, "--routing", routing, start=[*TORCHRUN, "-m", "ep"]
    )
    assert [load["rows"] for load in report["load"]] == [24, 4]
    assert [load["bytes_sent"] for load in report["load"]] == [2 * 2048] * 2
    assert shown.count(routing.name) == 1


def another_activation():
    activations._BY_NAME["swiglu"] = activations._BY_NAME["geglu"]


def test_a_wrong_result_fails_the_run(command):
    assert (
        "WRONG"
        in command("run", "--tokens", 1, "--ranks", 1, patch=another_activation, status=1).out
    )


def fail_on_rank_1(fail):
    def forward(self, *inputs):
        return fail() if self.exchange.group.rank else self.exchange.dispatch(*inputs)

    ep.Experts.forward = forward


def a_bug_on_rank_1():
    fail_on_rank_1(lambda: 1 / 0)


def rank_1_is_killed():
    fail_on_rank_1(lambda: signal.raise_signal(signal.SIGKILL))


def rank_0_says_nothing():
    def forward(self, *inputs):
        if self.exchange.group.rank == 0:
            os._exit(2)
        self.exchange.dispatch(*inputs)

    ep.Experts.forward = forward


@cpu_only
@pytest.mark.parametrize(
    ("patch", "message"),
    [
        (a_bug_on_rank_1, "ZeroDivisionError"),
        (rank_1_is_killed, "rank 1 was ended by SIGKILL"),
        (rank_0_says_nothing, "ep: error: rank 0"),
    ],
)
def test_a_rank_that_fails_is_an_error_and_no_wrong_result(command, patch, message):
    assert message in command("run", "--tokens", 1, "--ranks", 2, patch=patch, status=2).err


def test_bench(command, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)  # the drop-in must not pass for DeepEP
    chart = tmp_path / "chart.png"
    arguments = ("--model", "granite-1b", "--hidden", 72, "--tokens", 8, "--ranks", 2)
    report, shown, _ = command("bench", *arguments, "--plot", chart)
    rows = {(r["library"], r["layout"], r["call"]): r for r in report["measurements"]}
    assert report["right"]
    assert all(row["microseconds"] > 0 and row["floor_microseconds"] > 0 for row in rows.values())
    assert ("ep", "expert", "layer") in rows
    assert "DeepEP" in report["skipped"] and "drop_in" not in report
    assert ("training" in report) == ON_GPU != ("training" in report["skipped"])
    crossing = {name: row["bytes_across_ranks"] for name, row in rows.items()}
    ours = crossing["ep", "expert", "dispatch"]
    assert 0 < ours <= 2 * 8 * 72 * 2
    assert ours == crossing["ep", "rank", "combine"] == crossing["ep", "rank", "round trip"] / 2
    assert ours == crossing["ep", "expert", "combine's backward, weights"]
    assert crossing["ep", "expert", "exact combine"] > ours
    assert crossing["ep", "expert", "FP8 dispatch, scales by row"] == pytest.approx(ours * 76 / 144)
    assert ours < next(size for name, size in crossing.items() if name[0].startswith("torch ("))
    assert not any(row["bytes_between_nodes"] for row in rows.values())
    assert chart.read_bytes().startswith(b"\x89PNG")
    trip = rows["ep", "rank", "round trip"]["microseconds"]
    assert shown.startswith(f"A round trip (dispatch and combine) in rank layout: {trip:,.0f} µs")
    assert "A floor is" in shown and "A layout is" in shown
    calls = ["dispatch", "combine", "round trip", "combine from dispatch's result"]
    assert [call for library, _, call in rows if library == "drop-in"] == calls


def test_the_hosts_time_is_that_of_a_tiny_layer_whatever_the_model(command):
    report, shown, _ = command("bench", "--only", "host", "--model", "kimi-k2", "--ranks", 2)
    sizes = ("tokens_per_rank", "hidden", "intermediate", "top_k", "experts")
    assert [report["workload"][size] for size in sizes] == [8, 256, 128, 8, 64]
    times, units = report["host"]["microseconds"], report["host"]["units"]
    for call in ("dispatch and combine", "Router", "MoE", "MoE, static", "MoE with backward"):
        unit = host.UNIT + " with backward" * ("backward" in call)
        assert units[call] == pytest.approx(times[call] / times[unit]) and call in shown
    assert report["right"] and 0 < report["host"]["error"] < 1e-2
    assert len(report["host"]["router_microseconds"]) == (4 if ON_GPU else 0)
    command("bench", "--only", "host", "--ranks", 1, patch=another_activation, status=1)


def test_bench_of_the_gemms(command):
    arguments = ("--model", "gpt-oss-120b", "--hidden", 64, "--tokens", 16, "--ranks", 2)
    arguments += ("--dtype", FAST_TYPE)
    report, shown, _ = command(
        "bench", *arguments, "--only", "ffn", "layer", "training", "--local-experts", 3
    )
    assert report["right"]
    assert (report["workload"]["activation"], report["workload"]["bias"]) == ("clamped_glu", True)
    assert (report["ffn"]["local_experts"], report["ffn"]["mean_rows"]) == (3, 4)
    rows = {(row["library"], row["call"]): row for row in report["measurements"]}
    assert all(row["microseconds"] > 0 and row["floor_microseconds"] > 0 for row in rows.values())
    kinds = (
        "",
        ", FP8 weights",
        ", FP8 weights and rows",
        ", int4 weights",
        " with backward",
        " with backward, FP8",
    )
    assert rows.keys() >= {
        *(("ep", f"FFN{kind}") for kind in kinds),
        *((library, "layer, forward and backward") for library in ("ep", "torch")),
        ("torch", "FFN, grouped_mm"),
        ("ep", "layer"),
    }
    assert (("ep", "FFN, triton") in rows) == ON_GPU != ("need a GPU" in shown)
    theirs, ours = (rows[name]["microseconds"] for name in list(rows)[:2])
    assert report["ffn"]["speed_over_torch"] == pytest.approx(theirs / ours)


def with_a_stand_in_for_deep_gemm():
    def multiply(rows, weights, out, experts):
        if isinstance(rows, tuple):
            rows, weights = Fp8Rows(*rows), Fp8Weights(*weights)
            rows, weights = rows.dequantize(torch.float32), weights.dequantize(torch.float32)
        for number, own in enumerate(weights):
            blocks = (experts == number).nonzero()
            assert not len(blocks) or blocks[0] % 128 == 0
            out[experts == number] = (rows[experts == number].float() @ own.float().T).to(out)

    sys.modules["deep_gemm"] = types.SimpleNamespace(
        get_mk_alignment_for_contiguous_layout=lambda: 128,
        m_grouped_bf16_gemm_nt_contiguous=multiply,
        m_grouped_fp8_gemm_nt_contiguous=multiply,
    )


def test_deep_gemm_is_timed_where_it_imports(command, monkeypatch):
    monkeypatch.setitem(MODELS, "granite-1b", MODELS["granite-1b"]._replace(intermediate=128))
    arguments = ("--model", "granite-1b", "--hidden", 128, "--rows", 5, "--no-static", "--ranks", 1)
    report = command(
        "bench", *arguments, "--only", "ffn", patch=with_a_stand_in_for_deep_gemm
    ).report
    rows = [row for row in report["measurements"] if row["library"] == "DeepGEMM"]
    assert "DeepGEMM" not in report["skipped"]
    assert report["right"] and len(rows) == 2 and report["ffn"]["speed_over_deep_gemm_in_fp8"] > 0


def test_training_is_not_called_static(command):
    arguments = ("--model", "granite-1b", "--hidden", 64, "--tokens", 4, "--ranks", 1)
    arguments += ("--dtype", FAST_TYPE)
    _, shown, _ = command("bench", *arguments, "--only", "training")
    assert "layer, forward and backward" in shown
    assert "calls are static" not in shown


@pytest.mark.parametrize("precision", [(), ("--precision", "fp8")], ids=["plain", "fp8"])
def test_the_layer_in_the_scale_model(command, precision):
    arguments = ("--model", "granite-1b", "--hidden", 64, "--tokens", 200, "--ranks", 2)
    report, shown, _ = command(
        "bench", *arguments, "--dtype", FAST_TYPE, "--scale-model", *precision
    )
    assert report["right"]
    model = report["scale_model"]
    for row in model["routings"]:
        assert 0 < row["bytes_per_second"] <= 1.02 * model["link_bytes_per_second"]
        # Rows that are kept as FP8 can be smaller than the layer's input.
        assert (
            0
            < row["kept_bytes"]["recomputing"]
            <= row["kept_bytes"]["kept"] * (2 if precision else 1)
        )
        assert min(row["microseconds"].values()) > 0
    assert "model" in shown


def test_replicas_in_the_scale_model(command):
    arguments = ("--model", "granite-1b", "--routing", "uniform", "--hidden", 64, "--tokens", 64)
    report, shown, _ = command(
        "bench", *arguments, "--ranks", 2, "--dtype", FAST_TYPE, "--scale-model", "--replicas", 4
    )
    model = report["scale_model"]
    assert report["right"] and model["routings"][-1]["busiest_over_mean"] > 1.3
    assert [row["busiest_over_mean"] < 1.1 for row in model["with_replicas"][1:]] == [True] * 3
    assert "skewed by 1.4, moving" in shown


def test_the_receive_hook(command):
    arguments = ("--model", "granite-1b", "--hidden", 256, "--tokens", 16, "--only", "hook")
    report, shown, _ = command("bench", *arguments, "--ranks", 8 if ON_GPU else 2)
    if ON_GPU and "hook" not in report:
        pytest.skip(report["skipped"]["the receive hook"])
    fp8, plain = report["hook"]["rows"]
    assert report["right"] and fp8["error"] > plain["error"] > 0
    link = [row["microseconds"]["link"] for row in (fp8, plain)]
    assert link[0] / link[1] == pytest.approx((256 + 8) / 512)
    assert "The receive hook hides" in shown


def test_a_training_step_through_transformers(command):
    pytest.importorskip("transformers")
    arguments = ("--model", "granite-1b", "--hidden", 64, "--tokens", 8, "--dtype", FAST_TYPE)
    report, _, _ = command("bench", *arguments, "--ranks", 1, "--only", "transformers")
    assert report["right"]
    rows = report["training_step"]["contenders"]
    assert [row["experts"] for row in rows][:2] == ["grouped_mm", "ep"]
    assert all(row["tokens_per_second"] > 0 for row in rows)


def idle_with_int4():
    right = ffn.feed_forward

    def feed_forward(x, network, *rest, **options):
        return None if isinstance(network.up, Int4Weights) else right(x, network, *rest, **options)

    ffn.feed_forward = feed_forward


def test_a_wrong_gemm_fails_the_bench(command):
    arguments = ("--model", "granite-1b", "--hidden", 64, "--rows", 2, "--no-static", "--ranks", 1)
    shown = command("bench", *arguments, "--only", "ffn", patch=idle_with_int4, status=1).out
    wrong = [line for line in shown.splitlines() if line.rstrip().endswith("inf")]
    assert len(wrong) == 1
    assert "int4" in wrong[0]


def test_doctor(command):
    report, shown, _ = command("doctor", "--ranks", 2)
    assert report["libraries"]["host"].startswith("built")
    assert [rank["rank"] for rank in report["ranks"]] == ["0", "1"]
    assert [test["right"] for test in report["self_test"]] == [True] * 3
    assert shown.splitlines()[-1].startswith("OK: ep works with 2 ranks")
    shown = command("doctor", "--ranks", 1, patch=another_activation, status=1).out
    assert shown.splitlines()[-1].startswith("FAILED")


@pytest.mark.parametrize("vendors", [[], ["NVIDIA"], ["AMD"]])
def test_doctor_advises_a_build_only_for_the_gpus_that_are_there(vendors):
    def lack(name):
        raise ep.Error(backends.LIBRARIES[name][1])

    with (
        mock.patch.object(facts, "vendors", return_value=vendors),
        mock.patch.object(backends, "load_backend", lack),
    ):
        found = facts.libraries()
    assert ("EP_CUDA" in found["cuda"]) == ("NVIDIA" in vendors)
    assert ("EP_HIP" in found["hip"]) == ("AMD" in vendors)
    assert vendors or not any(name in str(found) for name in ("EP_CUDA", "EP_HIP"))


def test_a_layer_that_cannot_fit_is_refused(command):
    errors = command("run", "--model", "kimi-k2", "--tokens", 10**7, "--ranks", 2, status=2).err
    assert errors.count("choose a smaller --model") == 1
    assert "Traceback" not in errors


@without_a_gpu
def test_asking_for_a_gpu_that_is_not_there(capfd):
    assert main(["run", "--device", "cuda", "--ranks", "1"]) == 2
    errors = capfd.readouterr().err
    assert "sees 0 GPUs" in errors or "lacks the CUDA back end" in errors
    assert main(["doctor", "--device", "cuda"]) == 2
    assert capfd.readouterr().out.endswith("this machine has no GPU\n")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "--tokens", "0"], "'0' is not a whole number of at least 1"),
        (["run", "--ranks", "-2"], "'-2' is not a whole number"),
        (["run", "--model", "gpt-5"], "granite-1b"),
        (["run", "--json", os.path.join("no such folder", "a.json")], "in a folder that exists"),
    ],
)
def test_bad_flags(capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert message in capsys.readouterr().err


def test_bad_values_are_refused_before_any_rank_starts(capsys, tmp_path):
    assert main(["bench", "--plot", str(tmp_path / "chart.txt")]) == 2
    assert "it must end in" in capsys.readouterr().err
    assert main(["bench", "--only", "layer", "--rows", "8"]) == 2
    assert "add --only ffn" in capsys.readouterr().err
    assert main(["run", "--routing", str(tmp_path / "absent.npz")]) == 2
    assert "No such file" in capsys.readouterr().err
