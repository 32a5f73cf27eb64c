"""Saves a model's weights in a folder of safetensors files, one for each rank of its exchange."""

import collections
import contextlib
import functools
import hashlib
import json
import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ep._base.errors import InputError
from ep.comm.collectives import HostCollectives
from ep.nn import numbering
from ep.nn.checkpoint import folders, tensor_files
from ep.nn.checkpoint.model_layers import (
    layers_by_prefix,
    require_no_pending_error,
    unwrapped,
)
from ep.nn.checkpoint.model_loading import RANK_FILE, Entries, open_files, plain_state
from ep.nn.checkpoint.tensor_files import TensorFile, on_host
from ep.nn.data_parallel import is_dtensor
from ep.nn.export import Exporter
from ep.nn.weights import ExpertWeights

_PART = "\0"  # between the key of a tensor with all experts, and the number of one
_INDEX = "model.safetensors.index.json"  # by which transformers and vLLM find the files


@torch.no_grad()
def save_safetensors(
    model: nn.Module, folder: str | os.PathLike[str], *, like: str | os.PathLike[str] | None = None
) -> None:
    """Every rank writes a file with its experts; rank 0's also has the rest of the model.

    Collective. The folder's last save lasts until this one is whole.

    Args:
        like: a published checkpoint, whose keys, types and shapes the experts are to have.
    """
    model, folder = unwrapped(model), Path(os.path.expanduser(folder))
    layers, state = layers_by_prefix(model), plain_state(model)
    groups = [layer.exchange.group for layer in layers.values()]
    if len(places := {(group.rank, group.size) for group in groups}) != 1:
        raise InputError(f"model has experts on {len(places)} groups of ranks; it must have one")
    group, ranks = groups[0], _ranks_that_save(layers, state)
    with ranks.all_or_none(f"saving in {folder}"):
        require_no_pending_error([model])
    # The mesh's first ranks are the first copy of the exchange.
    tensors = _own_tensors(layers, state, ranks.rank == 0, writes=ranks.rank < group.size)
    if like is not None:
        with ranks.all_or_none(f"saving in {folder}"):
            _export(layers, tensors, Entries(open_files(Path(os.path.expanduser(like)))))
    checksums = {key: tensor_files.checksum(tensor) for key, tensor in tensors.items()}
    all_sums = {key: crc for part in ranks.gather(checksums) for key, crc in part.items()}
    digest = hashlib.sha256(json.dumps(all_sums).encode()).hexdigest()
    keys = {key.partition(_PART)[0] for key in all_sums}
    last_save = functools.partial(_last_save, folder, group.size)
    name = f"rank-{ranks.rank:05}-of-{group.size:05}.safetensors"
    with folders.replacing(folder, ranks, keys, digest, last_save) as (new, origin):
        if like is not None:
            _stack(tensors, checksums, new, ranks, group.size)
            _write_index(tensors, name, new, ranks)
        if ranks.rank < group.size:
            more = {"origin": json.dumps(origin)} if ranks.rank == 0 else {}
            tensor_files.write_tensors(new / name, tensors, checksums, digest=digest, **more)
    if like is None and ranks.rank == 0:
        (folder / _INDEX).unlink(missing_ok=True)


def _export(layers: dict[str, ExpertWeights], tensors: dict[str, Tensor], like: Entries) -> None:
    for prefix, layer in layers.items():
        exporter, names = Exporter(layer, like, prefix), list(numbering.stacked_tensors(layer))
        for expert in layer.local_experts:
            if f"{prefix}{expert}.{names[0]}" in tensors:  # or another copy writes it
                own = {name: tensors.pop(f"{prefix}{expert}.{name}") for name in names}
                for key, tensor, part in exporter.entries(expert, own):
                    tensors[key if part is None else f"{key}{_PART}{part}"] = on_host(tensor)


