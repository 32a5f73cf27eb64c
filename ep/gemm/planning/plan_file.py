"""Reads and merges plan files. What an entry means is left to its reader."""

import itertools
import json
import os
import secrets
import shutil
from pathlib import Path
from typing import Any

import filelock

from ep._base.errors import InputError
from ep.gemm.planning import settings

FORMAT = "ep-gemm-plans"
VERSION = 1
TABLES = ("plans", "algorithms")

_HEAD = f'{{"format":"{FORMAT}",'
_LOCK_SECONDS = 60
_MAX_BYTES = 256 << 20

Record = dict[str, Any]
# By their machine, their table and their key. The first and the last are in JSON.
Entries = dict[tuple[str, str, str], Record]


class Foreign(ValueError):
    """A file that is not ours to change."""


class Damaged(ValueError):
    """A plan file that cannot be understood."""


def place_of(machine: Record, table: str, key: Record) -> tuple[str, str, str]:
    return json.dumps(machine, sort_keys=True), table, json.dumps(key, sort_keys=True)


def require_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike) or not isinstance(text := os.fspath(path), str):
        raise InputError(f"path is {path!r}; it must be a string or a Path")
    if not text or "\0" in text or text.endswith("/"):
        raise InputError(f"path is {path!r}; it must name a file")
    return Path(os.path.expanduser(text))


def read(path: Path) -> Entries:
    """Raises an OSError, Foreign or Damaged, with the cause."""
    if path.exists() and not path.is_file():
        raise OSError("it is not a regular file")
    if (size := path.stat().st_size) > _MAX_BYTES:
        raise Foreign(f"it has {size:,} bytes, and a plan file has at most {_MAX_BYTES:,}")
    data = path.read_bytes()
    try:
        document = json.loads(data)
    except (ValueError, RecursionError) as error:
        start = "".join(data.decode("utf-8-sig", "replace").lstrip()[:1000].split())
        if not start:
            return {}
        if _HEAD[1:-1] in start or _HEAD.startswith(start):
            raise Damaged(f"it is cut short or is not valid JSON ({error})") from error
        raise Foreign("it is not a plan file") from error
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise Foreign("it is not a plan file")
    version = document.get("version")
    if type(version) is not int or version < 1:
        raise Damaged(f"its version is {version!r}")
    if version > VERSION:
        raise Foreign(f"it has format version {version}, and this release knows only {VERSION}")
    return {
        place_of(part["machine"], table, entry["product"]): entry
        for part in _records(document.get("machines"), "machines", "machine")
        for table in TABLES
        for entry in _records(part.get(table, []), table, "product")
    }


def _records(value: object, name: str, key: str) -> list[Record]:
    if not isinstance(value, list) or not all(
        isinstance(item, dict) and isinstance(item.get(key), dict) for item in value
    ):
        raise Damaged(f'"{name}" is not a list of objects that each have a "{key}"')
    return value


def merge(path: Path, newer: Entries, older: Entries) -> None:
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
            _replace(target, _text(older | _read_to_replace(target) | newer))
    except (OSError, Foreign) as error:  # a lock's timeout is an OSError too
        raise InputError(f"cannot save plans to {path}: {error}. It was left as it is") from error


def _read_to_replace(path: Path) -> Entries:
    try:
        return read(path)
    except FileNotFoundError:
        return {}
    except Damaged as error:
        names = (path.with_name(f"{path.name}.damaged-{number}") for number in itertools.count(1))
        aside = next(name for name in names if not os.path.lexists(name))
        shutil.copy2(path, aside)
        settings.warn(f"{path} is started afresh, since {error}. Its text is kept in {aside}")
        return {}


def _text(entries: Entries) -> str:
    """In a fixed order, for the sake of version control."""
    parts: dict[str, Record] = {}
    for (machine, table, _), entry in sorted(entries.items()):
        if machine not in parts:
            parts[machine] = {"machine": json.loads(machine), **{name: [] for name in TABLES}}
        parts[machine][table].append(entry)
    document = {"format": FORMAT, "version": VERSION, "machines": list(parts.values())}
    return json.dumps(document, indent=2) + "\n"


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
