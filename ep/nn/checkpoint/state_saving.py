"""Writes a whole training state. torch.distributed.checkpoint's files are pickles, which run code
when they are read, and it keeps one rank's value of whatever has the same key on several."""

import collections
import hashlib
import json
import math
import os
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.stateful import Stateful

from ep._base.errors import InputError
from ep.nn.checkpoint import folders, state_files
from ep.nn.checkpoint.model_layers import require_no_pending_error
from ep.nn.checkpoint.state_files import INDEX, TENSOR_FILE, Index, Section
from ep.nn.checkpoint.tensor_files import checksum, local_shards, on_host, write_tensors
from ep.nn.partial_state import share_of

# What a rank has under a key: {"value": ...}, or {"shape": ..., "chunks": {name: [size, crc32]}}.
_Entry = dict[str, Any]


def save_state(
    state: dict[str, Any],
    folder: str | os.PathLike[str],
    *,
    process_group: dist.ProcessGroup | None = None,
) -> None:
    """For all ranks to call. The folder's last checkpoint lasts until this one is whole."""
    folder, ranks = Path(os.path.expanduser(folder)), folders.ranks_of_job(process_group)
    with ranks.all_or_none(f"saving in {folder}") as shared:
        require_no_pending_error(v for v in state.values() if isinstance(v, nn.Module))
        planner = DefaultSavePlanner()
        planner.set_up_planner(with_state_dicts(state))
        tensors, own = _describe(planner.state_dict)
        shared.append([own, _held(planner.state_dict.values())])
    entries, held = zip(*shared, strict=True)
    _require_all_experts(held)
    layout, digest = (
        _Layout(entries, held),
        hashlib.sha256(json.dumps(entries).encode()).hexdigest(),
    )

    def last_save() -> tuple[set[str], folders.Origin | None]:
        old = _last_index(folder)
        return (_keys(old.sections), old.origin) if old else (set(), None)

    keys = _keys(layout.sections)
    with folders.replacing(folder, ranks, keys, digest, last_save, _remove_unlisted) as (
        new,
        origin,
    ):
        checksums = {n: c[1] for entry in own.values() for n, c in entry.get("chunks", {}).items()}
        for (rank, is_common), names in layout.files.items():
            name = f"state-{uuid.uuid5(uuid.NAMESPACE_OID, f'{new.name}{rank}{is_common}').hex}"
            layout.sections[0 if is_common else 1 + rank].files.append(f"{name}.safetensors")
            if rank == ranks.rank:
                copies = {name: on_host(tensors[name]) for name in names}
                write_tensors(new / f"{name}.safetensors", copies, checksums)
        if ranks.rank == 0:
            common, *by_rank = layout.sections
            differs = any(section.shapes or section.values for section in by_rank)
            state_files.write_index(new, Index(common, by_rank if differs else [], origin))


def with_state_dicts(state: dict[str, Any]) -> dict[str, Any]:
    return {k: v.state_dict() if isinstance(v, Stateful) else v for k, v in state.items()}


def held_experts(values: Iterable[object]) -> list[int]:
    return _merged(_held(values))


def _held(values: Iterable[object]) -> list[tuple[int, list[int]]]:
    """For each kind of layer, how many experts it has, and which of them are here."""
    shares = filter(None, map(share_of, values))
    kinds = {(share.exchange.num_experts, tuple(share.experts)) for share in shares}
    return [(total, list(experts)) for total, experts in sorted(kinds)]


def _merged(held: list[tuple[int, list[int]]]) -> list[int]:
    return sorted({expert for _, experts in held for expert in experts})


def _require_all_experts(held: Iterable[list[tuple[int, list[int]]]]) -> None:
    found = collections.defaultdict(set)
    for total, experts in (kind for of_rank in held for kind in of_rank):
        found[total].update(experts)
    for total, numbers in found.items():
        if len(numbers) < total:
            raise InputError(
                f"the ranks that save hold {len(numbers)} of {total} experts; the process group"
                " must have all ranks of the exchange"
            )


