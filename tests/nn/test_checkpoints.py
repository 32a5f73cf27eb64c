"""Checkpoints load on another rank count and placement."""

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from layer_steps import make_moe, normal, whole_state
from stored_models import advance
from support import job
from support.layers import make_weights
from support.pool import on_ranks
from support.trips import assert_same, make_exchange
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict

import ep
from ep.nn.checkpoint import (
    OptimizerState,
    load_safetensors,
    load_state,
    save_safetensors,
    save_state,
)

SAVED_ON = [3, 0, 3, 1, 0, 0]  # rank 2 has no expert
LOADED_ON = {1: None, 2: [1, 0, 0, 1, 1, 1], 3: [2, 2, 2, 0, 0, 2]}


def build(group, placement, seed):
    exchange = make_exchange(group, num_experts=6, dtype=torch.float32, placement=placement)
    model = nn.Sequential(make_moe(exchange, seed, bias=True))
    model[0].router.selection_bias.copy_(normal(6, seed) * 0.01)
    return model


def assert_same_state(found, expected):
    assert found.keys() == expected.keys()
    for key in expected:
        assert_same(found[key], expected[key], key)


def make_optimizer(model):
    experts = ep.expert_parameters(model)
    dense = [p for p in model.parameters() if not any(p is expert for expert in experts)]
    return torch.optim.AdamW([{"params": dense}, {"params": experts, "lr": 0.02}], lr=0.01)


def save_training(group, folder):
    model = build(group, SAVED_ON, 0)
    optimizer = make_optimizer(model)
    for _ in range(3):
        advance(model, optimizer)
    state = {"model": get_model_state_dict(model), "optimizer": OptimizerState(model, optimizer)}
    dcp.save(state, checkpoint_id=folder / "torch", process_group=job.subgroups[group.size])
    save_state(state, folder / "ep", process_group=job.subgroups[group.size])
    advance(model, optimizer)
    return whole_state(model)


def resume_training(group, folder):
    model = build(group, LOADED_ON[group.size], 1)
    optimizer = make_optimizer(model)
    state = {"model": get_model_state_dict(model), "optimizer": OptimizerState(model, optimizer)}
    if folder.name == "torch":
        dcp.load(state, checkpoint_id=folder, process_group=job.subgroups[group.size])
    else:
        load_state(state, folder)
    set_model_state_dict(model, state["model"])
    advance(model, optimizer)
    return whole_state(model)


def test_training_resumes_from_a_distributed_checkpoint(pool, tmp_path):
    expected = pool.run(4, save_training, tmp_path)[0]
    for ranks in LOADED_ON:
        for folder in (tmp_path / "torch", tmp_path / "ep"):
            torch.testing.assert_close(pool.run(ranks, resume_training, folder)[0], expected)


@on_ranks(2)
def test_an_optimizer_state_without_this_ranks_experts_is_refused(group):
    model = build(group, None, 0)
    state = OptimizerState(model, make_optimizer(model))
    saved, key = state.state_dict(), f"0.experts.{3 * group.rank}.down_proj"
    del saved["state"][key]
    with pytest.raises(ep.InputError, match=f"state_dict has no {key}"):
        state.load_state_dict(saved)


def save_weights(group, folder):
    model = build(group, SAVED_ON, 0)
    save_safetensors(torch.compile(model, backend="eager"), folder)
    return whole_state(model)


def load_weights(group, folder):
    model = build(group, LOADED_ON[group.size], 1)
    load_safetensors(model, folder)
    return whole_state(model)


def test_safetensors(pool, tmp_path):
    for _ in range(2):  # the second replaces the first
        expected = pool.run(4, save_weights, tmp_path)[0]
    files = [safetensors.torch.load_file(path) for path in sorted(tmp_path.iterdir())]
    assert len(files) == 4 and sum(map(len, files)) == len(expected)
    for ranks in LOADED_ON:
        assert_same_state(pool.run(ranks, load_weights, tmp_path)[0], expected)


@on_ranks(2)
def test_safetensors_takes_a_state_dict_as_it_is(group, tmp_path):
    model, other = (build(group, None, seed) for seed in (0, 1))
    path = tmp_path / str(group.rank)
    safetensors.torch.save_file(model.state_dict(), path)
    other.load_state_dict(safetensors.torch.load_file(path))
    assert_same_state(whole_state(other), whole_state(model))


@on_ranks(2)
def test_safetensors_with_whole_tensors_of_another_type(group, tmp_path):
    exchange = make_exchange(group, num_experts=4, placement=[1, 0, 1, 1])
    weights, path = make_weights(4, 64, 8, torch.float32), tmp_path / str(group.rank)
    safetensors.torch.save_file(weights, path)
    experts = ep.Experts(exchange, 8)
    load_safetensors(experts, path)
    for name, whole in weights.items():
        assert_same(getattr(experts, name), whole[exchange.local_experts].bfloat16(), name)


@on_ranks(1)
def test_wrong_files_change_nothing(group, tmp_path):
    exchange = make_exchange(group, num_experts=4)
    experts = ep.Experts(exchange, 8)
    before, good = whole_state(experts), whole_state(ep.Experts(exchange, 8))
    with pytest.raises(ep.InputError, match="it must be a safetensors file or a folder of them"):
        load_safetensors(experts, tmp_path)
    path = tmp_path / "rank-00000-of-00002.safetensors"
    short = {key: value for key, value in good.items() if key != "3.down_proj"}
    for state, text in (
        (short, r"has no 3\.down_proj"),
        (short | {"down_proj": torch.ones(3, 64, 8)}, r"\[3, 64, 8\]; it must be \[4, 64, 8\]"),
        (good | {"3.down_proj": torch.ones(8)}, r"3\.down_proj in .* has shape \[8\]"),
    ):
        safetensors.torch.save_file(state, path)
        with pytest.raises(ep.InputError, match=text):
            load_safetensors(experts, tmp_path)
    with pytest.raises(ep.InputError, match=f"holds {path.name}; it must hold no other checkpoint"):
        save_safetensors(experts, tmp_path)
    with pytest.raises(ep.InputError, match="is on meta; call the model's to_empty"):
        load_safetensors(ep.Experts(exchange, 8, device="meta"), path)

    twin = tmp_path / "twin.safetensors"
    twin.write_bytes(path.read_bytes())
    with pytest.raises(ep.InputError, match="and in another file"):
        load_safetensors(experts, tmp_path)
    twin.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(ep.InputError, match="is not a whole safetensors file"):
        load_safetensors(experts, twin)
    assert_same_state(whole_state(experts), before)
