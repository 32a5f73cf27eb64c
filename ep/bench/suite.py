"""The parts of `ep bench`, one after another."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial

import torch

import ep
from ep.bench import exchange, ffn, host, layer
from ep.bench.all_to_all import measure_all_to_all
from ep.bench.bench import DECODE_TOKENS, Bench, Report, Step, copy_rate
from ep.bench.deepep import measure_deepep
from ep.bench.hook import measure_hook
from ep.bench.scale_model import measure_scale_model
from ep.bench.training_step import measure_training_step
from ep.testing import machine
from ep.testing.workload import Workload

PARTS: dict[str, Callable[..., None]] = {
    "rank": partial(exchange.measure_calls, layout="rank"),
    "expert": partial(exchange.measure_calls, layout="expert"),
    "exact": partial(exchange.measure_calls, layout="expert"),
    "fp8": exchange.measure_fp8,
    "masks": exchange.measure_masks,
    "backward": exchange.measure_backward,
    "host": host.measure_host,
    "overlap": exchange.measure_overlap,
    "ffn": ffn.measure_ffn,
    "layer": layer.measure_layer,
    "training": layer.measure_training,
    "transformers": measure_training_step,
    "deepep": measure_deepep,
    "hook": measure_hook,
    "torch": measure_all_to_all,
}
SLOW_ON_CPU = ("host", "ffn", "training", "transformers", "hook")


@dataclasses.dataclass(frozen=True)
class Suite:
    workload: Workload
    only: Sequence[str] | None
    sms: int | None
    static: bool | None
    local_experts: int | None  # for `ffn`, as is `rows`
    rows: int | None
    scale_model: bool = False  # in place of the parts
    replicas: int = 0  # for the scale model

    def run(self, group: ep.Group, step: Step) -> Report:
        model = partial(measure_scale_model, replicas=self.replicas)
        known: dict[str, Callable[..., None]] = (
            {"scale model": model} if self.scale_model else PARTS
        )
        is_slow = group.device.type == "cpu" and not self.only and not self.scale_model
        left_out = SLOW_ON_CPU if is_slow else ()
        parts = [part for part in known if part in (self.only or known) and part not in left_out]
        tiny = dataclasses.replace(host.WORKLOAD, dtype=self.workload.dtype)
        main = tiny if parts == ["host"] else self.workload
        static = main.tokens <= DECODE_TOKENS if self.static is None else self.static
        report: Report = {"workload": main.summary(), "static": static, "measurements": []}
        report["skipped"] = {
            p: f"on the CPU it is slow; ask for it with --only {p}" for p in left_out
        }
        step("the copy rate")
        report["copy_bytes_per_second"] = copy_rate(group)
        for part in parts:
            torch.cuda.empty_cache()  # with a new exchange, each part has the whole device
            workload = tiny if part == "host" else main
            most = workload.tokens if static or part == "host" else None
            more = (self.local_experts, self.rows, self.static) if part == "ffn" else ()
            with workload.exchange(
                group, num_sms=self.sms, max_tokens=most, exact=part == "exact"
            ) as own:
                known[part](Bench(workload, own, step, static, report), *more)
                if workload is main:
                    report["machine"] = machine.summary(group, own)
                    scratch = machine.scratch_bytes(own)
                    report["scratch_bytes"] = max(scratch, report.get("scratch_bytes", 0))
        checked = report["measurements"] + [
            report[p] for p in ("host", "scale_model", "training_step") if p in report
        ]
        checked += report.get("hook", {}).get("rows", [])
        return report | {"right": all(row["error"] <= row["tolerance"] for row in checked)}
