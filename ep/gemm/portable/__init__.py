"""The grouped engine for any GPU, written in Triton.

Triton is optional and slow to import, so the modules that hold kernels are imported on first use.
"""

import functools
import importlib

from ep.errors import Error
from ep.gemm.products import Groups


@functools.cache
def why_no_triton() -> str | None:
    """None if it imports."""
    try:
        importlib.import_module("triton")
    except ImportError as error:
        return str(error)
    return None


def takes_triton(groups: Groups) -> bool:
    """Whether a pass over these rows runs in Triton. torch's version needs the host's counts."""
    if groups.offsets.is_cpu:
        return False
    reason = why_no_triton()
    if reason is not None and groups.host_counts is None:
        raise Error(
            "static calls and graph capture need Triton for the experts, and it does not import"
            f" ({reason}). Install the release that your build of torch asks for"
        )
    return reason is None
