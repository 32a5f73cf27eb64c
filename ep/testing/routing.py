"""Reads recorded routing. Nothing in a file is ever unpickled."""

import io
import math
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from ep._base.errors import InputError
from ep.testing.models import Model

GRANITE_PROSE = Path(__file__).with_name("data") / "granite_prose.npz"
MAX_VALUES = 1 << 27
_REMEDY = "write it with numpy.savez(file, topk_idx=..., topk_weights=...)"


class Routing(NamedTuple):
    ids: NDArray[np.int64]  # [layers, tokens, top-k]
    weights: NDArray[np.float32]


def read_routing(path: Path, model: Model) -> Routing:
    try:
        return _checked(_read_arrays(path), model)
    except Exception as error:  # numpy and zipfile raise a dozen kinds for a damaged file
        cause = getattr(error, "strerror", None) or str(error) or "it is cut short"
        raise InputError(f"the routing file {str(path)!r} cannot be used: {cause}") from error


def _read_arrays(path: Path) -> dict[str, NDArray[Any]]:
    try:
        file = np.load(path, mmap_mode="r", allow_pickle=False)
    except (ValueError, EOFError) as error:  # numpy's own text would advise unpickling it
        raise ValueError(f"it is not an .npz or .npy file, or not whole; {_REMEDY}") from error
    if isinstance(file, np.ndarray):
        _require_small("topk_idx", file.shape, file.dtype)
        return {"topk_idx": file}
    with file:
        if "topk_idx" not in file:
            raise ValueError(f"it has no array topk_idx, only {list(file)[:8]}; {_REMEDY}")
        names = [name for name in ("topk_idx", "topk_weights", "layers") if name in file]
        for member in file.zip.infolist():
            if (name := member.filename.removesuffix(".npy")) in names:
                _require_small(name, *_declared(name, file.zip, member))
        return {name: file[name] for name in names}


def _declared(name: str, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> tuple[Any, Any]:
    """Its shape and dtype. A small file can unpack to any size, so they are looked at first."""
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # have no bound
        raise ValueError(f"{name} is compressed in a way that numpy.savez_compressed does not use")
    with archive.open(member) as file:
        start = io.BytesIO(file.read(1 << 14))
    try:
        is_first_version = npy.read_magic(start) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
        return read_header(start)[::2]
    except ValueError as error:
        raise ValueError(f"the header of {name} is damaged: {error!s:.200}") from error


def _require_small(name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
    if math.prod(shape) * max(dtype.itemsize, 8) > 8 * MAX_VALUES:
        raise ValueError(f"{name} is {dtype} {list(shape)}; the limit is {MAX_VALUES:,} numbers")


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
    return Routing(
        np.array(ids, np.int64).reshape(shape), weights.astype(np.float32).reshape(shape)
    )


def _require_all(name: str, values: NDArray[Any], good: NDArray[np.bool_], rule: str) -> None:
    if not good.all():
        place = np.argwhere(~good)[0].tolist()
        raise ValueError(f"{name}{place} is {values[tuple(place)]}; {rule}")
