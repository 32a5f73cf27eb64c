"""Binds the HIP libraries to the ROCm that torch has loaded.

torch's wheels bring a HIP runtime of their own, and a second one would know none of its streams.
So ep's libraries link to no ROCm library, and find their functions among the global ones.
"""

import ctypes
import os
from pathlib import Path

import torch

from ep._base.torch_private import extension_file

# A function of each ROCm library that one of ours needs.
_NEEDS = {"hip": ["hipGetDevice"], "hip_lt": ["hipGetDevice", "hipblasLtCreate"]}


class _Symbol(ctypes.Structure):
    """What dladdr fills in."""

    _fields_ = (("library", ctypes.c_char_p), ("rest", ctypes.c_void_p * 3))


def prepare(name: str, library: Path) -> None:
    """Comes before the library of that name is loaded. Raises RuntimeError if it cannot be."""
    if name not in _NEEDS:
        return
    if not torch.version.hip:
        raise RuntimeError(f"torch {torch.__version__} is not a ROCm build")
    try:
        built = library.with_name("hip_version.txt").read_text().strip()
    except OSError as error:
        raise RuntimeError(f"{error}; reinstall ep-runtime") from error
    if built != (own := torch.version.hip.partition(".")[0]):
        raise RuntimeError(
            f"it was built with ROCm {built}, but torch {torch.__version__} has ROCm {own}. Install"
            " ROCm in that version, and then ep again"
        )
    for function in _NEEDS[name]:
        ctypes.CDLL(library_of(function), ctypes.RTLD_GLOBAL | os.RTLD_NOLOAD)


def library_of(function: str) -> str:
    """The file in which torch finds that function."""
    found, symbol = getattr(ctypes.CDLL(extension_file()), function, None), _Symbol()
    if found is None or not ctypes.CDLL(None).dladdr(found, ctypes.byref(symbol)):
        raise RuntimeError(f"torch {torch.__version__} has loaded no library with {function}")
    return os.fsdecode(symbol.library)
