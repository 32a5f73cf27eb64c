"""The `ep` command, run as a user runs it."""

import os

import numpy as np
import pytest
import torch
from invoking import ROOT, ep_command, report_of
from support.environment import DEVICE, ON_GPU

from ep.cli.main import main


def test_run_on_the_recorded_routing(tmp_path):
    report, shown = report_of(tmp_path, "run", "--ranks", 3, "--tokens", 16)
    assert report["right"]
    assert 0 < report["error"] < 1e-2
    assert list(report["microseconds"]) == ["dispatch", "experts", "combine", "whole layer"]
    ids = np.load(ROOT / "ep/cli/data/granite_prose.npz")["topk_idx"][0, 0, :48]
    expected = np.histogram(ids, bins=[0, 11, 22, 32])[0].tolist()
    assert [load["rows"] for load in report["load"]] == expected
    assert "OK" in shown


def test_run_joins_torchrun_and_reads_a_routing_file(tmp_path):
    routing = tmp_path / "[bold]my routing.npz"
    np.savez(routing, topk_idx=np.array([[0, 1, 2, 3, 4, 5, 31, -1]], dtype=np.int16))
    torchrun = "torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    report, shown = report_of(
        tmp_path, "run", "--tokens", 2, "--routing", routing, start=f"-m {torchrun} -m ep".split()
    )
    assert [load["rows"] for load in report["load"]] == [24, 4]
    assert [load["bytes_sent"] for load in report["load"]] == [2 * 2048] * 2
    assert shown.count(routing.name) == 1


def test_a_wrong_result_fails_the_run(tmp_path):
    """One rank under a launcher runs in the process that it was started in."""
    script = tmp_path / "broken.py"
    script.write_text(
        "import os, sys\n"
        "import ep.cli.main, ep.nn.activations as activations\n"
        "os.environ.update(RANK='0', WORLD_SIZE='1')\n"
        "activations._BY_NAME['swiglu'] = activations._BY_NAME['geglu']\n"
        "sys.exit(ep.cli.main.main())\n"
    )
    result = ep_command("run", "--tokens", 1, "--device", DEVICE, start=[script])
    assert result.returncode == 1, result.stderr
    assert "WRONG" in result.stdout


def test_bench(tmp_path):
    chart = tmp_path / "chart.png"
    arguments = ("--model", "granite-1b", "--hidden", 72, "--tokens", 8, "--ranks", 2)
    report, _ = report_of(tmp_path, "bench", *arguments, "--plot", chart)
    rows = {(r["library"], r["layout"], r["call"]): r for r in report["measurements"]}
    assert report["right"]
    assert all(row["microseconds"] > 0 and row["floor_microseconds"] > 0 for row in rows.values())
    assert ("ep", "expert", "layer") in rows
    assert "DeepEP" in report["skipped"]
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


def test_bench_of_the_products(tmp_path):
    arguments = ("--model", "gpt-oss-120b", "--hidden", 64, "--tokens", 16, "--ranks", 2)
    arguments += ("--dtype", "bfloat16" if ON_GPU else "float32")  # torch's fast path on each
    report, shown = report_of(
        tmp_path, "bench", *arguments, "--only", "ffn", "layer", "training", "--local-experts", 3
    )
    assert report["right"]
    assert (report["workload"]["activation"], report["workload"]["bias"]) == ("clamped_glu", True)
    assert (report["ffn"]["local_experts"], report["ffn"]["mean_rows"]) == (3, 4)
    rows = {(row["library"], row["call"]): row for row in report["measurements"]}
    assert all(row["microseconds"] > 0 and row["floor_microseconds"] > 0 for row in rows.values())
    kinds = ("", ", FP8 weights", ", FP8 weights and rows", ", int4 weights")
    assert rows.keys() >= {
        *(("ep", f"FFN{kind}") for kind in kinds),
        *((library, "layer, forward and backward") for library in ("ep", "torch")),
        ("torch", "FFN, _grouped_mm"),
        ("ep", "layer"),
    }
    assert (("ep", "FFN, triton") in rows) == ON_GPU != ("need a GPU" in shown)
    theirs, ours = (rows[name]["microseconds"] for name in list(rows)[:2])
    assert report["ffn"]["speed_over_torch"] == pytest.approx(theirs / ours)


def test_training_is_not_called_static(tmp_path):
    arguments = ("--model", "granite-1b", "--hidden", 64, "--tokens", 4, "--ranks", 1)
    _, shown = report_of(tmp_path, "bench", *arguments, "--only", "training")
    assert "layer, forward and backward" in shown
    assert "calls are static" not in shown


def test_a_wrong_product_fails_the_bench(tmp_path):
    script = tmp_path / "broken.py"
    script.write_text(
        "import os, sys\n"
        "import ep.cli.main, ep.cli.bench.ffn as ffn\n"
        "os.environ.update(RANK='0', WORLD_SIZE='1')\n"
        "right = ffn.feed_forward\n"
        "def idle_with_int4(x, network, *rest, **options):\n"
        "    if not isinstance(network.up, ffn.Int4Weights):\n"
        "        right(x, network, *rest, **options)\n"
        "ffn.feed_forward = idle_with_int4\n"
        "sys.exit(ep.cli.main.main())\n"
    )
    arguments = ("--model", "granite-1b", "--hidden", 64, "--rows", 2, "--no-static")
    result = ep_command("bench", *arguments, "--only", "ffn", "--device", DEVICE, start=[script])
    assert result.returncode == 1, result.stderr
    wrong = [line for line in result.stdout.splitlines() if line.rstrip().endswith("inf")]
    assert len(wrong) == 1
    assert "int4" in wrong[0]


def test_doctor(tmp_path):
    report, _ = report_of(tmp_path, "doctor", "--ranks", 2)
    assert report["libraries"]["host"].startswith("built")
    assert [rank["rank"] for rank in report["ranks"]] == ["0", "1"]
    assert [test["right"] for test in report["self_test"]] == [True] * 3


def test_a_layer_that_cannot_fit_is_refused():
    result = ep_command("run", "--model", "kimi-k2", "--tokens", 10**7, "--ranks", 2)
    assert result.returncode == 2
    assert result.stderr.count("choose a smaller --model") == 1
    assert "Traceback" not in result.stderr


@pytest.mark.skipif(ON_GPU or torch.cuda.device_count() > 0, reason="needs a machine with no GPU")
def test_asking_for_a_gpu_that_is_not_there():
    result = ep_command("run", "--device", "cuda", "--ranks", 1)
    assert result.returncode == 2
    assert "sees 0 GPUs" in result.stderr or "lacks the CUDA back end" in result.stderr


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
