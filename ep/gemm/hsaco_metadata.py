"""Reads the size of each kernel's parameters from an hsaco's notes. HIP does not tell it."""

import io
import struct
from typing import Any

_METADATA = (b"AMDGPU", 32)  # the note's owner and type
_CONSTANTS = {0xC0: None, 0xC2: False, 0xC3: True}
# MessagePack's first bytes: what follows, and the bytes of the number that is its value or length.
_WIDE = {
    **{0xCC + power: (int, 1 << power) for power in range(4)},
    **{0xD9 + power: (bytes, 1 << power) for power in range(3)},
    **{0xDC + power: (list, 2 << power) for power in range(2)},
    **{0xDE + power: (dict, 2 << power) for power in range(2)},
}
# Those that hold that number themselves, counted from the first of their kind.
_SHORT: tuple[tuple[int, type], ...] = ((0x00, int), (0x80, dict), (0x90, list), (0xA0, bytes))


def parameter_bytes(notes: bytes) -> dict[str, int]:
    """Up to the end of the last one. The runtime adds the hidden ones. Raises ValueError."""
    stream, sizes = io.BytesIO(notes), {}
    try:
        while head := stream.read(12):
            owner_size, size, kind = struct.unpack("<3I", head)
            owner, body = (stream.read(count + -count % 4) for count in (owner_size, size))
            if (owner.rstrip(b"\0"), kind) != _METADATA:
                continue
            for kernel in _unpack(io.BytesIO(body))[b"amdhsa.kernels"]:
                ends = (
                    each[b".offset"] + each[b".size"]
                    for each in kernel.get(b".args", ())
                    if not each[b".value_kind"].startswith(b"hidden_")
                )
                sizes[kernel[b".symbol"].decode().removesuffix(".kd")] = max(ends, default=0)
    except (struct.error, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError("its metadata is damaged") from error
    return sizes


def _unpack(stream: io.BytesIO) -> Any:
    first = stream.read(1)[0]
    if first in _CONSTANTS:
        return _CONSTANTS[first]
    if first < 0xC0:
        start, kind = next(entry for entry in reversed(_SHORT) if entry[0] <= first)
        number = first - start
    else:
        kind, width = _WIDE[first]
        number = int.from_bytes(stream.read(width))
    if kind is dict:
        return {_unpack(stream): _unpack(stream) for _ in range(number)}
    if kind is list:
        return [_unpack(stream) for _ in range(number)]
    return stream.read(number) if kind is bytes else number
