"""The grouped engine for any GPU, written in Triton.

Triton is optional and slow to import, so the modules that hold kernels are imported on first use.
"""

import functools
import importlib

from ep._base.errors import Error
from ep.gemm.problems import Groups


@functools.cache
def why_no_triton() -> str | None:
    """None if it imports."""
    try:
        importlib.import_module("triton")
    except ImportError as error:
        return str(error)
    return None


def require_triton(purpose: str) -> None:
    if (reason := why_no_triton()) is not None:
        raise Error(
            f"{purpose} need Triton, and it does not import ({reason}). Install the release that"
            " your build of torch asks for"
        )


def takes_triton(groups: Groups) -> bool:
    """Whether a pass over these rows runs in Triton. torch's version needs the host's counts."""
    if groups.offsets.is_cpu:
        return False
    if groups.host_counts is None:
        require_triton("experts in static calls and graph capture")
    return why_no_triton() is None
