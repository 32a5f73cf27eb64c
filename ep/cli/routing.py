"""Reads recorded routing. Nothing in a file is ever unpickled."""

import io
import math
import tokenize
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from ep._base.errors import InputError
from ep.cli.models import Model

GRANITE_PROSE = Path(__file__).with_name("data") / "granite_prose.npz"
MAX_VALUES = 1 << 27
_MAX_HEADER_BYTES = 1 << 14
_NPZ_MAGIC, _NPY_MAGIC = b"PK", b"\x93N"
# zipfile raises a RuntimeError for an archive with a password.
_FILE_ERRORS = (
    OSError,
    ValueError,
    EOFError,
    MemoryError,
    RuntimeError,
    zipfile.BadZipFile,
    zlib.error,
)


@dataclass(frozen=True)
class Routing:
    ids: NDArray[np.int64]  # [layers, tokens, K]
    weights: NDArray[np.float32]


def read_routing(path: Path, model: Model) -> Routing:
    try:
        return _checked(_read_arrays(path), model)
    except _FILE_ERRORS as error:
        cause = getattr(error, "strerror", None) or str(error) or "it is cut short"
        raise InputError(f"the routing file {str(path)!r} cannot be used: {cause}") from error


def _read_arrays(path: Path) -> dict[str, NDArray[Any]]:
    with path.open("rb") as file:
        magic = file.read(2)
        file.seek(0)
        if magic == _NPY_MAGIC:
            return {"topk_idx": _read_array("topk_idx", file)}
        if magic != _NPZ_MAGIC:
            raise ValueError("it is not an .npz or .npy file; write it with numpy.savez")
        with zipfile.ZipFile(file) as archive:
            members = {info.filename.removesuffix(".npy"): info for info in archive.infolist()}
            if "topk_idx" not in members:
                raise ValueError(
                    f"it has no array topk_idx, only {list(members)[:8]}; write it with"
                    " numpy.savez(file, topk_idx=..., topk_weights=...)"
                )
            names = (name for name in ("topk_idx", "topk_weights", "layers") if name in members)
            return {name: _read_member(name, archive, members[name]) for name in names}


def _read_member(name: str, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> NDArray[Any]:
    # zipfile unpacks the other methods without a bound.
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError(f"{name} is compressed in a way that numpy.savez_compressed does not use")
    with archive.open(member.filename) as file:
        return _read_array(name, file)


def _read_array(name: str, file: IO[bytes]) -> NDArray[Any]:
    """Looks at the header first, since a small file can unpack to any size."""
    start = io.BytesIO(file.read(_MAX_HEADER_BYTES))
    try:
        is_first_version = npy.read_magic(start) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
        shape, _, dtype = read_header(start)
    except (ValueError, TypeError, SyntaxError, RecursionError, tokenize.TokenError) as error:
        raise ValueError(f"the header of {name} is damaged: {error!s:.200}") from error
    if math.prod(shape) * max(dtype.itemsize, 8) > 8 * MAX_VALUES:
        raise ValueError(f"{name} is {dtype} {list(shape)}; the limit is {MAX_VALUES:,} numbers")
    file.seek(0)
    try:
        return npy.read_array(file, allow_pickle=False)
    except (ValueError, OverflowError) as error:
        cause = "holds Python objects" if dtype.hasobject else "is cut short or damaged"
        raise ValueError(f"{name} {cause}: {error}") from error


def _checked(arrays: dict[str, NDArray[Any]], model: Model) -> Routing:
    ids = arrays["topk_idx"]
    if ids.dtype.kind not in "iu":
        raise ValueError(f"topk_idx has dtype {ids.dtype}; it must hold integers")
    if ids.ndim < 2 or ids.size == 0 or ids.shape[-1] != model.top_k:
        raise ValueError(
            f"topk_idx has shape {list(ids.shape)}; for this --model it must be"
            f" [..., tokens, {model.top_k}], with at least one token"
        )
    _require_all(
        "topk_idx",
        ids,
        (ids.astype(np.float64) >= -1) & (ids.astype(np.float64) < model.experts),
        f"for this --model it must be an expert from 0 to {model.experts - 1}, or -1",
    )
    weights = arrays.get("topk_weights", np.full(ids.shape, 1 / model.top_k))
    if weights.dtype.kind not in "fiu" or weights.shape != ids.shape:
        raise ValueError(
            f"topk_weights is {weights.dtype} {list(weights.shape)}; it must hold numbers in"
            f" topk_idx's shape, {list(ids.shape)}"
        )
    _require_all("topk_weights", weights, np.isfinite(weights) | (ids < 0), "it must be finite")

    has_layers = ids.ndim > 3 or (ids.ndim == 3 and "layers" in arrays)
    shape = (len(ids) if has_layers else 1, -1, model.top_k)
    weights = np.where(ids < 0, 0, weights)
    return Routing(ids.astype(np.int64).reshape(shape), weights.astype(np.float32).reshape(shape))


def _require_all(name: str, values: NDArray[Any], good: NDArray[np.bool_], rule: str) -> None:
    if not good.all():
        place = np.argwhere(~good)[0].tolist()
        raise ValueError(f"{name}{place} is {values[tuple(place)]}; {rule}")
