"""One layer: its error, the time of each phase, and each rank's load."""

import ep
from ep.bench.balance import plan_balance
from ep.bench.bench import Report, Step
from ep.gemm import ffn
from ep.gemm.activations import Activation
from ep.moe.operands import groups_of
from ep.testing import machine, timing
from ep.testing.gloo import gather
from ep.testing.layers import relative_error
from ep.testing.workload import Workload


def measure_phases(workload: Workload, replicas: int, group: ep.Group, step: Step) -> Report:
    if text := machine.shortage(group, workload.layer_bytes(group.size)):
        raise ep.InputError(f"{text}; choose a smaller --model or fewer --tokens")
    with workload.exchange(group, replicas=replicas) as exchange:
        step("running the layer")
        experts, inputs = workload.experts(exchange), workload.inputs(group)
        result = experts(*inputs)
        near, far = exchange.traffic(over="node"), exchange.traffic(over="network")
        step("computing the reference")
        error = max(gather(relative_error(result, workload.reference(*inputs))))

        step("timing the phases")
        batch = exchange.dispatch(*inputs)
        y, counts = exchange.empty(batch.route), batch.counts.tolist()
        network = ffn.Network(experts.gate_up_proj, experts.down_proj, Activation("swiglu"))
        groups = groups_of(exchange._layer, batch.route.plan, batch.route.host_counts)
        phases = {
            "dispatch": lambda _: exchange.dispatch(*inputs),
            "experts": lambda _: ffn.feed_forward(batch.x, network, groups, y),
            "combine": lambda _: exchange.combine(y, batch.route, weights=batch.weights),
            "whole layer": lambda _: experts(*inputs),
        }
        load = {
            "rank": group.rank,
            "node": group._nodes[group.rank],
            "experts": len(counts),
            "tokens_received": int(batch.rank_counts.sum()),
            "rows": sum(counts),
            "rows_computed": int(experts.rank_load[group.rank]),
            "busiest_expert_rows": max(counts, default=0),
            "bytes_sent": near.dispatched * workload.row_bytes,
            "bytes_sent_between_nodes": far.dispatched * workload.row_bytes,
        }
        return {
            "workload": workload.summary(),
            "machine": machine.summary(group, exchange),
            "error": error,
            "tolerance": workload.tolerance,
            "microseconds": {
                n: timing.time_calls(group.device, c) * 1e6 for n, c in phases.items()
            },
            "load": gather(load),
            "replicas": replicas,
            "balance": plan_balance(workload, exchange),
            "right": error <= workload.tolerance,
        }
