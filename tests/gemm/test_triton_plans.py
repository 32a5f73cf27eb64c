"""The Triton engine's traits and refusals, and the code that it compiles for each GPU."""

import re
import sys
from dataclasses import replace
from unittest import mock

import pytest
import torch
from cases import WEIGHTINGS, Case, Operands
from pretending import FN, FNUZ, GPUS, HOPPER, MI300, only_compile
from support import job
from support.environment import cpu_only
from support.pool import on_ranks

import ep
from ep.gemm import portable, unfused
from ep.gemm.activations import Activation
from ep.gemm.engine import Traits, Unsupported
from ep.gemm.portable import engine as engine_module
from ep.gemm.portable.engine import TritonEngine
from ep.gemm.portable.hardware import hardware_of
from ep.gemm.portable.resources import Form, Tile, shared_bytes
from ep.gemm.problems import Groups
from ep.gemm.unfused import sum_rows

ENGINE = TritonEngine()
SWIGLU = Activation("swiglu")
SMALL = HOPPER._replace(shared_bytes=99 << 10, fp8=())
FORMS = {
    "fused": {"activation": SWIGLU, "keep": True, "bias": True},
    "backward": {"activation": Activation("geglu", True), "backward": True, "transposed": True},
    "weight_gradient": {"weight_gradient": True},
    "fp8": {"weights": "fp8", "activation": Activation("clamped_glu", True)},
    "fp8_rows": {"weights": "fp8", "fp8_rows": "column", "activation": SWIGLU},
    "fp8_backward": {"weights": "fp8", "fp8_rows": "row", "activation": SWIGLU, "backward": True},
    "fp8_weight_gradient": {"weights": "fp8", "fp8_rows": "row", "weight_gradient": True},
    "int4": {"weights": "int4", "activation": Activation("geglu_tanh")},
    "mxfp4": {"weights": "mxfp4", "activation": Activation("situ")},
    "f32": {"dtype": torch.float32, "activation": Activation("relu2")},
}
each_vendor = pytest.mark.parametrize("hardware", [HOPPER, MI300], ids=["sm_90", "gfx942"])
MATRIX_INSTRUCTIONS = {
    "sm_80": "mma.sync",
    "sm_90": "wgmma",
    "sm_100": "tcgen05.mma",
    "sm_120": "mma.sync",
}


def problem_of(rows=32, experts=2, hardware=HOPPER, **options):
    sizes = {"inputs": 256, "outputs": 512, "on_host": True, "fp8": (FN, *hardware.fp8)[-1]}
    return Operands(Case((rows,) * experts, **{**sizes, **options}), "cpu").problem


def on(hardware):
    return mock.patch.object(engine_module, "hardware_of", lambda device: hardware)


@each_vendor
@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_candidates_are_complete_and_survive_a_plan(form, hardware):
    for rows in (1, 16, 32, 64, 128, 512):
        problem = problem_of(rows, hardware=hardware, **form)
        with on(hardware):
            candidates = ENGINE.candidates(problem)
            assert candidates[0] == ENGINE.plan(problem, Traits())
            assert 2 <= len(set(candidates)) == len(candidates) <= 6
            for traits in candidates:
                assert len(traits.given()) == 6
                assert ENGINE.plan(problem, traits) == traits


def test_a_plan_serves_a_bucket():
    with on(HOPPER):
        first, last, beyond = (ENGINE.plan(problem_of(n), Traits()) for n in (24, 47, 48))
    assert first == last != beyond


def test_defaults_give_way_to_requested_traits_and_to_the_gpu():
    problem = problem_of(512, inputs=96, outputs=192)
    with on(HOPPER):
        assert ENGINE.plan(problem, Traits()).padding is True
        assert ENGINE.plan(problem, Traits(padding=False)).tile == (128, 64, 32)
        assert ENGINE.plan(problem, Traits(stages=6)).tile == (128, 128, 64)
        assert ENGINE.plan(problem, Traits(tile=(256, 128, 128))).stages == 2
    with on(SMALL):
        assert ENGINE.plan(problem, Traits()).tile == (128, 128, 64)


@pytest.mark.parametrize(
    ("options", "requested", "message"),
    [
        ({}, {"cluster": 2}, "cluster=2"),
        ({}, {"batched": True}, "batched=True"),
        ({}, {"scheduler": "dynamic"}, "scheduler='dynamic'; it must be 'persistent' or 'tiles'"),
        ({}, {"warps": 3}, "warps=3"),
        ({}, {"stages": 0}, "stages=0"),
        ({}, {"stages": 2.0}, "stages=2.0"),
        ({}, {"split_k": 65}, "split_k=65"),
        ({}, {"tile": (48, 64, 64)}, "three powers of two"),
        ({}, {"tile": (64, 64)}, "three powers of two"),
        ({}, {"tile": (128, 256, 64), "stages": 8}, "393,216 bytes of shared memory"),
        ({}, {"tile": (256, 256, 16), "warps": 4}, "512 sums"),
        ({"inputs": 37}, {"padding": False}, "padding=False.* does not divide 512 by 37 weights"),
        ({"outputs": 96}, {"padding": False, "tile": (16, 64, 64)}, "does not divide 96 by 256"),
        ({"weights": "fp8"}, {"tile": (16, 64, 256)}, "depth must be 32 to 128"),
        ({"weights": "int4"}, {"tile": (16, 64, 16)}, "depth must be 32 to 256"),
        ({"weights": "int4", "group": 16}, {}, "groups of 16"),
        ({"weights": "int4", "activation": SWIGLU, "backward": True}, {}, "backward"),
        ({"weights": "fp8", "fp8": FNUZ}, {}, "float8_e4m3fnuz on this GPU"),
        ({"fp8_rows": "row"}, {}, "FP8 rows without"),
        ({"dtype": torch.float64}, {}, "float64"),
    ],
)
def test_refusals_name_what_is_lacking(options, requested, message):
    with on(HOPPER), pytest.raises(Unsupported, match=f"the triton engine does not .*{message}"):
        ENGINE.plan(problem_of(**options), Traits(**requested))


