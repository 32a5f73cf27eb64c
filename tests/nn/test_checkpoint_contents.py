"""All that a job trains comes back, whatever its layout was and is."""

import random

import pytest
import torch
import torch.distributed.checkpoint as dcp
from stored_models import (
    HIDDEN,
    advance,
    assert_weights,
    build,
    parallelized,
    small_exchange,
    weights_of,
)
from support import job
from support.pool import on_ranks
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard
from torch.distributed.tensor.debug import CommDebugMode

import ep
from ep.nn.checkpoint import (
    OptimizerState,
    load_safetensors,
    load_state,
    save_safetensors,
    save_state,
)

FULL = StateDictOptions(full_state_dict=True)


@pytest.fixture
def pool(mesh_pool):
    return mesh_pool


def two_by_two(group):
    """The mesh, and this rank's pair."""
    mesh = init_device_mesh(group.device.type, (2, 2), mesh_dim_names=("copies", "experts"))
    return mesh, ep.Group(mesh["experts"].get_group(), group.device)


def make(group, layout, seed):
    if "copies" in layout:
        mesh, pair = two_by_two(group)
        exchange = small_exchange(pair)
        model = build(exchange, seed, lora=True)
        if layout == "parallel copies":
            return ep.parallelize(model, mesh, shard=True)
        columns = None if layout == "copies of rows" else lambda p: Shard(1 + p.shape[1] % 2)
        fully_shard(model[1].experts, mesh=mesh["copies"], shard_placement_fn=columns)
        return model
    placement = [2, 0, 2, 0] if layout == "placed" else [e // -(-4 // group.size) for e in range(4)]
    model = build(small_exchange(group, placement=placement), seed, lora=True)
    if layout in ("parallel", "sharded"):
        return parallelized(model, group.size, shard=layout == "sharded")
    return model


def make_optimizer(model, lr=1.0):
    return torch.optim.AdamW(model.parameters(), lr, foreach=False)


def train_and_save(group, layout, folder):
    model = make(group, layout, 0)
    optimizer = make_optimizer(model, 0.01)
    for _ in range(2):
        advance(model, optimizer)
    state = {"model": model, "optimizer": OptimizerState(model, optimizer)}
    if layout == "sharded":
        state = dict(zip(state, get_state_dict(model, optimizer), strict=True))
    save_state(state, folder / "state", process_group=job.subgroups[group.size])
    if not layout.startswith("copies"):
        save_safetensors(model, folder / "weights")
    saved = weights_of(model)
    advance(model, optimizer)
    return saved, weights_of(model)


def resume(group, layout, folder, saved, expected):
    model = make(group, layout, 1)
    if (folder / "weights").exists():
        load_safetensors(model, folder / "weights")
        assert_weights(model, saved)
        model = make(group, layout, 1)
    optimizer = make_optimizer(model)
    if layout == "sharded":
        weights, moments = get_state_dict(model, optimizer)
        load_state({"model": weights, "optimizer": moments}, folder / "state")
        set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
    else:
        load_state(
            {"model": model, "optimizer": OptimizerState(model, optimizer)}, folder / "state"
        )
    advance(model, optimizer)
    torch.testing.assert_close(weights_of(model), expected)


@pytest.mark.parametrize(
    ("saver", "loaders"),
    [
        ((2, "plain"), [(2, "plain"), (3, "placed"), (1, "plain")]),
        ((3, "placed"), [(3, "sharded"), (4, "parallel copies")]),
        ((4, "copies of rows"), [(4, "copies of columns"), (1, "plain")]),
        ((4, "copies of columns"), [(4, "copies of rows"), (2, "parallel")]),
        ((3, "sharded"), [(2, "parallel"), (3, "placed"), (1, "plain")]),
        ((4, "parallel copies"), [(3, "parallel"), (4, "copies of rows")]),
    ],
    ids=lambda value: value[1] if isinstance(value, tuple) else "",
)
def test_training_with_adapters_resumes_in_another_layout(pool, tmp_path, saver, loaders):
    saved, expected = pool.run(saver[0], train_and_save, saver[1], tmp_path)[0]
    for ranks, layout in loaders:
        with job.noting(layout):
            pool.run(ranks, resume, layout, tmp_path, saved, expected)


@on_ranks(2)
def test_adapters_give_the_same_outputs_after_torchs_checkpoint(group, tmp_path):
    saved, model = (make(group, "plain", seed) for seed in (0, 1))
    dcp.save(get_model_state_dict(saved), checkpoint_id=tmp_path, process_group=job.subgroups[2])
    dcp.load(state := get_model_state_dict(model), checkpoint_id=tmp_path, no_dist=True)
    set_model_state_dict(model, state)
    x = torch.randn(9, HIDDEN, device=group.device)
    assert torch.equal(model(x), saved(x))


@pytest.mark.parametrize("layout", ["copies of rows", "copies of columns"])
@on_ranks(4)
def test_experts_that_are_sharded_over_their_copies_are_not_gathered(group, layout):
    saved, model = (make(group, layout, seed) for seed in (0, 1))
    optimizer = OptimizerState(saved, make_optimizer(saved, 0.0))
    with CommDebugMode() as communication:
        state = get_model_state_dict(saved)
        optimizer.load_state_dict(optimizer.state_dict())
        model.load_state_dict(state)
    assert communication.get_total_counts() == 0
    assert_weights(model, weights_of(saved))


@pytest.mark.parametrize("layout", ["parallel", "sharded"])
@on_ranks(3)
def test_a_parallel_model_takes_plain_tensors(group, layout):
    plain = make(group, "placed", 0)
    parts = job.gather({key: value.detach().cpu() for key, value in plain.state_dict().items()})
    numbered = {key: value for part in parts for key, value in part.items()}
    for state in (numbered, expected := weights_of(plain)):
        for load in (
            nn.Module.load_state_dict,
            lambda m, s: set_model_state_dict(m, s, options=FULL),
        ):
            load(model := make(group, layout, 1), dict(state))
            assert_weights(model, expected)
    other = make(group, "placed", 1)
    other.load_state_dict(get_model_state_dict(model, options=FULL))
    assert_weights(other, expected)


@on_ranks(1)
def test_a_full_state_dict_loads_in_one_process(group):
    saved, model = (build(small_exchange(group), seed) for seed in (0, 1))
    set_model_state_dict(model, get_model_state_dict(saved, options=FULL), options=FULL)
    assert_weights(model, weights_of(saved))
    with pytest.raises(RuntimeError, match="are both given"):
        model.load_state_dict(saved.state_dict() | weights_of(saved))


def make_stage(group, stage, seed):
    group = two_by_two(group)[1] if group.size == 4 else group
    model = nn.ModuleDict({f"stage{stage}": build(small_exchange(group), seed + stage)})
    rate, betas = (0.01 + 0.02 * stage, (0.8 - 0.1 * stage, 0.9)) if seed == 0 else (1, (0.0, 0.0))
    optimizer = torch.optim.AdamW(model.parameters(), rate, betas)
    return model, optimizer, {"model": model, "optimizer": OptimizerState(model, optimizer)}


def resume_stage(group, stage, folder):
    model, optimizer, state = make_stage(group, stage, 5)
    load_state(state, folder)
    advance(model, optimizer)
    return model


def save_stages(group, folder):
    model, optimizer, state = make_stage(group, group.rank // 2, 0)
    advance(model, optimizer)
    save_state(state, folder)
    advance(model, optimizer)
    resumed = resume_stage(group, group.rank // 2, folder)
    torch.testing.assert_close(list(resumed.parameters()), list(model.parameters()))
    return [p.detach().cpu() for name, p in model.named_parameters() if ".experts." not in name]


def resume_stages_alone(group, folder, expected):
    for stage in (0, 1):
        found = resume_stage(group, stage, folder).cpu().named_parameters()
        torch.testing.assert_close(
            [p for n, p in found if ".experts." not in n], expected[2 * stage]
        )


def test_pipeline_stages_share_a_checkpoint(pool, tmp_path):
    pool.run(1, resume_stages_alone, tmp_path, pool.run(4, save_stages, tmp_path))


@on_ranks(4)
def test_other_ranks_do_not_replace_a_save(group, tmp_path):
    """Two pipeline stages that name their parameters alike, and then two copies of one stage."""
    mesh, pair = two_by_two(group)
    exchange, stage = small_exchange(pair), group.rank // 2

    def save_own_state(model, folder):
        save_state({"model": model}, folder, process_group=mesh["experts"].get_group())

    for save, load in (
        (save_own_state, lambda model, folder: load_state({"model": model}, folder)),
        (save_safetensors, load_safetensors),
    ):
        folder, model = tmp_path / save.__name__, build(exchange, stage)
        if stage == 0:
            save(model, folder)
        job.barrier()
        if stage == 1:
            with pytest.raises(ep.InputError, match=r"holds what ranks 0.*1 saved"):
                save(model, folder)
        load(model, folder)
        assert_weights(model, weights_of(build(exchange, 0)))
        for seed in range(3):
            job.barrier()
            save(build(exchange, seed), folder)


@on_ranks(2)
def test_values_that_differ_by_rank_come_back_to_each(group, tmp_path):
    def make_state(seed):
        generator = torch.Generator().manual_seed(seed)
        state = {"torch": generator.get_state(), "python": random.Random(seed).getstate()}
        return state | {"seen": torch.arange(group.rank + 1) + seed, "step": seed // 2}

    ranks = job.subgroups[2]
    save_state(saved := make_state(group.rank), tmp_path, process_group=ranks)
    load_state(state := make_state(9), tmp_path, process_group=ranks)
    assert state.pop("python") == saved.pop("python")
    torch.testing.assert_close(state, saved)
    with pytest.raises(ep.InputError, match="torch differed between the 2 ranks that saved it"):
        load_state(make_state(9), tmp_path)
    load_state(state := {"step": 9}, tmp_path)
    assert state == {"step": 0}


@on_ranks(2)
def test_torchs_own_optimizer_state_loads_only_with_the_same_experts(group, tmp_path):
    def make_state(seed, placement):
        model = build(small_exchange(group, placement=placement), seed)
        advance(model, optimizer := make_optimizer(model))
        return {"model": model, "optimizer": optimizer}

    ranks = job.subgroups[2]
    save_state(saved := make_state(0, None), tmp_path, process_group=ranks)
    load_state(state := make_state(1, None), tmp_path, process_group=ranks)
    torch.testing.assert_close(*(s["optimizer"].state_dict()["state"] for s in (state, saved)))
    with pytest.raises(ep.InputError, match="differed between the 2 ranks"):
        load_state(make_state(1, [1, 1, 0, 0]), tmp_path, process_group=ranks)


@on_ranks(1)
def test_moments_are_not_dropped(group, tmp_path):
    saved, model = (build(small_exchange(group), seed) for seed in (0, 1))
    advance(saved, trained := make_optimizer(saved, 0.01))
    state = {"model": saved, "optimizer": OptimizerState(saved, trained), "plain": trained}
    save_state(state, tmp_path, process_group=job.subgroups[1])
    model(torch.ones(3, HIDDEN, device=group.device)).sum().backward()
    optimizer = make_optimizer(model)
    for key, empty in (("plain", optimizer), ("optimizer", get_state_dict(model, optimizer)[1])):
        with pytest.raises(ep.InputError, match="the saved moments have nowhere to go"):
            load_state({key: empty}, tmp_path)
    load_state({"model": model, "optimizer": OptimizerState(model, optimizer)}, tmp_path)
    assert model[0].weight.grad is not None
    advance(saved, trained)
    advance(model, optimizer)
    assert_weights(model, weights_of(saved))


@on_ranks(1)
def test_groups_with_other_options_are_not_merged(group, tmp_path):
    model = build(small_exchange(group), 0)
    groups = [{"params": model[0].parameters()}, {"params": model[1].parameters(), "lr": 0.5}]
    state = {"optimizer": OptimizerState(model, torch.optim.AdamW(groups, 0.25))}
    save_state(state, tmp_path, process_group=job.subgroups[1])
    with pytest.raises(ep.InputError, match=r"saved as several, with lr = 0\.25 and 0\.5"):
        load_state({"optimizer": OptimizerState(model, make_optimizer(model))}, tmp_path)


@on_ranks(1)
def test_a_model_on_meta_is_refused(group, tmp_path):
    model = build(small_exchange(group), 0)
    save_state({"model": model}, tmp_path, process_group=job.subgroups[1])
    with pytest.raises(ep.InputError, match="is on meta; call the model's to_empty"):
        load_state({"model": model.to("meta")}, tmp_path)


@on_ranks(1)
def test_a_save_before_the_first_step_changes_nothing(group, tmp_path):
    saved, model = (build(small_exchange(group), 0) for _ in range(2))
    state = {"optimizer": OptimizerState(saved, optimizer := make_optimizer(saved))}
    save_state(state, tmp_path, process_group=job.subgroups[1])
    advance(saved, optimizer)
    advance(model, make_optimizer(model))
    assert_weights(saved, weights_of(model))
