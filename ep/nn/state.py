"""A whole training state on disk. torch.distributed.checkpoint shares out and reshards the tensors,
but its files are pickles, which run code when they are read, so the storage is ours."""

import contextlib
import math
import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.checkpoint import metadata as meta
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.planner import (
    LoadItemType,
    LoadPlan,
    ReadItem,
    SavePlan,
    WriteItemType,
)
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save
from torch.distributed.checkpoint.storage import StorageReader, StorageWriter, WriteResult
from torch.futures import Future

from ep.errors import Error, InputError
from ep.nn import state_files
from ep.nn.formats import conversion_fault

_T = TypeVar("_T")
_CHUNK_NAME = re.compile(r"(.*)@((?:\d{1,18},)*)", re.DOTALL)


def save_state(
    state: dict[str, Any],
    folder: str | os.PathLike[str],
    *,
    process_group: dist.ProcessGroup | None = None,
) -> None:
    """For all ranks to call. The folder's last checkpoint lasts until this one is whole."""
    folder = Path(os.path.expanduser(folder))
    with _explained(Error, f"the state cannot be saved in {folder}"):
        save(state, storage_writer=_Writer(folder), process_group=process_group)


def load_state(
    state: dict[str, Any], folder: str | os.PathLike[str], *, missing_ok: bool = False
) -> None:
    """Fills `state` without communicating. All checks come before the first change.

    With `missing_ok`, a folder that has no checkpoint yet leaves `state` as it is.
    """
    folder = Path(os.path.expanduser(folder))
    if not _has_index(folder):
        if os.path.exists(folder / ".metadata"):
            raise InputError(
                f"{folder} is in torch's own format, which can run any code when it is read. If"
                " you trust it, load it with torch.distributed.checkpoint, and call save_state"
            )
        if missing_ok:
            return
        raise InputError(f"{folder} holds no checkpoint: it has no {state_files.INDEX}")
    with contextlib.ExitStack() as stack:
        reader = _Reader(folder, stack)
        with _explained(InputError, f"{folder} does not fit this state"):
            load(state, storage_reader=reader, no_dist=True)


def _has_index(folder: Path) -> bool:
    try:
        (folder / state_files.INDEX).lstat()
    except FileNotFoundError:
        return False
    except OSError as error:
        raise InputError(f"{folder} cannot be read as a folder: {error.strerror}") from error
    return True


@contextlib.contextmanager
def _explained(kind: type[Error], what: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            yield
    except CheckpointException as error:
        cause, _ = error.failures[min(error.failures)]
        if not isinstance(cause, Exception):  # Ctrl-C
            raise cause from None
        raise (InputError if isinstance(cause, InputError) else kind)(f"{what}: {cause}") from cause


def _done(result: _T) -> Future[_T]:
    future: Future[_T] = Future()
    future.set_result(result)
    return future


def _chunk_name(index: meta.MetadataIndex) -> str:
    return f"{index.fqn}@" + "".join(f"{offset}," for offset in index.offset or ())


def _put(container: Any, path: tuple[str | int, ...], value: object) -> None:
    """The planner's own way would unpickle the value, and turn a dict's keys into text."""
    key = path[0]
    if isinstance(key, str) and key not in container:
        key = next(own for own in container if str(own) == key)
    if len(path) == 1:
        container[key] = value
    else:
        _put(container[key], path[1:], value)


class _Writer(StorageWriter):
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        self._folder.mkdir(parents=True, exist_ok=True)
        return plan

    def write_data(self, plan: SavePlan, planner: Any) -> Future[list[WriteResult]]:
        """Each result carries a value, or the name of a tensor's file."""
        values, tensors = [], {}
        for item in plan.items:
            if item.type is WriteItemType.BYTE_IO:
                value = planner.lookup_object(item.index)
                state_files.to_json(item.index.fqn, value)
                values.append(WriteResult(item.index, 0, value))
            else:  # the format takes no tensors that overlap
                tensor = planner.resolve_data(item).detach()
                tensors[item.index] = tensor.to("cpu", copy=True).contiguous()
        if not tensors:
            return _done(values)
        named = {_chunk_name(index): tensor for index, tensor in tensors.items()}
        file = state_files.write_tensors(self._folder, named)
        return _done(values + [WriteResult(index, t.nbytes, file) for index, t in tensors.items()])

    def finish(self, metadata: meta.Metadata, results: list[list[WriteResult]]) -> None:
        shapes = {
            key: list(entry.size)
            for key, entry in metadata.state_dict_metadata.items()
            if isinstance(entry, meta.TensorStorageMetadata)
        }
        written = [(r.index.fqn, r.storage_data) for of_rank in results for r in of_rank]
        files = sorted({data for key, data in written if key in shapes})
        values = {key: data for key, data in written if key not in shapes}
        state_files.write_index(self._folder, state_files.Index(files, shapes, values))

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        return plans

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None: ...

    def reset(self, checkpoint_id: object = None) -> None: ...

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: object) -> bool:
        return False


