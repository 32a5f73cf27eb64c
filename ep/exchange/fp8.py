"""Rows of 8-bit floats, with one scale for each block of a row."""

import functools
from dataclasses import dataclass
from typing import NamedTuple, cast

import torch

from ep._base.errors import InputError, require_int

SCALE_LAYOUTS = ("row", "column", "ue8m0")
_LAYOUTS = (*SCALE_LAYOUTS, "packed")  # as `PackedRow` of csrc/platform/fp8.h, or else as "row"
MIN_BLOCK = 8
_MAX_BLOCK = 1 << 20


@dataclass(frozen=True)
class FP8:
    """How `dispatch` quantises.

    Args:
        block: the elements that share a scale. A row's last block may be shorter.
        pow2: rounds each scale up to a power of two.
        scale_layout: "row", "column" (stored transposed) or "ue8m0" (like "column", but four
            exponents to an int32; it implies `pow2`).
    """

    block: int = 128
    pow2: bool = False
    scale_layout: str = "row"

    def __post_init__(self) -> None:
        require_int("block", self.block, MIN_BLOCK, _MAX_BLOCK)
        if self.scale_layout not in SCALE_LAYOUTS:
            raise InputError(
                f"scale_layout is {self.scale_layout!r}; it must be 'row', 'column' or 'ue8m0'"
            )


class Format(NamedTuple):
    """What a call sends as FP8. Ops and headers carry it as one number; 0 is no FP8."""

    block: int
    pow2: bool
    scale_layout: str
    cast: bool  # otherwise the caller has quantised the rows

    @property
    def has_exponents(self) -> bool:
        return self.scale_layout == "ue8m0"

    def code(self) -> int:
        layout = _LAYOUTS.index(self.scale_layout)
        return self.block * 16 + layout * 4 + (2 if self.pow2 else 0) + (1 if self.cast else 0)

    def received_words(self, hidden: int) -> int:
        return -(-hidden // (self.block * (4 if self.has_exponents else 1)))

    def sent_words(self, hidden: int) -> int:
        """A cast's scales travel as f32, whatever their layout."""
        return -(-hidden // self.block) if self.cast else self.received_words(hidden)

    @property
    def scale_dtype(self) -> torch.dtype:
        return torch.int32 if self.has_exponents else torch.float32

    def scale_geometry(
        self, rows: tuple[int, ...], hidden: int
    ) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Sizes and strides. Columns start at multiples of four rows, as TMA needs."""
        words = self.received_words(hidden)
        if self.scale_layout in ("row", "packed"):
            strides = (rows[-1] * words, words, 1)
        else:
            step = (rows[-1] + 3) // 4 * 4
            strides = (step * words, 1, step)
        return (*rows, words), strides[-len(rows) - 1 :]


PACKED = Format(128, True, "packed", True).code()  # of layers that multiply in FP8


def format_of(code: int) -> Format:
    return Format(code // 16, code & 2 != 0, _LAYOUTS[code // 4 % 4], code & 1 != 0)


def choose_format(quantize: object, scales: torch.Tensor | None, hidden: int) -> Format:
    """Without `quantize`, the caller's scales tell their own block and layout."""
    if quantize is None and scales is not None:
        packed = scales.dtype is torch.int32
        words, block = scales.shape[1], 128
        if not packed and words and words != -(-hidden // block) and hidden % words == 0:
            block = max(hidden // words, MIN_BLOCK)
        return Format(block, packed, "ue8m0" if packed else "row", False)
    if isinstance(quantize, str) and quantize == "fp8":
        return Format(128, False, "row", scales is None)
    if not isinstance(quantize, FP8):
        raise InputError(f"quantize is {quantize!r}; it must be None, 'fp8' or an ep.FP8")
    pow2 = bool(quantize.pow2) or quantize.scale_layout == "ue8m0"
    return Format(int(quantize.block), pow2, quantize.scale_layout, scales is None)


def amd_architecture(device: torch.device) -> str | None:
    """Such as "gfx942". None for any other kind of device."""
    if device.type == "cpu" or not torch.version.hip:
        return None
    return str(torch.cuda.get_device_properties(device).gcnArchName).split(":")[0]


def architecture(device: torch.device) -> str:
    """A GPU's, such as "gfx942" or "sm_90"."""
    if name := amd_architecture(device):
        return name
    properties = torch.cuda.get_device_properties(device)
    return f"sm_{properties.major}{properties.minor}"


@functools.cache
def native_dtype(device: torch.device) -> torch.dtype | None:
    """The e4m3 format of the device's rows, if it has one."""
    formats = {"gfx90a": None, "gfx942": torch.float8_e4m3fnuz}
    return formats.get(amd_architecture(device) or "", torch.float8_e4m3fn)


def weights_dtype(device: torch.device) -> torch.dtype | None:
    """The same for GEMMs. NVIDIA's GPUs before sm_89 can cast rows, but not multiply them."""
    if device.type == "cuda" and not amd_architecture(device):
        properties = torch.cuda.get_device_properties(device)
        if (properties.major, properties.minor) < (8, 9):
            return None
    return native_dtype(device)


def absence_on(device: torch.device) -> InputError:
    return InputError(
        f"{device} is a {architecture(device)}, which has no FP8; quantize and scales must be None"
    )


def require_format(quantize: object, hidden: int, device: torch.device) -> None:
    """For a layer, which would otherwise learn only in its first call that it cannot cast."""
    choose_format(quantize, None, hidden)
    if native_dtype(device) is None:
        raise absence_on(device)


def dequantize(
    x: torch.Tensor, scales: torch.Tensor, block: int, dtype: torch.dtype
) -> torch.Tensor:
    hidden = x.shape[-1]
    if scales.dtype is torch.int32:
        shifts = torch.arange(0, 32, 8, dtype=torch.int32, device=x.device)
        exponents = (scales[..., None] >> shifts & 0xFF).flatten(-2)[..., : -(-hidden // block)]
        scales = (exponents << 23).view(torch.float32)
    if hidden % block:
        return (x.float() * scales.repeat_interleave(block, -1)[..., :hidden]).to(dtype)
    blocks = x.float().unflatten(-1, (hidden // block, block))
    return cast(torch.Tensor, blocks).mul_(scales[..., None]).flatten(-2).to(dtype)
