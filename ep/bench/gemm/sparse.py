"""2:4 structured sparsity through cuSPARSELt or hipSPARSELt, as torch exposes them."""

from collections.abc import Callable

import torch
from torch import Tensor

from ep._base import torch_private
from ep._base.errors import Error
from ep.gemm.engine import Traits, Unsupported
from ep.gemm.problems import Gemm, GroupedGemm, spans

LIBRARY = "hipSPARSELt" if torch.version.hip else "cuSPARSELt"
KEPT_BYTES = 9 / 16  # half of the 16-bit values, and two bits for the place of each
_WEIGHT_MULTIPLE = 16
_ROW_MULTIPLE = 8


def prune(weights: Tensor) -> None:
    """Keeps the two largest of every four inputs."""
    for matrix in weights:
        fours = matrix.unflatten(-1, (-1, 4))
        fours.scatter_(-1, fours.abs().argsort(dim=-1, stable=True)[..., :2], 0)


def require_library(device: torch.device) -> None:
    if device.type == "cpu":
        raise Unsupported(LIBRARY, "the CPU: 2:4 sparsity (--sparse) needs a GPU")
    # On AMD, torch's answer is about NVIDIA's library, and the first call tells.
    if not torch.version.hip and not torch.backends.cusparselt.is_available():
        raise Error(f"--sparse needs {LIBRARY}, which torch {torch.__version__} was built without")


def require_supported(gemm: Gemm, requested: Traits) -> None:
    assert isinstance(gemm, GroupedGemm)
    assert isinstance(gemm.x, Tensor) and isinstance(gemm.weights, Tensor)
    requested.require_only(LIBRARY)
    (_, n, k), counts = gemm.weights.shape, gemm.groups.host_counts
    matrices = (gemm.x, gemm.weights, gemm.out)
    lacking = {
        "float32": gemm.out.dtype is torch.float32,
        "an activation": gemm.activation is not None,
        "counts on the device": counts is None,
        "leading strides": not all(matrix.is_contiguous() for matrix in matrices),
        f"n = {n} and k = {k}: both must be multiples of {_WEIGHT_MULTIPLE}": (
            n % _WEIGHT_MULTIPLE or k % _WEIGHT_MULTIPLE
        ),
        f"row counts that are not multiples of {_ROW_MULTIPLE}": any(
            count % _ROW_MULTIPLE for count in counts or ()
        ),
    }
    for what in filter(lacking.get, lacking):
        raise Unsupported(LIBRARY, what)


def bind(gemm: Gemm, *, store: bool = False) -> Callable[[], None]:
    """Compresses the weights. torch allocates each result, transposed; `store` copies it out."""
    assert isinstance(gemm, GroupedGemm)
    x, weights, bias = gemm.x, gemm.weights, gemm.bias
    assert isinstance(x, Tensor) and isinstance(weights, Tensor)
    used = [(e, rows) for e, rows in spans(gemm.groups.counts()) if rows.stop > rows.start]
    compressed = [_call(torch_private.sparse_compress, weights[expert]) for expert, _ in used]

    def multiply() -> None:
        for (expert, rows), packed in zip(used, compressed, strict=True):
            own_bias = None if bias is None else bias[expert]
            result = _call(torch_private.sparse_mm, packed, x[rows].T, own_bias)
            if store:
                gemm.out[rows] = result.T

    return multiply


def _call(function: Callable[..., Tensor], *arguments: Tensor | None) -> Tensor:
    try:
        return function(*arguments)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise Error(f"{LIBRARY} failed: {error}") from error
