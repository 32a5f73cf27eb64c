"""A model's weights in a folder of safetensors files, one for each rank of its exchange."""

import contextlib
import functools
import hashlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ep._base.errors import InputError
from ep.comm.collectives import HostCollectives
from ep.gemm.quantized import E4M3_FORMATS, Fp8Weights
from ep.nn import numbering, published
from ep.nn.checkpoint import folders, tensor_files
from ep.nn.checkpoint.model_layers import (
    layers_by_prefix,
    plain_key,
    require_no_pending_error,
    require_off_meta,
    unwrapped,
)
from ep.nn.checkpoint.state_files import TENSOR_FILE
from ep.nn.checkpoint.tensor_files import Chunk, StoredTensors, TensorFile, on_host
from ep.nn.conversion import refuse_stored_nan
from ep.nn.data_parallel import is_dtensor, local_shard, overlap
from ep.nn.loading import find_other_format
from ep.nn.weights import ExpertWeights

_RANK_FILE = re.compile(r"rank-\d+-of-(\d+)\.safetensors")


@torch.no_grad()
def save_safetensors(model: nn.Module, folder: str | os.PathLike[str]) -> None:
    """Every rank writes a file with its experts; rank 0's also has the rest of the model.

    Collective. The folder's last save lasts until this one is whole.
    """
    model, folder = unwrapped(model), Path(os.path.expanduser(folder))
    layers, state = layers_by_prefix(model), _plain_state(model)
    groups = [layer.exchange.group for layer in layers.values()]
    if len(places := {(group.rank, group.size) for group in groups}) != 1:
        raise InputError(f"model has experts on {len(places)} groups of ranks; it must have one")
    group, ranks = groups[0], _ranks_that_save(layers, state)
    with ranks.all_or_none(f"saving in {folder}"):
        require_no_pending_error([model])
    # The mesh's first ranks are the first copy of the exchange.
    tensors = _own_tensors(layers, state, ranks.rank == 0, writes=ranks.rank < group.size)
    checksums = {key: tensor_files.checksum(tensor) for key, tensor in tensors.items()}
    all_sums = {key: crc for part in ranks.gather(checksums) for key, crc in part.items()}
    digest = hashlib.sha256(json.dumps(all_sums).encode()).hexdigest()
    last_save = functools.partial(_last_save, folder, group.size)
    with folders.replacing(folder, ranks, all_sums, digest, last_save) as (new, origin):
        if ranks.rank < group.size:
            path = new / f"rank-{ranks.rank:05}-of-{group.size:05}.safetensors"
            more = {"origin": json.dumps(origin)} if ranks.rank == 0 else {}
            tensor_files.write_tensors(path, tensors, checksums, digest=digest, **more)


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
                rows = {e: rest.pop(f"{prefix}{e}.{name}") for e in layer.exchange.local_experts}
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
        match = _RANK_FILE.fullmatch(path.name)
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


