"""Quantised checkpoints give the logits of transformers' dequantised model, and stay small."""

import copy
import itertools
import json
import re
import shutil

import pytest
import safetensors.torch
import torch
from small_models import (
    Checkpoint,
    experts_of,
    gemms,
    needs_ep_registry,
    random_model,
    tokens,
)
from support import job
from support.layers import assert_near_overall
from support.pool import on_ranks
from support.trips import make_exchange
from torch.distributed.device_mesh import DeviceMesh

import ep
from ep.gemm.quantized import Fp8Weights, Mxfp4Weights
from ep.nn.checkpoint import load_safetensors, save_safetensors

pytestmark = needs_ep_registry
OF_AN_EXPERT = r".*\.experts\.\d+\.\w+"
SIZES = {"hidden_size": 128, "intermediate_size": 128}
QWEN = {"hidden_size": 128, "moe_intermediate_size": 128}


def as_mxfp4(state):
    for key in [key for key in state if re.fullmatch(r".*experts\.\w+_proj", key)]:
        weights = Mxfp4Weights.quantize(state.pop(key).mT)
        state[f"{key}_blocks"] = weights.values.unflatten(2, (-1, 16)).contiguous()
        state[f"{key}_scales"] = weights.scales.contiguous()
    return {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}


def as_fp8(state):
    for key in [key for key in state if re.fullmatch(rf"{OF_AN_EXPERT}\.weight", key)]:
        weights = Fp8Weights.quantize(state[key], torch.float8_e4m3fn)
        state[key], state[f"{key}_scale_inv"] = weights.values, weights.scales
    return {
        "quant_method": "fp8",
        "weight_block_size": [128, 128],
        "modules_to_not_convert": [
            "lm_head",
            "model.layers.0.self_attn",
            "model.layers.1.self_attn",
        ],
    }


def as_compressed(state, bits=4, linears=OF_AN_EXPERT):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme

    arguments = QuantizationArgs(num_bits=bits, strategy="group", group_size=32, symmetric=True)
    scheme = QuantizationScheme(targets=[f"re:{linears}"], weights=arguments)
    compressor = BaseCompressor.get_value_from_registry("pack-quantized")
    for key in [key for key in state if re.fullmatch(rf"({linears})\.weight", key)]:
        weight = state.pop(key)
        scale = weight.unflatten(1, (-1, 32)).abs().amax(2) / (2 ** (bits - 1) - 1)
        packed = compressor.compress({"weight": weight, "weight_scale": scale}, scheme)
        state |= {key.removesuffix("weight") + name: value for name, value in packed.items()}
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {"experts": scheme.model_dump(mode="json")},
    }


KINDS = {
    "mxfp4": ("gpt_oss", SIZES, as_mxfp4),
    "fp8": ("qwen3_moe", QWEN, as_fp8),
    "int4": ("qwen3_moe", QWEN, as_compressed),
    "all int4": ("qwen3_moe", QWEN, lambda state: as_compressed(state, 4, r".*_proj")),
    "int8": ("qwen3_moe", QWEN, lambda state: as_compressed(state, 8)),
}


def quantized(group, folder, name, without=None):
    """The checkpoint, and transformers' dequantised model."""
    from transformers import CompressedTensorsConfig, FineGrainedFP8Config, Mxfp4Config
    from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

    kind, sizes, quantize = KINDS[name]
    checkpoint = Checkpoint(group, folder, kind, **sizes)
    weights, config = folder / "model.safetensors", folder / "config.json"
    if group.rank == 0:
        state = {k: v.clone() for k, v in safetensors.torch.load_file(weights).items()}
        added = {"quantization_config": quantize(state)}
        state.pop(without, None)
        safetensors.torch.save_file(state, weights, {"format": "pt"})
        config.write_text(json.dumps(json.loads(config.read_text()) | added))
    job.barrier()
    # Without a GPU it would dequantise. Only the experts are FP8 here, and they need none.
    patch = job.cleanup.enter_context(pytest.MonkeyPatch.context())
    patch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *_, **__: None)
    if without is not None:
        return checkpoint, None
    wish = {"mxfp4": Mxfp4Config, "fp8": FineGrainedFP8Config}.get(name, CompressedTensorsConfig)
    return checkpoint, checkpoint.load(quantization_config=wish(dequantize=True)).float()


def expert_bytes(model):
    parameters = experts_of(model)[0].parameters()
    return sum((p.to_local() if hasattr(p, "to_local") else p).nbytes for p in parameters)


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        *itertools.product(
            ["mxfp4", "fp8", "int4"], [None, "one batch", "own batches", "parallel"]
        ),
        *itertools.product(["all int4"], [None, "one batch"]),
    ],
)
@on_ranks(2)
def test_the_logits_and_gradients_of_the_dequantised_model(group, tmp_path, name, layout):
    checkpoint, reference = quantized(group, tmp_path, name)
    if layout == "own batches" and name != "fp8" and torch.__version__ < "2.12":
        with pytest.raises(ep.InputError, match="cannot hold packed 4-bit experts"):
            checkpoint.load("ep", layout)
        return
    model, before = checkpoint.load("ep", None if layout == "parallel" else layout), gemms()
    if layout == "parallel":
        ep.parallelize(model, DeviceMesh.from_group(job.subgroups[2], group.device.type))
    share = (0.26 if name == "fp8" else 0.17) / (2 if layout else 1)
    assert expert_bytes(model) < share * expert_bytes(reference)
    ids = tokens(group.device, 40, group.rank * (layout != "one batch"))
    results = []
    for each in (model, reference):
        given = reference.get_input_embeddings()(ids).detach().requires_grad_()
        logits = each(inputs_embeds=given).logits
        logits.square().mean().backward()
        results.append((logits.detach(), given.grad))
    for found, expected in zip(*results, strict=True):
        assert_near_overall(found, expected.double().cpu(), torch.float32)
    assert gemms() > before


