"""Starts the `ep` command as a user does."""

import json
import subprocess
import sys
from pathlib import Path

from support.environment import DEVICE

ROOT = Path(__file__).parents[2]


def ep_command(*arguments, start=("-m", "ep")):
    command = [sys.executable, *start, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=400, cwd=ROOT)


def report_of(tmp_path, *arguments, **options):
    path = tmp_path / "report.json"
    result = ep_command(*arguments, "--device", DEVICE, "--json", path, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return json.loads(path.read_text()), result.stdout
