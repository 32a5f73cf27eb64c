"""Quantised weights keep their bits through saving, loading, casting and copying."""

import copy

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from small_layers import (
    FORMATS,
    HIDDEN,
    INTERMEDIATE,
    group_of,
    load_small,
    make_checkpoint,
    make_small,
    stored_bytes,
)
from support import job
from support.layers import make_weights
from support.pool import on_ranks
from support.trips import make_exchange
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP

import ep
from ep.exchange.fp8 import native_dtype
from ep.nn.checkpoint import load_safetensors, save_safetensors

all_formats = pytest.mark.parametrize("weight_format", FORMATS)


def small_exchange(group, placement=None):
    return make_exchange(group, num_experts=4, hidden=HIDDEN, placement=placement)


def of_all_ranks(module):
    return {key: value for part in job.gather(stored_bytes(module)) for key, value in part.items()}


@all_formats
@on_ranks(3)
def test_all_ways_to_make_one_agree(group, weight_format):
    exchange = small_exchange(group, [2, 0, 0, 2])
    torch.manual_seed(0)
    converted = ep.Experts(exchange, INTERMEDIATE, bias=True)
    converted.quantize_weights(weight_format, group_of(weight_format))
    torch.manual_seed(0)
    direct = make_small(exchange, weight_format, bias=True)
    assert direct.weight_format == weight_format
    assert f"weight_format='{weight_format}'" in repr(direct)

    with torch.device("meta"):
        seeded = make_small(exchange, weight_format, bias=True)
        assigned = ep.Experts(exchange, INTERMEDIATE, bias=True)
    assigned.quantize_weights(weight_format, group_of(weight_format))
    assert all(p.is_meta for p in (*seeded.parameters(), *assigned.parameters()))
    seeded.to_empty(device=group.device)
    torch.manual_seed(0)
    seeded.reset_parameters()
    assigned.load_state_dict(direct.state_dict(), assign=True)
    for experts in (converted, seeded, assigned, copy.deepcopy(direct)):
        assert stored_bytes(experts) == stored_bytes(direct)
        trained = {name for name, value in experts.named_parameters() if value.requires_grad}
        assert trained == {"gate_up_proj_bias", "down_proj_bias"}
        assert len(ep.expert_parameters(experts)) == 6


@all_formats
@on_ranks(1)
def test_casts_leave_values_and_scales_alone(group, weight_format):
    moe = make_small(small_exchange(group), weight_format, ep.MoE)
    before = stored_bytes(moe.experts)
    for cast in (moe.half, moe.float, moe.bfloat16, lambda: moe.to("cpu", torch.float64)):
        cast()
        assert stored_bytes(moe.experts) == before
    assert moe.router.weight.dtype is torch.float64
    assert all(parameter.is_meta for parameter in moe.to("meta", torch.float16).parameters())


@all_formats
@on_ranks(2)
def test_checkpoints_round_trip(group, weight_format, tmp_path):
    experts, _ = load_small(small_exchange(group), weight_format, bias=True)
    save_safetensors(experts, tmp_path / "numbered")
    dcp.save({"model": experts}, checkpoint_id=tmp_path / "dcp", process_group=job.subgroups[2])
    if group.rank == 0:
        state, _ = make_checkpoint(experts.exchange, weight_format, bias=True)
        safetensors.torch.save_file(state, tmp_path / "whole.safetensors")
    expected, moved = of_all_ranks(experts), small_exchange(group, [1, 0, 1, 1])

    def from_dcp(layer):
        dcp.load({"model": layer}, checkpoint_id=tmp_path / "dcp", process_group=job.subgroups[2])

    for load in (
        lambda layer: load_safetensors(layer, tmp_path / "numbered"),
        lambda layer: load_safetensors(layer, tmp_path / "whole.safetensors"),
        from_dcp,
    ):
        twin = make_small(moved, weight_format, bias=True)
        load(twin)
        assert of_all_ranks(twin) == expected
    with pytest.raises(CheckpointException, match="Missing key"):
        from_dcp(ep.Experts(moved, INTERMEDIATE, bias=True))


@on_ranks(1)
def test_a_wrong_format_is_refused_and_changes_nothing(group, tmp_path):
    exchange = small_exchange(group)
    plain = make_weights(4, HIDDEN, INTERMEDIATE, exchange.dtype)
    fp8, int4 = (make_checkpoint(exchange, name)[0] for name in FORMATS[:2])

    def changed(state, key, change):
        return state | {key: change(state[key])}

    e4m3 = native_dtype(group.device)
    cases = [
        ("fp8", int4, "gate_up_proj_int4 was given.*weight_format='int4'"),
        (None, changed(plain, "down_proj", lambda t: t.to(e4m3)), "16 bits or more"),
        ("fp8", changed(fp8, "down_proj_fp8", torch.Tensor.bfloat16), f"it must be {e4m3}"),
        ("fp8", changed(fp8, "down_proj_fp8", lambda t: t.to(torch.float8_e5m2)), "e5m2; it must"),
        ("int4", changed(int4, "down_proj_int4", lambda t: t.view(torch.uint8)), "it must be"),
        ("int4", changed(int4, "down_proj_scale", torch.Tensor.half), "must be torch.bfloat16"),
        ("int4", changed(int4, "down_proj_scale", lambda t: t.repeat(1, 1, 2)), "has shape"),
        ("fp8", {k: v for k, v in fp8.items() if k != "down_proj_scale"}, "down_proj_scale"),
    ]
    for number, (weight_format, state, text) in enumerate(cases):
        layer, path = make_small(exchange, weight_format), tmp_path / f"{number}.safetensors"
        before = stored_bytes(layer)
        numbered = {f"{e}.{key}": value[e] for key, value in state.items() for e in range(4)}
        with job.noting(text):
            for given in (state, numbered):
                with pytest.raises(RuntimeError, match=text):
                    layer.load_state_dict(given, strict=False)
            safetensors.torch.save_file(state, path)
            with pytest.raises(ep.InputError, match=text):
                load_safetensors(layer, path)
            assert stored_bytes(layer) == before


