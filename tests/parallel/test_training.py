"""After ep.parallelize, a plain torch program has the results of one process."""

import pytest
from training import (
    MAX_NORM,
    arrange,
    assert_close,
    build,
    full_state,
    make_optimizer,
    parameters_of,
    resume,
    save,
    train,
)

import ep

LAYOUTS = [
    (2, "one exchange"),
    (3, "one exchange"),
    (4, "2x2"),
    (4, "copies"),
    (4, "strided copies"),
]
_alone = {}


def train_alone(group, lora):
    model = build(group, lora=lora)
    return train(model, make_optimizer(model), group, range(5)), parameters_of(model)


def start(group, layout, shard, lora, folder):
    within, mesh = arrange(group, layout)
    model = ep.parallelize(build(within, lora=lora), mesh, shard=shard)
    optimizer = make_optimizer(model, foreach=True)
    log = train(model, optimizer, group, range(3))
    save(model, optimizer, group, folder)
    return log


def finish(group, layout, shard, lora, folder):
    within, mesh = arrange(group, layout)
    model = ep.parallelize(build(within, lora=lora, seed=1), mesh, shard=shard)
    optimizer = make_optimizer(model, fused=True)
    resume(model, optimizer, group, folder)
    for options in optimizer.param_groups:
        options.update(fused=True, foreach=False)
    return train(model, optimizer, group, range(3, 5)), full_state(model)


@pytest.mark.parametrize("lora", [False, True], ids=["whole", "lora"])
@pytest.mark.parametrize("shard", [False, True], ids=["replicated", "sharded"])
@pytest.mark.parametrize(("ranks", "layout"), LAYOUTS)
def test_training_and_resuming_on_other_ranks(pool, tmp_path, ranks, layout, shard, lora):
    if lora not in _alone:
        (_alone[lora],) = pool.run(1, train_alone, lora)
    log, parameters = _alone[lora]
    assert (log[:, 1] > 2 * MAX_NORM).all()  # the clipping bites

    for first in pool.run(ranks, start, layout, shard, lora, tmp_path):
        assert_close(first, log[:3])
    ranks, layout = LAYOUTS[LAYOUTS.index((ranks, layout)) - 1]
    for rest, state in pool.run(ranks, finish, layout, not shard, lora, tmp_path):
        assert_close(rest, log[3:])
        assert_close({name: state[name] for name in parameters}, parameters)
