"""launch/train.py, as real processes."""

import re
import sys

import torch
from support.environment import DEVICE
from test_launchers import LAUNCH, no_outer_launcher, run  # noqa: F401

LINE = re.compile(r"step +(\d+)  loss (\S+)  gradient norm (\S+)  balancing loss (\S+)")


def train(ranks, steps, *options):
    start = [sys.executable] if ranks == 1 else [LAUNCH / "torchrun.sh", str(ranks)]
    common = ["--device", DEVICE, "--dtype", "f32", "--batch", "8", "--steps", str(steps)]
    output = run([*start, LAUNCH / "train.py", *common, *options])
    return torch.tensor([list(map(float, line)) for line in LINE.findall(output)])


def test_losses_agree_on_1_and_4_ranks_and_after_resuming_on_2(tmp_path):
    alone = train(1, 12)
    assert alone[-1, 1] < alone[0, 1] - 1.5
    first = train(4, 8, "--checkpoint", tmp_path)
    rest = train(2, 12, "--checkpoint", tmp_path, "--fsdp")
    # Rounding may tip a token to another expert.
    torch.testing.assert_close(torch.cat([first, rest]), alone, rtol=2e-3, atol=0)
