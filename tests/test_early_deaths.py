"""A rank exits before it joins the group, under launchers that let the others run on."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from test_launchers import LAUNCH, free_port, no_outer_launcher, run  # noqa: F401

from ep.comm import processes

RANK = Path(__file__).with_name("early_death.py")
# Slurm's daemon for a job step, with three of four tasks, each behind a wrapper.
SLURMSTEPD = """#!/bin/bash
export SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=4 SLURM_GTIDS=0,1,3
for rank in 0 1 3; do SLURM_PROCID=$rank bash -c '"$@"; true' wrapper "$@" & done
wait
"""


def assert_named(output, victim, survivors):
    for rank in survivors:
        line = f"rank {rank} names ({victim},): rank {victim} exited during making the group"
        assert line in output, output


def test_under_torchrun():
    assert_named(run([LAUNCH / "torchrun.sh", "2", RANK, "1"]), 1, [0])


def test_the_rank_that_would_serve_the_store():
    assert_named(run([sys.executable, LAUNCH / "tolerant.py", "2", RANK, "0"]), 0, [1])


def test_under_slurm(tmp_path):
    daemon = tmp_path / "slurmstepd"
    daemon.write_text(SLURMSTEPD)
    daemon.chmod(0o755)
    address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    assert_named(run([daemon, sys.executable, RANK, "3"], [address]), 3, [0, 1])


def test_under_any_launcher_once_it_has_been_seen(tmp_path):
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": "2"}
    ranks = [job | {"RANK": rank} for rank in "01"]
    assert_named(run([sys.executable, RANK, "1", tmp_path / "seen"], ranks), 1, [0])


# It needs no torch, so it loads the one file.
LOOK = """if True:
    import runpy, sys
    kind = runpy.run_path(sys.argv[1])["LocalRanks"]
    kind.exited.__globals__.update(_SCAN_SECONDS=0, _START_SECONDS=0)
    ranks = kind(0, 2)
    print([ranks.exited() for _ in range(2)][-1])
"""


@pytest.mark.parametrize(
    ("launcher", "exited"),
    [
        ('EP_LAUNCHER_PID=$$ RANK=0 "$@"', [1]),
        ('RANK=0 "$@"', []),  # it may start the other rank later, or elsewhere
        ('RANK=1 sleep 60 & EP_LAUNCHER_PID=$$ RANK=0 "$@"; kill $!', []),
        ('env -i sleep 60 & EP_LAUNCHER_PID=$$ RANK=0 "$@"; kill $!', []),
        ('EP_LAUNCHER_PID=$$ RANK=0 WORLD_SIZE=8 "$@"', []),  # of another job
    ],
)
def test_a_rank_that_may_yet_come_is_awaited(launcher, exited):
    job = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "LOCAL_RANK": "0"}
    command = ["bash", "-c", f"{launcher}; true", "launcher", sys.executable, "-c", LOOK]
    command.append(processes.__file__)
    assert subprocess.check_output(command, env=os.environ | job, text=True) == f"{exited}\n"