class _Reader(StorageReader):
    """Every rank checks every file's header, so a damaged checkpoint fails on all of them."""

    def __init__(self, folder: Path, stack: contextlib.ExitStack) -> None:
        self._index = state_files.read_index(folder)
        self._files: dict[str, Any] = {}
        self._chunks: dict[str, list[meta.ChunkStorageMetadata]] = {
            k: [] for k in self._index.shapes
        }
        for name in self._index.files:
            file = state_files.open_safetensors(folder / name, stack)
            for entry in file.keys():  # noqa: SIM118
                self._add_chunk(folder / name, file, entry)
        for key, shape in self._index.shapes.items():
            found = sum(math.prod(chunk.sizes) for chunk in self._chunks[key])
            if found != math.prod(shape):
                raise InputError(f"the files in {folder} hold {found} elements of {key}, a {shape}")

    def _add_chunk(self, path: Path, file: Any, entry: str) -> None:
        name = _CHUNK_NAME.fullmatch(entry)
        if name is None or name[1] not in self._chunks or entry in self._files:
            raise InputError(f"{path} holds {entry!r}, for which the index has no place")
        offsets = [int(offset) for offset in name[2].split(",")[:-1]]
        shape, sizes = self._index.shapes[name[1]], file.get_slice(entry).get_shape()
        if not len(shape) == len(offsets) == len(sizes) or any(
            size and offset + size > whole
            for offset, size, whole in zip(offsets, sizes, shape, strict=True)
        ):
            raise InputError(f"{path} holds {sizes} at {offsets} of {name[1]}, which is {shape}")
        self._files[entry] = file
        if math.prod(sizes):
            chunk = meta.ChunkStorageMetadata(torch.Size(offsets), torch.Size(sizes))
            self._chunks[name[1]].append(chunk)

    def read_metadata(self, *args: Any, **kwargs: Any) -> meta.Metadata:
        entries: dict[str, Any] = {key: meta.BytesStorageMetadata() for key in self._index.values}
        for key, shape in self._index.shapes.items():
            chunks = self._chunks[key]
            entries[key] = meta.TensorStorageMetadata(
                meta.TensorProperties(), torch.Size(shape), chunks
            )
        return meta.Metadata(entries)

    def read_data(self, plan: LoadPlan, planner: Any) -> Future[None]:
        for item in plan.items:
            self._require_same_kind(item, planner.state_dict[item.dest_index.fqn])
        for item in plan.items:
            if item.type is LoadItemType.BYTE_IO:
                key = item.dest_index.fqn
                _put(planner.original_state_dict, planner.mappings[key], self._index.values[key])
                continue
            name = _chunk_name(item.storage_index)
            ranges = zip(item.storage_offsets, item.lengths, strict=True)
            part = self._files[name].get_tensor(name)[tuple(slice(a, a + n) for a, n in ranges)]
            planner.resolve_tensor(item).detach().copy_(part)
        return _done(None)

    def _require_same_kind(self, item: ReadItem, target: object) -> None:
        key = item.dest_index.fqn
        if (item.type is LoadItemType.BYTE_IO) == isinstance(target, torch.Tensor):
            raise InputError(f"{key} is a tensor in only one of them")
        if isinstance(target, torch.Tensor):
            name = _chunk_name(item.storage_index)
            found = state_files.stored_dtype(self._files[name], name)
            if wanted := conversion_fault(
                found, target.dtype, exact=not target.is_floating_point()
            ):
                raise InputError(f"{key} has dtype {found}; it must be {wanted}")

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        return plan

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        return plans

    def set_up_storage_reader(self, metadata: object, *args: Any, **kwargs: Any) -> None: ...

    def reset(self, checkpoint_id: object = None) -> None: ...

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: object) -> bool:
        return False