def test_transposed_quantised_weights_are_refused():
    problem = problem_of(weights="fp8", outputs=256)
    problem.weights.values = problem.weights.values.mT
    with on(HOPPER), pytest.raises(Unsupported, match="transposed"):
        ENGINE.plan(problem, Traits())


def test_the_cpu_is_refused():
    with pytest.raises(Unsupported, match="tensors on the CPU"):
        ENGINE.plan(problem_of(), Traits())


def test_missing_triton_is_explained(monkeypatch, request):
    monkeypatch.setitem(sys.modules, "triton", None)
    portable.why_no_triton.cache_clear()
    request.addfinalizer(portable.why_no_triton.cache_clear)
    with pytest.raises(ep.Error, match="need Triton"):
        hardware_of.__wrapped__(torch.device("cuda", 0))

    elsewhere = torch.empty(3, dtype=torch.int32, device="meta")
    out = torch.empty(2, 4)
    with pytest.raises(ep.Error, match=r"static calls .* need Triton"):
        sum_rows(torch.ones(5, 4), Groups(elsewhere, None), out)
    sum_rows(torch.ones(5, 4), Groups(elsewhere, [1, 3]), out)
    assert out.tolist() == [[1] * 4, [3] * 4]


@cpu_only
@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
@on_ranks(1)
def test_kernels_compile_and_fit(group, form, gpu):
    compiled, hardware = only_compile(gpu), GPUS[gpu]
    if form.get("weights") == "fp8" and not hardware.fp8:
        with pytest.raises(Unsupported, match="float8_e4m3fn on this GPU"):
            ENGINE.plan(problem_of(**form), Traits())
        return
    for rows in (8, 512):
        problem = problem_of(rows, hardware=hardware, **form)
        traits = ENGINE.plan(problem, Traits())
        with job.noting(traits):
            ENGINE.run(problem, traits)
            kernel = compiled.pop()
            code = kernel.asm["ptx" if hardware.nvidia else "amdgcn"]
            assert 0 < kernel.metadata.shared <= hardware.shared_bytes
            assert "tf32" not in kernel.asm["ttir"]
            if hardware.nvidia:
                planned = shared_bytes(Tile.of(traits), Form.of(problem), hardware)
                # sm_100 adds barriers, and dequantises int4 weights into shared memory.
                assert kernel.metadata.shared <= planned or gpu == "sm_100"
                assert re.search(r"cp\.async\.cg\.shared\.global.*, 0x10", code)
                assert (MATRIX_INSTRUCTIONS[gpu] in code) == (problem.out.dtype != torch.float32)
            else:
                assert "v_mfma" in code
                assert "_load_dwordx4" in code
                assert re.search(r"\.vgpr_spill_count: +0\b", code)


@cpu_only
@pytest.mark.parametrize("gpu", GPUS)
@on_ranks(1)
def test_passes_compile(group, gpu):
    compiled = only_compile(gpu)
    problem = problem_of(inputs=37, outputs=86, **FORMS["fused"])
    ENGINE.run(problem, ENGINE.plan(problem, Traits(split_k=3)))
    sum_rows(problem.preactivation, problem.groups, problem.bias)
    assert [kernel.name for kernel in compiled] == ["grouped_gemm", "_finish_rows", "_sum_rows"]
    problem = problem_of(**FORMS["backward"], weighting=WEIGHTINGS[0])
    unfused.weigh_gradient(problem.weighting.activated.clone(), problem)
    assert compiled[-1].name == "_weigh_gradient"


@cpu_only
@pytest.mark.parametrize("form", ["fp8_rows", "weight_gradient"])
@on_ranks(1)
def test_counts_cause_no_compilation(group, form):
    compiled = only_compile("sm_90")
    traits = replace(ENGINE.plan(problem_of(8, **FORMS[form]), Traits()), scheduler="tiles")
    for rows, experts in [(1, 1), (16, 16), (45, 3)]:
        ENGINE.run(problem_of(rows, experts, **FORMS[form]), traits)
    assert len(compiled) == 3
    assert len({kernel.hash for kernel in compiled}) == 1


@cpu_only
@pytest.mark.parametrize("gpu", GPUS)
@on_ranks(1)
def test_dequantizing_compiles(group, gpu):
    compiled, hardware = only_compile(gpu), GPUS[gpu]
    from ep.gemm.portable.dequantize import dequantize_all

    kinds = ["int4", "mxfp4", *["fp8"] * bool(hardware.fp8)]
    for kind in kinds:
        weights = problem_of(hardware=hardware, weights=kind).weights
        dequantize_all(weights, torch.empty(weights.shape, dtype=torch.bfloat16))
    assert len(compiled) == len(kinds)
