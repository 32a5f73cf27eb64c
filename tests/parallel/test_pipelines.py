"""Two pipeline stages of two ranks each."""

import pytest
import torch
import torch.nn.functional as F
from support.pool import on_ranks
from support.trips import group_of_one
from torch import nn
from torch.distributed.pipelining import PipelineStage, schedules
from training import (
    HIDDEN,
    Block,
    assert_close,
    gradients_of,
    normal,
    own_exchange,
    square_mesh,
)

import ep
from ep.gemm import ffn

MICROBATCHES = 4
ZERO_BUBBLE = pytest.param(
    "ScheduleInterleavedZeroBubble",
    marks=pytest.mark.skipif(
        torch.__version__ < (2, 13), reason="torch frees an autograd.Function between the passes"
    ),
)


def make_stages(group):
    torch.manual_seed(0)
    exchange = own_exchange(group)
    return [nn.Sequential(Block(exchange)).to(group.device) for _ in range(4)]


@pytest.mark.parametrize("shard", [False, True], ids=["replicated", "sharded"])
@pytest.mark.parametrize("kind", [ZERO_BUBBLE, "ScheduleInterleaved1F1B"])
@on_ranks(4)
def test_a_schedule_gives_the_gradients_of_one_process(group, kind, shard):
    x, target = (normal(MICROBATCHES, 2, 5, HIDDEN, seed=seed).to(group.device) for seed in (0, 1))
    reference = nn.Sequential(*make_stages(group_of_one(group)))
    for inputs, wanted in zip(x, target, strict=True):
        loss = F.mse_loss(reference(inputs), wanted) + ep.balance_loss(reference)
        (loss / MICROBATCHES).backward()

    mesh = square_mesh(group.device.type)
    pipeline, within = mesh["copies"], mesh["experts"]
    modules = make_stages(ep.Group(within.get_group(), group.device))
    stages = []
    for index in range(pipeline.get_local_rank(), 4, 2):
        module = ep.parallelize(modules[index], within, shard=shard)
        module[0].moe.router.loss_scale = 1  # the schedule divides all gradients by itself
        stages.append(PipelineStage(module, index, 4, group.device, group=pipeline.get_group()))
    schedule = getattr(schedules, kind)(stages, MICROBATCHES, loss_fn=F.mse_loss)

    products, weight_gradient = [], ffn.weight_gradient
    own = within.get_local_rank()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ffn, "weight_gradient", lambda *a: products.append(1) or weight_gradient(*a))
        for _ in range(2):  # the first step also finds the shapes
            products.clear()
            for stage in stages:
                stage.submod.zero_grad()
            if stages[0].is_first:
                schedule.step(x[:, own])
            else:
                schedule.step(target=target[:, own])
    assert len(products) == 2 * len(stages) * MICROBATCHES
    for stage in stages:
        assert_close(gradients_of(stage.submod), gradients_of(reference[stage.stage_index]))
