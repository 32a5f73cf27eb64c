"""Each rank keeps its own experts through seeding, saving, loading and copying."""

import copy
import io

import pytest
import torch
from support import job
from support.layers import assert_near, make_weights
from support.pool import on_ranks
from support.trips import assert_same, make_exchange
from torch import nn

import ep

NAMES = ("gate_up_proj", "down_proj", "gate_up_proj_bias", "down_proj_bias")


def seeded(exchange, seed=0, **options):
    torch.manual_seed(seed)
    return ep.Experts(exchange, 12, bias=True, **options)


def on_cpu(module):
    return {key: value.to("cpu", copy=True) for key, value in module.state_dict().items()}


def merged(shards):
    return {key: value for shard in shards for key, value in shard.items()}


def assert_same_state(found, expected):
    assert found.keys() == expected.keys()
    for key in expected:
        assert_same(found[key], expected[key], key)


def forward(experts):
    exchange, generator = experts.exchange, torch.Generator().manual_seed(0)
    x = torch.randn(20, exchange.hidden, generator=generator).to(exchange.dtype)
    ids = torch.randint(exchange.num_experts, (20, exchange.top_k), generator=generator)
    device = exchange.group.device
    return experts(x.to(device), ids.to(device), None).detach().cpu()


def seeded_model(group, placement=None):
    experts = seeded(make_exchange(group, num_experts=6, dtype=torch.float32, placement=placement))
    return on_cpu(experts), forward(experts), torch.rand(1)


def test_a_seed_gives_the_same_model_on_any_rank_count(pool):
    ((whole, expected, next_draw),) = pool.run(1, seeded_model)
    assert len({float(whole[f"{e}.down_proj"][0, 0]) for e in range(6)}) == 6
    for ranks, placement in ((2, [1, 0, 0, 1, 1, 0]), (4, None), (8, None)):
        shards, results, draws = zip(*pool.run(ranks, seeded_model, placement), strict=True)
        assert sum(map(len, shards)) == len(whole)
        assert_same_state(merged(shards), whole)
        for result, draw in zip(results, draws, strict=True):
            assert_near(result, expected.double(), torch.float32)
            assert draw == next_draw  # or the layers made afterwards would differ by rank


@on_ranks(2)
def test_parameters(group):
    exchange = make_exchange(group, num_experts=5)
    local = [3, 2][group.rank]
    experts = seeded(exchange)
    shapes = {name: list(value.shape) for name, value in experts.named_parameters()}
    sizes = [[local, 24, 64], [local, 64, 12], [local, 24], [local, 64]]
    assert shapes == dict(zip(NAMES, sizes, strict=True))
    assert {(p.dtype, p.device) for p in experts.parameters()} == {(exchange.dtype, group.device)}
    assert 0.9 < experts.gate_up_proj.abs().max() * 64**0.5 < 1.01
    assert 0.9 < experts.down_proj.abs().max() * 12**0.5 < 1.01
    assert f"{local} of 5 experts" in repr(experts)

    second = ep.Experts(exchange, 12)
    assert [name for name, _ in second.named_parameters()] == list(NAMES[:2])
    assert not torch.equal(second.gate_up_proj, experts.gate_up_proj)


@on_ranks(4)
def test_state_round_trips_by_global_number(group):
    exchange = make_exchange(group, num_experts=5, placement=[3, 0, 3, 1, 0])
    model, other = (nn.ModuleDict({"moe": seeded(exchange, seed)}) for seed in (0, 1))
    assert set(model.state_dict()) == {
        f"moe.{expert}.{name}" for expert in exchange.local_experts for name in NAMES
    }
    file = io.BytesIO()
    torch.save(model.state_dict(), file)
    file.seek(0)
    other.load_state_dict(torch.load(file))
    assert_same_state(on_cpu(other), on_cpu(model))
    assert_same(forward(other["moe"]), forward(model["moe"]))

    # All ranks' files together load under another placement.
    checkpoint = merged(job.gather(on_cpu(model)))
    keys = set(checkpoint)
    moved = nn.ModuleDict({"moe": seeded(make_exchange(group, num_experts=5), 2)})
    moved.load_state_dict(checkpoint)
    assert set(checkpoint) == keys
    assert_same_state(merged(job.gather(on_cpu(moved))), checkpoint)


@on_ranks(2)
def test_loading_whole_tensors(group):
    exchange = make_exchange(group, num_experts=4, placement=[1, 0, 1, 1])
    experts = seeded(exchange)
    weights = make_weights(4, 64, 12, exchange.dtype, bias=True)
    experts.load_state_dict(weights)
    for name in NAMES:
        assert_same(getattr(experts, name), weights[name][exchange.local_experts], name)
    with pytest.raises(RuntimeError, match="down_proj has 3 experts; it must have all 4"):
        experts.load_state_dict(weights | {"down_proj": weights["down_proj"][:3]})


@on_ranks(2)
def test_loading_reports_missing_and_unexpected_experts(group):
    exchange = make_exchange(group, num_experts=4)
    experts = seeded(exchange)
    before, state = on_cpu(experts), on_cpu(seeded(exchange, 1))
    absent = f"{exchange.local_experts[1]}.down_proj"
    state["4.down_proj"] = state.pop(absent)
    with pytest.raises(RuntimeError, match=f"Missing key.*{absent}"):
        experts.load_state_dict(state)
    report = experts.load_state_dict(state, strict=False)
    assert (report.missing_keys, report.unexpected_keys) == ([absent], ["4.down_proj"])
    del state["4.down_proj"]
    assert_same_state(on_cpu(experts), before | state)
    with pytest.raises(RuntimeError, match=rf"{absent} has shape \[3\]; it must be \[64, 12\]"):
        experts.load_state_dict(state | {absent: torch.ones(3)})


@on_ranks(3)
def test_meta_then_real(group):
    exchange = make_exchange(group, num_experts=4, placement=[2, 0, 0, 2])
    real = seeded(exchange)
    with torch.device("meta"):
        by_context = seeded(exchange)
    by_argument = seeded(exchange, device="meta")
    assert all(p.is_meta for p in (*by_context.parameters(), *by_argument.parameters()))

    by_context.to_empty(device=group.device)
    torch.manual_seed(0)
    by_context.reset_parameters()
    by_argument.load_state_dict(real.state_dict(), assign=True)
    for experts in (by_context, by_argument):
        assert_same_state(on_cpu(experts), on_cpu(real))
        assert_same(forward(experts), forward(real))


@on_ranks(2)
def test_a_deep_copy_shares_only_the_exchange(group):
    experts = seeded(make_exchange(group))
    expected = forward(experts)
    twin = copy.deepcopy(experts)
    assert twin.exchange is experts.exchange
    for parameter in experts.parameters():
        nn.init.zeros_(parameter)
    assert_same(forward(twin), expected)
    assert not forward(experts).any()
