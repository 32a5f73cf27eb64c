"""A checkpoint's files: safetensors, and an index in JSON. Nothing in them is ever unpickled."""

import contextlib
import json
import os
import re
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch

from ep.errors import InputError

INDEX = "index.json"
_VERSION = 1
_MAX_INDEX_BYTES = 256 << 20
_TENSOR_FILE = re.compile(r"state-[0-9a-f]{32}\.safetensors")


@dataclass(frozen=True)
class Index:
    files: list[str]
    shapes: dict[str, list[int]]  # of the whole tensors
    values: dict[str, Any]  # all that is not a tensor


def open_safetensors(path: Path, stack: contextlib.ExitStack) -> Any:
    try:
        _require_readable(path)  # safetensors would call any such file missing
        return stack.enter_context(safetensors.safe_open(path, "pt"))
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror or error}") from error
    except safetensors.SafetensorError as error:
        raise InputError(f"{path} is not a whole safetensors file: {error}") from error


def stored_dtype(file: Any, name: str) -> torch.dtype:
    entry = file.get_slice(name)
    dtype: torch.dtype = (entry[:0] if entry.get_shape() else file.get_tensor(name)).dtype
    return dtype


def _require_readable(path: Path) -> None:
    if path.exists() and not path.is_file():
        raise InputError(
            f"{path} is a {'folder' if path.is_dir() else 'pipe or device'}, not a file"
        )
    path.open("rb").close()


def write_tensors(folder: Path, tensors: dict[str, torch.Tensor]) -> str:
    """Under a new name, so that the last checkpoint stays whole."""
    path = folder / f"state-{uuid.uuid4().hex}.safetensors"
    safetensors.torch.save_file(tensors, path, metadata={"format": "pt"})
    _sync(path)
    return path.name


def write_index(folder: Path, index: Index) -> None:
    """Replaces the folder's checkpoint in one step, and then removes what is left of others."""
    partial = folder / f"{INDEX}.partial"
    values = {key: to_json(key, value) for key, value in index.values.items()}
    partial.write_text(json.dumps({"version": _VERSION, **vars(index), "values": values}))
    _sync(partial)
    partial.replace(folder / INDEX)
    _sync(folder)
    for path in folder.iterdir():
        if _TENSOR_FILE.fullmatch(path.name) and path.name not in index.files:
            path.unlink(missing_ok=True)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def read_index(folder: Path) -> Index:
    path = folder / INDEX
    try:
        _require_readable(path)
        if (size := path.stat().st_size) > _MAX_INDEX_BYTES:
            raise ValueError(f"it has {size:,} bytes, and the limit is {_MAX_INDEX_BYTES:,}")
        return _checked(json.loads(path.read_bytes()))
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not a checkpoint's index: {error}") from error


def _checked(found: object) -> Index:
    match found:
        case {"version": version} if version != _VERSION:
            raise ValueError(f"its version is {version!r}, and this release reads {_VERSION}")
        case {"version": _, "files": list(files), "shapes": dict(shapes), "values": dict(values)}:
            for name in files:
                if not isinstance(name, str) or not _TENSOR_FILE.fullmatch(name):
                    raise ValueError(f"it lists the file {name!r}, which save_state never writes")
            for key, shape in shapes.items():
                if not isinstance(shape, list) or not all(map(_is_size, shape)):
                    raise ValueError(f"the shape of {key} is {shape!r}")
            return Index(files, shapes, {key: _from_json(value) for key, value in values.items()})
    raise ValueError("it must have a version, a list of files, and objects of shapes and values")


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
