"""A private NVIDIA MPS daemon, which lets the kernels of ranks that share a GPU run together."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

from ep.testing.ranks import variable

_CONTROL = "nvidia-cuda-mps-control"
_PIPES = "CUDA_MPS_PIPE_DIRECTORY"
_DEFAULT_PIPES = "/tmp/nvidia-mps"
_PATIENCE = 60


def _daemon_is_running() -> bool:
    if named := os.environ.get(_PIPES):
        return os.path.exists(Path(named, "control"))
    try:  # anyone can make the default folder, and a daemon sees its clients' memory
        return Path(_DEFAULT_PIPES, "control").stat().st_uid in (0, os.geteuid())
    except OSError:
        return False


@contextlib.contextmanager
def private_mps(ranks: int) -> Iterator[None]:
    """Processes started inside use the daemon. Does nothing where none is needed, or one runs."""
    needed = not torch.version.hip and 0 < torch.cuda.device_count() < ranks
    with contextlib.ExitStack() as stack:
        if needed and not _daemon_is_running() and (trouble := _start(stack)):
            print(f"ep: {trouble}, so ranks will take turns on a GPU", file=sys.stderr)
        yield


def _start(stack: contextlib.ExitStack) -> str | None:
    if shutil.which(_CONTROL) is None:
        return f"{_CONTROL} is not on PATH"
    # Not TMPDIR, which may be too long for the daemon's socket names.
    folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="ep-mps-", dir="/tmp"))
    for name in (_PIPES, "CUDA_MPS_LOG_DIRECTORY"):
        stack.enter_context(variable(name, folder))
    stack.callback(
        subprocess.run, [_CONTROL], input=b"quit\n", timeout=_PATIENCE, capture_output=True
    )
    # A session of its own keeps Ctrl-C from reaching the daemon before its clients.
    started = subprocess.run([_CONTROL, "-d"], timeout=_PATIENCE, start_new_session=True)
    return "MPS did not start" if started.returncode else None
