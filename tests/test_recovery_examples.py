"""The examples that outlive a death. As a program, this file runs one of them and causes it."""

import itertools
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
from support import crowd
from support.environment import DEVICE
from test_launchers import LAUNCH, no_outer_launcher, run  # noqa: F401
from test_training_example import LINE

OPTIONS = ["--device", DEVICE, "--dtype", "f32", "--batch", "12", "--steps", "8"]


def steps_of(output):
    return torch.tensor([list(map(float, line)) for line in LINE.findall(output)])


@pytest.fixture(scope="module")
def undisturbed():
    return steps_of(run([sys.executable, LAUNCH / "train.py", *OPTIONS], [{"WORLD_SIZE": "1"}]))


def assert_losses(output, steps, undisturbed):
    found = steps_of(output)
    assert found[:, 0].tolist() == steps, output
    # Rounding may tip a token to another expert.
    torch.testing.assert_close(found, undisturbed[found[:, 0].long() - 1], rtol=2e-3, atol=0)


def test_survivors_go_on_from_a_checkpoint(undisturbed, tmp_path):
    """Rank 0 dies while it writes the second checkpoint, and rank 2 in step 5, its seventh."""
    command = [sys.executable, LAUNCH / "tolerant.py", "4", __file__, "survive.py", *OPTIONS]
    options = ["--checkpoint", tmp_path, "--save-every", "2"]
    output = run([*command, *options], [{"DEATHS": "0:save:2 2:step:7"}])
    assert "going on with ranks (1, 2, 3), batch 12" in output
    assert "going on with ranks (0, 2), batch 12" in output
    assert_losses(output, [1, 2, 3, 4, 3, 4, 5, 6, 7, 8], undisturbed)
    assert len(list(tmp_path.iterdir())) == 3  # the index and two ranks' tensors


def test_torchrun_restarts_from_a_checkpoint(undisturbed, tmp_path):
    command = [LAUNCH / "torchrun.sh", "2", __file__, "train.py", *OPTIONS]
    options = ["--checkpoint", tmp_path, "--save-every", "3"]
    output = run([*command, *options], [{"DEATHS": "1:save:2", "MAX_RESTARTS": "1"}])
    assert_losses(output, [1, 2, 3, 4, 5, 6, 4, 5, 6, 7, 8], undisturbed)


def test_the_tolerant_launcher_fails_if_all_ranks_do():
    command = [sys.executable, LAUNCH / "tolerant.py", "2", "-c", "raise SystemExit(3)"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode == 1
    assert "rank 1 has ended with exit code 3" in result.stderr


def die_in_save(number):
    save, calls = safetensors.torch.save_file, itertools.count(1)

    def save_or_die(tensors, path, **options):
        save(tensors, path, **options)
        if next(calls) == number:
            os.truncate(path, Path(path).stat().st_size // 2)
            crowd.die()

    safetensors.torch.save_file = save_or_die


def die_in_step(number):
    """Between its first layer and its second, so that the exchange is the first to notice."""
    import language_model

    forward, calls = language_model.Block.forward, itertools.count(1)

    def forward_or_die(block, x):
        if next(calls) == 2 * number:
            crowd.die()
        return forward(block, x)

    language_model.Block.forward = forward_or_die


if __name__ == "__main__":
    sys.path.insert(0, str(LAUNCH))
    for rank, place, number in (death.split(":") for death in os.environ["DEATHS"].split()):
        if rank == os.environ["RANK"] and os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") == "0":
            globals()[f"die_in_{place}"](int(number))
    sys.argv.pop(0)
    runpy.run_path(str(LAUNCH / sys.argv[0]), run_name="__main__")
