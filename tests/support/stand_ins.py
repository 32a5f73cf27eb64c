"""Builds the libraries in tests/stand_ins."""

import os
import shlex
import subprocess
from pathlib import Path

import pytest

SOURCES = Path(__file__).parents[1] / "stand_ins"
CSRC = Path(__file__).parents[2] / "csrc"


def build(library, *arguments):
    compiler = shlex.split(os.environ.get("CXX", "g++"))
    options = ["-std=c++20", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", "-o", library]
    subprocess.run([*compiler, *options, f"-I{CSRC}", *arguments], check=True)


def real_libfabric():
    found = [*Path("/usr/lib").glob("*/libfabric.so.1"), *Path("/usr/lib64").glob("libfabric.so.1")]
    if not found or not Path("/usr/include/rdma/fabric.h").exists():
        pytest.skip("needs the system's libfabric, with its headers")
    return found[0]
