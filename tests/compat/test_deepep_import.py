"""The drop-in is found only when asked for, and `ep bench` never takes it for DeepEP."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from ep.bench.deepep import import_deepep
from ep.compat.__main__ import FOLDER


def python(*arguments, path=()):
    inherited = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, [*path, *inherited]))}
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=400, env=environment)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_the_printed_folder_gives_deep_ep_and_nothing_else():
    folder = python("-m", "ep.compat").removesuffix("\n")
    assert os.listdir(folder) == ["deep_ep"]
    script = (
        "import deep_ep; from deep_ep.utils import EventHandle, EventOverlap;"
        "import deep_ep.comm, deep_ep.utils.event as event;"
        "assert EventOverlap is deep_ep.EventOverlap is event.EventOverlap; print(deep_ep.__file__)"
    )
    assert Path(python("-c", script, path=[folder]).strip()).parents[1] == Path(folder)


@pytest.fixture
def search_path():
    with mock.patch.dict(sys.modules), mock.patch.object(sys, "path", [str(FOLDER)]):
        sys.modules.pop("deep_ep", None)
        yield sys.path


def test_bench_finds_deepep_behind_the_drop_in(search_path, tmp_path):
    (tmp_path / "deep_ep.py").write_text("class Buffer: pass")
    search_path.append(str(tmp_path))
    assert import_deepep().__file__ == str(tmp_path / "deep_ep.py")
    assert search_path == [str(FOLDER), str(tmp_path)]


def test_bench_knows_the_drop_in_anywhere(search_path, tmp_path):
    with pytest.raises(ImportError, match="No module named 'deep_ep'"):
        import_deepep()
    search_path.append(shutil.copytree(FOLDER, str(tmp_path / "copy")))
    with pytest.raises(ImportError, match="is ep's drop-in"):
        import_deepep()
