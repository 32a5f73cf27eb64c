"""launch/train.py, as real processes."""

import re
import sys

import pytest
import torch
from support.environment import DEVICE
from test_launchers import LAUNCH, needs_mpi, no_outer_launcher, run, slurm  # noqa: F401

LINE = re.compile(r"step +(\d+)  loss (\S+)  gradient norm (\S+)  balancing loss (\S+)")


def train(start, steps, *options, environment=None):
    common = ["--device", DEVICE, "--dtype", "f32", "--batch", "8", "--steps", str(steps)]
    output = run([*start, LAUNCH / "train.py", *common, *options], [environment or {}])
    return torch.tensor([list(map(float, line)) for line in LINE.findall(output)])


@pytest.fixture(scope="module")
def alone():
    return train([sys.executable], 12, environment={"WORLD_SIZE": "1"})


def assert_losses(found, expected):
    # Rounding may tip a token to another expert.
    torch.testing.assert_close(found, expected, rtol=2e-3, atol=0)


def test_losses_agree_on_1_and_4_ranks_and_after_resuming_on_2(alone, tmp_path):
    assert alone[-1, 1] < alone[0, 1] - 1.5
    first = train([LAUNCH / "torchrun.sh", "4"], 8, "--checkpoint", tmp_path)
    rest = train([LAUNCH / "torchrun.sh", "2"], 12, "--checkpoint", tmp_path, "--fsdp")
    assert_losses(torch.cat([first, rest]), alone)


def test_fp8_follows_the_same_losses(alone):
    found = train([LAUNCH / "torchrun.sh", "2"], 12, "--precision", "fp8")
    assert not torch.equal(found[0], alone[0])
    torch.testing.assert_close(found[:, 1], alone[:, 1], rtol=0.01, atol=0)


@needs_mpi
def test_under_mpirun(alone):
    assert_losses(train([LAUNCH / "mpirun.sh", "2"], 2), alone[:2])


def test_under_slurm(alone, slurm):  # noqa: F811
    assert_losses(train([LAUNCH / "slurm.sh", "2", "1"], 2, environment=slurm), alone[:2])
