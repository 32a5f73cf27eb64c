"""The benchmark as a bar chart."""

from pathlib import Path
from typing import Any

import ep
from ep.cli import machine, output


def check_plot_file(path: Path) -> None:
    try:
        from matplotlib.backend_bases import FigureCanvasBase
    except ImportError as error:
        raise ep.Error("--plot needs matplotlib: pip install matplotlib") from error
    formats = FigureCanvasBase.get_supported_filetypes()
    if path.suffix[1:].lower() not in formats:
        raise ep.InputError(f"--plot is {str(path)!r}; it must end in .{', .'.join(formats)}")


def plot(report: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    rows = report["measurements"]
    names = [f"{row['library']}: {row['call']}, {row['layout']} layout" for row in rows]
    times = [row["microseconds"] for row in rows]
    floors = [row["floor_microseconds"] for row in rows]
    figure = Figure(figsize=(11, 1.8 + 0.35 * len(rows)), layout="constrained")
    axes = figure.subplots()
    colours = ["tab:blue" if row["library"] == "ep" else "tab:gray" for row in rows]
    axes.bar_label(axes.barh(names, times, color=colours, log=True), fmt="{:,.0f}", padding=3)
    axes.scatter(floors, names, marker="|", s=300, color="black", label="floor", zorder=3)
    axes.set(xlabel="µs a call (lower is better)", xlim=(min(floors + times) / 2, max(times) * 2))
    axes.invert_yaxis()
    axes.legend(loc="upper right")
    title = f"{output.describe_workload(report['workload'])}\n{machine.describe(report['machine'])}"
    figure.suptitle(title, fontsize=9, parse_math=False)
    figure.savefig(path)
