"""The cases of the self-test, in the order in which they run."""

import functools
import os
from dataclasses import replace

import torch
import torch.distributed as dist

import ep
from ep.cli.doctor import benchmark, layers
from ep.cli.doctor.findings import Case, Findings
from ep.cli.doctor.trips import Trip, fp8_cast
from ep.comm import fabric

_STATIC = Trip(static=True, tokens=(16, 5, 9))
_GRAPH = replace(_STATIC, graph=True, rounds=8)
_FP8 = ep.FP8()
_LARGE = Trip(hidden=7168, experts=256, top_k=8, tokens=(160, 150), rounds=2)


def _on_two_nodes(case: Case) -> Case:
    def run(group: ep.Group, findings: Findings) -> None:
        if group._network is not None:
            return findings.skip("all the cases span nodes here")
        if group.size == 1:
            return findings.skip("there is only one rank")
        try:
            fabric.choose_network(group.device, loopback=True)
        except ep.InputError:
            raise  # a wrong setting, not a missing library
        except ep.Error as error:
            return findings.skip(str(error))
        case(_cut_in_two(group), findings)

    return run


@functools.cache
def _cut_in_two(group: ep.Group) -> ep.Group:
    os.environ["EP_RANKS_PER_NODE"] = str((group.size + 1) // 2)  # no other group comes after it
    return ep.Group(dist.group.WORLD, group.device)


CASES: dict[str, Case] = {
    "expert layout": Trip(),
    "rank layout": Trip(layout="rank"),
    "padded layout": Trip(layout="padded"),
    "aligned groups": Trip(align=16),
    "float32": Trip(dtype=torch.float32),
    "float16": Trip(dtype=torch.float16),
    "a large batch": _LARGE,
    "combine from empty()": replace(_LARGE, from_empty=True),
    "100 calls on the same buffers": Trip(tokens=(8, 3), from_empty=True, rounds=100),
    "async calls": Trip(async_op=True),
    "odd shapes": Trip(hidden=67, experts=10, top_k=3),
    "ranks without experts": Trip(hidden=7, experts=1, top_k=2),
    "more slots than lanes": Trip(hidden=200, experts=130, top_k=70, dtype=torch.float32),
    "idle ranks": Trip(tokens=(0, 33, 0)),
    "no tokens at all": Trip(tokens=(0,)),
    "all tokens to one expert": Trip(one_expert=True),
    "static, expert layout": _STATIC,
    "static, rank layout": replace(_STATIC, layout="rank"),
    "static, padded layout": replace(_STATIC, layout="padded", tokens=(0, 7)),
    "static, a large batch": Trip(static=True, tokens=(520, 100), from_empty=True, rounds=2),
    "100 static calls": replace(_STATIC, rounds=100),
    "graph": _GRAPH,
    "graph, FP8": replace(_GRAPH, quantize=_FP8),
    "FP8": Trip(quantize=_FP8),
    "FP8, static": replace(_STATIC, layout="padded", quantize=ep.FP8(scale_layout="ue8m0")),
    "FP8 cast": fp8_cast,
    "exact": Trip(exact=True),
    "exact, static": replace(_STATIC, exact=True),
    "gradients": Trip(gradients=True, tokens=(50, 0, 64)),
    "gradients, rank layout": Trip(gradients=True, layout="rank"),
    "gradients, static": replace(_STATIC, gradients=True),
    **{f"GEMM engine {name}": functools.partial(layers.engine, name) for name in layers.ENGINES},
    "a layer and its gradients": layers.training,
    "a layer in a graph": layers.graph,
    "two nodes": _on_two_nodes(Trip(gradients=True)),
    "two nodes, FP8": _on_two_nodes(Trip(quantize=_FP8, layout="rank")),
    "two nodes, exact and static": _on_two_nodes(replace(_STATIC, exact=True)),
    "two nodes, graph": _on_two_nodes(_GRAPH),
    "benchmark, large batch": benchmark.large_batch,
    "benchmark, small batch": benchmark.small_batch,
    "benchmark, layer": benchmark.layer,
}
