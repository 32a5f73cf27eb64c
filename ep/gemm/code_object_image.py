"""Finds a cubin or hsaco, and checks it: a driver takes no length and trusts what it is given."""

import io
import os
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ep._base.errors import InputError

Source = str | os.PathLike[str] | bytes | bytearray | memoryview

_SUFFIXES = {"cuda": ".cubin", "hip": ".hsaco"}
_VENDORS = {"cuda": "NVIDIA", "hip": "AMD"}
_COMPILE = {
    "cuda": "nvcc -cubin -arch={}",
    "hip": "hipcc --genco --offload-arch={}",
}
_MAX_BYTES = 1 << 30
_ELF_MAGIC = b"\x7fELF\x02\x01"  # 64 bits, little-endian
_BUNDLE_MAGIC = b"__CLANG_OFFLOAD_BUNDLE__"  # what hipcc puts around one hsaco or several
_OTHER_FORMATS = {
    b"\x50\xed\x55\xba": "a fatbin; compile it with nvcc -cubin",
    b"CCOB": "a compressed bundle; compile it with --no-offload-compress",
}
_PLATFORM_OF_MACHINE = {190: "cuda", 224: "hip"}
_LAST_OLD_CUDA_ABI = 7
_SYMBOL_TABLE = 2
_NOTES = 7
_AMD_METADATA = (b"AMDGPU\0", 32)  # the note's owner and type
_NO_BITS = 8
_FIRST_VENDOR_TYPE = 0x70000000
_WRITABLE = 1
_CUDA_ENTRY = 0x10


@dataclass(frozen=True)
class Image:
    label: str  # what messages call it
    data: bytes
    platform: str
    architectures: set[str]  # empty if it does not say
    kernels: dict[str, int | None]  # the bytes of their parameters; for a cubin, the driver tells

    def require_runs_on(self, platform: str, architecture: str) -> None:
        remedy = f"compile it with {_COMPILE[platform].format(architecture)}"
        if platform != self.platform:
            raise InputError(
                f"{self.label} is for {_VENDORS[self.platform]} GPUs, and this one is"
                f" {_VENDORS[platform]}'s; {remedy}"
            )
        if self.architectures and not any(_runs(own, architecture) for own in self.architectures):
            raise InputError(
                f"{self.label} is for {', '.join(sorted(self.architectures))}, and this GPU is"
                f" {architecture}; {remedy}"
            )

    def require_kernel(self, name: object) -> None:
        if not isinstance(name, str) or name not in self.kernels:
            mangled = any(kernel.startswith("_Z") for kernel in self.kernels)
            raise InputError(
                f"{self.label} has no kernel {name!r}; it has {sorted(self.kernels)[:16]}"
                + ('. Declare a kernel extern "C" to keep its name' if mangled else "")
            )


def read_image(source: Source, platform: str) -> Image:
    """`platform` only decides which suffix a name may lack."""
    if isinstance(source, bytes | bytearray | memoryview):
        label, data = "the code object", bytes(source)
    elif isinstance(source, str | os.PathLike):
        path = _locate(os.fspath(source), _SUFFIXES[platform])
        label = f"the code object {path!r}"
        try:
            if (size := os.path.getsize(path)) > _MAX_BYTES:
                raise InputError(f"{label} has {size:,} bytes; the limit is {_MAX_BYTES:,}")
            data = Path(path).read_bytes()
        except OSError as error:
            raise InputError(f"{label} cannot be read: {error.strerror}") from error
    else:
        raise InputError(f"source is {source!r}; it must be a path, a name or bytes")
    try:
        parts = [_examine(label, part) for part in _unbundle(data)]
        if not parts:
            raise ValueError("it is a bundle without code for a GPU")
    except ValueError as error:
        raise InputError(f"{label} cannot be used: {error}") from None
    architectures = {name for part in parts for name in part.architectures}
    kernels = {name: size for part in parts for name, size in part.kernels.items()}
    return Image(label, data, parts[0].platform, architectures, kernels)


def _locate(name: str, suffix: str) -> str:
    setting = os.environ.get("EP_KERNEL_DIR", "")
    places = [os.path.expanduser(name)]
    if not os.path.isabs(places[0]):
        for folder in filter(None, setting.split(os.pathsep)):
            inside = os.path.join(os.path.expanduser(folder), name)
            places += [inside, inside + suffix]
    for place in places:
        if os.path.isfile(place):
            return place
    if os.path.isdir(places[0]):
        raise InputError(f"the code object {name!r} is a folder; it must be a file")
    raise InputError(
        f"the code object {name!r} was not found: there is no file {' or '.join(map(repr, places))}"
        + ("" if setting or os.path.isabs(places[0]) else ", and EP_KERNEL_DIR is not set")
    )


def _runs(built_for: str, architecture: str) -> bool:
    """Finer points, such as sm_100a or xnack, are left to the driver."""
    if built_for.startswith("sm_"):
        return built_for[:-1] == architecture[:-1] and built_for <= architecture
    return built_for == architecture or built_for.endswith("-generic")


