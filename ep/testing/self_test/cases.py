"""The cases of the self-test, in the order in which they run."""

import functools
import os
from dataclasses import dataclass, replace

import torch
import torch.distributed as dist

import ep
from ep.exchange.fp8 import native_dtype
from ep.testing import timing
from ep.testing.models import Model
from ep.testing.self_test import layers, pairs, speed
from ep.testing.self_test.findings import Case, Findings
from ep.testing.trips import Trip, make_case
from ep.testing.workload import Workload


@dataclass(frozen=True)
class Trips:
    """Each round sends new values through the same buffers, which would show an old cache line."""

    model: Model = Model(hidden=2048, intermediate=0, experts=32, top_k=4)  # noqa: RUF009
    dtype: torch.dtype = torch.bfloat16
    tokens: tuple[int, ...] = (50, 37, 70)  # by rank, again and again
    layout: str = "expert"
    align: int = 1
    one_expert: bool = False
    static: bool = False
    graph: bool = False
    quantize: ep.FP8 | None = None
    exact: bool = False
    gradients: bool = False
    async_op: bool = False
    rounds: int = 3

    def __call__(self, group: ep.Group, findings: Findings) -> None:
        if self.graph and group.device.type == "cpu":
            return findings.skip("graphs need a GPU")
        if self.quantize and native_dtype(group.device) is None:
            return findings.skip("this GPU has no FP8")
        workload, most = (
            Workload(self.model, 0, self.dtype),
            max(self.tokens) if self.static else None,
        )
        with workload.exchange(group, timeout=60, max_tokens=most, exact=self.exact) as exchange:
            (self._replay if self.graph else self._run)(exchange, findings)
            exchange.check()

    def _trip(self, exchange: ep.Exchange, findings: Findings, seed: int) -> Trip:
        tokens = [self.tokens[rank % len(self.tokens)] for rank in range(exchange.group.size)]
        case = make_case(exchange, tokens, seed=seed)
        if self.one_expert:
            case.ids = [ids.clamp(max=0) for ids in case.ids]
        if self.quantize:  # cubes spread over the format's whole range
            case.x = [x**3 for x in case.x]
        return Trip(exchange, case, self.layout, self.align, self.static, fail=findings.wrong)

    def _run(self, exchange: ep.Exchange, findings: Findings) -> None:
        for seed in range(self.rounds):
            trip = self._trip(exchange, findings, seed)
            if self.gradients:
                with torch.enable_grad():
                    trip.check_gradients()
            elif self.quantize:
                trip.check_fp8(self.quantize)
            elif self.async_op:
                trip.check_batch(batch := trip.dispatch(async_op=True).wait())
                trip.check_result(trip.combine(batch, async_op=True).wait())
            else:
                trip.run()

    def _replay(self, exchange: ep.Exchange, findings: Findings) -> None:
        held = self._trip(exchange, findings, self.rounds)

        def round_trip() -> tuple[ep.Batch, torch.Tensor]:
            batch = held.dispatch(quantize=self.quantize)
            return batch, held.combine(batch)

        replay = timing.capture(held.device, round_trip)
        for seed in range(self.rounds):
            held.load(trip := self._trip(exchange, findings, seed))
            batch, result = replay()
            trip.check_result(result)
            if self.quantize:
                trip.check_casts({"the batch": batch}, self.quantize)
            else:
                trip.check_rows(batch.x, trip.arrival.x, "batch.x")


def _on_two_nodes(case: Case, group: ep.Group, findings: Findings) -> None:
    if max(group._nodes) > 0:
        return findings.skip("all the cases span nodes here")
    if group.size == 1:
        return findings.skip("there is only one rank")
    case(_cut_in_two(group), findings)


@functools.cache
def _cut_in_two(group: ep.Group) -> ep.Group:
    os.environ["EP_RANKS_PER_NODE"] = str((group.size + 1) // 2)  # no other group comes after it
    return ep.Group(dist.group.WORLD, group.device)


_STATIC = Trips(static=True, tokens=(16, 5, 9))
_GRAPH = replace(_STATIC, graph=True, rounds=8)
_FP8 = ep.FP8()
_BETWEEN_NODES: dict[str, Case] = {
    "two nodes, every pair": pairs.check,
    "two nodes": Trips(gradients=True),
    "two nodes, FP8": Trips(quantize=_FP8, layout="rank"),
    "two nodes, exact and static": replace(_STATIC, exact=True),
    "two nodes, graph": _GRAPH,
}
PAIRS = "every pair of ranks"
CASES: dict[str, Case] = {
    PAIRS: pairs.check,
    "expert layout": Trips(),
    "rank layout": Trips(layout="rank"),
    "padded layout": Trips(layout="padded"),
    "aligned groups": Trips(align=16),
    "float32": Trips(dtype=torch.float32),
    "float16": Trips(dtype=torch.float16),
    "a large batch": Trips(Model(7168, 0, 256, 8), tokens=(160, 150), rounds=2),
    "100 calls on the same buffers": Trips(tokens=(8, 3), rounds=100),
    "async calls": Trips(async_op=True),
    "odd shapes": Trips(Model(67, 0, 10, 3)),
    "ranks without experts": Trips(Model(7, 0, 1, 2)),
    "more slots than lanes": Trips(Model(200, 0, 130, 70), torch.float32),
    "idle ranks": Trips(tokens=(0, 33, 0)),
    "no tokens at all": Trips(tokens=(0,)),
    "all tokens to one expert": Trips(one_expert=True),
    "static, expert layout": _STATIC,
    "static, rank layout": replace(_STATIC, layout="rank"),
    "static, padded layout": replace(_STATIC, layout="padded", tokens=(0, 7)),
    "static, a large batch": Trips(static=True, tokens=(520, 100), rounds=2),
    "100 static calls": replace(_STATIC, rounds=100),
    "graph": _GRAPH,
    "graph, FP8": replace(_GRAPH, quantize=_FP8),
    "FP8": Trips(quantize=_FP8),
    "FP8, static": replace(_STATIC, layout="padded", quantize=ep.FP8(scale_layout="ue8m0")),
    "FP8, scales that are powers of 2": Trips(quantize=ep.FP8(pow2=True), rounds=1),
    "exact": Trips(exact=True),
    "exact, static": replace(_STATIC, exact=True),
    "gradients": Trips(gradients=True, tokens=(50, 0, 64)),
    "gradients, rank layout": Trips(gradients=True, layout="rank"),
    "gradients, static": replace(_STATIC, gradients=True),
    **{f"GEMM engine {name}": functools.partial(layers.engine, name) for name in layers.ENGINES},
    "a layer and its gradients": layers.training,
    "a layer in a graph": layers.graph,
    **{name: functools.partial(_on_two_nodes, case) for name, case in _BETWEEN_NODES.items()},
    "benchmark, large batch": speed.large_batch,
    "benchmark, small batch": speed.small_batch,
    "benchmark, layer": speed.layer,
}
