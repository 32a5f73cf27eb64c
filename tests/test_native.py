"""Runs the programs of tests/native, which `make test` builds, a case at a time."""

import re
import subprocess
from pathlib import Path

import pytest

SOURCES = Path(__file__).with_name("native")
PROGRAMS = Path(__file__).parents[1] / "build/dev/native"
CASES = [
    (source.stem, case)
    for source in sorted(SOURCES.glob("*_test.cpp"))
    for case in re.findall(r"^EP_TEST\((\w+)\)", source.read_text(), re.MULTILINE)
]


@pytest.mark.parametrize(("program", "case"), CASES)
def test_case(program, case):
    if not (PROGRAMS / program).exists():
        pytest.skip("`make native-tests` builds it, if libfabric's headers are there")
    ended = subprocess.run([PROGRAMS / program, case], capture_output=True, text=True, timeout=500)
    assert (ended.returncode, ended.stdout) == (0, f"passed: {case}\n"), ended.stderr
