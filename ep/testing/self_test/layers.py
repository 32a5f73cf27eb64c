"""The GEMM engines against f64 sums, and whole layers against plain torch."""

import functools

import torch

import ep
from ep._base import backends
from ep.exchange.fp8 import weights_dtype
from ep.gemm import Activation, casts, plans, portable, wgmma
from ep.gemm.engine import Unsupported
from ep.gemm.problems import Gemm, GroupedGemm, WeightGradient
from ep.testing import layers, timing
from ep.testing.gemm_check import check
from ep.testing.gloo import gather
from ep.testing.layers import relative_error
from ep.testing.models import Model
from ep.testing.operands import Maker, Types
from ep.testing.self_test.findings import Findings
from ep.testing.workload import Workload

ENGINES = ("cpu", "lt", "triton", "wgmma")
_COUNTS = [70, 0, 1, 200, 33, 33]
_LAYER = Workload(Model(256, 128, 10, 3), 64)


def engine(name: str, group: ep.Group, findings: Findings) -> None:
    if reason := _why_absent(name, group.device):
        return findings.skip(reason)
    gemms, lacking = _gemms(group.device), []
    for kind, gemm in gemms.items():
        try:
            found = check(gemm, functools.partial(plans.run, gemm, name))
        except Unsupported:
            lacking.append(kind)
            continue
        findings.require_close(f"the GEMM ({kind})", found.error, found.tolerance)
        if found.stray_writes:
            findings.wrong(f"the GEMM ({kind}) wrote {found.stray_writes} stray values")
    if len(lacking) == len(gemms):
        raise ep.Error(f"the {name} engine takes none of the GEMMs")
    if lacking:
        findings.notes.append(f"it does not take: {', '.join(lacking)}")


def _why_absent(name: str, device: torch.device) -> str | None:
    if (name == "cpu") != (device.type == "cpu"):
        return "it is for another device"
    if name == "triton":
        return portable.why_no_triton()
    if name == "wgmma" and not wgmma.is_hopper(device):
        return "it is for NVIDIA's compute capability 9.0"
    library = {"lt": f"{backends.platform_of(device)}_lt", "wgmma": "cuda_wgmma"}.get(name)
    try:
        backends.library_path(library or "host")
    except ep.Error as error:
        return str(error)
    return None


def _gemms(device: torch.device) -> dict[str, Gemm]:
    experts, rows, bf16 = len(_COUNTS), sum(_COUNTS), Types(torch.bfloat16)

    def forward(
        types: Types, k: int = 256, n: int = 512, *, transposed: bool = False
    ) -> GroupedGemm:
        make = Maker(device, types)
        weights = make.weights(experts, n, k, transposed=transposed)
        groups = make.groups(_COUNTS, static=types.dtype == torch.float16)
        return GroupedGemm(make.rows(rows, k), weights, groups, make.empty(rows, n))

    make, plain = Maker(device, bf16), forward(bf16)
    epilogue = make.empty(rows, 256), make.matrix(experts, 512), Activation("swiglu")
    operands = make.matrix(rows, 512, terms=max(_COUNTS)), make.matrix(rows, 256), plain.groups
    gemms: dict[str, Gemm] = {
        "bias and SwiGLU": GroupedGemm(plain.x, plain.weights, plain.groups, *epilogue),
        "input gradient": forward(bf16, transposed=True),
        "weight gradient": WeightGradient(*operands, make.empty(experts, 512, 256)),
        "float16 with counts on the device": forward(Types(torch.float16)),
        "float32": forward(Types(torch.float32)),
        "odd sizes": forward(bf16, 67, 90),
        "int4 weights": forward(Types(torch.bfloat16, "int4")),
        "MXFP4 weights": forward(Types(torch.bfloat16, "mxfp4")),
    }
    if (fp8 := weights_dtype(device)) is not None:
        gemms["FP8 weights"] = forward(Types(torch.bfloat16, "fp8"))
        gemms["FP8 rows"] = forward(Types(torch.bfloat16, "fp8", fp8_rows=True))
        grad, x = (casts.to_columns(each, plain.groups, fp8) for each in operands[:2])
        out = make.empty(experts, 512, 256)
        gemms["FP8 weight gradient"] = WeightGradient(grad, x, plain.groups, out)
    return gemms


@torch.enable_grad()
def training(group: ep.Group, findings: Findings) -> None:
    """The reference is one process with all ranks' tokens."""
    device, own = group.device, slice(group.rank * _LAYER.tokens, (group.rank + 1) * _LAYER.tokens)
    everyones = gather([tensor.cpu() for tensor in _LAYER.inputs(group)])
    x, ids, weights = (torch.cat(parts).to(device) for parts in zip(*everyones, strict=True))
    upstream, wide = x.roll(1, dims=1), x.float().requires_grad_()
    whole = [
        {name: w.float().requires_grad_() for name, w in _LAYER.expert_weights(e, device).items()}
        for e in range(_LAYER.model.experts)
    ]
    expected = layers.layer(enumerate(whole), wide, ids, weights, layers.ACTIVATIONS["swiglu"])
    expected.backward(upstream.float())
    with _LAYER.exchange(group) as exchange:
        experts, x = _LAYER.experts(exchange), x[own].clone().requires_grad_()
        result = experts(x, ids[own], weights[own])
        result.backward(upstream[own])
        pairs = {"the result": (result, expected[own]), "x.grad": (x.grad, _grad(wide)[own])}
        for local, expert in enumerate(exchange.local_experts):
            for name, value in whole[expert].items():
                both = _grad(experts.get_parameter(name))[local], _grad(value)
                pairs[f"expert {expert}'s {name}.grad"] = (
                    both[0].reshape(1, -1),
                    both[1].view(1, -1),
                )
        for what, pair in pairs.items():  # the backward pass rounds as often again
            findings.require_close(what, relative_error(*pair), 2 * _LAYER.tolerance)


def _grad(leaf: torch.Tensor) -> torch.Tensor:
    assert leaf.grad is not None
    return leaf.grad


def graph(group: ep.Group, findings: Findings) -> None:
    if reason := "graphs need a GPU" if group.device.type == "cpu" else portable.why_no_triton():
        return findings.skip(reason)
    with _LAYER.exchange(group, max_tokens=_LAYER.tokens) as exchange:
        experts, inputs = _LAYER.experts(exchange), _LAYER.inputs(group)
        replay = timing.capture(group.device, lambda: experts(*inputs, static=True))
        for variant in (1, 2):
            for buffer, values in zip(inputs, _LAYER.inputs(group, variant), strict=True):
                buffer.copy_(values)
            error = relative_error(replay(), _LAYER.reference(*inputs))
            findings.require_close(f"replay {variant}", error, _LAYER.tolerance)
        exchange.check()
