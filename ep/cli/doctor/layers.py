"""The GEMM engines' products against f64 sums, and whole layers against plain torch."""

import torch

import ep
from ep._base import backends
from ep.cli import machine
from ep.cli.doctor.findings import Findings
from ep.cli.gemm.check import check, poison
from ep.cli.gemm.operands import Maker, Types
from ep.cli.models import Model
from ep.cli.ranks import gather
from ep.cli.workload import TOLERANCE, Workload, plain_feed_forward, relative_error
from ep.exchange.fp8 import weights_dtype
from ep.gemm import Activation, plans, portable, wgmma
from ep.gemm.engine import Unsupported
from ep.gemm.problems import Gemm, GroupedGemm, WeightGradient

ENGINES = ("cpu", "lt", "triton", "wgmma")
_COUNTS = [70, 0, 1, 200, 33, 33]
_LAYER = Workload("self-test", Model(256, 128, 10, 3), 64, torch.bfloat16, "uniform", None)


def engine(name: str, group: ep.Group, findings: Findings) -> None:
    if reason := _why_absent(name, group.device):
        return findings.skip(reason)
    products, lacking = _products(group.device), []
    for kind, product in products.items():
        poison(product)
        try:
            plans.run(product, name)
        except Unsupported:
            lacking.append(kind)
            continue
        verdict = check(product)
        findings.require_close(f"the product ({kind})", verdict.error, verdict.tolerance)
        if verdict.stray_writes:
            findings.wrong(f"the product ({kind}) wrote {verdict.stray_writes} stray values")
    if len(lacking) == len(products):
        raise ep.Error(f"the {name} engine takes none of the products")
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


def _products(device: torch.device) -> dict[str, Gemm]:
    experts, rows, bf16 = len(_COUNTS), sum(_COUNTS), Types(torch.bfloat16)

    def forward(
        types: Types,
        inputs: int = 256,
        outputs: int = 512,
        *,
        fused: bool = False,
        transposed: bool = False,
        static: bool = False,
    ) -> GroupedGemm:
        maker = Maker(device, types)
        return GroupedGemm(
            maker.rows(rows, inputs),
            maker.weights(experts, outputs, inputs, transposed=transposed),
            maker.groups(_COUNTS, static),
            maker.empty(rows, outputs // 2 if fused else outputs),
            maker.matrix(experts, outputs) if fused else None,
            Activation("swiglu") if fused else None,
        )

    maker = Maker(device, bf16)
    products: dict[str, Gemm] = {
        "bias and SwiGLU": forward(bf16, fused=True),
        "input gradient": forward(bf16, transposed=True),
        "weight gradient": WeightGradient(
            maker.matrix(rows, 512, terms=max(_COUNTS)),
            maker.matrix(rows, 256),
            maker.groups(_COUNTS, static=False),
            maker.empty(experts, 512, 256),
        ),
        "float16 with counts on the device": forward(Types(torch.float16), static=True),
        "float32": forward(Types(torch.float32)),
        "odd sizes": forward(bf16, 67, 90),
        "int4 weights": forward(Types(torch.bfloat16, "int4")),
    }
    if weights_dtype(device) is not None:
        products["FP8 weights"] = forward(Types(torch.bfloat16, "fp8"))
        products["FP8 rows"] = forward(Types(torch.bfloat16, "fp8", fp8_rows=True))
    return products


def training(group: ep.Group, findings: Findings) -> None:
    limit = 2 * TOLERANCE[_LAYER.dtype]  # the backward pass rounds as often again
    with _LAYER.exchange(group) as exchange, torch.enable_grad():
        experts, inputs = _LAYER.experts(exchange), _LAYER.inputs(group)
        x, upstream = inputs.x.requires_grad_(), inputs.x.detach().roll(1, dims=1)
        result, expected = experts(*inputs), _LAYER.reference(inputs)
        result.backward(upstream)
        (expected_gradient,) = torch.autograd.grad(expected, x, upstream.float())
        assert x.grad is not None
        errors = {
            "the result": relative_error(result.detach(), expected.detach()),
            "the gradient of x": relative_error(x.grad, expected_gradient.float()),
        }

        everyones = gather([tensor.detach().cpu() for tensor in (*inputs, upstream)])
        x, ids, weights, upstream = (
            torch.cat(t).to(x.device) for t in zip(*everyones, strict=True)
        )
        for local, expert in enumerate(exchange.local_experts):
            tokens, slots = torch.where(ids == expert)
            values = _LAYER.expert_weights(expert, x.device)
            values = {name: value.float().requires_grad_() for name, value in values.items()}
            rows = plain_feed_forward(x[tokens], values, "swiglu")
            rows.backward(upstream[tokens] * weights[tokens, slots, None])
            for name, value in values.items():
                found = experts.get_parameter(name).grad
                assert found is not None and value.grad is not None
                error = relative_error(found[local].reshape(1, -1), value.grad.reshape(1, -1))
                errors[f"the gradient of expert {expert}'s {name}"] = error
    for what, error in errors.items():
        findings.require_close(what, error, limit)


def graph(group: ep.Group, findings: Findings) -> None:
    if group.device.type == "cpu":
        return findings.skip("graphs need a GPU")
    if reason := portable.why_no_triton():
        return findings.skip(reason)
    with _LAYER.exchange(group, max_tokens=_LAYER.tokens) as exchange:
        experts, inputs = _LAYER.experts(exchange), _LAYER.inputs(group)
        captured, result = machine.capture(lambda: experts(*inputs, static=True))
        for variant in (1, 2):
            for buffer, values in zip(inputs, _LAYER.inputs(group, variant), strict=True):
                buffer.copy_(values)
            captured.replay()
            error = relative_error(result, _LAYER.reference(inputs))
            findings.require_close(f"replay {variant}", error, TOLERANCE[_LAYER.dtype])
        exchange.check()
