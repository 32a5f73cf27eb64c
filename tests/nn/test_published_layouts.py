"""Experts load from the layouts in which models are published, and across formats."""

import collections
import functools
import json
import os

import pytest
import safetensors.torch
import torch
from small_layers import FORMATS, fp8_entries, int4_entries, mxfp4_entries, stored_bytes
from support import job
from support.capture import capture
from support.layers import assert_near, clamped_glu, feed_forward, make_weights
from support.pool import on_ranks
from support.trips import assert_same, make_case, make_exchange
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.utils import parametrize

import ep
from ep.nn.checkpoint import load_safetensors, save_safetensors

EXPERTS, HIDDEN, INNER = 4, 256, 128
BF16, E4M3, E8M0 = torch.bfloat16, torch.float8_e4m3fn, torch.float8_e8m0fnu
QWEN, MIXTRAL = ("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")
GPT_OSS = {"bias": True, "activation": ep.gemm.Activation("clamped_glu", interleaved=True)}


def plain(shape, generator):
    weights = (torch.randn(shape, generator=generator) * shape[2] ** -0.5).to(BF16)
    return {"weight": weights}, weights.double()


def fp8(shape, generator):
    values, scales, weights = fp8_entries(shape, generator, E4M3)
    return {"weight": values, "weight_scale_inv": scales}, weights