@pytest.mark.parametrize("name", ["mxfp4", "fp8", "int4"])
@on_ranks(2)
def test_transformers_reads_what_a_trained_layer_saves(group, tmp_path, name):
    """The layers of ep stand where the model has its own, and all other weights are copied."""
    reference = quantized(group, tmp_path, name)[1]
    own = experts_of(reference)
    exchange = make_exchange(group, num_experts=own[0].num_experts, hidden=128, dtype=torch.float32)
    gpt_oss = {"bias": True, "activation": ep.gemm.Activation("clamped_glu", True)}
    model = copy.deepcopy(reference)
    for layer in model.model.layers:
        layer.mlp.experts = ep.Experts(exchange, 128, **gpt_oss if name == "mxfp4" else {})
    load_safetensors(model, tmp_path)
    for layer in model.model.layers:
        layer.mlp.experts.down_proj.detach().neg_()
    save_safetensors(model, folder := tmp_path / "trained", like=tmp_path)
    if group.rank == 0:
        shutil.copy(tmp_path / "config.json", folder)
    job.barrier()
    loaded = type(reference).from_pretrained(folder, experts_implementation="ep").to(group.device)
    for experts in own:
        experts.down_proj.detach().neg_()
    ids = tokens(group.device, 40)
    assert_near_overall(loaded(ids).logits, reference(ids).logits.double().cpu(), torch.bfloat16)


@on_ranks(2)
def test_a_model_trains_in_fp8(group, tmp_path):
    from ep.compat.transformers import configure

    model = Checkpoint(group, tmp_path, "qwen3_moe", **QWEN).load("ep", "own batches")
    ids, gradients = tokens(group.device, 40, group.rank), []
    job.cleanup.callback(configure, precision="model")
    for precision in ("model", "fp8"):
        configure(precision=precision)
        model.zero_grad()
        model(ids).logits.square().mean().backward()
        gradients.append(experts_of(model)[1].down_proj.grad.to_local())
    assert 0.01 < (gradients[1] - gradients[0]).norm() / gradients[0].norm() < 0.2


@pytest.mark.parametrize("name", ["mxfp4", "int4"])
@on_ranks(2)
def test_they_are_saved_as_they_came(group, tmp_path, name):
    model = quantized(group, tmp_path, name)[0].load("ep")
    model.save_pretrained(folder := tmp_path / str(group.rank))
    if group.rank == 0:
        saved, given = (
            safetensors.torch.load_file(each / "model.safetensors") for each in (folder, tmp_path)
        )
        assert saved.keys() == given.keys()
        assert all(torch.equal(saved[key], given[key]) for key in given)
    with pytest.raises(ep.InputError, match="loaded packed"):
        model.set_experts_implementation("eager")


@on_ranks(2)
def test_a_model_whose_other_layers_were_dequantised_is_not_saved(group, tmp_path):
    model = quantized(group, tmp_path, "all int4")[0].load("ep")
    with pytest.raises(ValueError, match="not serializable"):
        model.save_pretrained(tmp_path / "saved")


@pytest.mark.parametrize(
    ("name", "key"), [("mxfp4", "down_proj_scales"), ("int4", "1.up_proj.weight_packed")]
)
@pytest.mark.parametrize("layout", [None, "one batch"])
@on_ranks(2)
def test_a_missing_tensor_is_named(group, tmp_path, name, key, layout):
    key = f"model.layers.1.mlp.experts.{key}"
    with pytest.raises(ep.InputError, match=key):
        quantized(group, tmp_path, name, key)[0].load("ep", layout)


@on_ranks(2)
def test_other_formats_are_dequantised_with_a_warning(group, tmp_path):
    checkpoint, reference = quantized(group, tmp_path, "int8")
    with pytest.warns(RuntimeWarning, match="loaded dequantised"):
        model = checkpoint.load("ep")
    ids = tokens(group.device, 9)
    assert_near_overall(model(ids).logits, reference(ids).logits.double().cpu(), torch.float32)


@on_ranks(2)
def test_the_gates_that_are_fused_are_the_models_own(group):
    from transformers import AutoConfig
    from transformers.integrations.finegrained_fp8 import FP8Experts
    from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4Experts

    from ep.compat.transformers.experts import activation_of

    def fp8_experts(**settings):
        config = random_model("qwen3_moe").config
        config.update(settings)
        return FP8Experts(config, (128, 128))

    with torch.device("meta"):
        modules = {
            "swiglu": fp8_experts(),
            "clamped_glu": fp8_experts(swiglu_alpha=1.5, swiglu_limit=6),
            "clamped_swiglu": fp8_experts(swiglu_limit=3.0),
            "situ": fp8_experts(mlp_gate_softcap=3.0, mlp_up_softcap=20.0),
            None: fp8_experts(swiglu_limit=3.0, limit_after_act=True),
        }
        pairs = [
            *modules.items(),
            ("clamped_swiglu", DeepseekV4Experts(AutoConfig.for_model("deepseek_v4"))),
        ]
    values = 12 * torch.randn(50, 16)
    for kind, module in pairs:
        assert getattr(activation_of(module), "kind", None) == kind
        torch.testing.assert_close(activation_of(module)(values), module._apply_gate(values))
