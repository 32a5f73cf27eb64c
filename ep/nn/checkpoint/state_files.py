"""A training state's index, in JSON, and the files that it lists. Nothing is ever unpickled."""

import collections
import contextlib
import json
import math
import re
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ep._base.errors import InputError
from ep.nn.checkpoint import folders
from ep.nn.checkpoint.tensor_files import Chunk, StoredTensors, TensorFile, require_readable

INDEX = "index.json"
TENSOR_FILE = re.compile(r"state-[0-9a-f]{32}\.safetensors")
_VERSION = 2
_MAX_INDEX_BYTES = 256 << 20
_CHUNK_NAME = re.compile(r"(.*)@((?:\d{1,18},)*)", re.DOTALL)


class NewerFormat(InputError):
    pass


@dataclass(frozen=True)
class Section:
    files: list[str] = field(default_factory=list)
    shapes: dict[str, list[int]] = field(default_factory=dict)  # of the whole tensors
    values: dict[str, Any] = field(default_factory=dict)  # all that is not a tensor
    experts: list[int] = field(default_factory=list)  # in a rank's section, those that it held


@dataclass(frozen=True)
class Index:
    common: Section
    ranks: list[Section]  # what differs by rank; empty if nothing does
    origin: folders.Origin | None
    is_intact: bool = True

    @property
    def sections(self) -> list[Section]:
        return [self.common, *self.ranks]


def chunk_name(key: str, offsets: Sequence[int]) -> str:
    return f"{key}@" + "".join(f"{offset}," for offset in offsets)


def write_index(folder: Path, index: Index) -> None:
    """Its values have been through `to_json`."""
    ranks = [vars(section) for section in index.ranks]
    document = {"version": _VERSION, **vars(index.common), "ranks": ranks, "origin": index.origin}
    del document["experts"]
    (folder / INDEX).write_text(json.dumps(document | {"crc32": _checksum(document)}))
    folders.sync(folder / INDEX)


def _checksum(document: object) -> int:
    return zlib.crc32(json.dumps(document).encode())


def read_index(path: Path) -> Index:
    try:
        require_readable(path)
        if (size := path.stat().st_size) > _MAX_INDEX_BYTES:
            raise ValueError(f"it has {size:,} bytes, and the limit is {_MAX_INDEX_BYTES:,}")
        return _checked(path, json.loads(path.read_bytes()))
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not a checkpoint's index: {error}") from error


def _checked(path: Path, found: Any) -> Index:
    match found:
        case {"version": 1}:
            return Index(_section(found), [], None)
        case {
            "version": 2,
            "ranks": list(ranks),
            "origin": [list(numbers), int(size), str(digest)],
        }:
            is_intact = found.pop("crc32", None) == _checksum(found)
            origin = folders.Origin(numbers, size, digest) if is_intact else None
            return Index(_section(found), [*map(_section, ranks)], origin, is_intact)
        case {"version": version} if version != _VERSION:
            raise NewerFormat(
                f"{path} is not a checkpoint's index that this release reads: its version is"
                f" {version!r}, and the newest is {_VERSION}"
            )
    raise ValueError("it must have a version, and the fields of that version")


def _section(found: Any) -> Section:
    match found:
        case {"files": list(files), "shapes": dict(shapes), "values": dict(values)}:
            for name in files:
                if not isinstance(name, str) or not TENSOR_FILE.fullmatch(name):
                    raise ValueError(f"it lists the file {name!r}, which save_state never writes")
            for key, shape in shapes.items():
                if not isinstance(shape, list) or not all(map(_is_size, shape)):
                    raise ValueError(f"the shape of {key} is {shape!r}")
            values = {key: _from_json(value) for key, value in values.items()}
            return Section(files, shapes, values, found.get("experts", []))
    raise ValueError("it must have a list of files, and objects of shapes and values")


def open_tensors(
    folder: Path, paths: Mapping[str, Path], common: Section, own: Section
) -> StoredTensors:
    """Every rank checks every common file's header, so a lost file fails on all of them."""
    stored, seen, elements = StoredTensors(folder), set[str](), collections.Counter[str]()
    stored.shapes = common.shapes | own.shapes
    for file in (TensorFile(paths.get(n, folder / n)) for n in (*common.files, *own.files)):
        for entry in file.names:
            name = _CHUNK_NAME.fullmatch(entry)
            if name is None or (key := name[1]) not in stored.shapes or entry in seen:
                raise InputError(f"{file.path} holds {entry!r}, for which the index has no place")
            offsets = [int(offset) for offset in name[2].split(",")[:-1]]
            shape, sizes = stored.shapes[key], file.shape(entry)
            if not len(shape) == len(offsets) == len(sizes) or any(
                size and offset + size > whole
                for offset, size, whole in zip(offsets, sizes, shape, strict=True)
            ):
                raise InputError(
                    f"{file.path} holds {sizes} at {offsets} of {key}, which is {shape}"
                )
            stored.chunks[key].append(Chunk(file, entry, offsets))
            seen.add(entry)
            elements[key] += math.prod(sizes)
    for key, shape in common.shapes.items():
        if (found := elements[key]) != math.prod(shape):
            raise InputError(f"the files in {folder} hold {found} elements of {key}, a {shape}")
    return stored


def _is_size(value: object) -> bool:
    return isinstance(value, int) and 0 <= value < 2**63


def to_json(key: str, value: object) -> Any:
    """Tuples, and keys that are not text, would not come back as they were, so both are tagged."""
    match value:
        case None | bool() | int() | float() | str():
            return value
        case list():
            return [to_json(key, item) for item in value]
        case tuple():
            return {"tuple": to_json(key, list(value))}
        case dict():
            return {"dict": to_json(key, list(value.items()))}
    raise InputError(
        f"{key} holds a {type(value).__name__}; a state may hold tensors, numbers, text and None,"
        " in dicts, lists and tuples"
    )


def _from_json(value: object) -> Any:
    match value:
        case list():
            return [_from_json(item) for item in value]
        case {"tuple": list(items)}:
            return tuple(_from_json(items))
        case {"dict": list(items)}:
            with contextlib.suppress(TypeError):
                return dict(_from_json(items))
        case None | bool() | int() | float() | str():
            return value
    raise ValueError(f"it holds {value!r:.80}, which is not a tagged tuple or dict")