def _describe(flat: dict[str, Any]) -> tuple[dict[str, Tensor], dict[str, _Entry]]:
    """This rank's chunks by name, and what the others need to know of its state."""
    tensors, entries = dict[str, Tensor](), dict[str, _Entry]()
    for key, value in flat.items():
        if not isinstance(value, Tensor):
            entries[key] = {"value": state_files.to_json(key, value)}
            continue
        chunks = {state_files.chunk_name(key, at): t for t, at in local_shards(value) if t.numel()}
        sums = {name: [t.numel(), checksum(on_host(t))] for name, t in chunks.items()}
        entries[key] = {"shape": list(value.shape), "chunks": sums}
        tensors |= chunks
    return tensors, entries


class _Layout:
    """Who writes what. Every rank works out the same."""

    def __init__(self, entries: tuple[dict[str, _Entry], ...], held: tuple[Any, ...]) -> None:
        self.sections = [Section(), *(Section(experts=_merged(of_rank)) for of_rank in held)]
        # The chunks in each file, by its writer and whether it is common to all ranks.
        self.files: dict[tuple[int, bool], list[str]] = collections.defaultdict(list)
        self._loads = [0] * len(entries)
        by_key: dict[str, dict[int, _Entry]] = collections.defaultdict(dict)
        for rank, of_rank in enumerate(entries):
            for key, entry in of_rank.items():
                by_key[key][rank] = entry
        for key, by_rank in by_key.items():
            if _is_one_value(key, list(by_rank.values())):
                self._add(self.sections[0], key, by_rank)
            else:
                for rank, entry in by_rank.items():
                    self._add(self.sections[1 + rank], key, {rank: entry})

    def _add(self, section: Section, key: str, by_rank: dict[int, _Entry]) -> None:
        first = next(iter(by_rank.values()))
        if "value" in first:
            section.values[key] = first["value"]
            return
        section.shapes[key] = first["shape"]
        holders = collections.defaultdict(list)
        for rank, entry in by_rank.items():
            for name, (size, _) in entry["chunks"].items():
                holders[name, size].append(rank)
        for (name, size), candidates in holders.items():
            writer = min(candidates, key=self._loads.__getitem__)
            self._loads[writer] += size
            self.files[writer, section is self.sections[0]].append(name)


def _is_one_value(key: str, entries: list[_Entry]) -> bool:
    """Whether the ranks hold copies or shards of one value."""
    if len({json.dumps(entry | {"chunks": None}) for entry in entries}) > 1:
        return False
    if "value" in entries[0]:
        return True
    chunks = {(name, *chunk) for entry in entries for name, chunk in entry["chunks"].items()}
    found, shape = sum(size for _, size, _ in chunks), entries[0]["shape"]
    if found < math.prod(shape):
        raise InputError(
            f"the ranks that save hold {found} elements of {key}, a {shape}; the process group must"
            " have all ranks that it is sharded over"
        )
    return found == math.prod(shape) and len(chunks) == len({name for name, *_ in chunks})


def _last_index(folder: Path) -> Index | None:
    """A damaged checkpoint may be replaced, but no other program's index."""
    names = folders.list_files(folder)
    try:
        return state_files.read_index(folder / INDEX) if INDEX in names else None
    except InputError as error:
        if isinstance(error, state_files.NewerFormat) or not any(map(TENSOR_FILE.fullmatch, names)):
            raise
    return None


def _keys(sections: list[Section]) -> set[str]:
    return {key for section in sections for key in section.shapes}


def _remove_unlisted(folder: Path) -> None:
    if (index := _last_index(folder)) and index.is_intact:
        listed = {name for section in index.sections for name in section.files}
        for path in folder.iterdir():
            if TENSOR_FILE.fullmatch(path.name) and path.name not in listed:
                path.unlink(missing_ok=True)
