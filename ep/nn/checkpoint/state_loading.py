"""Fills a training state from what `save_state` wrote, on any ranks."""

import collections
import os
import re
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.stateful import Stateful

from ep._base.errors import InputError
from ep.comm.collectives import HostCollectives
from ep.nn.checkpoint import folders, state_files, tensor_files
from ep.nn.checkpoint.model_layers import require_off_meta
from ep.nn.checkpoint.optimizer_state import group_options
from ep.nn.checkpoint.state_files import INDEX, TENSOR_FILE, Index, Section
from ep.nn.checkpoint.state_saving import held_experts, with_state_dicts
from ep.nn.checkpoint.tensor_files import Read, StoredTensors

_GROUP_OPTION = re.compile(r"(.*\.|)param_groups\.(\d+)\.([^.]+)", re.DOTALL)


@torch.no_grad()
def load_state(
    state: dict[str, Any],
    folder: str | os.PathLike[str],
    *,
    missing_ok: bool = False,
    process_group: dist.ProcessGroup | None = None,
) -> None:
    """Fills `state` without communicating. All checks come before the first change.

    With `missing_ok`, a folder that has no checkpoint yet leaves `state` as it is.
    `process_group` is the one that saved. It tells which values are this rank's own.
    """
    folder = Path(os.path.expanduser(folder))
    paths = _list_checkpoint(folder)
    if INDEX not in paths:
        if missing_ok:
            return
        raise InputError(f"{folder} holds no checkpoint: it has no {INDEX}")
    index = state_files.read_index(paths[INDEX])
    for value in state.values():
        if isinstance(value, nn.Module):
            require_off_meta(value)
    planner, nested = DefaultLoadPlanner(), with_state_dicts(state)
    planner.set_up_planner(nested)
    flat = planner.state_dict
    own = _own_section(index, folders.ranks_of_job(process_group), held_experts(flat.values()))
    stored = state_files.open_tensors(folder, paths, index.common, own or Section())
    if not index.is_intact:
        raise InputError(f"{paths[INDEX]} is damaged: it does not match its checksum")
    try:
        reads, values = _plan(folder, flat, index, own, stored)
    except InputError as error:
        raise InputError(f"{folder} does not fit this state: {error}") from None
    tensor_files.verify(reads)
    for read in reads:
        read.target.copy_(read.source)
    for key, value in values.items():
        _put(nested, planner.mappings[key], value)
    for key, value in nested.items():
        if isinstance(state[key], Stateful):
            state[key].load_state_dict(value)
        else:
            state[key] = value
    folders.note_loaded(folder)


def _list_checkpoint(folder: Path) -> dict[str, Path]:
    try:
        paths = folders.list_files(folder)
    except OSError as error:
        raise InputError(f"{folder} cannot be read as a folder: {error.strerror}") from error
    if INDEX not in paths and ".metadata" in paths:
        raise InputError(
            f"{folder} is in torch's own format, which can run any code when it is read. If"
            " you trust it, load it with torch.distributed.checkpoint, and call save_state"
        )
    if INDEX not in paths and (name := next(filter(TENSOR_FILE.fullmatch, paths), None)):
        raise InputError(
            f"{folder} holds {name}, but no {INDEX}; restore that, or empty the folder to start"
            " afresh"
        )
    return paths


def _own_section(index: Index, ranks: HostCollectives, experts: list[int]) -> Section | None:
    """None if no rank that saved was in this one's place."""
    if len(index.ranks) != ranks.size:
        return None
    own = index.ranks[ranks.rank]
    return None if experts and own.experts and experts != own.experts else own


def _plan(
    folder: Path, flat: dict[str, Any], index: Index, own: Section | None, stored: StoredTensors
) -> tuple[list[Read], dict[str, Any]]:
    reads, values = list[Read](), _group_values(flat, index, own, stored)
    known = index.common.values | (own.values if own else {})
    by_rank = {key for s in index.ranks for key in (*s.shapes, *s.values)} if own is None else ()
    for key, target in flat.items():
        if key in values:
            continue
        if key in by_rank:
            raise InputError(
                f"{key} differed between the {len(index.ranks)} ranks that saved it, so it loads"
                " only on as many, with the same experts; leave it out of the state"
            )
        is_tensor = isinstance(target, Tensor)
        if key in (known if is_tensor else stored.shapes):
            raise InputError(f"{key} is a tensor in only one of them")
        if is_tensor:
            reads += stored.plan(key, target, flat, exact=not target.is_floating_point())
        elif (source := tensor_files.common_key(key, known)) in known:
            values[key] = known[source]
        else:
            raise tensor_files.missing(folder, key)
    return reads, values


def _groups(flat: dict[str, Any]) -> dict[tuple[str, str], dict[str, Any]]:
    """The optimizers' parameter groups, by the optimizer's prefix and the group's number."""
    groups: dict[tuple[str, str], dict[str, Any]] = collections.defaultdict(dict)
    for key, value in flat.items():
        if (match := _GROUP_OPTION.fullmatch(key)) and not isinstance(value, Tensor):
            groups[match[1], match[2]][match[3]] = value
    return {place: g for place, g in groups.items() if isinstance(g.get("params"), list)}


def _group_values(
    flat: dict[str, Any], index: Index, own: Section | None, stored: StoredTensors
) -> dict[str, Any]:
    """Options follow the parameters' names, since groups differ between stages and programs."""
    values = {}
    for (prefix, number), group in _groups(flat).items():
        names = group["params"]
        if not any(key.startswith(f"{prefix}state.") for key in flat):
            starts = tuple(f"{prefix}state.{name}." for name in names)
            if any(key.startswith(starts) for key in stored.shapes):
                raise InputError(
                    f"{prefix}state is empty, so the saved moments have nowhere to go; give the"
                    " optimizer as OptimizerState(model, optimizer), or call get_state_dict before"
                    " the first backward pass"
                )
        if all(isinstance(name, str) for name in names):
            options = _saved_options(prefix, names, index, [own] if own else [])
            options = options or _saved_options(prefix, names, index, index.ranks or [Section()])
            options["params"] = names
            for option in group.keys() & options.keys():
                values[f"{prefix}param_groups.{number}.{option}"] = options[option]
    return values


def _saved_options(
    prefix: str, names: list[str], index: Index, sections: list[Section]
) -> dict[str, Any]:
    saved = (item for s in sections for item in _groups(index.common.values | s.values).items())
    return group_options(names, (group for (at, _), group in saved if at == prefix))


def _put(container: Any, path: tuple[str | int, ...], value: object) -> None:
    """The planner's own way would unpickle the value, and turn a dict's keys into text."""
    key = path[0]
    if isinstance(key, str) and key not in container:
        key = next(own for own in container if str(own) == key)
    if len(path) == 1:
        container[key] = value
    else:
        _put(container[key], path[1:], value)
