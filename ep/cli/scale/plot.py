"""Scaling as a chart: what was measured above, and the projection below, on axes of its own."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import ep
from ep.cli import machine
from ep.cli.scale.report import describe_cluster, describe_workload, round_trip

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_Rows = list[dict[str, Any]]
_MARKERS = "osD^vP*X"


def plot(report: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    scalings = list(dict.fromkeys(row["scaling"] for row in report["measurements"]))
    figure = Figure(figsize=(12, 9.5), layout="constrained")
    grid = figure.subplots(2, len(scalings), squeeze=False)
    tokens = report["workload"]["tokens_per_rank"]
    for scaling, above, below in zip(scalings, *grid, strict=True):
        name = f"{scaling} scaling, {tokens:,} tokens {'a rank' if scaling == 'weak' else 'in all'}"
        measured, projected = (
            [row for row in rows if row["scaling"] == scaling]
            for rows in (report["measurements"], report["projection"]["bounds"])
        )
        _measured(above, measured, report["all_to_all"]["name"])
        _label(above, measured, f"Measured: {name}", "µs for dispatch and combine")
        _projected(below, projected)
        _label(below, projected, f"PROJECTION, not measured: {name}", "least µs for either call")
    heading = (describe_workload(report), machine.describe(report["machine"]), *report["notes"])
    figure.suptitle("\n".join(heading), fontsize=9, parse_math=False)
    figure.supxlabel(f"Projected for {describe_cluster(report['projection'])}", fontsize=9)
    try:
        figure.savefig(path)
    except OSError as error:
        raise ep.Error(f"{str(path)!r} could not be written: {error.strerror}") from error


def _measured(axes: "Axes", rows: _Rows, theirs: str) -> None:
    """A line for each node count, or just one if no rank count has several."""
    series: dict[str, _Rows] = {}
    apart = len({row["ranks"] for row in rows}) < len(rows)
    for row in rows:
        nodes = f", {row['nodes']} node{'s' * (row['nodes'] > 1)}"
        series.setdefault(nodes if apart else "", []).append(row)
    for side, name, colour in (("ep", "ep", "tab:blue"), ("all_to_all", theirs, "tab:gray")):
        for number, (nodes, own) in enumerate(series.items()):
            ranks, times = [row["ranks"] for row in own], [round_trip(row[side]) for row in own]
            marker = _MARKERS[number % len(_MARKERS)]
            axes.plot(ranks, times, marker=marker, color=colour, label=name + nodes)


def _projected(axes: "Axes", rows: _Rows) -> None:
    ranks = [row["ranks"] for row in rows]
    for key, name, colour in (
        ("bound_microseconds", "ep's bound", "tab:blue"),
        ("all_to_all_bound_microseconds", "an all-to-all's bound", "tab:gray"),
    ):
        times = [row[key] for row in rows]
        axes.plot(ranks, times, "o--", color=colour, fillstyle="none", label=f"{name}, projected")
    axes.set_facecolor("oldlace")


def _label(axes: "Axes", rows: _Rows, title: str, unit: str) -> None:
    from matplotlib.ticker import LogLocator, NullFormatter

    axes.set_title(title, fontsize=10)
    axes.set(xlabel="ranks", ylabel=unit, xscale="log", yscale="log")
    ranks = sorted({row["ranks"] for row in rows})
    axes.set_xticks(ranks, map(str, ranks))
    axes.set_xticks([], minor=True)
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_major_formatter("{x:,.10g}")
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.grid(alpha=0.3)
    axes.legend(fontsize=8)
