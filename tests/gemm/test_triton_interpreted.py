"""The Triton engine's results without a GPU, through Triton's interpreter."""

from dataclasses import replace

import pytest
import torch
from cases import WEIGHTINGS, Case, Operands, check, groups_of
from pretending import FN, FNUZ, HOPPER, MI300, interpret
from support import job
from support.environment import cpu_only
from support.pool import Pool

from ep.gemm import unfused
from ep.gemm.activations import KINDS, Activation
from ep.gemm.engine import Traits
from ep.gemm.portable.engine import TritonEngine
from ep.gemm.unfused import sum_rows

pytestmark = cpu_only

F16, F32 = torch.float16, torch.float32
SWIGLU = Activation("swiglu")
CLAMPED = Activation("clamped_glu", interleaved=True, alpha=1.5, limit=5)
ACTIVATIONS = [*map(Activation, KINDS), CLAMPED]
ODD = Case(inputs=37, outputs=86, gap=3)
FORMS = {
    "plain": {"bias": True},
    "transposed": {"transposed": True},
    "weight_gradient": {"weight_gradient": True},
    "fused": {"activation": SWIGLU, "keep": True, "bias": True},
    "backward": {"activation": CLAMPED, "backward": True, "transposed": True},
    "fp8": {"weights": "fp8", "activation": SWIGLU},
    "fp8_rows": {"weights": "fp8", "fp8_rows": "column", "bias": True},
    "fp8_backward": {"weights": "fp8", "fp8_rows": "row", "activation": SWIGLU, "backward": True},
    "fp8_weight_gradient": {"weight_gradient": True, "fp8_rows": "row"},
    "int4": {"weights": "int4", "group": 32, "inputs": 288, "activation": CLAMPED, "bias": True},
    "mxfp4": {"weights": "mxfp4", "inputs": 288, "activation": SWIGLU},
}
each_form = pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
each_vendor = pytest.mark.parametrize("hardware", [HOPPER, MI300], ids=["hopper", "mi300"])


def check_cases(group, cases, requested=None, hardware=HOPPER):
    interpret(hardware)
    for case in cases:
        with job.noting(f"{case}; {requested}"):
            check(TritonEngine(), "cpu", case, requested)


@pytest.fixture(scope="module")
def interpreter():
    """Triton reads the setting when it is imported."""
    pool = Pool(1, environment={"TRITON_INTERPRET": "1"}, forked=False)
    yield lambda function, *args, **options: pool.run(1, function, *args, **options)
    pool.close()


@each_vendor
@each_form
def test_few_and_many_rows(interpreter, form, hardware):
    routings = [(0, 1, 0, 17), (33, 0, 65), (400,)]
    cases = [Case(counts, on_host=True, gap=16, **form) for counts in routings]
    interpreter(check_cases, cases, hardware=hardware)


@pytest.mark.parametrize("dtype", [F16, F32], ids=str)
@each_form
def test_odd_sizes(interpreter, form, dtype):
    inputs = 137 if form.get("weights") == "fp8" else 37
    interpreter(check_cases, [replace(ODD, **{"inputs": inputs, **form}, dtype=dtype)])


@pytest.mark.parametrize("activation", [SWIGLU, CLAMPED, Activation("relu2")], ids=lambda a: a.kind)
def test_weightings(interpreter, activation):
    common = Case(activation=activation, backward=True, transposed=True)
    interpreter(check_cases, [replace(common, weighting=parts) for parts in WEIGHTINGS])


@each_form
def test_split_sums(interpreter, form):
    """Some parts are empty."""
    case = Case(**{"counts": (0, 1, 70), "outputs": 48, **form})
    interpreter(check_cases, [case], Traits(tile=(32, 32, 64), split_k=2, scheduler="tiles"))
    interpreter(check_cases, [case], Traits(tile=(64, 64, 128), split_k=5, scheduler="persistent"))


@each_form
def test_without_padding(interpreter, form):
    case = Case(**{**form, "inputs": 192, "outputs": 192})
    interpreter(check_cases, [case], Traits(padding=False))


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=[*KINDS, "interleaved"])
def test_activations(interpreter, activation):
    fused = replace(ODD, activation=activation, dtype=F32)
    cases = [
        fused,
        replace(fused, backward=True),
        replace(fused, keep=True, transposed=True, dtype=torch.bfloat16),
        replace(fused, backward=True, transposed=True, dtype=torch.bfloat16),
    ]
    interpreter(check_cases, cases)


def check_dequantizing(group, cases):
    from ep.gemm.portable.dequantize import dequantize_all

    for case in cases:
        weights = Operands(case, "cpu").problem.weights
        out = torch.empty(weights.shape, dtype=case.dtype)
        dequantize_all(weights, out)
        assert torch.equal(out, weights.dequantize(case.dtype)), case


