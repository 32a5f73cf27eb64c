"""`ep.rebalance` after `ep.parallelize` changes no result and no checkpoint."""

import pytest
import torch
from support import job
from support.layers import has_moved
from support.pool import on_ranks
from test_training import LAYOUTS, finish, train_alone
from training import (
    arrange,
    assert_close,
    build,
    full_state,
    loss_of,
    make_optimizer,
    mesh_of,
    resume,
    save,
    train,
)

import ep


def placements(model):
    return [block.moe.experts._placement.experts for block in model.blocks]


def start(group, layout, shard, lora, folder):
    within, mesh = arrange(group, layout)
    model = ep.parallelize(build(within, lora=lora), mesh, shard=shard)
    optimizer, log = make_optimizer(model, foreach=True), []
    for step in range(3):
        log.append(train(model, optimizer, group, [step]))
        ep.rebalance(model, optimizer)
    chosen = placements(model)
    assert has_moved(model) and all(each == chosen for each in job.gather(chosen))
    save(model, optimizer, group, folder)
    train(model, optimizer, group, [7])
    assert placements(model) == chosen
    resume(model, optimizer, group, folder)
    return torch.cat([*log, train(model, optimizer, group, range(3, 5))]), full_state(model)


@pytest.mark.parametrize(("shard", "lora"), [(False, False), (True, False), (True, True)])
@pytest.mark.parametrize(("ranks", "layout"), LAYOUTS)
def test_training_and_resuming_on_other_ranks(pool, tmp_path, ranks, layout, shard, lora):
    ((log, parameters),) = pool.run(1, train_alone, lora)
    results = pool.run(ranks, start, layout, shard, lora, tmp_path)
    ranks, layout = LAYOUTS[LAYOUTS.index((ranks, layout)) - 1]
    for found, state in results + pool.run(ranks, finish, layout, not shard, lora, tmp_path):
        assert_close(found, log[-len(found) :])
        assert_close({name: state[name] for name in parameters}, parameters)


def hundred_steps(group, rebalances, folder):
    model = ep.parallelize(build(group), mesh_of(group))
    optimizer, log, seen = torch.optim.AdamW(model.parameters(), 3e-3, eps=1e-4), [], set()
    if rebalances is None:
        resume(model, optimizer, group, folder)
    for first in range(0, 0 if rebalances is None else 100, 10):
        log.append(train(model, optimizer, group, range(first, first + 10)))
        if rebalances:
            ep.rebalance(model, optimizer)
            seen.add(repr(placements(model)))
    if rebalances:
        assert len(seen) > 2
        save(model, optimizer, group, folder)
    return torch.cat([*log, train(model, optimizer, group, range(100, 103))])[:, 0]


def test_a_hundred_steps_with_a_rebalance_every_ten(pool, tmp_path):
    expected = pool.run(2, hundred_steps, False, tmp_path)[0]
    assert_close(pool.run(2, hundred_steps, True, tmp_path)[0], expected)
    assert_close(pool.run(3, hundred_steps, None, tmp_path)[0], expected[100:])


@on_ranks(3)
def test_parallelizing_a_rebalanced_model(group):
    states = []
    for rebalances in (False, True):
        with torch.no_grad():
            (model := build(group))(torch.arange(9, device=group.device)[None])
        if rebalances:
            ep.rebalance(model)
            assert has_moved(model)
        states.append(full_state(ep.parallelize(model, mesh_of(group))))
    torch.testing.assert_close(*states, rtol=0, atol=0)


@on_ranks(4)
def test_refusals_beside_other_exchanges(group):
    within, mesh = arrange(group, "2x2")
    model = build(within)
    with pytest.raises(ep.InputError, match="has 2 of 4 ranks"):
        ep.rebalance(model, make_optimizer(model))
    with ep.parallelize(model := build(within), mesh).no_sync():
        loss_of(model, group, 0).backward()
    with pytest.raises(ep.InputError, match="FSDP is accumulating"):
        ep.rebalance(model)
    loss_of(model, group, 1).backward()
    ep.rebalance(model)
    assert has_moved(model)


@on_ranks(4)
def test_an_error_in_one_exchange_stops_the_others(group):
    within, mesh = arrange(group, "2x2")
    model = ep.parallelize(build(within), mesh)
    optimizer = make_optimizer(model)
    train(model, optimizer, group, [0])
    if group.rank == 3:
        optimizer.state[model.blocks[0].moe.experts.down_proj]["flat"] = torch.ones(1)
    with pytest.raises(ep.InputError, match="flat of down_proj"):
        ep.rebalance(model)
    assert not has_moved(model)
