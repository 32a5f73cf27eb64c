"""The table of `ep gemm`."""

import itertools
from typing import Any

from ep.cli import output
from ep.cli.gemm.measure import Row, title

_HEADERS = ("engine", "traits", "µs", "TFLOP/s", "GB/s", "error", "limit")


def show(report: dict[str, Any]) -> None:
    console, rows, workload = output.console(), report["measurements"], report["workload"]
    is_model = "model" in workload
    console.print(_describe_model(workload) if is_model else _describe_product(workload, rows[0]))
    console.print(_describe_method(report))
    if is_model:
        for call, own in itertools.groupby(rows, _describe_call):
            cells = [[title(row), f"{row['n']} x {row['k']}", *_measured(row)] for row in own]
            console.print(call, output.table(("product", "n x k", *_HEADERS), cells, 4))
    else:
        console.print(output.table(_HEADERS, map(_measured, rows), text_columns=2))
    if workload.get("sparse"):
        console.print("The weights are pruned to 2:4. TFLOP/s count the zeros too.")
    if report["newly_tuned"] is not None:
        file = report["plan_file"]
        kept = f"all are in {file}" if file else "give --plans to keep them"
        console.print(f"New tuned plans: {report['newly_tuned']}; {kept}", soft_wrap=True)
    for row in rows:
        if row["stray_writes"]:
            console.print(
                f"{row['engine']} wrote {row['stray_writes']:,} values outside its result"
            )
    wrong = dict.fromkeys(row["engine"] for row in rows if row["right"] is False)
    if wrong:
        console.print(f"WRONG: the results of {', '.join(wrong)}")
    else:
        console.print("OK: all results agree with f64" if report["right"] else "Not verified")


def _describe_model(workload: dict[str, Any]) -> str:
    return (
        "{model}: hidden {hidden}, intermediate {intermediate}, {experts} experts, top-{top_k},"
        " {types}; ranks: {ranks}"
    ).format(**workload)


def _describe_product(workload: dict[str, Any], row: Row) -> str:
    least, most = min(workload["counts"]), max(workload["counts"])
    rows = f"{most:,}" if least == most else f"{least:,} to {most:,}"
    where = "device" if row["static"] else "host"
    return (
        f"{title(row)}: {row['experts']} x {rows} rows, n {row['n']}, k {row['k']},"
        f" {workload['types']}; {workload['init']} values, counts on the {where}"
    )


def _describe_method(report: dict[str, Any]) -> str:
    ranks = report["machine"]["ranks"]
    parts = [report["machine"]["device_name"], "cold caches"]
    if report["graph"]:
        parts.append("from a graph")
    if ranks > 1 and "model" not in report["workload"]:
        parts.append(f"the slowest of {ranks} ranks")
    return "; ".join(parts)


def _describe_call(row: Row) -> str:
    text = "{tokens:,} tokens a rank, {pass}: {rows:,} rows on {experts} experts".format(**row)
    return f"{text}, static" if row["static"] else text


def _measured(row: Row) -> list[str]:
    traits = (
        f"{name}={'x'.join(map(str, value)) if isinstance(value, tuple) else value}"
        for name, value in row["traits"].items()
    )
    checked = row["right"] is not None
    return [
        row["engine"] + " (tuned)" * row["tuned"],
        " ".join(traits),
        f"{row['microseconds']:,.1f}",
        _rate(row["teraflops"]),
        _rate(row["gigabytes_per_second"]),
        *(f"{row[name]:.1e}" if checked else "-" for name in ("error", "tolerance")),
    ]


def _rate(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