def fp8_with(field, scales_shape, dtype):
    def make(shape, generator):
        values = fp8_entries(shape, generator, E4M3)[0]
        sizes = scales_shape(*shape[1:])
        scales = 2.0 ** torch.randint(-10, -8, (EXPERTS, *sizes), generator=generator)
        spread = scales.view(EXPERTS, *sizes or (1, 1))
        for dim in (1, 2):
            spread = spread.repeat_interleave(shape[dim] // spread.shape[dim], dim)
        return {"weight": values, field: scales.to(dtype)}, values.double() * spread

    return make


def int4(shape, generator):
    values, scales, weights = int4_entries(shape, generator, BF16)
    sizes = torch.tensor([shape[1:]] * EXPERTS)
    return {"weight_packed": values, "weight_scale": scales, "weight_shape": sizes}, weights


def mxfp4(shape, generator):
    values, scales, weights = mxfp4_entries(shape, generator)
    return {"weight_packed": values, "weight_scale": scales}, weights


def deepseek_fp4(shape, generator):
    values, scales, weights = mxfp4_entries(shape, generator)
    return {"weight": values.view(torch.int8), "scale": scales.view(E8M0)}, weights


LAYOUTS = {
    "qwen": (QWEN, plain, None),
    "mixtral": (MIXTRAL, plain, None),
    "fp8 blocks": (QWEN, fp8, "fp8"),
    "fp8 with e8m0": (MIXTRAL, fp8_with("scale", lambda o, i: (o // 128, i // 128), E8M0), "fp8"),
    "fp8 by tensor": (QWEN, fp8_with("weight_scale", lambda o, i: (), torch.float32), "fp8"),
    "fp8 by output": (QWEN, fp8_with("weight_scale", lambda o, i: (o, 1), BF16), None),
    "int4": (QWEN, int4, "int4"),
    "mxfp4": (MIXTRAL, mxfp4, "mxfp4"),
    "deepseek fp4": (MIXTRAL, deepseek_fp4, "mxfp4"),
}


def by_expert(layout, inner=INNER):
    """The checkpoint, and the stacked weights that it stands for."""
    (names, make, _), generator = LAYOUTS[layout], torch.Generator().manual_seed(0)
    state, weights = {}, []
    for name, shape in zip(names, [(inner, HIDDEN)] * 2 + [(HIDDEN, inner)], strict=True):
        fields, values = make((EXPERTS, *shape), generator)
        weights.append(values)
        for field, stack in fields.items():
            state |= {f"experts.{e}.{name}.{field}": row.clone() for e, row in enumerate(stack)}
    return state, {"gate_up_proj": torch.cat(weights[:2], 1), "down_proj": weights[2]}


def gpt_oss(quantised):
    """Its down projection is square."""
    weights = make_weights(EXPERTS, HIDDEN, HIDDEN, BF16, bias=True)
    state, generator = dict(weights), torch.Generator().manual_seed(0)
    for name in ("gate_up_proj", "down_proj"):
        state[name] = weights[name].mT.contiguous()
        if quantised:
            del state[name]
            values, scales, weights[name] = mxfp4_entries(weights[name].shape, generator)
            state |= {f"{name}_blocks": values.unflatten(2, (-1, 16)), f"{name}_scales": scales}
    return {f"experts.{key}": value for key, value in state.items()}, weights


def make_model(group, weight_format=None, inner=INNER, **options):
    exchange = make_exchange(group, num_experts=EXPERTS, hidden=HIDDEN, top_k=2, max_tokens=20)
    options = {"weight_group": 32} | options if weight_format == "int4" else options
    experts = ep.Experts(exchange, inner, weight_format=weight_format, **options)
    return nn.Sequential(collections.OrderedDict(experts=experts))


def loaders(state, folder):
    path = folder / f"{os.getpid()}.safetensors"
    path.unlink(missing_ok=True)
    safetensors.torch.save_file(state, path)
    return lambda model: model.load_state_dict(state), lambda model: load_safetensors(model, path)


def inputs_of(experts):
    case, rank = make_case(experts.exchange, 20), experts.exchange.group.rank
    return case.x[rank], case.ids[rank], case.weights[rank].sigmoid()


def assert_computes(experts, weights, *activation):
    inputs = inputs_of(experts)
    with torch.no_grad():
        found = experts(*(each.to(experts.exchange.group.device) for each in inputs))
    assert_near(found, feed_forward(weights, *inputs, *activation), BF16)


@pytest.mark.parametrize("layout", LAYOUTS)
@on_ranks(2)
def test_a_linear_for_each_expert(group, layout, tmp_path):
    state, weights = by_expert(layout)
    for load in loaders(state, tmp_path):
        for weight_format in dict.fromkeys((None, LAYOUTS[layout][2])):
            load(model := make_model(group, weight_format))
            assert_computes(model.experts, weights)
            if weight_format is None:
                own = weights["gate_up_proj"][model.experts.exchange.local_experts]
                assert_same(model.experts.gate_up_proj.detach().cpu(), own.float().to(BF16))


@pytest.mark.parametrize("quantised", [False, True])
@on_ranks(1, 2)
def test_gpt_oss(group, quantised, tmp_path):
    state, weights = gpt_oss(quantised)
    in_halves = dict(weights)
    for name in ("gate_up_proj", "gate_up_proj_bias"):
        in_halves[name] = torch.cat([weights[name][:, 0::2], weights[name][:, 1::2]], 1)
    for load in loaders(state, tmp_path):
        for weight_format in (None, "mxfp4")[: 1 + quantised]:
            load(model := make_model(group, weight_format, HIDDEN, **GPT_OSS))
            assert_computes(model.experts, in_halves, clamped_glu)


@on_ranks(2)
def test_separate_gates_and_biases_are_interleaved_for_a_layer_that_is(group, tmp_path):
    state, weights = by_expert("mxfp4")
    weights = make_weights(EXPERTS, HIDDEN, INNER, BF16, bias=True) | weights
    biases = *weights["gate_up_proj_bias"].chunk(2, 1), weights["down_proj_bias"]
    for name, stack in zip(MIXTRAL, biases, strict=True):
        state |= {f"experts.{e}.{name}.bias": row.clone() for e, row in enumerate(stack)}
    for load in loaders(state, tmp_path):
        load(model := make_model(group, "mxfp4", **GPT_OSS))
        assert_computes(model.experts, weights, clamped_glu)


@on_ranks(2)
def test_a_rank_needs_only_its_own_experts(group, tmp_path):
    state, weights = by_expert("fp8 blocks")
    model = make_model(group, "fp8")
    own = [str(expert) for expert in model.experts.exchange.local_experts]
    loaders({k: v for k, v in state.items() if k.split(".")[1] in own}, tmp_path)[1](model)
    assert_computes(model.experts, weights)


@on_ranks(2)
def test_a_parallel_model_with_a_parametrization(group, tmp_path):
    state, weights = by_expert("int4")
    for load in loaders(state, tmp_path):
        model = make_model(group)
        parametrize.register_parametrization(model.experts, "down_proj", nn.Identity())
        load(
            model := ep.parallelize(
                model, DeviceMesh.from_group(job.subgroups[2], group.device.type)
            )
        )
        assert_computes(model.experts, weights)


@pytest.mark.parametrize("weight_format", FORMATS)
@on_ranks(2)
def test_a_refill_from_16_bits_keeps_a_graph_valid(group, weight_format, tmp_path):
    served, trained = make_model(group, weight_format), make_model(group)
    inputs = [each.to(group.device) for each in inputs_of(served.experts)]
    places = [parameter.data_ptr() for parameter in served.parameters()]
    with torch.no_grad():
        replay = capture(lambda: served.experts(*inputs, static=True))
        before = replay().clone()
        served.load_state_dict(trained.state_dict())
        trained.experts.quantize_weights(weight_format, 32 if weight_format == "int4" else 128)
        assert stored_bytes(served) == stored_bytes(trained)
        assert_same(replay(), trained.experts(*inputs, static=True))
        assert not torch.equal(replay(), before)
    assert places == [parameter.data_ptr() for parameter in served.parameters()]

    save_safetensors(served, tmp_path / "small")
    load_safetensors(wide := make_model(group), tmp_path / "small")
    with torch.no_grad():
        assert_near(wide.experts(*inputs), replay().double().cpu(), BF16)


@on_ranks(1)
def test_a_wrong_or_partial_checkpoint_names_its_key_and_changes_nothing(group, tmp_path):
    blocks, packed, nibbles = (by_expert(name)[0] for name in ("fp8 blocks", "int4", "mxfp4"))
    last, oss = "experts.3.down_proj.", {"inner": HIDDEN}

    def without(state, *keys):
        return {key: value for key, value in state.items() if key not in keys}

    def filled(state, key, bits):
        return state | {
            key: state[key].view(torch.uint8).clone().fill_(bits).view(state[key].dtype)
        }

    cases = [
        (without(blocks, f"{last}weight"), {}, f"no {last}weight;"),
        (without(blocks, f"{last}weight_scale_inv"), {}, f"{last}weight has dtype .* its scales"),
        (filled(blocks, f"{last}weight", 0x7F), {}, f"{last}weight holds NaN"),
        (filled(nibbles, "experts.3.w2.weight_scale", 0xFF), {}, "w2.weight_scale holds NaN"),
        (blocks | {f"{last}weight_scale_inv": torch.ones(4, 2)}, {}, r"must be \[2, 1\]"),
        (blocks | {f"{last}weight_scale": torch.ones(1)}, {}, "are both given"),
        (blocks | {"experts.4.up_proj.weight": torch.ones(1)}, {}, "4.up_proj.weight .* 4 experts"),
        (blocks | {f"{last}bias": torch.ones(HIDDEN)}, {}, "bias=True"),
        (blocks, {"bias": True}, "no experts.0.gate_proj.bias"),
        (blocks, {"activation": "relu2"}, "gate_proj.* the layer's are down_proj, up_proj"),
        (blocks, {"inner": 256}, r"0.gate_proj.weight has shape \[128, 256\]"),
        (blocks, {"weight_format": "int4"}, "is fp8, and the layer is int4"),
        (by_expert("fp8 blocks", 64)[0], {"weight_format": "fp8", "inner": 64}, "share blocks"),
        (by_expert("fp8 by output")[0], {"weight_format": "fp8"}, "a scale for each output"),
        (packed | {f"{last}weight_zero_point": torch.ones(1)}, {}, "zero_point .* symmetric"),
        (packed, {"weight_format": "int4", "weight_group": 128}, "groups of 64"),
        (nibbles | {"experts.3.w2.weight_scale": torch.ones(256, 8).to(E4M3)}, {}, "must be e8m0"),
        (gpt_oss(True)[0], oss | {"bias": True}, "interleaved=True"),
        (gpt_oss(False)[0], oss, "down_proj_bias was given"),
        (without(gpt_oss(True)[0], "experts.down_proj_scales"), oss | GPT_OSS, "down_proj_scales"),
        (without(gpt_oss(False)[0], "experts.down_proj"), oss | GPT_OSS, "without experts.down"),
    ]
    for state, options, text in cases:
        before = stored_bytes(model := make_model(group, **options))
        for load, kind in zip(loaders(state, tmp_path), (RuntimeError, ep.InputError), strict=True):
            with job.noting(text), pytest.raises(kind, match=text):
                load(model)
        assert stored_bytes(model) == before, text


def saved_like(model, state, folder):
    if model.experts.exchange.group.rank == 0:
        safetensors.torch.save_file(state, folder / "published.safetensors")
    job.barrier()
    out = folder / str(model.experts.weight_format)
    save_safetensors(model, out, like=folder / "published.safetensors")
    index = json.loads((out / "model.safetensors.index.json").read_text())["weight_map"]
    files = {name: safetensors.torch.load_file(out / name) for name in set(index.values())}
    assert len(list(out.iterdir())) == 1 + model.experts.exchange.group.size
    saved = {key: files[name][key] for key, name in index.items()}
    outlines = ({k: (v.dtype, v.shape) for k, v in each.items()} for each in (saved, state))
    assert next(outlines) == next(outlines)
    job.barrier()
    return saved, out


def published_and_layers(group, layout):
    if layout in LAYOUTS:
        return by_expert(layout)[0], LAYOUTS[layout][2], functools.partial(make_model, group)
    make = functools.partial(make_model, group, inner=HIDDEN, **GPT_OSS)
    return gpt_oss(layout == "gpt-oss")[0], "mxfp4" if layout == "gpt-oss" else None, make


@pytest.mark.parametrize("layout", [*LAYOUTS, "gpt-oss", "gpt-oss in 16 bits"])
@on_ranks(3)
def test_saving_back(group, layout, tmp_path):
    state, weight_format, make = published_and_layers(group, layout)
    is_quantised = any(
        value.itemsize == 1 or value.dtype is torch.int32 for value in state.values()
    )
    if weight_format or not is_quantised:
        (frozen := make(weight_format)).load_state_dict(state)
        for key, value in saved_like(frozen, state, tmp_path)[0].items():
            assert torch.equal(*(t.flatten().view(torch.uint8) for t in (value, state[key]))), key
    (trained := make(None)).load_state_dict(state)
    for parameter in trained.parameters():
        parameter.detach().mul_(-1.3).add_(0.01)
    load_safetensors(again := make(None), saved_like(trained, state, tmp_path)[1])
    for found, expected in zip(again.parameters(), trained.parameters(), strict=True):
        bound = 0 if not is_quantised else 0.04 if "fp8" in layout else 0.13
        assert (found - expected).float().norm() <= bound * expected.float().norm()


@on_ranks(2)
def test_a_parallel_model_is_saved_back(group, tmp_path):
    state, _, make = published_and_layers(group, "gpt-oss")
    (model := make(None)).load_state_dict(state)
    expected = saved_like(model, state, tmp_path)[0]
    ep.parallelize(model, DeviceMesh.from_group(job.subgroups[2], group.device.type), shard=True)
    assert all(
        torch.equal(v, expected[k]) for k, v in saved_like(model, state, tmp_path)[0].items()
    )


@on_ranks(2)
def test_what_a_layout_cannot_hold_is_not_saved(group, tmp_path):
    state, adapted = by_expert("fp8 with e8m0")[0], make_model(group)
    parametrize.register_parametrization(adapted.experts, "down_proj", nn.Identity())
    models = {
        r"0.w1.weight cannot hold the layer's int4": make_model(group, "int4"),
        r"0.w1.weight cannot hold the layer's fp8": make_model(group, "fp8"),
        r"no place for experts.0.w1.bias": make_model(group, bias=True),
        "merge them first": adapted,
    }
    for message, model in models.items():
        with pytest.raises(ep.InputError, match=message.replace("0.", r"\d.")):
            saved_like(model, state, tmp_path)
        job.barrier()
    assert [path.name for path in tmp_path.iterdir()] == ["published.safetensors"]
