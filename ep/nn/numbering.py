"""Converts between a rank's stacked experts and checkpoint entries that name one expert each."""

from collections.abc import Sequence
from typing import Any

import torch


def numbered_key(key: str, expert: int) -> str:
    """`layer.experts.down_proj` becomes `layer.experts.17.down_proj`."""
    module, dot, name = key.rpartition(".")
    return f"{module}{dot}{expert}.{name}"


def stack_own_experts(
    state: dict[str, Any],
    key: str,
    parameter: torch.Tensor,
    own: Sequence[int],
    total: int,
    missing_keys: list[str],
    errors: list[str],
) -> torch.Tensor:
    """What to load into `parameter`, from `state[key]` [total, ...] or from numbered entries.

    All experts' numbered entries are taken out of `state`. What cannot be loaded is reported in
    the lists, and keeps its value.
    """
    numbered = [state.pop(numbered_key(key, expert), None) for expert in range(total)]
    whole = state.get(key)
    if whole is not None:
        if len(whole) == total:
            return torch.as_tensor(whole[list(own)])
        errors.append(f"{key} has {len(whole)} experts; it must have all {total}")
        return parameter

    found, shape = {}, list(parameter.shape[1:])
    for local, expert in enumerate(own):
        name, value = numbered_key(key, expert), numbered[expert]
        if value is None:
            missing_keys.append(name)
        elif list(value.shape) != shape:
            errors.append(f"{name} has shape {list(value.shape)}; it must be {shape}")
        else:
            found[local] = value
    if not found:
        return parameter
    if len(found) == len(own):
        return torch.stack(list(found.values()))
    return torch.stack([found.get(i, parameter[i]).detach().to(parameter) for i in range(len(own))])
