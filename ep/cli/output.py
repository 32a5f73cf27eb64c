"""Tables, progress and JSON. Only rank 0 prints."""

import contextlib
import json
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

import ep


def console() -> Console:
    # No markup: file names and error texts are shown as they are.
    # Open MPI gives each rank a terminal of no size, even if its own output goes to a file.
    terminal = False if "OMPI_COMM_WORLD_SIZE" in os.environ else None
    plain = Console(markup=False, highlight=False, emoji=False, force_terminal=terminal)
    if not plain.is_terminal:
        plain.width = 160
    return plain


def table(headers: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int = 1) -> Table:
    made = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for index, header in enumerate(headers):
        made.add_column(
            header, justify="left" if index < text_columns else "right", overflow="fold"
        )
    for row in rows:
        made.add_row(*row)
    return made


def describe_workload(summary: dict[str, Any]) -> str:
    return (
        "{model}: hidden {hidden}, intermediate {intermediate}, {experts} experts, top-{top_k},"
        " {dtype}; {tokens_per_rank} tokens a rank, routing {routing}"
    ).format(**summary)


@contextlib.contextmanager
def progress(group: ep.Group) -> Iterator[Callable[[str], None]]:
    """Gives a function that names the step under way, on standard error."""
    errors = Console(stderr=True, markup=False, highlight=False)
    if group.rank != 0:
        yield lambda step: None
    elif errors.is_terminal:
        with errors.status("starting", refresh_per_second=4) as status:
            yield lambda step: status.update(Text(step))
    else:
        yield lambda step: errors.print(f"... {step}")


def write_json(path: Path | None, report: dict[str, Any]) -> None:
    def plain(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: plain(item) for key, item in value.items()}
        if isinstance(value, list):
            return [plain(item) for item in value]
        return None if isinstance(value, float) and not math.isfinite(value) else value

    if path is not None:
        try:
            path.write_text(json.dumps(plain(report), indent=2) + "\n")
        except OSError as error:
            raise ep.Error(f"{str(path)!r} could not be written: {error.strerror}") from error
