"""Runs the programs of tests/native, which `make test` builds, a case at a time."""

import os
import re
import subprocess
from pathlib import Path

import pytest

SOURCES = Path(__file__).with_name("native")
PROGRAMS = Path(__file__).parents[1] / "build/dev/native"
LIBFABRIC = "tcp;ofi_rxm"


def providers(program, case):
    on_a_network = program == "transport_test" or case.endswith("_over_network")
    return ("tcp", LIBFABRIC) if on_a_network else ("tcp",)


CASES = [
    (source.stem, case, provider)
    for source in sorted(SOURCES.glob("*_test.cpp"))
    for case in re.findall(r"^EP_TEST\((\w+)\)", source.read_text(), re.MULTILINE)
    for provider in providers(source.stem, case)
]


@pytest.mark.parametrize(("program", "case", "provider"), CASES)
def test_case(program, case, provider):
    if not (PROGRAMS / program).exists():
        pytest.skip("`make native-tests` builds it")
    built = (PROGRAMS.parent / "backends.txt").read_text()
    if provider == LIBFABRIC and not built.endswith("libfabric\n"):
        pytest.skip("this build lacked libfabric's headers")
    settings = os.environ | {"EP_TEST_PROVIDER": provider}
    ended = subprocess.run(
        [PROGRAMS / program, case], env=settings, capture_output=True, text=True, timeout=500
    )
    assert (ended.returncode, ended.stdout) == (0, f"passed: {case}\n"), ended.stderr