@torch.no_grad()
def load_safetensors(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Fills `model` from a file, or a folder of them, reading only what this rank needs.

    Experts may be stored by number, as whole [E, ...] tensors, or as models are published. Other
    entries are ignored.
    """
    model, path = unwrapped(model), Path(os.path.expanduser(path))
    files = _list_files(path)
    require_off_meta(model)
    targets, layers = _plain_state(model), layers_by_prefix(model)
    exact = {
        key
        for prefix, layer in layers.items()
        for name in layer._exact_names()
        for key in (prefix + name, *(f"{prefix}{e}.{name}" for e in layer.exchange.local_experts))
    }
    stored = _open(path, [TensorFile(file) for file in files])
    entries = _Entries(stored)
    conversions = [
        (layer, _conversions(layer, entries, prefix, targets)) for prefix, layer in layers.items()
    ]
    plans = {
        key: stored.plan(key, t, targets, exact=key in exact or not t.is_floating_point())
        for key, t in targets.items()
    }
    reads = [(key, read) for key, plan in plans.items() for read in plan]
    tensor_files.verify(read for _, read in reads)
    fp8: dict[str, torch.dtype] = {}  # the stored type of each key of FP8 values
    for key, (chunk, source, _) in reads:
        if key in exact:
            refuse_stored_nan(chunk.name, source)
            is_fp8 = source.dtype in E4M3_FORMATS
            if is_fp8 and fp8.setdefault(key, source.dtype) is not source.dtype:
                raise InputError(f"{key} is stored in both e4m3 formats; it must be in one")
    for key, (_, source, target) in reads:  # all checks came before this first change
        (target.view(source.dtype) if key in fp8 else target).copy_(source)
    for key, dtype in fp8.items():
        values, scales = (
            local_shard(targets[k])[0] for k in (key, key.removesuffix("fp8") + "scale")
        )
        if dtype is not values.dtype:  # the other format is converted together with its scales
            converted = Fp8Weights(values.view(dtype), scales).converted(values.dtype)
            values.copy_(converted.values)
            scales.copy_(converted.scales)
    for layer, own in conversions:
        _fill(layer, own)
        layer.was_loaded = True
    folders.note_loaded(path)


class _Entries(Mapping[str, Tensor]):
    """Views of the files, which are verified when they are asked for."""

    def __init__(self, stored: StoredTensors) -> None:
        self._stored, self._verified = stored, set[str]()

    def __getitem__(self, key: str) -> Tensor:
        if key not in self:
            raise KeyError(key)
        file = self._stored.chunks[key][0].file
        if key not in self._verified:
            file.verify(key)
            self._verified.add(key)
        return file.read(key)

    def __contains__(self, key: object) -> bool:
        return key in self._stored.shapes

    def __iter__(self) -> Iterator[str]:
        return iter(self._stored.shapes)

    def __len__(self) -> int:
        return len(self._stored.shapes)


def _conversions(
    layer: ExpertWeights, entries: _Entries, prefix: str, targets: dict[str, Tensor]
) -> list[tuple[int, published.Conversion]]:
    """For what is not in the layer's own form. That is taken out of `targets`."""
    checkpoint = published.Checkpoint(layer, entries, prefix)
    if not checkpoint.keys:
        if fault := find_other_format(layer, entries, prefix):
            raise InputError(fault)
        return []
    for name in checkpoint.targets():
        for head in ("", *(f"{expert}." for expert in layer.exchange.local_experts)):
            targets.pop(prefix + head + name, None)
    return checkpoint.conversions()


def _fill(layer: ExpertWeights, conversions: list[tuple[int, published.Conversion]]) -> None:
    """One projection of one expert at a time, since a rank's share may not fit on the host."""
    targets = numbering.stacked_tensors(layer)
    for expert, convert in conversions:
        for name, whole in convert().items():
            local, offsets = local_shard(targets[name])
            own = local[numbering.held_experts(layer, targets[name]).index(expert)]
            own.copy_(overlap(whole, [0] * whole.dim(), offsets[1:], own.shape))


def _list_files(path: Path) -> list[Path]:
    try:
        found = sorted(folders.list_files(path).items())
    except NotADirectoryError:
        return [path]
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}") from error
    if files := [file for name, file in found if name.endswith(".safetensors")]:
        return [file for file in files if not TENSOR_FILE.fullmatch(file.name)] or files
    raise InputError(f"path is {str(path)!r}; it must be a safetensors file or a folder of them")


def _open(path: Path, files: list[TensorFile]) -> StoredTensors:
    ours = [file for file in files if _RANK_FILE.fullmatch(file.path.name)]
    for file in ours:
        if file.metadata.get("digest") != ours[0].metadata.get("digest"):
            raise InputError(f"{ours[0].path} and {file.path} are of different saves")
    stored = StoredTensors(path)
    for file in files:
        for key in file.names:
            if key in stored.shapes:
                raise InputError(f"{key} is in {file.path} and in another file; it must be in one")
            stored.shapes[key] = file.shape(key)
            stored.chunks[key].append(Chunk(file, key, [0] * len(stored.shapes[key])))
    return stored


def _plain_state(model: nn.Module) -> dict[str, Tensor]:
    """Tensors that share the model's memory."""
    state = {plain_key(key): value for key, value in model.state_dict().items()}
    for key, value in state.items():
        if not isinstance(value, Tensor):
            raise InputError(
                f"{key} is a {type(value).__name__}; it must be a tensor. save_state takes more"
            )
    return state