def _stack(
    tensors: dict[str, Tensor],
    checksums: dict[str, int],
    folder: Path,
    ranks: HostCollectives,
    writers: int,
) -> None:
    """Shares out the tensors that have all experts. Their parts pass through the folder."""
    parts = {key: tensors.pop(key) for key in list(tensors) if _PART in key}
    paths, phase = [folder / f"parts-{rank}" for rank in range(ranks.size)], "joining the experts"
    with ranks.all_or_none(phase):
        tensor_files.write_tensors(paths[ranks.rank], parts, checksums)
    with ranks.all_or_none(phase):
        files = {key: file for file in map(TensorFile, paths) for key in file.names}
        counts = collections.Counter(key.partition(_PART)[0] for key in files)
        for key in sorted(counts)[ranks.rank :: writers] if ranks.rank < writers else ():
            own = (f"{key}{_PART}{expert}" for expert in range(counts[key]))
            tensors[key] = torch.stack([files[part].read(part) for part in own])
            checksums[key] = tensor_files.checksum(tensors[key])
    with ranks.all_or_none(phase):
        paths[ranks.rank].unlink()


def _write_index(
    tensors: dict[str, Tensor], name: str, folder: Path, ranks: HostCollectives
) -> None:
    files = ranks.gather([name, list(tensors), sum(each.nbytes for each in tensors.values())])
    if ranks.rank == 0:
        index = {
            "metadata": {"total_size": sum(size for *_, size in files)},
            "weight_map": {key: file for file, keys, _ in files for key in keys},
        }
        (folder / _INDEX).write_text(json.dumps(index, indent=2))
        folders.sync(folder / _INDEX)


def _ranks_that_save(layers: dict[str, ExpertWeights], state: dict[str, Any]) -> HostCollectives:
    for prefix, layer in layers.items():
        if layer.is_parallel:
            mesh = state[prefix + next(iter(numbering.stacked_tensors(layer)))].device_mesh
            return HostCollectives.of_process_groups(mesh.get_all_groups())
    for layer in layers.values():
        if any(map(is_dtensor, (*state.values(), *layer.parameters()))):
            raise InputError(
                "model has DTensors that ep.parallelize did not make; shard it with that, or save"
                " it with save_state"
            )
    return folders.ranks_of_group(layer.exchange.group)


def _own_tensors(
    layers: dict[str, ExpertWeights], state: dict[str, Any], has_rest: bool, *, writes: bool
) -> dict[str, Tensor]:
    """On the host. Shards are gathered one tensor at a time."""
    tensors, rest = dict[str, Tensor](), dict(state)
    for prefix, layer in layers.items():
        for name in numbering.stacked_tensors(layer):
            if layer.is_parallel:
                rows = _whole_experts(layer, rest.pop(prefix + name))
            else:
                rows = {e: rest.pop(f"{prefix}{e}.{name}") for e in layer.local_experts}
            if writes:
                tensors |= {f"{prefix}{e}.{name}": on_host(row) for e, row in rows.items()}
    for key, value in rest.items():
        whole = value.full_tensor() if is_dtensor(value) else value
        if has_rest:
            tensors[key] = on_host(whole)
    return tensors


def _whole_experts(layer: ExpertWeights, stacked: Any) -> dict[int, Tensor]:
    from torch.distributed.tensor import Replicate

    if is_dtensor(stacked):
        *copies, experts = stacked.placements
        stacked = stacked.redistribute(placements=[*(Replicate() for _ in copies), experts])
    return numbering.split(layer, stacked)


def _last_save(folder: Path, ranks: int) -> tuple[set[str], folders.Origin | None]:
    keys, origin = set[str](), None
    for path in folder.glob("*.safetensors"):
        match = RANK_FILE.fullmatch(path.name)
        if match is None or int(match[1]) != ranks:
            raise InputError(
                f"it holds {path.name}; it must hold no other checkpoint than one of {ranks} ranks,"
                " which is replaced"
            )
        # A damaged file is replaced too.
        with contextlib.suppress(InputError, ValueError):
            file = TensorFile(path)
            keys.update(file.names)
            if "origin" in file.metadata:
                origin = folders.Origin(*json.loads(file.metadata["origin"]))
    return keys, origin