@on_ranks(1)
def test_narrower_scales_are_widened(group):
    exchange = small_exchange(group)
    state, _ = make_checkpoint(exchange, "fp8")
    state["down_proj_scale"] = narrow = state["down_proj_scale"].bfloat16()
    experts = make_small(exchange, "fp8", device="meta")
    experts.load_state_dict(state, assign=True)
    assert experts.down_proj_scale.dtype is torch.float32
    assert torch.equal(experts.down_proj_scale, narrow.float())


@all_formats
@on_ranks(2)
def test_ddp_leaves_each_rank_its_own(group, weight_format):
    moe = make_small(small_exchange(group), weight_format, ep.MoE)
    before, experts = stored_bytes(moe.experts), set(ep.expert_parameters(moe))
    names = [name for name, parameter in moe.named_parameters() if parameter in experts]
    DDP._set_params_and_buffers_to_ignore_for_model(moe, names)
    model = DDP(moe, process_group=job.subgroups[2])
    with torch.no_grad():
        model(torch.ones(3, HIDDEN, dtype=moe.exchange.dtype, device=group.device))
    assert stored_bytes(moe.experts) == before


@all_formats
@on_ranks(2)
def test_fully_shard_leaves_them_too(group, weight_format):
    torch.manual_seed(0)
    moe = make_small(small_exchange(group), weight_format, ep.MoE)
    x = torch.ones(3, HIDDEN, dtype=moe.exchange.dtype, device=group.device)
    expected, mesh = moe(x), DeviceMesh.from_group(job.subgroups[2], group.device.type)
    fully_shard(moe, mesh=mesh, ignored_params=set(ep.expert_parameters(moe)))
    assert torch.equal(moe(x), expected)


@on_ranks(1)
def test_wrong_arguments(group):
    exchange = make_exchange(group, num_experts=4, hidden=2880)
    experts = ep.Experts(exchange, 2880, device="meta")
    for arguments, text in (
        (["int8"], "weight_format is 'int8'; it must be 'fp8' or 'int4'"),
        (["int4"], "group is 128, and hidden is 2880.*as 32 or 64 does"),
        (["int4", 16], "group is 16; for int4 it must be 32 or 64 or 128"),
        (["fp8", 64], "group is 64; for fp8 it must be 128"),
    ):
        with pytest.raises(ep.InputError, match=text):
            experts.quantize_weights(*arguments)
    experts.quantize_weights("int4", group=32)
    with pytest.raises(ep.InputError, match="the weights are int4 already"):
        experts.quantize_weights("fp8")
    with pytest.raises(ep.InputError, match=r"weight_group is 64, and intermediate is 48.*none"):
        ep.Experts(exchange, 48, weight_format="int4", weight_group=64)
    with pytest.raises(ep.InputError, match="weight_group is 32, but there is no weight_format"):
        ep.Experts(exchange, 64, weight_group=32)
    unscaled = ep.Experts(exchange, 8).to(torch.float8_e4m3fn)
    x = torch.ones(1, 2880, dtype=exchange.dtype, device=group.device)
    with pytest.raises(ep.InputError, match=r"gate_up_proj has dtype.*weight_format"):
        unscaled(x, torch.arange(4, device=group.device)[None], None)
    with pytest.raises(ep.InputError, match=r"dtype is torch\.float8_e4m3fn; it must be"):
        ep.Experts(exchange, 48, dtype=torch.float8_e4m3fn)


@all_formats
@on_ranks(1)
def test_autocast_changes_no_bit(group, weight_format):
    exchange = make_exchange(group, num_experts=4, top_k=2, hidden=HIDDEN, dtype=torch.float16)
    experts, _ = load_small(exchange, weight_format, bias=True)
    x = torch.randn(40, HIDDEN, dtype=exchange.dtype, device=group.device)
    weights, ids = torch.rand(40, 4, device=group.device).topk(2)
    expected = experts(x, ids, weights)
    with torch.autocast(group.device.type, torch.bfloat16):
        assert torch.equal(experts(x, ids, weights), expected)


@all_formats
@on_ranks(1)
def test_weights_of_another_format_cannot_be_assigned(group, weight_format):
    exchange = small_exchange(group)
    plain, small = ep.Experts(exchange, INTERMEDIATE), make_small(exchange, weight_format)
    for layer, other, name in (
        (small, plain, "down_proj"),
        (plain, small, f"down_proj_{weight_format}"),
    ):
        with pytest.raises(ep.InputError, match=f"{name} was given, but with weight_format="):
            setattr(layer, name, getattr(other, name))
        assert not hasattr(layer, name)


@on_ranks(1)
def test_a_checkpoint_in_the_home_folder(group, tmp_path):
    saved, loaded = (make_small(small_exchange(group), "int4") for _ in range(2))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(tmp_path))
        save_safetensors(saved, "~/my model")
        load_safetensors(loaded, "~/my model")
    assert (tmp_path / "my model").is_dir()
    assert stored_bytes(loaded) == stored_bytes(saved)
