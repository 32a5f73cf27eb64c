"""Puts the HIP back end, on the wavefronts of tests/wavefront, in place of the CPU's."""

from pathlib import Path

import pytest

from ep._base import backends
from ep.exchange import fp8, settings

ARCHITECTURES = ("gfx942", "gfx950")
_BUILT = Path(__file__).parents[2] / "build" / "dev" / "wavefront"
_BLOCKS = 2  # a rank on the CPU would get one, and no GPU runs so


def library_of(architecture):
    return _BUILT / f"libemulated_{architecture}.so"


def impose(architecture):
    """On this process, before its first group."""
    if not architecture:
        return
    library_path, choose_blocks = backends.library_path, settings.choose_blocks
    backends.library_path = lambda name: (
        library_of(architecture) if name == "host" else library_path(name)
    )
    settings.choose_blocks = lambda wanted, *rest: choose_blocks(
        _BLOCKS if wanted is None else wanted, *rest
    )
    fp8.amd_architecture = lambda device: architecture


def require(architecture):
    if architecture not in ARCHITECTURES:
        raise pytest.UsageError(f"EP_TEST_EMULATE is {architecture!r}; it must be gfx942 or gfx950")
    if not library_of(architecture).exists():
        raise pytest.UsageError("EP_TEST_EMULATE needs `make native-tests`, on x86-64")
