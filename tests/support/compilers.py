"""Builds code objects for the tests, which skip where a compiler is missing."""

import functools
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
import torch

KERNELS = Path(__file__).parents[2] / "launch" / "kernels"
EXAMPLE = (KERNELS / "simple_gemm.cu").read_text()


def find(*names):
    found = next(filter(None, map(shutil.which, names)), None)
    return found or pytest.skip(f"needs {names[0]}")


@functools.cache
def compiled(source, *command):
    with tempfile.TemporaryDirectory() as folder:
        given, made = Path(folder, "kernel.cu"), Path(folder, "made")
        given.write_text(source)
        subprocess.run([*command, f"-I{KERNELS}", given, "-o", made], check=True)
        return made.read_bytes()


def cubin(source, architecture):
    nvcc = find("nvcc", "/usr/local/cuda/bin/nvcc")
    return compiled(source, nvcc, "-cubin", f"-arch={architecture}")


def hsaco(source, *architectures, bundled=True):
    """Of a source that needs none of ROCm's headers."""
    options = ["-x", "hip", "--cuda-device-only", "-nogpuinc", "-nogpulib"]
    options += ["-D__global__=__attribute__((global))"]
    options += [f"--offload-arch={architecture}" for architecture in architectures]
    options += [] if bundled else ["--no-gpu-bundle-output"]
    return compiled(source, find("amdclang++", "clang++-22"), *options)


def for_this_gpu(source):
    properties = torch.cuda.get_device_properties(torch.cuda.current_device())
    if not torch.version.hip:
        return cubin(source, f"sm_{properties.major}{properties.minor}")
    target = f"--offload-arch={properties.gcnArchName}"
    return compiled("#include <hip/hip_runtime.h>\n" + source, find("hipcc"), "--genco", target)
