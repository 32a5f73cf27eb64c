"""`ep doctor --self-test`, on a sound library and on ones that are broken on purpose."""

import json
import os
import sys
from pathlib import Path

import pytest
from invoking import ep_command, report_of
from support.environment import DEVICE, ON_GPU

from ep.cli.doctor import self_test

# Each rank imports this script too. Only rank 1 is at fault.
BROKEN = """
import os, sys, time, torch, ep, ep.cli.main
from ep.cli.doctor import cases, self_test
from ep.gemm import plans

for name in set(cases.CASES) - set({kept!r}):
    del cases.CASES[name]
combine, run = ep.Exchange.combine, plans.run
run_step = self_test.session.Session.run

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

def faulty_product(product, engine=None):
    run(product, engine)
    if product.out.shape[-1] == 90:
        product.out[-1, -1] += 1

ep.Exchange.combine, plans.run = faulty_combine, faulty_product
self_test.session.Session.run = lambda self, step, seconds: run_step(
    self, step, 3 if step == "padded layout" else seconds
)
if __name__ == "__main__":
    sys.exit(ep.cli.main.main())
"""


def run_broken(tmp_path, *kept, launcher=()):
    script, path = tmp_path / "broken.py", tmp_path / "report.json"
    script.write_text(BROKEN.format(kept=kept))
    arguments = ("--self-test", "--ranks", 2, "--device", DEVICE, "--json", path)
    ended = ep_command("doctor", *arguments, start=[*launcher, script])
    report = json.loads(path.read_text())
    return ended, report, {case["test"]: case for case in report["self_test"]}


def test_a_sound_library_passes(tmp_path, monkeypatch):
    monkeypatch.setenv("HIP_API_TOKEN", "hunter2")
    monkeypatch.setenv("DATABASE_URL", "hunter2")
    monkeypatch.setenv("EP_GEMM_TUNE", "0")
    report, shown = report_of(tmp_path, "doctor", "--self-test", "--ranks", 3)
    cases = {case["test"]: case for case in report["self_test"]}
    assert report["right"] and [rank["rank"] for rank in report["ranks"]] == ["0", "1", "2"]
    for name, case in cases.items():
        may_skip = name.startswith(("GEMM", "two nodes")) or ("graph" in name and not ON_GPU)
        assert case["status"] == "OK" or (may_skip and case["notes"]), case
        assert name in shown
    assert cases[f"GEMM engine {'triton' if ON_GPU else 'cpu'}"]["status"] == "OK"
    if report["libraries"]["fabric"].startswith("built"):
        assert cases["two nodes"]["status"] == "OK" or "EP_RANKS_PER_NODE" in os.environ
    assert cases["benchmark, large batch"]["figures"]["dispatch GB/s a rank"] > 0

    assert report["settings"]["EP_GEMM_TUNE"] == "0"
    assert report["settings"]["HIP_API_TOKEN"] == "(set)"
    assert "hunter2" not in json.dumps(report) + shown


def test_wrong_results_are_found(tmp_path):
    engine = f"GEMM engine {'triton' if ON_GPU else 'cpu'}"
    ended, report, cases = run_broken(tmp_path, "float16", "idle ranks", engine)
    assert (ended.returncode, report["right"]) == (1, False), ended.stderr
    assert [case["status"] for case in cases.values()] == ["WRONG", "OK", "WRONG"]
    assert "rank 1: round 0's result differs in 1 of" in ended.stdout
    assert "at [3, 5] it is" in cases["float16"]["notes"][0]
    assert "the product (odd sizes) has the error" in cases[engine]["notes"][0]


@pytest.mark.skipif(ON_GPU, reason="a rank that is killed can fault all who share the GPU")
def test_it_goes_on_after_a_hang_an_error_and_a_crash(tmp_path):
    kept = ("padded layout", "float32", "odd shapes", "idle ranks")
    ended, report, cases = run_broken(tmp_path, *kept)
    assert (ended.returncode, report["right"]) == (2, False), ended.stderr
    assert [case["status"] for case in cases.values()] == ["TIMED OUT", "ERROR", "CRASHED", "OK"]
    assert "in _serve" in cases["padded layout"]["output"]["rank 1"]
    assert "rank 1: RuntimeError: no such kernel" in ended.stdout
    assert cases["odd shapes"]["notes"][0] == "rank 1: the process was ended by SIGABRT"
    assert cases["odd shapes"]["output"]["rank 1"].startswith("Memory access fault")


def test_a_group_that_cannot_be_made_still_leaves_a_report(tmp_path, monkeypatch):
    monkeypatch.setenv("EP_RANKS_PER_NODE", "none")
    ended, report, cases = run_broken(tmp_path, "idle ranks")
    assert ended.returncode == 2 and cases["idle ranks"]["status"] == "NOT RUN"
    assert "EP_RANKS_PER_NODE is 'none'" in report["set_up"][-1]["notes"][0]
    assert report["libraries"]["host"].startswith("built")


def test_on_the_ranks_of_a_launcher(tmp_path):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    torchrun += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "--no-python", "--"]
    kept = ("float16", "idle ranks")
    ended, _, cases = run_broken(tmp_path, *kept, launcher=[*torchrun, sys.executable])
    assert ended.returncode != 0
    assert [case["status"] for case in cases.values()] == ["WRONG", "OK"], ended.stderr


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
