"""Finds and loads the native libraries, each on first use."""

import functools
from pathlib import Path

import torch

from ep import _core
from ep._base import rocm
from ep._base.errors import Error
from ep._base.torch_private import raw_stream

NATIVE_DTYPES = {
    torch.bfloat16: _core.DType.BFLOAT16,
    torch.float32: _core.DType.FLOAT32,
    torch.float16: _core.DType.FLOAT16,
}

_REINSTALL = (
    "reinstall from the source folder with `{}=ON pip install --force-reinstall --no-deps .`"
)
# Library name: what it is, and how to get it.
LIBRARIES = {
    "host": ("the CPU back end", "reinstall ep-runtime"),
    "cuda": (
        "the CUDA back end",
        "install the CUDA toolkit (nvcc on PATH, or CUDA_HOME) and " + _REINSTALL.format("EP_CUDA"),
    ),
    "cuda_lt": (
        "the cuBLASLt engine",
        "`pip install nvidia-cublas` in nvcc's major version and " + _REINSTALL.format("EP_CUDA"),
    ),
    "cuda_wgmma": (
        "the wgmma engine",
        "have 90 among EP_CUDA_ARCHITECTURES and " + _REINSTALL.format("EP_CUDA"),
    ),
    "hip": (
        "the HIP back end",
        "install ROCm (or set ROCM_PATH) and " + _REINSTALL.format("EP_HIP"),
    ),
    "hip_lt": (
        "the hipBLASLt engine",
        "install hipBLASLt's headers and " + _REINSTALL.format("EP_HIP"),
    ),
    "fabric": ("the transport between nodes", "reinstall ep-runtime"),
}


def platform_of(device: torch.device) -> str:
    if device.type == "cpu":
        return "host"
    return "hip" if torch.version.hip else "cuda"


def library_path(name: str) -> Path:
    path = Path(_core.__file__).with_name(f"libep_{name}.so")
    if not path.exists():
        what, remedy = LIBRARIES[name]
        raise Error(f"this build of ep lacks {what}. To get it, {remedy}")
    return path


def _loadable_path(name: str) -> str:
    path = library_path(name)
    rocm.prepare(name, path)
    return str(path)


@functools.cache
def load_backend(name: str) -> _core.Backend:
    try:
        backend = _core.load_backend(_loadable_path(name))
        backend.architectures()  # rejects a bad EP_CPU_ISA now rather than inside a kernel
    except RuntimeError as error:
        raise Error(f"{LIBRARIES[name][0]} does not load: {error}") from error
    return backend


@functools.cache
def load_router(device: torch.device) -> _core.Router:
    return _core.Router(_loadable_path(platform_of(device)))


@functools.cache
def load_fp8_casts(device: torch.device) -> _core.Fp8Casts:
    return _core.Fp8Casts(_loadable_path(platform_of(device)))


def load_dispatch_layout(device: torch.device, nodes: tuple[int, ...]) -> _core.DispatchLayout:
    return _core.DispatchLayout(_loadable_path(platform_of(device)), nodes)


@functools.cache
def load_gemm_engine(platform: str) -> _core.GemmEngine:
    name = f"{platform}_lt"
    try:
        return _core.create_gemm_engine(_loadable_path(name))
    except RuntimeError as error:
        raise Error(f"{LIBRARIES[name][0]} does not load: {error}") from error


@functools.cache
def load_wgmma_engine() -> _core.WgmmaEngine:
    try:
        return _core.create_wgmma_engine(str(library_path("cuda_wgmma")))
    except RuntimeError as error:
        raise Error(f"the wgmma engine does not load: {error}") from error


@functools.cache
def load_fabric() -> _core.Fabric:
    try:
        return _core.load_fabric(str(library_path("fabric")))
    except RuntimeError as error:
        raise Error(f"{LIBRARIES['fabric'][0]} does not load: {error}") from error


def current_stream(device: torch.device) -> int:
    return 0 if device.type == "cpu" else raw_stream(device.index)
