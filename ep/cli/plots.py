"""The charts of `ep run`, `ep bench` and `ep scale`. Only they need matplotlib."""

import itertools
from pathlib import Path
from typing import Any

import ep
from ep.bench.balance import over_mean
from ep.bench.bench import Report
from ep.bench.scale.measure import round_trip
from ep.cli.output import describe_cluster, describe_run, writing


def require_format(path: Path | None) -> None:
    if path is not None:
        formats = _figure(1, 1).canvas.get_supported_filetypes()
        if path.suffix[1:].lower() not in formats:
            raise ep.InputError(f"--plot is {str(path)!r}; it must end in .{', .'.join(formats)}")


def _figure(width: float, height: float) -> Any:
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ep.Error("--plot needs matplotlib: pip install matplotlib") from error
    return Figure(figsize=(width, height), layout="constrained")


def _save(figure: Any, path: Path, *title: str) -> None:
    figure.suptitle("\n".join(title), fontsize=9, parse_math=False)
    with writing(path):
        figure.savefig(path)


def plot_balance(report: Report, path: Path) -> None:
    balance, figure = report["balance"], _figure(10, 6)
    shares = [[over_mean(layer[key]) for layer in balance["layers"]] for key in ("before", "after")]
    spread = max(max(abs(share - 1) for layer in shares[0] for share in layer), 0.1)
    titles = "Without replicas", f"Planned with replicas={balance['replicas']}"
    for axes, values, title in zip(pair := figure.subplots(1, 2), shares, titles, strict=True):
        image = axes.imshow(values, "RdBu_r", aspect="auto", vmin=1 - spread, vmax=1 + spread)
        axes.set(title=title, xlabel="rank", ylabel="layer")
        axes.locator_params(integer=True, min_n_ticks=1)
    figure.colorbar(image, ax=pair, label="rows over the layer's mean")
    _save(figure, path, describe_run(report))


def plot_bench(report: Report, path: Path) -> None:
    if not (rows := report["measurements"]):
        return
    names = [f"{row['library']}: {row['call']}, {row['layout']} layout" for row in rows]
    times, floors = ([row[key] for row in rows] for key in ("microseconds", "floor_microseconds"))
    axes = (figure := _figure(11, 1.8 + 0.35 * len(rows))).subplots()
    colours = ["tab:blue" if row["library"] == "ep" else "tab:gray" for row in rows]
    axes.bar_label(axes.barh(names, times, color=colours, log=True), fmt="{:,.0f}", padding=3)
    axes.scatter(floors, names, marker="|", s=300, color="black", label="floor", zorder=3)
    axes.set(xlabel="µs a call (lower is better)", xlim=(min(floors + times) / 2, max(times) * 2))
    axes.invert_yaxis()
    axes.legend(loc="upper right")
    _save(figure, path, describe_run(report))


def plot_scaling(report: Report, path: Path) -> None:
    """What was measured is above, and the projection below, on axes of its own."""
    scalings = list(dict.fromkeys(row["scaling"] for row in report["measurements"]))
    figure, tokens = _figure(12, 9.5), report["workload"]["tokens_per_rank"]
    grid = figure.subplots(2, len(scalings), squeeze=False)
    for scaling, above, below in zip(scalings, *grid, strict=True):
        name = f"{scaling} scaling, {tokens:,} tokens {'a rank' if scaling == 'weak' else 'in all'}"
        measured, projected = (
            [row for row in rows if row["scaling"] == scaling]
            for rows in (report["measurements"], report["projection"]["bounds"])
        )
        _measured(above, measured, report["all_to_all"]["name"])
        _label(above, measured, f"Measured: {name}", "µs for dispatch and combine")
        for key, label, colour in (
            ("", "ep", "tab:blue"),
            ("all_to_all_", "all-to-all", "tab:gray"),
        ):
            points = [(row["ranks"], row[f"{key}bound_microseconds"]) for row in projected]
            style = {"color": colour, "fillstyle": "none", "label": f"{label}: projected bound"}
            below.plot(*zip(*points, strict=True), "o--", **style)
        below.set_facecolor("oldlace")
        _label(below, projected, f"PROJECTION, not measured: {name}", "least µs for either call")
    figure.supxlabel(f"Projected for {describe_cluster(report['projection'])}", fontsize=9)
    _save(figure, path, describe_run(report, tokens=""), *report["notes"])


def _measured(axes: Any, rows: list[Report], theirs: str) -> None:
    """A line for each node count, or just one if no rank count has several."""
    series: dict[str, list[Report]] = {}
    apart = len({row["ranks"] for row in rows}) < len(rows)
    for row in rows:
        series.setdefault(f", nodes: {row['nodes']}" * apart, []).append(row)
    for side, name, colour in (("ep", "ep", "tab:blue"), ("all_to_all", theirs, "tab:gray")):
        for (nodes, own), marker in zip(series.items(), itertools.cycle("osD^vP*X")):
            ranks, times = [row["ranks"] for row in own], [round_trip(row[side]) for row in own]
            axes.plot(ranks, times, marker=marker, color=colour, label=name + nodes)


def _label(axes: Any, rows: list[Report], title: str, unit: str) -> None:
    axes.set_title(title, fontsize=10)
    axes.set(xlabel="ranks", ylabel=unit, xscale="log", yscale="log")
    ranks = sorted({row["ranks"] for row in rows})
    axes.set_xticks(ranks, map(str, ranks))
    axes.set_xticks([], minor=True)
    axes.yaxis.get_major_locator().set_params(subs=(1, 2, 5))
    axes.yaxis.set_major_formatter("{x:,.10g}")
    axes.yaxis.set_minor_formatter("")
    axes.grid(alpha=0.3)
    axes.legend(fontsize=8)
