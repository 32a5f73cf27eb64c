"""The tables of `ep scale`."""

from typing import Any

from ep.cli import machine, output
from ep.cli.scale.shapes import describe

_Row = dict[str, Any]
_PLACE = ("scaling", "nodes", "ranks", "tokens\na rank")
_BYTES = ("MB within\nranks", "MB between\nranks", "MB between\nnodes")
_LINKS = {"memory": "memory", "node": "in a node", "network": "network"}


def describe_workload(report: dict[str, Any]) -> str:
    workload = report["workload"]
    text = "{model}: hidden {hidden}, {experts} experts, top-{top_k}, {dtype}; routing {routing}"
    limit = ", a token to at most {max_nodes} of the nodes" if workload["max_nodes"] else ""
    return (text + limit).format(**workload)


def describe_cluster(projection: dict[str, Any]) -> str:
    speeds = (
        f"{_LINKS[link]} {rate / 1e9:,g}" + " (assumed)" * (link in projection["assumed_speeds"])
        for link, rate in projection["bytes_per_second"].items()
    )
    return f"{projection['node_size']} ranks a node; GB/s a rank: {', '.join(speeds)}"


def show(report: dict[str, Any]) -> None:
    console, rows, theirs = output.console(), report["measurements"], report["all_to_all"]
    console.print(describe_workload(report))
    console.print(f"At the most, {machine.describe(report['machine'])}")
    library = f" of {theirs['library']}" if theirs["library"] else ""
    static = "; ep's calls are static" if report["static"] else ""
    console.print(f"\nMEASURED: µs a call, beside {theirs['name']}{library}{static}")
    short = "MPI" if theirs["library"] else "torch"
    calls = [f"{side}\n{call}" for side in ("ep", short) for call in ("dispatch", "combine")]
    headers = (*_PLACE, *calls, f"{short}\n/ ep", "ep's\nefficiency")
    console.print(output.table(headers, map(_times, rows)))
    console.print("MEASURED: a dispatch's bytes over all ranks, as ep counted them, and the checks")
    headers = (*_PLACE, *_BYTES, "counts fit\nrouting", "ep's\nerror", f"{short}'s\nerror")
    console.print(output.table(headers, map(_checks, rows)))
    for row in (row for row in rows if not row["ep"]["counts_agree"]):
        console.print(
            f"With {describe(row['ranks'], row['nodes'])} ({row['scaling']}), ep counted"
            f" {row['ep']['bytes']}, but the routing implies {row['ep']['bytes_from_routing']}"
        )
    for note in report["notes"]:
        console.print(note)
    for name, reason in report["skipped"].items():
        console.print(f"Not measured: {name}, because {reason}.")

    projection = report["projection"]
    console.print("\nPROJECTION, NOT MEASURED: the fewest µs that a dispatch or a combine can take")
    console.print(describe_cluster(projection))
    headers = (*_PLACE, *_BYTES, "ep's\nbound", "set by", "all-to-all's\nbound")
    console.print(output.table(headers, map(_bounds, projection["bounds"])))
    console.print("Latency and contention in switches are left out, and decide small batches.")
    if (experts := report["workload"]["experts"]) < projection["bounds"][-1]["ranks"]:
        console.print(f"Ranks beyond the first {experts} hold no expert.")
    console.print(
        "OK: all results and counts are right"
        if report["right"]
        else f"WRONG: see the checks (the limit for an error is {report['tolerance']:.0e})"
    )


def round_trip(side: _Row) -> float:
    return float(side["dispatch_microseconds"] + side["combine_microseconds"])


def _place(row: _Row) -> list[str]:
    return [row["scaling"], *(f"{row[key]:,}" for key in ("nodes", "ranks", "tokens_per_rank"))]


def _megabytes(by_link: dict[str, float]) -> list[str]:
    return [f"{size / 1e6:,.1f}" for size in by_link.values()]


def _times(row: _Row) -> list[str]:
    sides = row["ep"], row["all_to_all"]
    times = (side[f"{call}_microseconds"] for side in sides for call in ("dispatch", "combine"))
    return [
        *_place(row),
        *(f"{time:,.0f}" for time in times),
        f"{round_trip(sides[1]) / round_trip(sides[0]):.2f}",
        f"{row['efficiency']:.0%}",
    ]


def _checks(row: _Row) -> list[str]:
    return [
        *_place(row),
        *_megabytes(row["ep"]["bytes"]["dispatch"]),
        "yes" if row["ep"]["counts_agree"] else "NO",
        *(f"{row[side]['error']:.0e}" for side in ("ep", "all_to_all")),
    ]


def _bounds(row: _Row) -> list[str]:
    return [
        *_place(row),
        *_megabytes(row["bytes"]),
        f"{row['bound_microseconds']:,.1f}",
        row["bound_by"],
        f"{row['all_to_all_bound_microseconds']:,.1f}",
    ]
