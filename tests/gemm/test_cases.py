"""The checker accepts the CPU's engine, and notices each kind of fault."""

import pytest
import torch
from cases import Case, Operands, check, groups_of

from ep.gemm.activations import KINDS, Activation
from ep.gemm.cpu import CpuEngine
from ep.gemm.engine import Traits
from ep.gemm.unfused import sum_rows

SWIGLU = Activation("swiglu")
CASES = [
    Case(gap=3, bias=True, transposed=True),
    Case(weight_gradient=True, gap=8),
    Case(counts=(0, 0), surplus=0),
    Case(weights="fp8", activation=SWIGLU, keep=True),
    Case(weights="fp8", fp8_rows="row", fp8=torch.float8_e4m3fnuz),
    Case(weights="fp8", fp8_rows="column", dtype=torch.float16),
    Case(weights="int4", inputs=96, group=32),
    Case(weights="mxfp4", inputs=96),
    *(
        Case(activation=Activation(kind), backward=backward, dtype=dtype)
        for kind in KINDS
        for backward in (False, True)
        for dtype in (torch.bfloat16, torch.float32)
    ),
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_cpu_engine_passes(case):
    check(CpuEngine(), "cpu", case)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda problem: problem.out[5, 7].mul_(1.02).add_(0.01), r"of out are wrong. At \(5, 7\)"),
        (lambda problem: problem.out[5, 7].fill_(torch.nan), "of out are wrong"),
        (lambda problem: problem.preactivation[0, 0].add_(1), "of preactivation are wrong"),
        (lambda problem: problem.out[18, 2].zero_(), r"stray write at \[18, 2\]"),
        (lambda problem: problem.out.as_strided((145,), (1,))[144].zero_(), r"at \[0, 144\]"),
    ],
    ids=["value", "nan", "kept", "surplus", "gap"],
)
def test_faults_are_noticed(spoil, message):
    operands = Operands(Case(activation=SWIGLU, keep=True, gap=8), "cpu")
    CpuEngine().run(operands.problem, Traits())
    operands.verify()
    spoil(operands.problem)
    with pytest.raises(AssertionError, match=message):
        operands.verify()


@pytest.mark.parametrize("on_host", [False, True])
def test_rows_are_summed_in_f32(on_host):
    grad = torch.ones(1003, 5, dtype=torch.bfloat16)
    grad[1001:] = torch.nan
    out = torch.full((4, 5), torch.nan, dtype=torch.bfloat16)
    sum_rows(grad, groups_of([0, 1, 0, 1000], "cpu", on_host), out)
    assert out.T.tolist() == [[0, 1, 0, 1000]] * 5
