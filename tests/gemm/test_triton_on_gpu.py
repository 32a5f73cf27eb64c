"""Each feature of the Triton engine once on a GPU. Every case compiles a kernel or two."""

import pytest
import torch
from cases import Case, Operands, check, groups_of
from support.environment import gpu_only
from support.pool import on_ranks

from ep.exchange.fp8 import native_dtype
from ep.gemm import unfused
from ep.gemm.activations import Activation
from ep.gemm.engine import Traits
from ep.gemm.portable.engine import TritonEngine
from ep.gemm.unfused import sum_rows

pytestmark = gpu_only

F16, F32 = torch.float16, torch.float32
SWIGLU = Activation("swiglu")
CLAMPED = Activation("clamped_glu", interleaved=True)
DECODE = {"counts": (33, 0, 70, 25), "inputs": 1024, "outputs": 512}
MANY = {"counts": (130, 0, 1100), "on_host": True, "gap": 16}
ODD = {"inputs": 37, "outputs": 86, "gap": 3}
CASES = {
    "fused": ({**MANY, "activation": SWIGLU, "keep": True, "bias": True}, {}),
    "few_rows": ({"activation": Activation("geglu"), "dtype": F16}, {"scheduler": "tiles"}),
    "backward": ({**MANY, "activation": CLAMPED, "backward": True, "transposed": True}, {}),
    "odd_f32": ({**ODD, "activation": Activation("relu2"), "dtype": F32, "bias": True}, {}),
    "split": ({"activation": Activation("geglu_tanh"), "backward": True}, {"split_k": 3}),
    "weights": ({**MANY, "weight_gradient": True}, {}),
    "split_weights": ({**ODD, "counts": (0, 1, 70), "weight_gradient": True}, {"split_k": 2}),
    "fp8": ({**DECODE, "weights": "fp8", "activation": SWIGLU}, {}),
    "fp8_rows": ({**DECODE, "weights": "fp8", "fp8_rows": "column", "bias": True}, {}),
    "few_fp8_rows": ({"weights": "fp8", "fp8_rows": "row", "activation": CLAMPED}, {}),
    "int4": ({**DECODE, "weights": "int4", "activation": SWIGLU}, {"tile": (64, 256, 64)}),
    "odd_int4": ({"weights": "int4", "inputs": 288, "group": 32, "dtype": F16}, {}),
    "mxfp4": ({"weights": "mxfp4", "inputs": 288, "activation": Activation("situ")}, {}),
}


@pytest.mark.parametrize(("options", "requested"), CASES.values(), ids=CASES)
@on_ranks(1)
def test_gemms(group, options, requested):
    fp8 = native_dtype(group.device) or torch.float8_e4m3fn
    check(TritonEngine(), group.device, Case(fp8=fp8, **options), Traits(**requested))


@on_ranks(1)
def test_a_graph_with_an_activation_pass_serves_any_counts(group):
    engine = TritonEngine()
    operands = Operands(Case(surplus=82, activation=SWIGLU, keep=True), group.device)

    def run():
        unfused.run(operands.problem, lambda plain: engine.run(plain, engine.plan(plain, Traits())))

    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()
    for counts in [(0, 1, 0, 17), (0, 0, 0, 0), (65, 0, 2, 33)]:
        operands.refill(counts)
        graph.replay()
        operands.verify()


@on_ranks(1)
def test_bias_gradient(group):
    counts = [0, 1, 0, 300]
    grad = torch.randint(0, 9, (305, 80), device=group.device).bfloat16()
    grad[301:] = torch.nan
    out = grad.new_full((4, 80), torch.nan)
    sum_rows(grad, groups_of(counts, group.device), out)
    expected = torch.stack([rows.double().sum(0) for rows in grad[:301].split(counts)])
    assert torch.equal(out, expected.bfloat16())
