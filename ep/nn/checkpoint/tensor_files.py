"""safetensors files with checksums, and the reading of any rank's part of what they hold."""

import collections
import json
import zlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from ep._base.errors import InputError
from ep.nn import numbering
from ep.nn.checkpoint import folders
from ep.nn.data_parallel import local_shard, overlap
from ep.nn.formats import conversion_fault
from ep.nn.partial_state import share_of

_CHECKSUMS = "crc32"


def on_host(tensor: Tensor) -> Tensor:
    """Always a copy, since the format takes no tensors that overlap, as tied weights do."""
    return tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)


def checksum(tensor: Tensor) -> int:
    """Of a contiguous tensor on the host."""
    header = zlib.crc32(f"{tensor.dtype}{list(tensor.shape)}".encode())
    if not tensor.numel():
        return header
    return zlib.crc32(tensor.flatten().view(torch.uint8).numpy().data, header)


def write_tensors(
    path: Path, tensors: dict[str, Tensor], checksums: Mapping[str, int], **metadata: str
) -> None:
    own = json.dumps({name: checksums[name] for name in tensors})
    metadata |= {"format": "pt", _CHECKSUMS: own}
    safetensors.torch.save_file(tensors, path, metadata=metadata)
    folders.sync(path)


def require_readable(path: Path) -> None:
    if path.exists() and not path.is_file():
        raise InputError(
            f"{path} is a {'folder' if path.is_dir() else 'pipe or device'}, not a file"
        )
    path.open("rb").close()


class TensorFile:
    """It is mapped, so `read` gives a view and reads nothing yet."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            require_readable(path)  # safetensors would call any such file missing
            self._file: Any = safetensors.safe_open(path, "pt")
            self.metadata: dict[str, str] = self._file.metadata() or {}
            self._checksums = json.loads(self.metadata.get(_CHECKSUMS, "null"))
        except OSError as error:
            raise InputError(f"{path} cannot be read: {error.strerror or error}") from error
        except (safetensors.SafetensorError, json.JSONDecodeError) as error:
            raise InputError(f"{path} is not a whole safetensors file: {error}") from error
        self.names: list[str] = self._file.keys()
        if isinstance(self._checksums, dict) and self._checksums.keys() != set(self.names):
            raise InputError(f"{path} is damaged: its tensors are not those that were saved")

    def shape(self, name: str) -> list[int]:
        return list(self._file.get_slice(name).get_shape())

    def read(self, name: str) -> Tensor:
        return cast(Tensor, self._file.get_tensor(name))

    def verify(self, name: str) -> None:
        """Files of the first release, and of other programs, have no checksums."""
        if isinstance(self._checksums, dict) and checksum(self.read(name)) != self._checksums[name]:
            raise InputError(f"{self.path} is damaged: {name} does not match its checksum")


class Chunk(NamedTuple):
    """A file's entry, and where it starts in the whole tensor."""

    file: TensorFile
    name: str
    offsets: Sequence[int]


class Read(NamedTuple):
    chunk: Chunk
    source: Tensor
    target: Tensor


def local_shards(tensor: Any) -> list[tuple[Tensor, tuple[int, ...]]]:
    if hasattr(tensor, "local_shards"):  # the older FSDP's ShardedTensor
        return [(s.tensor.detach(), tuple(s.metadata.shard_offsets)) for s in tensor.local_shards()]
    return [local_shard(tensor)]


class StoredTensors:
    """Fills tensors that are sharded in any way. Experts may be numbered on one side only."""

    def __init__(self, place: Path) -> None:
        self.shapes: dict[str, list[int]] = {}
        self.chunks: dict[str, list[Chunk]] = collections.defaultdict(list)
        self._place = place

    def plan(self, key: str, target: Tensor, wanted: Collection[str], *, exact: bool) -> list[Read]:
        """Checks the shape and the type. `wanted` has the keys of all tensors to be filled."""
        reads = [
            read
            for local, offsets in local_shards(target)
            for source in self._sources(key, target, local, offsets, wanted)
            for read in self._overlaps(key, *source)
        ]
        for read in reads:
            if needed := conversion_fault(read.source.dtype, target.dtype, exact=exact):
                raise InputError(f"{key} has dtype {read.source.dtype}; it must be {needed}")
        return reads

    def _sources(
        self,
        key: str,
        target: Tensor,
        local: Tensor,
        offsets: Sequence[int],
        wanted: Collection[str],
    ) -> list[tuple[str, list[int], Tensor, Sequence[int]]]:
        """Stored keys, each with the shape that it must have, what it fills, and from where."""
        shape = list(target.shape)
        if key in self.shapes:
            return [(key, shape, local, offsets)]
        if not shape and self.shapes.get(other := common_key(key, self.shapes)) == []:
            return [(other, shape, local, offsets)]
        for head, expert, tail in numbering.numbers_in(key):
            if head + tail in self.shapes:
                share, total = share_of(target), expert + 1
                while not share and f"{head}{total}.{tail}" in wanted:
                    total += 1
                total = share.exchange.num_experts if share else total
                return [(head + tail, [total, *shape], local[None], (expert, *offsets))]
        for head, tail in numbering.places_for_number(key) if shape else ():
            if f"{head}0.{tail}" in self.shapes:
                if (extra := f"{head}{shape[0]}.{tail}") in self.shapes:
                    raise InputError(f"{self._place} has {extra}, but {key} has {shape[0]} experts")
                rows = enumerate(local.unbind(), offsets[0])
                return [(f"{head}{e}.{tail}", shape[1:], row, offsets[1:]) for e, row in rows]
        raise missing(self._place, key)

    def _overlaps(
        self, key: str, name: str, shape: list[int], local: Tensor, offsets: Sequence[int]
    ) -> list[Read]:
        if name not in self.shapes:
            raise missing(self._place, name)
        if self.shapes[name] != shape:
            raise InputError(
                f"size mismatch: {name} in {self._place} has shape {self.shapes[name]}; it must be"
                f" {shape} to fill {key}"
            )
        reads = []
        for chunk in self.chunks[name]:
            part = overlap(local, offsets, chunk.offsets, chunk.file.shape(chunk.name))
            if part.numel():
                source = overlap(chunk.file.read(chunk.name), chunk.offsets, offsets, local.shape)
                reads.append(Read(chunk, source, part))
        if sum(read.target.numel() for read in reads) != local.numel():
            raise InputError(f"{self._place} lacks this rank's part of {name}")
        return reads


def common_key(key: str, stored: Collection[str]) -> str:
    """Finds what an optimizer keeps for all experts together, such as the step, in either form."""
    if key in stored or "state" not in key.split("."):
        return key
    return next((other for other in numbering.other_forms(key) if other in stored), key)


def missing(place: Path, key: str) -> InputError:
    return InputError(f"Missing key: {place} has no {key}; it must have all that this rank holds")


def verify(reads: Iterable[Read]) -> None:
    for file, name in dict.fromkeys(read.chunk[:2] for read in reads):
        file.verify(name)
