"""Text, tables, progress and JSON."""

import contextlib
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

import ep
from ep.bench.bench import Report, Step

# By header: a format for a row's fields, or a function of the row.
Columns = Mapping[str, str | Callable[[Any], str]]


def say(*lines: object) -> None:
    """Without markup, so that file names and error texts are shown as they are."""
    # Open MPI gives each rank a terminal of no size, even if its own output goes to a file.
    terminal = False if "OMPI_COMM_WORLD_SIZE" in os.environ else None
    console = Console(markup=False, highlight=False, emoji=False, force_terminal=terminal)
    if not console.is_terminal:
        console.width = 160
    for line in filter(None, lines):
        console.print(line, soft_wrap=isinstance(line, str))


def table(rows: Iterable[Any], columns: Columns, text_columns: int = 1) -> Table:
    headers = (
        Column(header, justify="left" if place < text_columns else "right", overflow="fold")
        for place, header in enumerate(columns)
    )
    made = Table(*headers, box=box.SIMPLE_HEAD, pad_edge=False)
    for row in rows:
        made.add_row(*(f(row) if callable(f) else f.format_map(row) for f in columns.values()))
    return made


def megabytes(key: str) -> Callable[[Report], str]:
    return lambda row: f"{row[key] / 1e6:,.1f}"


def describe_layer(workload: Report) -> str:
    text = "{model}: hidden {hidden}, intermediate {intermediate}, {experts} experts, top-{top_k}"
    return text.format_map(workload)


def describe_run(report: Report, tokens: str = "{tokens_per_rank} tokens a rank, ") -> str:
    workload, machine = report["workload"], report["machine"]
    routing = ", {dtype}; " + tokens + "routing {routing}"
    routing += ", a token to at most {max_nodes} of the nodes" * bool(workload["max_nodes"])
    unit = "threads" if machine["device"] == "cpu" else "SMs"
    text = (
        "\n{ranks} ranks on {devices} x {device_name}; {unit} a rank: {num_sms}; kernel: {kernel}"
    )
    if machine["nodes"] > 1:
        text += "\n{nodes} nodes" + " of one machine" * (machine["machines"] == 1)
        text += ", joined by {network}"
    return (
        describe_layer(workload) + routing.format_map(workload) + text.format(unit=unit, **machine)
    )


def describe_cluster(projection: Report) -> str:
    speeds = (
        f"{link} {rate / 1e9:,g}" + " (assumed)" * (link in projection["assumed_speeds"])
        for link, rate in projection["bytes_per_second"].items()
    )
    return f"{projection['node_size']} ranks a node; GB/s a rank: {', '.join(speeds)}"


def not_measured(report: Report) -> list[str]:
    return [f"Not measured: {name}, because {why}." for name, why in report["skipped"].items()]


@contextlib.contextmanager
def progress(group: ep.Group) -> Iterator[Step]:
    """Gives a function with which rank 0 names the step under way, on standard error."""
    errors = Console(stderr=True, markup=False, highlight=False)
    if group.rank != 0:
        yield lambda step: None
    elif errors.is_terminal:
        with errors.status("starting", refresh_per_second=4) as status:
            yield lambda step: status.update(Text(step))
    else:
        yield lambda step: errors.print(f"... {step}")


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ep.Error(f"{str(path)!r} could not be written: {error.strerror}") from error


def write_json(path: Path | None, report: Report) -> None:
    """JSON has no NaN or infinity, so they become null."""
    if path is not None:
        finite = json.loads(json.dumps(report), parse_constant=lambda _: None)
        with writing(path):
            path.write_text(json.dumps(finite, indent=2) + "\n")