class _Section(NamedTuple):
    kind: int
    flags: int
    start: int
    size: int
    link: int


def _cut(data: bytes, start: int, size: int) -> bytes:
    if size and start + size > len(data):
        raise ValueError(
            f"it is cut short or damaged, with {len(data):,} bytes where its tables need"
            f" {start + size:,}"
        )
    return data[start : start + size]


def _table(data: bytes, layout: str, start: int, count: int = 1) -> list[tuple[Any, ...]]:
    return list(struct.iter_unpack(layout, _cut(data, start, count * struct.calcsize(layout))))


def _unbundle(data: bytes) -> Iterator[bytes]:
    if not data.startswith(_BUNDLE_MAGIC):
        yield data
        return
    [(entries,)] = _table(data, "<Q", len(_BUNDLE_MAGIC))
    place = len(_BUNDLE_MAGIC) + 8
    for _ in range(entries):
        [(start, size, name_size)] = _table(data, "<3Q", place)
        if not _cut(data, place + 24, name_size).startswith(b"host"):
            yield _cut(data, start, size)
        place += 24 + name_size


def _examine(label: str, data: bytes) -> Image:
    if not data.startswith(_ELF_MAGIC):
        known = (what for magic, what in _OTHER_FORMATS.items() if data.startswith(magic))
        other = "no cubin or hsaco; make one with nvcc -cubin or hipcc --genco"
        raise ValueError(f"it is {next(known, other) if data else 'empty'}")
    [header] = _table(data, "<8xB9xH12xQQI2x5H", 0)
    abi, machine, segments_at, sections_at, flags = header[:5]
    segment_size, segment_count, section_size, section_count, names_index = header[5:]
    if machine not in _PLATFORM_OF_MACHINE:
        raise ValueError("it is code for a CPU; compile it with nvcc -cubin or hipcc --genco")
    if section_size != 64 or names_index >= section_count or (segment_count and segment_size != 56):
        raise ValueError("its header is damaged")

    for start, size in _table(data, "<8xQ16xQ16x", segments_at, segment_count):
        _cut(data, start, size)
    sections = [_Section(*row) for row in _table(data, "<4xIQ8xQQI20x", sections_at, section_count)]
    for section in sections:
        is_vendors_memory = section.kind >= _FIRST_VENDOR_TYPE and section.flags & _WRITABLE
        if section.kind != _NO_BITS and not is_vendors_memory:
            _cut(data, section.start, section.size)

    if _PLATFORM_OF_MACHINE[machine] == "hip":
        return _examine_hsaco(label, data, sections)
    number = (flags if abi <= _LAST_OLD_CUDA_ABI else flags >> 8) & 0xFF
    return Image(label, data, "cuda", {f"sm_{number}"}, dict.fromkeys(_entries(data, sections)))


def _entries(data: bytes, sections: list[_Section]) -> Iterator[str]:
    """A cubin's kernels."""
    for section in (section for section in sections if section.kind == _SYMBOL_TABLE):
        if section.link >= len(sections):
            raise ValueError("its symbol table is damaged")
        names = _cut(data, sections[section.link].start, sections[section.link].size)
        for start, use in _table(data, "<IxB18x", section.start, section.size // 24):
            if (end := names.find(b"\0", start)) < 0:
                raise ValueError("its symbol table is damaged")
            if use & _CUDA_ENTRY and not names.startswith(b".", start):
                yield names[start:end].decode(errors="replace")


def _examine_hsaco(label: str, data: bytes, sections: list[_Section]) -> Image:
    """HIP does not tell the size of a kernel's parameters, but the metadata does."""
    import msgpack  # only AMD's code needs it

    image = Image(label, data, "hip", set(), {})
    notes = b"".join(_cut(data, each.start, each.size) for each in sections if each.kind == _NOTES)
    stream = io.BytesIO(notes)
    try:
        while head := stream.read(12):
            *sizes, kind = struct.unpack("<3I", head)
            owner, body = (stream.read(size + -size % 4)[:size] for size in sizes)
            if (owner, kind) != _AMD_METADATA:
                continue
            metadata = msgpack.unpackb(body)
            if target := metadata.get("amdhsa.target"):  # as amdgcn-amd-amdhsa--gfx942:xnack-
                image.architectures.add(target.partition("--")[2].partition(":")[0])
            for kernel in metadata["amdhsa.kernels"]:
                # The runtime adds the hidden ones.
                own = (
                    a for a in kernel.get(".args", ()) if not a[".value_kind"].startswith("hidden_")
                )
                end = max((each[".offset"] + each[".size"] for each in own), default=0)
                image.kernels[kernel[".symbol"].removesuffix(".kd")] = end
    except (struct.error, ValueError, LookupError, TypeError, AttributeError) as error:
        raise ValueError("its metadata is damaged") from error
    return image
