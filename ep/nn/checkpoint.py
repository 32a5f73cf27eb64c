"""Checkpoints that load on any rank count and placement, since they name experts by number."""

import contextlib
import os
import re
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn
from torch.distributed.checkpoint import state_dict as dcp

from ep.errors import InputError
from ep.gemm.quantized import Fp8Weights
from ep.nn.data_parallel import is_dtensor
from ep.nn.experts import Experts
from ep.nn.formats import conversion_fault
from ep.nn.loading import find_other_format
from ep.nn.numbering import numbered_key
from ep.nn.state import load_state, save_state
from ep.nn.state_files import open_safetensors, stored_dtype

__all__ = ["OptimizerState", "load_safetensors", "load_state", "save_safetensors", "save_state"]

_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module")
_RANK_FILE = re.compile(r"rank-\d+-of-(\d+)\.safetensors")


class OptimizerState:
    """An optimizer's state for a distributed checkpoint, with an entry for each expert.

    In torch's own form every rank has a `down_proj.exp_avg`, and only one of them would be saved.
    """

    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise InputError(
                f"optimizer is a {type(optimizer).__name__}; it must be a torch.optim.Optimizer"
            )
        self._model, self._optimizer = _unwrapped(model), optimizer

    def state_dict(self) -> dict[str, Any]:
        whole: dict[str, Any] = dcp.get_optimizer_state_dict(self._model, self._optimizer)
        state = dict(whole["state"])
        for key, experts in _stacked_keys(self._model):
            if (stacked := state.pop(key, None)) is None:
                continue
            for local, expert in enumerate(experts.exchange.local_experts):
                state[numbered_key(key, expert)] = {
                    name: value[local] if _is_per_expert(value) else value
                    for name, value in stacked.items()
                }
        return whole | {"state": state}

    @torch.no_grad()
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        present: Any = dcp.get_optimizer_state_dict(self._model, self._optimizer)["state"]
        state = dict(state_dict["state"])
        for key, experts in _stacked_keys(self._model):
            own = experts.exchange.local_experts
            entries = {
                expert: state.pop(numbered_key(key, expert), None)
                for expert in range(experts.exchange.num_experts)
            }
            absent = [expert for expert in own if entries[expert] is None]
            if absent and (key in present or absent != own):
                name = numbered_key(key, absent[0])
                raise InputError(f"state_dict has no {name}; it must have this rank's experts")
            if own and not absent:
                state[key] = _stacked([entries[expert] for expert in own], present.get(key, {}))
            elif key in present:
                state[key] = present[key]
        dcp.set_optimizer_state_dict(self._model, self._optimizer, state_dict | {"state": state})


def _is_per_expert(value: object) -> bool:
    """Other values, such as the step, are the same for all experts."""
    return isinstance(value, torch.Tensor) and value.dim() > 0


def _stacked(entries: list[dict[str, Any]], present: dict[str, Any]) -> dict[str, Any]:
    result = dict(entries[0])
    for name, value in entries[0].items():
        if _is_per_expert(value):
            stacked = torch.stack([entry[name] for entry in entries])
            # In place, so that there is never a second copy of the whole state.
            result[name] = present[name].copy_(stacked) if name in present else stacked
    return result


def save_safetensors(model: nn.Module, folder: str | os.PathLike[str]) -> None:
    """Every rank writes a file with its experts; rank 0's also has the rest of the model.

    It does not wait for the other ranks.
    """
    model, folder = _unwrapped(model), Path(os.path.expanduser(folder))
    stacked, state = list(_stacked_keys(model)), _plain_state(model)
    places = {(experts.exchange.group.rank, experts.exchange.group.size) for _, experts in stacked}
    if len(places) != 1:
        raise InputError(f"model has experts on {len(places)} groups of ranks; it must have one")
    ((rank, ranks),) = places
    folder.mkdir(parents=True, exist_ok=True)
    for path in folder.glob("*.safetensors"):
        match = _RANK_FILE.fullmatch(path.name)
        if match is None or int(match[1]) != ranks:
            raise InputError(
                f"folder {folder} holds {path.name}; it must hold no other checkpoint than one"
                f" of {ranks} ranks, which is replaced"
            )
    if rank != 0:
        own = _numbered_keys(model)
        state = {key: value for key, value in state.items() if key in own}
    # The format takes no tensors that overlap, as tied weights do.
    tensors = {key: value.to("cpu", copy=True).contiguous() for key, value in state.items()}
    partial = folder / f"{uuid.uuid4().hex}.partial"
    try:
        safetensors.torch.save_file(tensors, partial, metadata={"format": "pt"})
        partial.replace(folder / f"rank-{rank:05}-of-{ranks:05}.safetensors")
    finally:
        partial.unlink(missing_ok=True)


