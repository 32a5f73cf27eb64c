"""Reads recorded routing. Nothing in a file is ever unpickled."""

import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ep.cli.models import Model
from ep.errors import InputError

GRANITE_PROSE = Path(__file__).with_name("data") / "granite_prose.npz"
_MAGIC = (b"PK", b"\x93N")  # how .npz and .npy files begin


@dataclass(frozen=True)
class Routing:
    ids: NDArray[np.int64]  # [layers, tokens, K]
    weights: NDArray[np.float32]


def read_routing(path: Path, model: Model) -> Routing:
    try:
        return _checked(_read_arrays(path), model)
    except (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"the routing file {str(path)!r} cannot be used: {cause}") from error


def _read_arrays(path: Path) -> dict[str, NDArray[Any]]:
    with path.open("rb") as file:
        if file.read(2) not in _MAGIC:
            raise ValueError("it is not an .npz or .npy file; write it with numpy.savez")
        file.seek(0)
        loaded = np.load(file, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return {"topk_idx": loaded}
        if "topk_idx" not in loaded:
            raise ValueError(
                f"it has no array topk_idx, only {loaded.files[:8]}; write it with"
                " numpy.savez(file, topk_idx=..., topk_weights=...)"
            )
        names = ("topk_idx", "topk_weights", "layers")
        return {name: np.asarray(loaded[name]) for name in names if name in loaded}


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