def test_dequantizing_pass(interpreter):
    base = Case((1, 1), inputs=160, outputs=136, group=32, dtype=F16)
    interpreter(
        check_dequantizing, [replace(base, weights=kind) for kind in ("fp8", "int4", "mxfp4")]
    )


def test_fp8_formats(interpreter):
    base = Case(weights="fp8", fp8=FNUZ, activation=CLAMPED)
    cases = [base, replace(base, fp8_rows="row"), replace(base, fp8_rows="column", dtype=F32)]
    cases.append(replace(base, fp8_rows="row", weight_gradient=True))
    interpreter(check_cases, cases, hardware=MI300)
    interpreter(check_cases, [replace(base, fp8_rows="row", cast=True, fp8=FN)])


@pytest.mark.parametrize("depth", [32, 256])
def test_int4_groups(interpreter, depth):
    """Rows with an even number of scales load them in pairs."""
    cases = [
        Case((3, 2), inputs=group * groups, outputs=40, dtype=dtype, weights="int4", group=group)
        for group, dtype in [(32, F16), (64, torch.bfloat16), (128, torch.bfloat16)]
        for groups in (3, 4)
    ]
    interpreter(check_cases, cases, Traits(tile=(16, 32, depth)))


@pytest.mark.parametrize("form", list(FORMS)[:3])
def test_edges(interpreter, form):
    base = Case(inputs=5, outputs=3, **FORMS[form])
    cases = [
        replace(base, inputs=1),
        replace(base, outputs=1),
        replace(base, counts=(0, 0), surplus=8),
        replace(base, counts=(2, *[0] * 127, 3), surplus=0),
    ]
    interpreter(check_cases, cases)


def test_more_row_tiles_than_a_band(interpreter):
    cases = [Case((3, 170), inputs=16, outputs=32), Case((3,), 0, 32, 170, weight_gradient=True)]
    interpreter(check_cases, cases, Traits(tile=(16, 16, 16)))


def check_other_counts(group):
    interpret(HOPPER)
    engine, operands = TritonEngine(), Operands(replace(ODD, counts=(1, 1, 1), surplus=60), "cpu")
    traits = engine.plan(operands.problem, Traits(scheduler="tiles", tile=(16, 64, 64)))
    for counts in [(17, 17, 29), (0, 0, 63)]:
        operands.refill(counts)
        engine.run(operands.problem, traits)
        operands.verify()


def test_a_launch_serves_any_counts(interpreter):
    interpreter(check_other_counts)


def check_unfused(group, case):
    interpret(HOPPER)
    engine = TritonEngine()

    def multiply(plain):
        assert plain.activation is None
        engine.run(plain, engine.plan(plain, Traits()))

    check(lambda problem: unfused.run(problem, multiply), "cpu", case)


@pytest.mark.parametrize("options", [{}, {"keep": True}, {"backward": True}], ids=str)
@pytest.mark.parametrize("activation", [SWIGLU, CLAMPED, Activation("relu2")], ids=lambda a: a.kind)
def test_activation_pass(interpreter, activation, options):
    interpreter(check_unfused, replace(ODD, outputs=270, activation=activation, **options))


def check_nan(group, activation):
    interpret(HOPPER)
    problem = Operands(replace(ODD, activation=activation, bias=True), "cpu").problem
    problem.bias[1, 0] = problem.bias[3, -1] = torch.nan  # a gate, and one of the others
    TritonEngine().run(problem, TritonEngine().plan(problem, Traits()))
    last = problem.out.shape[1] - 1
    expected = [[0, 0], *([row, last] for row in range(1, 18))]
    assert problem.out[:18].isnan().nonzero().tolist() == expected


@pytest.mark.parametrize("activation", [CLAMPED, Activation("relu2")], ids=lambda a: a.kind)
def test_limits_do_not_hide_nan(interpreter, activation):
    interpreter(check_nan, activation)


def check_sums(group):
    interpret(HOPPER)
    counts = [0, 1, 0, 300]
    grad = torch.randint(0, 9, (305, 80)).bfloat16()[:, :70]
    grad[301:] = torch.nan
    whole = torch.full((4, 75), torch.nan).bfloat16()
    sum_rows(grad, groups_of(counts, "cpu"), whole[:, :70])
    expected = torch.stack([rows.double().sum(0) for rows in grad[:301].split(counts)])
    assert torch.equal(whole[:, :70], expected.bfloat16())
    assert whole[:, 70:].isnan().all()


def test_bias_gradient(interpreter):
    interpreter(check_sums)
