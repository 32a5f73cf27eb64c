"""Keeps the FP8 casts of weights until the weights change, which is once an optimizer step.

No one sign of a change is enough. Fused optimizers and writes through `.data` leave a tensor's
version as it is, so every optimizer step empties the cache, and each use compares a sample.
"""

import functools
import weakref
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from ep._base import backends, torch_private
from ep.gemm import casts
from ep.gemm.planning.machine import is_capturing
from ep.gemm.quantized import Fp8Weights


class _Entry(NamedTuple):
    version: tuple[int, int, int]  # with the address, and the stream that made it
    sample: Tensor
    weights: Fp8Weights


# By storage, so that the casts of a parametrization's result go when that does; then by view.
_entries = weakref.WeakKeyDictionary[torch.UntypedStorage, dict[tuple[object, ...], _Entry]]()


def cast(weights: Tensor, dtype: torch.dtype) -> Fp8Weights:
    """As `casts.to_weights`."""
    if weights.is_inference() or is_capturing(weights.device):  # neither tells of a change
        return casts.to_weights(weights, dtype)
    _watch_optimizers()
    stream = backends.current_stream(weights.device)
    version = torch_private.version_of(weights), weights.data_ptr(), stream
    views = _entries.setdefault(weights.untyped_storage(), {})
    view = weights.storage_offset(), weights.shape, weights.stride(), weights.dtype
    if view in views and views[view].version == version:
        _, sample, made = views[view]
        casts.recast_weights(weights, made, sample)
        return made
    views.pop(view, None)  # which frees its memory first
    with torch.inference_mode(False):
        sample = casts.empty_sample(weights)
        made = casts.to_weights(weights, dtype, sample)
    views[view] = _Entry(version, sample, made)
    return made


def clear() -> None:
    _entries.clear()


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_post_hook(lambda *_: clear())
