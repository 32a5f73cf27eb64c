"""An optimizer's state, with the experts named as the model's state dict names them."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.checkpoint import state_dict as dcp

from ep._base.errors import InputError
from ep.nn import numbering
from ep.nn.checkpoint.model_layers import layers_by_prefix, unwrapped
from ep.nn.data_parallel import is_dtensor
from ep.nn.partial_state import Share, numbered_entries
from ep.nn.weights import ExpertWeights


class OptimizerState:
    """`get_optimizer_state_dict` and `set_optimizer_state_dict`, as an object for a state.

    Without `ep.parallelize` it also gives each expert an entry, since in torch's own form every
    rank has a `down_proj.exp_avg`.
    """

    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise InputError(
                f"optimizer is a {type(optimizer).__name__}; it must be a torch.optim.Optimizer"
            )
        self._model, self._optimizer = unwrapped(model), optimizer

    def state_dict(self) -> dict[str, Any]:
        whole = self._torch_state()
        state = whole["state"]
        for layer, prefix, name, parameter in self._stacked(state):
            if layer.is_parallel:
                continue
            share, stacked = Share(layer, parameter), state.pop(prefix + name)
            entries = {expert: dict(stacked) for expert in share.experts}
            for field in _fields_by_expert(prefix + name, stacked, parameter):
                for expert, row in numbered_entries(layer, stacked[field], share).items():
                    entries[expert][field] = row
            state |= {f"{prefix}{expert}.{name}": entry for expert, entry in entries.items()}
        return whole

    @torch.no_grad()
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        present, state = self._torch_state(), dict(state_dict["state"])
        groups = []
        for names in (group["params"] for group in present["param_groups"]):
            if names and not (options := group_options(names, state_dict["param_groups"])):
                raise InputError(
                    f"state_dict has no group with {names[0]}. If pipeline stages saved it under"
                    " one key, use save_state, or give each stage a key of its own"
                )
            groups.append((options if names else {}) | {"params": names})
        for layer, prefix, name, parameter in self._stacked(present["state"]):
            own = present["state"][prefix + name]
            state[prefix + name] = _take(layer, prefix, name, parameter, state, own)
        for new, old in zip(groups, present["param_groups"], strict=True):
            new |= old | new
        loaded: dict[str, Any] = {"state": state, "param_groups": groups}
        dcp.set_optimizer_state_dict(self._model, self._optimizer, loaded)

    def _torch_state(self) -> dict[str, Any]:
        optimizer = self._optimizer
        if optimizer.state:
            return dcp.get_optimizer_state_dict(self._model, optimizer)
        # torch makes a new optimizer's moments by an idle step, unless there are gradients.
        gradients = {p: p.grad for group in optimizer.param_groups for p in group["params"]}
        try:
            for parameter in gradients:
                parameter.grad = None
            whole = dcp.get_optimizer_state_dict(self._model, optimizer)
        finally:
            for parameter, gradient in gradients.items():
                parameter.grad = gradient
        for state in optimizer.state.values():
            if isinstance(state.get("step"), Tensor):
                state["step"].zero_()  # or that step would count in Adam's bias correction
        return whole

    def _stacked(self, state: dict[str, Any]) -> Iterator[tuple[ExpertWeights, str, str, Tensor]]:
        for prefix, layer in layers_by_prefix(self._model).items():
            layer.state_dict()  # FSDP's hook puts the shards back
            for name, parameter in numbering.stacked_tensors(layer).items():
                if prefix + name in state:
                    yield layer, prefix, name, parameter


def group_options(names: list[str], groups: Iterable[dict[str, Any]]) -> dict[str, Any]:
    """Those of the saved groups that had any of these parameters."""
    options: dict[str, Any] = {}
    for group in (group for group in groups if not set(names).isdisjoint(group["params"])):
        for option, value in group.items():
            if (
                option not in ("params", "param_names")
                and options.setdefault(option, value) != value
            ):
                raise InputError(
                    f"the group of {names[0]} was saved as several, with {option} ="
                    f" {options[option]} and {value}; the optimizer must have those groups"
                )
    return options


def _fields_by_expert(key: str, state: dict[str, Any], parameter: Tensor) -> list[str]:
    """The others, such as the step, are the same for all experts."""
    fields = [f for f, value in state.items() if isinstance(value, Tensor) and value.dim() > 0]
    for field in fields:
        if len(state[field]) != len(parameter):
            raise InputError(
                f"the optimizer's {field} of {key} has shape {list(state[field].shape)}; it must"
                f" have a row for each of {len(parameter)} experts"
            )
    return fields


def _take(
    layer: ExpertWeights,
    prefix: str,
    name: str,
    parameter: Tensor,
    state: dict[str, Any],
    present: dict[str, Any],
) -> dict[str, Any]:
    """Removes all experts' entries from `state`, and gives this rank's, stacked."""
    key, keys = prefix + name, (f"{prefix}{e}.{name}" for e in range(layer.exchange.num_experts))
    numbered = {e: (k, state.pop(k)) for e, k in enumerate(keys) if k in state}
    whole, held = state.get(key), numbering.held_experts(layer, parameter)
    if whole is not None and layer.is_parallel and any(map(is_dtensor, whole.values())):
        fields = [field for field, value in whole.items() if is_dtensor(value)]
    else:
        fields = _fields_by_expert(key, present, parameter)
    if whole is None and (absent := [expert for expert in held if expert not in numbered]):
        raise InputError(
            f"state_dict has no {prefix}{absent[0]}.{name}; it must have this rank's experts"
        )
    first = held[0] if held else min(numbered, default=None)
    result = dict(whole or (present if first is None else numbered[first][1]))
    for field in fields:
        entries = {e: (f"{k}.{field}", entry[field]) for e, (k, entry) in numbered.items()}
        target, given = present[field], None if whole is None else whole[field]
        rows = numbering.select(layer, target, f"{key}.{field}", given, entries)
        # In place, so that there is never a second copy of the whole state.
        result[field] = target.copy_(numbering.stack(layer, target, rows))
    return result
