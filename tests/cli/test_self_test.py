"""`ep doctor --self-test`, on a sound library and on ones that are broken on purpose."""

import json
import os
import sys
import time
from pathlib import Path

import pytest
import torch
from in_ranks import TORCHRUN
from support.environment import ON_GPU

import ep
from ep.cli.commands import self_test
from ep.cli.main import main
from ep.gemm import plans
from ep.testing.self_test import runner
from ep.testing.self_test.cases import CASES


def break_rank_1():
    combine, run = ep.Exchange.combine, plans.run

    def faulty_combine(self, y, route, **options):
        at_fault = self.group.rank == 1
        if at_fault and self.hidden == 67:
            print("Memory access fault", file=sys.stderr, flush=True)
            os.abort()
        if at_fault and self.dtype == torch.float32:
            raise RuntimeError("no such kernel")
        if at_fault and route.layout == "padded":
            time.sleep(1000)
        out = combine(self, y, route, **options)
        if at_fault and self.dtype == torch.float16:
            out[3, 5] += 0.5
        return out

    def faulty_gemm(gemm, engine=None):
        run(gemm, engine)
        if gemm.out.shape[-1] == 90:
            gemm.out[-1, -1] += 1

    ep.Exchange.combine, plans.run = faulty_combine, faulty_gemm


@pytest.fixture
def run_broken(command, monkeypatch):
    def run(*kept, **options):
        for module in (runner, self_test):
            monkeypatch.setattr(module, "CASES", {name: CASES[name] for name in kept})
        ended = command("doctor", "--self-test", "--ranks", 2, patch=break_rank_1, **options)
        return ended.out, ended.report, {case["test"]: case for case in ended.report["self_test"]}

    return run


def test_a_sound_library_passes(command, monkeypatch):
    monkeypatch.setenv("HIP_API_TOKEN", "hunter2")
    monkeypatch.setenv("DATABASE_URL", "hunter2")
    monkeypatch.setenv("EP_GEMM_TUNE", "0")
    report, shown, _ = command("doctor", "--self-test", "--ranks", 3)
    cases = {case["test"]: case for case in report["self_test"]}
    assert report["right"] and [rank["rank"] for rank in report["ranks"]] == ["0", "1", "2"]
    for name, case in cases.items():
        may_skip = name.startswith(("GEMM", "two nodes")) or ("graph" in name and not ON_GPU)
        assert case["status"] == "OK" or (may_skip and case["notes"]), case
        assert name in shown
    assert cases[f"GEMM engine {'triton' if ON_GPU else 'cpu'}"]["status"] == "OK"
    assert cases["two nodes"]["status"] == "OK" or "EP_RANKS_PER_NODE" in os.environ
    assert cases["benchmark, large batch"]["figures"]["dispatch GB/s a rank"] > 0

    assert report["settings"]["EP_GEMM_TUNE"] == "0"
    assert report["settings"]["HIP_API_TOKEN"] == "(set)"
    assert shown.splitlines()[-1].startswith("PASSED")
    assert "hunter2" not in json.dumps(report) + shown


def test_wrong_results_are_found(run_broken):
    engine = f"GEMM engine {'triton' if ON_GPU else 'cpu'}"
    shown, report, cases = run_broken("float16", "idle ranks", engine, status=1)
    assert not report["right"] and shown.splitlines()[-1].startswith("FAILED")
    assert [case["status"] for case in cases.values()] == ["WRONG", "OK", "WRONG"]
    assert "rank 1: the sum of an ordinary y differs in 1 of" in shown
    assert "at [3, 5] it is" in cases["float16"]["notes"][0]
    assert "the GEMM (odd sizes) has the error" in cases[engine]["notes"][0]


@pytest.mark.skipif(ON_GPU, reason="a rank that is killed can fault all who share the GPU")
def test_it_goes_on_after_a_hang_an_error_and_a_crash(run_broken, monkeypatch):
    def impatient(ranks, step):
        monkeypatch.setattr(runner, "CASE_SECONDS", 6 if step == "padded layout" else 180)
        return take_step(ranks, step)

    take_step = runner._take_step
    monkeypatch.setattr(runner, "_take_step", impatient)
    kept = ("padded layout", "float32", "odd shapes", "idle ranks")
    shown, report, cases = run_broken(*kept, status=2)
    assert not report["right"] and shown.splitlines()[-1].startswith("FAILED")
    assert [case["status"] for case in cases.values()] == ["TIMED OUT", "ERROR", "CRASHED", "OK"]
    assert "in _serve" in cases["padded layout"]["output"]["rank 1"]
    assert "rank 1: RuntimeError: no such kernel" in shown
    assert cases["odd shapes"]["notes"][0] == "rank 1: the process was ended by SIGABRT"
    assert cases["odd shapes"]["output"]["rank 1"].startswith("Memory access fault")


def test_a_group_that_cannot_be_made_still_leaves_a_report(run_broken, monkeypatch):
    monkeypatch.setenv("EP_RANKS_PER_NODE", "none")
    _, report, cases = run_broken("idle ranks", status=2)
    assert cases["idle ranks"]["status"] == "NOT RUN"
    assert "EP_RANKS_PER_NODE is 'none'" in report["set_up"][-1]["notes"][0]
    assert report["libraries"]["host"].startswith("built")


def test_on_the_ranks_of_a_launcher(command, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=os.pathsep)
    start = [*TORCHRUN, "--no-python", "--", sys.executable, __file__]
    report = command("doctor", "--self-test", start=start, status=1).report
    assert [case["status"] for case in report["self_test"]] == ["WRONG", "OK"]


@pytest.mark.parametrize(
    ("text", "left"),
    [
        ("on eth0 (10.1.2.3): TCP", "on eth0 ((an address)): TCP"),
        ("at 2001:db8::7, or 192.0.2.1.", "at (an address), or (an address)."),
        ("at 2001:db8::7: refused", "at (an address): refused"),
        (f"{Path.home()}/ep/a.py", "~/ep/a.py"),
        *((text, text) for text in ("127.0.0.1", "0000:c1:00.0", "ep::check", "Linux-6.6.87.2-x")),
    ],
)
def test_the_report_names_no_address_or_home(text, left):
    assert self_test._anonymous({"notes": [text]}) == {"notes": [left]}


if __name__ == "__main__":
    for name in set(CASES) - {"float16", "idle ranks"}:
        del CASES[name]
    break_rank_1()
    sys.exit(main())
