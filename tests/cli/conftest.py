import functools
import json
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
from in_ranks import quickly
from support.environment import DEVICE

from ep.cli.main import main
from ep.testing.ranks import Ranks


class Outcome(NamedTuple):
    report: dict | None
    out: str
    err: str


@pytest.fixture
def command(tmp_path, capfd, monkeypatch):
    """Runs `ep` in this process, with `patch()` first in each rank; or after `python *start`."""
    path, make_ranks = tmp_path / "report.json", Ranks.__init__

    def run(*arguments, status=0, patch=None, start=None):
        def make_patched(self, size, function, *args, **options):
            make_ranks(self, size, functools.partial(quickly, patch, function), *args, **options)

        words = [*map(str, arguments), "--device", DEVICE, "--json", str(path)]
        if start is None:
            monkeypatch.setattr(Ranks, "__init__", make_patched)
            found = main(words)
        else:
            root = Path(__file__).parents[2]
            found = subprocess.run(
                [sys.executable, *start, *words], timeout=400, cwd=root
            ).returncode
        out, err = capfd.readouterr()
        assert found == status, out + err
        report = json.loads(path.read_text()) if path.exists() else None
        return Outcome(report, out, err)

    return run
