"""The private MPS daemon's life, against a stand-in for NVIDIA's control program."""

import os
from pathlib import Path

import pytest
import torch

from ep.testing import mps

PIPES = "CUDA_MPS_PIPE_DIRECTORY"


@pytest.fixture
def calls(tmp_path, monkeypatch):
    log = tmp_path / "calls"
    log.touch()
    control = tmp_path / "nvidia-cuda-mps-control"
    control.write_text(f'#!/bin/sh\necho "${{1:-$(cat)}} ${PIPES}" >> "{log}"\n')
    control.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv(PIPES, str(tmp_path))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.version, "hip", None)
    return lambda: log.read_text().splitlines()


def test_it_is_stopped_even_after_an_error(calls, tmp_path):
    with pytest.raises(KeyboardInterrupt), mps.private_mps(ranks=3):
        folder = os.environ[PIPES]
        raise KeyboardInterrupt
    assert calls() == [f"-d {folder}", f"quit {folder}"]
    assert not Path(folder).exists()
    assert os.environ[PIPES] == str(tmp_path)


def test_none_is_started_when_each_rank_has_a_gpu(calls):
    with mps.private_mps(ranks=2):
        assert calls() == []


def test_a_running_daemon_is_left_alone(calls, tmp_path):
    (tmp_path / "control").touch()
    with mps.private_mps(ranks=8):
        assert os.environ[PIPES] == str(tmp_path)
    assert calls() == []


def test_its_folder_is_private(calls):
    with mps.private_mps(ranks=3):
        assert Path(os.environ[PIPES]).stat().st_mode & 0o777 == 0o700


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
@pytest.mark.parametrize(("owner", "own_calls"), [(0, 0), (65534, 2)])
def test_another_users_daemon_is_not_used_unasked(calls, tmp_path, monkeypatch, owner, own_calls):
    monkeypatch.delenv(PIPES)
    monkeypatch.setattr(mps, "_DEFAULT_PIPES", str(tmp_path))
    (tmp_path / "control").touch()
    os.chown(tmp_path / "control", owner, owner)
    with mps.private_mps(ranks=3):
        pass
    assert len(calls()) == own_calls
