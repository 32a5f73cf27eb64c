"""Loads a user's cubin or hsaco, and launches its kernels."""

import contextlib
import ctypes
import math
import weakref
from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np
import torch

from ep import _core
from ep._base import backends, streams
from ep._base.errors import Error, InputError, require_int
from ep.gemm.code_object_image import Source, read_image
from ep.gemm.planning import machine

Extent = int | Sequence[int]
_GRID_LIMITS = (2**31 - 1, 65535, 65535)
_BLOCK_LIMITS = (1024, 1024, 1024)
_C_VALUES = (ctypes._SimpleCData, ctypes.Structure, ctypes.Union, ctypes.Array)

# Unloading waits for the device, which would break a graph capture that is under way.
_waiting_to_unload: list[_core.CodeObject] = []


class CodeObject:
    """GPU code, loaded until `close()` or until it and its kernels are no longer referenced.

    Args:
        source: a path, a name in one of the folders of EP_KERNEL_DIR, or the file's bytes.
        device: a GPU; the default is torch's current one.
    """

    def __init__(self, source: Source, device: torch.device | str | int | None = None) -> None:
        platform = backends.platform_of(torch.device("cuda"))
        self._image = image = read_image(source, platform)
        self.device = _choose_gpu(device, image.label)
        architecture = machine.architecture(self.device).partition(":")[0]
        image.require_runs_on(platform, architecture)
        with _as_ep_error(f"{image.label} does not load on this {architecture} GPU"):
            backend = backends.load_backend(platform)
            self._native = backend.load_code_object(self.device.index, image.data)
        self._close = weakref.finalize(self, _unload, self._native)
        self._close.atexit = False

    @property
    def names(self) -> list[str]:
        """Those of its kernels."""
        return sorted(self._image.kernels)

    def kernel(self, name: str) -> "Kernel":
        self._require_open()
        self._image.require_kernel(name)
        with _as_ep_error(f"the kernel {name!r} does not load"):
            return Kernel(self, name, self._native.kernel(name))

    def close(self) -> None:
        """Waits for launches in flight. Graphs that hold a launch can still be replayed."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _require_open(self) -> None:
        if not self._close.alive:
            raise Error(f"{self._image.label} is closed")


class Kernel:
    """What `CodeObject.kernel` gives. It keeps its owner loaded."""

    def __init__(self, owner: CodeObject, name: str, native: _core.LoadedKernel) -> None:
        self._owner, self._native = owner, native
        self.name, self.device = name, owner.device

    def launch(
        self,
        grid: Extent,
        block: Extent,
        arguments: object = (),
        *,
        shared_bytes: int = 0,
        stream: torch.cuda.Stream | None = None,
    ) -> None:
        """Starts the kernel, by default on torch's current stream. An empty grid does nothing.

        Args:
            grid, block: one to three sizes each.
            arguments: the packed parameters as bytes or a ctypes structure, or a list to pack:
                tensors, None for a null pointer, and ctypes or numpy values.
        """
        self._owner._require_open()
        blocks = _extent("grid", grid, 0, _GRID_LIMITS)
        threads = self._require_fit(block, shared_bytes)
        packed = pack(arguments, self.device)
        self._require_argument_bytes(len(packed))
        if stream is None:
            handle = backends.current_stream(self.device)
        elif isinstance(stream, torch.cuda.Stream) and stream.device == self.device:
            handle = stream.cuda_stream
            # Or torch would reuse their memory as soon as the caller drops them.
            for tensor in streams.tensors_on_gpu([arguments]):
                tensor.record_stream(stream)
        else:
            raise InputError(f"stream is {stream!r}; it must be a torch stream of {self.device}")
        if all(blocks):
            with _as_ep_error(f"the kernel {self.name!r} did not start"):
                native = self._owner._native
                native.launch(self._native, blocks, threads, int(shared_bytes), packed, handle)

    def _require_fit(self, block: Extent, shared_bytes: int) -> list[int]:
        require_int("shared_bytes", shared_bytes, 0, self._native.max_shared_bytes)
        threads = _extent("block", block, 1, _BLOCK_LIMITS)
        if math.prod(threads) > self._native.max_threads:
            raise InputError(
                f"block is {block!r}; the kernel {self.name!r} can have"
                f" {self._native.max_threads} threads at most"
            )
        return threads

    def _require_argument_bytes(self, size: int) -> None:
        wanted = self._owner._image.kernels[self.name]
        wanted = self._native.argument_bytes if wanted is None else wanted
        if wanted not in (None, size):
            raise InputError(
                f"the arguments have {size} bytes, and the parameters of the kernel {self.name!r}"
                f" have {wanted}"
            )


def pack(arguments: object, device: torch.device) -> bytes:
    """A list is laid out as a kernel's parameters are: each aligned, and no padding at the end."""
    if isinstance(arguments, bytes | bytearray | memoryview | ctypes.Structure):
        return bytes(arguments)
    if not isinstance(arguments, list | tuple):
        raise InputError(
            f"arguments is a {type(arguments).__name__}; it must be a list, bytes or a ctypes"
            " structure"
        )
    packed = bytearray()
    for index, value in enumerate(arguments):
        raw, alignment = _c_value(f"arguments[{index}]", value, device)
        packed += bytes(-len(packed) % alignment) + raw
    return bytes(packed)


def _c_value(name: str, value: object, device: torch.device) -> tuple[bytes, int]:
    if isinstance(value, torch.Tensor):
        if value.device != device and not (value.is_cpu and value.is_pinned()):
            raise InputError(f"{name} is on {value.device}; it must be on {device}, or pinned")
        value = ctypes.c_void_p(value.data_ptr())
    elif value is None:
        value = ctypes.c_void_p()
    if isinstance(value, _C_VALUES):
        return bytes(value), ctypes.alignment(value)
    if isinstance(value, np.number | np.bool_):
        return value.tobytes(), value.itemsize
    raise InputError(
        f"{name} is {value!r}, which has no C type; it must be a tensor, None, or a value such as"
        " ctypes.c_int(3) or numpy.float32(0.5)"
    )


def _extent(name: str, value: Extent, low: int, limits: Sequence[int]) -> list[int]:
    sizes = list(value) if isinstance(value, list | tuple) else [value]
    if not 1 <= len(sizes) <= 3:
        raise InputError(f"{name} is {value!r}; it must have one, two or three sizes")
    padded = zip("xyz", [*sizes, 1, 1], limits, strict=False)
    return [require_int(f"{name}'s {axis}", size, low, limit) for axis, size, limit in padded]


def _choose_gpu(wanted: torch.device | str | int | None, label: str) -> torch.device:
    count = torch.cuda.device_count()
    if not count:
        raise Error(f"{label} needs a GPU, and torch {torch.__version__} sees none")
    try:
        device = torch.device("cuda" if wanted is None else wanted)
    except (RuntimeError, TypeError):
        device = None
    if device is None or device.type != "cuda" or (device.index or 0) >= count:
        raise InputError(f"device is {wanted!r}; it must be a GPU, up to 'cuda:{count - 1}'")
    return torch.device("cuda", torch.cuda.current_device()) if device.index is None else device


def _unload(native: _core.CodeObject) -> None:
    _waiting_to_unload.append(native)
    if not torch.cuda.is_current_stream_capturing():
        with contextlib.suppress(IndexError):
            while True:
                _waiting_to_unload.pop().unload()


@contextlib.contextmanager
def _as_ep_error(what: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise Error(f"{what}: {error}") from error
    except MemoryError as error:
        raise Error(f"{what}: the GPU is out of memory") from error
