"""Reads and merges plan files. What an entry means is left to its reader."""

import itertools
import json
import os
import secrets
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import filelock

from ep._base.errors import InputError
from ep.gemm.planning import notes

FORMAT = "ep-gemm-plans"
VERSION = 1
TABLES = ("plans", "algorithms")

_HEAD = f'{{\n  "format": "{FORMAT}",\n'
_LOCK_SECONDS = 60
_MAX_BYTES = 256 << 20

Record = dict[str, Any]


@dataclass
class Section:
    """One machine's entries, by their table and `canonical` GEMM."""

    machine: Record
    entries: dict[tuple[str, str], Record] = field(default_factory=dict)


class Foreign(ValueError):
    """A file that is not ours to change."""


class Damaged(ValueError):
    """A plan file that cannot be understood."""


def canonical(value: Record) -> str:
    return json.dumps(value, sort_keys=True)


def require_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike) or not isinstance(text := os.fspath(path), str):
        raise InputError(f"path is {path!r}; it must be a string or a Path")
    if not text or "\0" in text or text.endswith("/"):
        raise InputError(f"path is {path!r}; it must name a file")
    return Path(os.path.expanduser(text))


def read(path: Path) -> dict[str, Section]:
    """Sections by their `canonical` machine.

    Raises:
        OSError, Foreign, Damaged: with the cause.
    """
    if path.exists() and not path.is_file():
        raise OSError("it is not a regular file")
    if (size := path.stat().st_size) > _MAX_BYTES:
        raise Foreign(f"it has {size:,} bytes, and a plan file has at most {_MAX_BYTES:,}")
    data = path.read_bytes()
    text = data.decode(json.detect_encoding(data), errors="replace")
    if not text.strip():
        return {}
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        start, head = "".join(text[:1000].split()), "".join(_HEAD.split())
        if f'"format":"{FORMAT}"' in start or head.startswith(start):
            raise Damaged(f"it is cut short or is not valid JSON ({error})") from error
        raise Foreign("it is not a plan file") from error
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise Foreign("it is not a plan file")
    version = document.get("version")
    if type(version) is not int or version < 1:
        raise Damaged(f"its version is {version!r}")
    if version > VERSION:
        raise Foreign(f"it has format version {version}, and this release knows only {VERSION}")
    sections: dict[str, Section] = {}
    for part in _records(document.get("machines"), "machines", "machine"):
        section = sections.setdefault(canonical(part["machine"]), Section(part["machine"]))
        for table in TABLES:
            for entry in _records(part.get(table, []), table, "product"):
                section.entries[table, canonical(entry["product"])] = entry
    return sections


def _records(value: object, name: str, key: str) -> list[Record]:
    if not isinstance(value, list) or not all(
        isinstance(item, dict) and isinstance(item.get(key), dict) for item in value
    ):
        raise Damaged(f'"{name}" is not a list of objects that each have a "{key}"')
    return value


def merge(path: Path, newer: list[Section], older: list[Section]) -> None:
    """`newer` entries replace the file's, and `older` ones only fill its gaps.

    Raises:
        InputError: if the file cannot be written, or is not ours to change.
    """
    try:
        if path.exists() and not path.is_file():
            raise OSError("it is not a regular file")
        if path.exists() and not os.access(path, os.W_OK):  # replacing it would not ask
            raise OSError("it is read-only")
        target = Path(os.path.realpath(path))  # a link stays a link
        target.parent.mkdir(parents=True, exist_ok=True)
        # The lock stays behind, and must not shut out the other users of a shared file.
        lock = target.with_name(f".{target.name}.lock")
        with filelock.FileLock(lock, timeout=_LOCK_SECONDS, mode=0o666):
            merged: dict[str, Section] = {}
            for section in (*older, *_read_to_replace(target), *newer):
                into = merged.setdefault(canonical(section.machine), Section(section.machine))
                into.entries.update(section.entries)
            _replace(target, _text([merged[key] for key in sorted(merged)]))
    except (OSError, Foreign) as error:  # a lock's timeout is an OSError too
        raise InputError(f"cannot save plans to {path}: {error}. It was left as it is") from error


def _read_to_replace(path: Path) -> list[Section]:
    try:
        return list(read(path).values())
    except FileNotFoundError:
        return []
    except Damaged as error:
        names = (path.with_name(f"{path.name}.damaged-{number}") for number in itertools.count(1))
        aside = next(name for name in names if not os.path.lexists(name))
        shutil.copy2(path, aside)
        notes.note(f"{path} is started afresh, since {error}. Its text is kept in {aside}")
        return []


def _text(sections: list[Section]) -> str:
    """An entry a line and in a fixed order, for the sake of version control."""
    parts = []
    for section in sections:
        members = [f'      "machine": {json.dumps(section.machine)}']
        for table in TABLES:
            keys = sorted(key for key in section.entries if key[0] == table)
            lines = ",".join(f"\n        {json.dumps(section.entries[key])}" for key in keys)
            members.append(f'      "{table}": [{lines}\n      ]')
        parts.append("\n    {\n" + ",\n".join(members) + "\n    }")
    return f'{_HEAD}  "version": {VERSION},\n  "machines": [{",".join(parts)}\n  ]\n}}\n'


def _replace(path: Path, text: str) -> None:
    """Readers take no lock: they see the old file or the new one."""
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        with draft.open("x", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
