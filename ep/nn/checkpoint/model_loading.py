"""Fills a model from safetensors files, ep's own or published ones."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor, nn

from ep._base.errors import InputError
from ep.gemm.quantized import E4M3_FORMATS, Fp8Weights
from ep.nn import numbering, published
from ep.nn.checkpoint import folders, tensor_files
from ep.nn.checkpoint.model_layers import (
    layers_by_prefix,
    plain_key,
    require_off_meta,
    unwrapped,
)
from ep.nn.checkpoint.state_files import TENSOR_FILE
from ep.nn.checkpoint.tensor_files import Chunk, StoredTensors, TensorFile
from ep.nn.conversion import refuse_stored_nan
from ep.nn.data_parallel import local_shard, overlap
from ep.nn.loading import find_other_format
from ep.nn.weights import ExpertWeights

RANK_FILE = re.compile(r"rank-\d+-of-(\d+)\.safetensors")


@torch.no_grad()
def load_safetensors(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Fills `model` from a file, or a folder of them, reading only what this rank needs.

    Experts may be stored by number, as whole [E, ...] tensors, or as models are published. Other
    entries are ignored.
    """
    model, path = unwrapped(model), Path(os.path.expanduser(path))
    stored = open_files(path)
    require_off_meta(model)
    targets, layers = plain_state(model), layers_by_prefix(model)
    exact = {
        key
        for prefix, layer in layers.items()
        for name in layer._exact_names()
        for key in (prefix + name, *(f"{prefix}{e}.{name}" for e in layer.local_experts))
    }
    entries = Entries(stored)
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
    for layer in layers.values():
        layer._placement.drop_outdated_copies()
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


class Entries(Mapping[str, Tensor]):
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
    layer: ExpertWeights, entries: Entries, prefix: str, targets: dict[str, Tensor]
) -> list[tuple[int, published.Conversion]]:
    """For what is not in the layer's own form. That is taken out of `targets`."""
    checkpoint = published.Checkpoint(layer, entries, prefix)
    if not checkpoint.keys:
        if fault := find_other_format(layer, entries, prefix):
            raise InputError(fault)
        return []
    for name in checkpoint.targets():
        for head in ("", *(f"{expert}." for expert in layer.local_experts)):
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


def open_files(path: Path) -> StoredTensors:
    files = [TensorFile(file) for file in _list_files(path)]
    ours = [file for file in files if RANK_FILE.fullmatch(file.path.name)]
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


def plain_state(model: nn.Module) -> dict[str, Tensor]:
    """Tensors that share the model's memory."""
    state = {plain_key(key): value for key, value in model.state_dict().items()}
    for key, value in state.items():
        if not isinstance(value, Tensor):
            raise InputError(
                f"{key} is a {type(value).__name__}; it must be a tensor. save_state takes more"
            )
    return state
