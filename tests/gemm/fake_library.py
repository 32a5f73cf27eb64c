"""The real Lt engine, compiled against the stand-in library in fake_lt/, for tensors on the CPU."""

import ctypes
import os
import shlex
import subprocess
from pathlib import Path

from ep import _core
from ep.gemm.lt import LtEngine

HERE = Path(__file__).parent
CSRC = HERE.parents[1] / "csrc"
VENDOR_HEADERS = [
    "cublasLt.h",
    "hipblaslt/hipblaslt.h",
    "hipblaslt/hipblaslt-ext.hpp",
    "platform/cuda/names.h",
    "platform/hip/names.h",
]
# A folder with ROCm's headers. The stand-in for hipBLASLt is then built against those.
ROCM_INCLUDE = os.environ.get("EP_TEST_ROCM_INCLUDE")
INTERNAL_ERROR, NOT_SUPPORTED = (6, 7) if ROCM_INCLUDE else (14, 15)
_NUMBERS = (
    *("spared", "failure", "offers", "fastest", "even_only", "turns_down", "splitting", "batches"),
    *("capturing", "live", "launches", "last_number", "last_split_k"),
)


class Controls(ctypes.Structure):
    """fake_lt/state.h explains the fields."""

    _fields_ = (
        ("failing", ctypes.c_char * 64),
        ("misuse", ctypes.c_char * 128),
        *((name, ctypes.c_int32) for name in _NUMBERS),
    )


def build(folder, platform):
    stand_in, options = HERE / "fake_lt", [f"-I{folder}"]
    if ROCM_INCLUDE:
        stand_in /= "rocm"
        # These headers export their functions, which must still bind within this library.
        options = ["-D__HIP_PLATFORM_AMD__", f"-I{ROCM_INCLUDE}", "-Wl,-Bsymbolic,-z,defs"]
    for name in [] if ROCM_INCLUDE else VENDOR_HEADERS:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text('#include "api.h"\n')
    library = folder / "libfake_lt.so"
    command = [
        *shlex.split(os.environ.get("CXX", "g++")),
        *("-std=c++20", "-shared", "-fPIC", f"-DEP_PLATFORM_{platform.upper()}", "-o", library),
        # Its names must bind neither to the real library's, nor to the other stand-in's.
        *("-fvisibility=hidden", *options, f"-I{stand_in}", f"-I{CSRC}"),
        CSRC / "gemm" / "lt_engine.cpp",
        *(stand_in / "library.cpp", HERE / "fake_lt" / "runtime.cpp"),
    ]
    subprocess.run(command, check=True)
    return library


class FakeLt(LtEngine):
    """A new native engine, as a new process would have."""

    def __init__(self, path):
        self.path = path
        self.controls = Controls.in_dll(ctypes.CDLL(str(path)), "fake_controls")
        ctypes.memset(ctypes.addressof(self.controls), 0, ctypes.sizeof(Controls))
        self.controls.offers, self.controls.batches = 12, 1
        self._library = _core.create_gemm_engine(str(path))

    def library(self, device):
        return self._library

    def fail(self, call, spared=0, status=INTERNAL_ERROR):
        controls = self.controls
        controls.failing, controls.spared, controls.failure = call.encode(), spared, status
