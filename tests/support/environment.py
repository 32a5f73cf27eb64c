"""Where the tests run.

EP_TEST_DEVICE    cpu or cuda; the default is cuda if there is a GPU.
EP_TEST_WRAPPER   a command to put before each rank's, such as a memory checker.
EP_TEST_NODES     nodes x ranks, such as 2x4, or each rank's node, such as 0,1,1,0.
EP_TEST_STAGING  the count and bytes of a link's buffers between nodes, such as 2x1024.
EP_TEST_EMULATE   gfx942 or gfx950: ranks on the CPU run that GPU's kernels, emulated.
"""

import os
import shlex

import pytest
import torch

# Unlike is_available(), device_count() leaves CUDA uninitialised.
DEVICE = os.environ.get("EP_TEST_DEVICE") or ("cuda" if torch.cuda.device_count() else "cpu")
if DEVICE not in ("cpu", "cuda"):
    raise pytest.UsageError(f"EP_TEST_DEVICE is {DEVICE!r}; it must be cpu or cuda")
ON_GPU = DEVICE == "cuda"
PLATFORM = "host" if not ON_GPU else "hip" if torch.version.hip else "cuda"
WRAPPER = shlex.split(os.environ.get("EP_TEST_WRAPPER", ""))
NODES = os.environ.get("EP_TEST_NODES", "")
STAGING = os.environ.get("EP_TEST_STAGING", "")
EMULATED = "" if ON_GPU else os.environ.get("EP_TEST_EMULATE", "")

MAX_RANKS = 8
SLOWDOWN = 10 if WRAPPER else 1
TIMEOUT = 30.0 * SLOWDOWN  # for one wait on a peer
JOB_TIMEOUT = 180.0 * SLOWDOWN

gpu_only = pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
one_node = pytest.mark.skipif(bool(NODES), reason="is for one node")
cpu_only = pytest.mark.skipif(ON_GPU, reason="is for the CPU back end")


def fp8_dtype():
    """The e4m3 format that a rank's device must use."""
    name = torch.cuda.get_device_properties().gcnArchName if PLATFORM == "hip" else EMULATED
    return torch.float8_e4m3fnuz if name.startswith("gfx942") else torch.float8_e4m3fn
