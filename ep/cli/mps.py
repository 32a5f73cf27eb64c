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

_CONTROL = "nvidia-cuda-mps-control"
_FOLDERS = ("CUDA_MPS_PIPE_DIRECTORY", "CUDA_MPS_LOG_DIRECTORY")
_DEFAULT_PIPES = "/tmp/nvidia-mps"
_PATIENCE = 60


def _daemon_is_running() -> bool:
    if named := os.environ.get(_FOLDERS[0]):
        return os.path.exists(Path(named, "control"))
    try:  # anyone can make the default folder, and a daemon sees its clients' memory
        return Path(_DEFAULT_PIPES, "control").stat().st_uid in (0, os.geteuid())
    except OSError:
        return False


@contextlib.contextmanager
def private_mps(ranks: int) -> Iterator[None]:
    """Processes started inside use the daemon. Does nothing where none is needed, or one runs."""
    gpus = torch.cuda.device_count()
    if torch.version.hip or not 0 < gpus < ranks or _daemon_is_running():
        yield
        return
    if shutil.which(_CONTROL) is None:
        print(f"ep: {_CONTROL} is not on PATH, so ranks will take turns on a GPU", file=sys.stderr)
        yield
        return

    saved = {name: os.environ.get(name) for name in _FOLDERS}
    # Not TMPDIR, which may be too long for the daemon's socket names.
    with tempfile.TemporaryDirectory(prefix="ep-mps-", dir="/tmp") as folder:
        os.environ.update(dict.fromkeys(_FOLDERS, folder))
        try:
            # A session of its own keeps Ctrl-C from reaching the daemon before its clients.
            started = subprocess.run([_CONTROL, "-d"], timeout=_PATIENCE, start_new_session=True)
            if started.returncode != 0:
                print("ep: MPS did not start, so ranks will take turns on a GPU", file=sys.stderr)
            yield
        finally:
            subprocess.run([_CONTROL], input=b"quit\n", timeout=_PATIENCE, capture_output=True)
            for name, value in saved.items():
                os.environ.pop(name)
                if value is not None:
                    os.environ[name] = value