@torch.no_grad()
def load_safetensors(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Fills `model` from a file, or a folder of them, reading only what this rank needs.

    Experts may be stored by number or as whole [E, ...] tensors. Other entries are ignored.
    """
    model, path = _unwrapped(model), Path(os.path.expanduser(path))
    try:
        files = sorted(p for p in path.iterdir() if p.suffix == ".safetensors")
    except NotADirectoryError:
        files = [path]
    except FileNotFoundError:
        files = []
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}") from error
    if not files:
        raise InputError(
            f"path is {str(path)!r}; it must be a safetensors file or a folder of them"
        )
    targets, numbered = _plain_state(model), _numbered_keys(model)
    with contextlib.ExitStack() as stack:
        stored = _open_entries(files, stack)
        sources, exact = {}, _require_same_formats(model, stored)
        for key, target in targets.items():  # all checks come before the first change
            if target.is_meta:
                raise InputError(f"{key} is on meta; call the model's to_empty() first")
            name, shape, expert = key, list(target.shape), None
            if key not in stored and key in numbered:
                name, expert, total = numbered[key]
                shape = [total, *shape]
            if name not in stored:
                raise InputError(f"{path} has no {key}; it must have all that this rank holds")
            if (found := stored[name].get_slice(name).get_shape()) != shape:
                raise InputError(f"{name} in {path} has shape {found}; it must be {shape}")
            _require_dtype(stored[name], name, target.dtype, numbered.get(key, [key])[0] in exact)
            sources[key] = name, expert

        def read(key: str) -> Any:
            name, expert = sources[key]
            file = stored[name]
            return file.get_tensor(name) if expert is None else file.get_slice(name)[expert]

        fp8_pairs = dict(_fp8_keys(model))
        in_pairs = {*fp8_pairs, *fp8_pairs.values()}
        for key in (key for key in sources if key not in in_pairs):
            targets[key].copy_(read(key))
        for values, scales in fp8_pairs.items():  # the file may have the other e4m3 format
            given = (read(key).to(targets[key].device) for key in (values, scales))
            weights = Fp8Weights(*given).converted(targets[values].dtype)
            targets[values].copy_(weights.values)
            targets[scales].copy_(weights.scales)


def _fp8_keys(model: nn.Module) -> Iterator[tuple[str, str]]:
    """The keys of the values and the scales, for each FP8 projection of this rank's experts."""
    for key, experts in _stacked_keys(model):
        if key.endswith("_fp8"):
            scales = key.removesuffix("fp8") + "scale"
            for expert in experts.exchange.local_experts:
                yield numbered_key(key, expert), numbered_key(scales, expert)


def _require_same_formats(model: nn.Module, stored: dict[str, Any]) -> set[str]:
    """Gives the keys of the whole tensors that hold quantised weights or their scales."""
    exact: set[str] = set()
    for prefix, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, Experts):
            prefix = _plain_key(f"{prefix}." if prefix else "")
            if fault := find_other_format(module, stored, prefix):
                raise InputError(fault)
            exact.update(prefix + name for name in module._exact_names())
    return exact


def _require_dtype(file: Any, name: str, target: torch.dtype, exact: bool) -> None:
    found = stored_dtype(file, name)
    if (exact or target.is_floating_point) and (
        wanted := conversion_fault(found, target, exact=exact)
    ):
        raise InputError(f"{name} has dtype {found}; it must be {wanted}")


def _open_entries(files: list[Path], stack: contextlib.ExitStack) -> dict[str, Any]:
    """Each key's open file."""
    stored: dict[str, Any] = {}
    for path in files:
        file = open_safetensors(path, stack)
        keys = file.keys()
        if twice := stored.keys() & keys:
            raise InputError(f"{min(twice)} is in {path} and in another file; it must be in one")
        stored |= dict.fromkeys(keys, file)
    return stored


def _unwrapped(model: nn.Module) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise InputError(f"model is a {type(model).__name__}; it must be a torch.nn.Module")
    model = getattr(model, "_orig_mod", model)
    return model.module if isinstance(model, nn.parallel.DistributedDataParallel) else model


def _plain_key(key: str) -> str:
    return ".".join(part for part in key.split(".") if part not in _WRAPPERS)


def _plain_state(model: nn.Module) -> dict[str, torch.Tensor]:
    """Tensors that share the model's memory."""
    state = {_plain_key(key): value for key, value in model.state_dict().items()}
    for key, value in state.items():
        if is_dtensor(value) or not isinstance(value, torch.Tensor):
            raise InputError(
                f"{key} is a {type(value).__name__}; it must be a plain tensor."
                " torch.distributed.checkpoint takes any"
            )
    return state


def _stacked_keys(model: nn.Module) -> Iterator[tuple[str, Experts]]:
    for prefix, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, Experts):
            for name, _ in module.named_parameters(prefix, recurse=False):
                yield _plain_key(name), module


def _numbered_keys(model: nn.Module) -> dict[str, tuple[str, int, int]]:
    """For this rank's experts: the key of the whole tensor, the row in it, and its length."""
    return {
        numbered_key(key, expert): (key, expert, experts.exchange.num_experts)
        for key, experts in _stacked_keys(model)
        for expert in experts.exchange.local_experts
    }
