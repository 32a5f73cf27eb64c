"""Under DDP and FSDP each rank keeps its own experts."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from layer_steps import MoEStep, compile_once, make_moe, normal
from support import job
from support.environment import cpu_only
from support.layers import assert_near_overall
from support.pool import on_ranks
from support.trips import assert_same, make_exchange
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.nn.utils import parametrize

import ep
from ep.nn.checkpoint import OptimizerState, save_safetensors

F32 = torch.float32
TOKENS = [20, 0, 7, 11]


def own_mesh(group):
    return DeviceMesh.from_group(job.subgroups[group.size], group.device.type)


def check_step(step, model, dense_part):
    """The experts' gradients are sums over the ranks, and the others are means."""
    moe = step.moe
    out = model(step.x)
    out.backward(step.grad)
    assert_near_overall(out, step.out, F32, "the result")
    for name, expected in step.routed.items():
        assert_near_overall(moe.get_parameter(name).grad, expected, F32, name)
    for name in step.dense[0]:
        mean = sum(gradients[name] for gradients in step.dense) / len(step.dense)
        assert_near_overall(*dense_part(moe.get_parameter(name).grad, mean), F32, name)


@on_ranks(1)
def test_expert_parameters(group):
    exchange = make_exchange(group)
    moe, experts = make_moe(exchange), ep.Experts(exchange, 8, bias=True)
    found = ep.expert_parameters(nn.ModuleList([moe, nn.Linear(2, 2), experts, moe]))
    expected = [moe.experts.gate_up_proj, moe.experts.down_proj, *experts.parameters()]
    assert list(map(id, found)) == list(map(id, expected))
    with pytest.raises(ep.InputError, match="module is a list"):
        ep.expert_parameters([moe])


@on_ranks(4)
def test_ddp(group):
    moe = make_moe(make_exchange(group, num_experts=10, dtype=F32))
    steps = [MoEStep(moe, TOKENS, seed) for seed in range(2)]
    experts = set(ep.expert_parameters(moe))
    names = [name for name, parameter in moe.named_parameters() if parameter in experts]
    DDP._set_params_and_buffers_to_ignore_for_model(moe, names)
    model = DDP(moe, process_group=job.subgroups[group.size])
    for step in steps:
        moe.zero_grad()
        check_step(step, model, lambda *pair: pair)
    assert_same(moe.router.load, sum(step.load for step in steps))  # and not rank 0's


@on_ranks(4)
def test_fully_shard(group):
    moe = make_moe(make_exchange(group, num_experts=12, dtype=F32, placement=[0, 1, 3] * 4))
    step = MoEStep(moe, TOKENS)
    fully_shard(moe, mesh=own_mesh(group), ignored_params=set(ep.expert_parameters(moe)))
    check_step(step, moe, lambda found, mean: (found.to_local(), mean.chunk(4)[group.rank]))


@on_ranks(2, 4)  # a job of eight has room for four copies of two ranks
def test_mixing_the_ranks_experts_is_refused(group):
    exchange = make_exchange(group)
    with pytest.raises(
        ep.InputError, match=r"gate_up_proj is sharded over . ranks.*ep.parallelize"
    ):
        fully_shard(make_moe(exchange), mesh=own_mesh(group))
    model = DDP(make_moe(exchange), process_group=job.subgroups[group.size])
    with pytest.raises(
        ep.InputError, match=r"DDP copies gate_up_proj over . ranks.*ep.parallelize"
    ):
        model(torch.ones(1, 64, dtype=exchange.dtype, device=group.device))


@pytest.mark.parametrize("use_orig_params", [False, True])
@on_ranks(2)
def test_the_first_fsdp_is_refused(group, use_orig_params):
    moe, x = make_moe(make_exchange(group, dtype=F32)), torch.ones(1, 64, device=group.device)
    options = {"device_id": group.device, "use_orig_params": use_orig_params}
    with pytest.raises(ep.InputError, match=r"mixes the ranks' gate_up_proj.*ep\.parallelize"):
        FullyShardedDataParallel(moe, job.subgroups[2], **options)(x)


class Adapter(nn.Module):
    def __init__(self, weight, seed):
        super().__init__()
        self.a = nn.Parameter(normal((len(weight), 2, weight.shape[2]), seed).to(weight))
        self.b = nn.Parameter(normal((*weight.shape[:2], 2), seed).to(weight) / 50)

    def forward(self, weight):
        return weight + self.b @ self.a


def adapted(exchange):
    moe = make_moe(exchange)
    for name in ("gate_up_proj", "down_proj"):
        adapter = Adapter(getattr(moe.experts, name), exchange.group.rank)
        parametrize.register_parametrization(moe.experts, name, adapter)
    return moe


@on_ranks(2)
def test_ddp_leaves_the_adapters_of_expert_parameters_alone(group):
    exchange = make_exchange(group, dtype=F32)
    moe, plain = adapted(exchange), adapted(exchange)
    experts = set(ep.expert_parameters(moe))
    assert experts == set(moe.experts.parameters()) and len(experts) == 6
    names = [name for name, parameter in moe.named_parameters() if parameter in experts]
    DDP._set_params_and_buffers_to_ignore_for_model(moe, names)
    x = normal((9, 64), group.rank).to(group.device)
    for model in (DDP(moe, process_group=job.subgroups[2]), plain):
        model(x).square().sum().backward()
    for name in names:
        assert_same(moe.get_parameter(name).grad, plain.get_parameter(name).grad, name)


@on_ranks(8)
def test_mixing_is_refused_for_adapters_and_in_compiled_code(group):
    exchange = make_exchange(group, dtype=F32, max_tokens=1)
    x = torch.ones(1, 64, device=group.device)
    with pytest.raises(ep.InputError, match=r"original is sharded over 8 ranks.*ep.parallelize"):
        fully_shard(adapted(exchange), mesh=own_mesh(group))
    with pytest.raises(ep.InputError, match=r"DDP copies parametrizations.*ep.parallelize"):
        DDP(adapted(exchange), process_group=job.subgroups[8])(x)
    model = DDP(compile_once(make_moe(exchange).experts), process_group=job.subgroups[8])
    with pytest.raises(Exception, match=r"DDP copies gate_up_proj.*ep.parallelize"):
        model(x, torch.arange(4, device=group.device)[None], None)


@cpu_only  # gloo cannot gather a DTensor on a GPU
@on_ranks(8)
def test_experts_sharded_over_their_replicas(group, tmp_path):
    world = own_mesh(group)
    within, _ = dist.new_subgroups_by_enumeration([[0, 1, 2, 3], [4, 5, 6, 7]])
    across, _ = dist.new_subgroups_by_enumeration([[rank, rank + 4] for rank in range(4)])
    exchange = make_exchange(ep.Group(within, group.device), dtype=F32)

    def build(seed):
        with torch.device("meta"):
            moe = make_moe(exchange)
        fully_shard(moe.experts, mesh=DeviceMesh.from_group(across, "cpu"))
        fully_shard(moe, mesh=world).to_empty(device="cpu")
        torch.manual_seed(seed)
        for child in moe.children():
            child.reset_parameters()
        return moe, torch.optim.Adam(moe.parameters())

    moe, optimizer = build(1)
    plain = make_moe(exchange, 1)  # the same seed must give the same model
    steps = [MoEStep(plain, TOKENS, seed) for seed in range(2)]
    step = steps[group.rank // 4]
    (moe(step.x) * step.grad).sum().backward()
    mean = sum(step.routed["experts.down_proj"] for step in steps) / 2
    assert_near_overall(moe.experts.down_proj.grad.full_tensor(), mean, F32)

    optimizer.step()
    dcp.save({"model": moe, "optimizer": OptimizerState(moe, optimizer)}, checkpoint_id=tmp_path)
    twin, its_optimizer = build(2)
    state = {"model": twin, "optimizer": OptimizerState(twin, its_optimizer)}
    dcp.load(state, checkpoint_id=tmp_path)
    found, expected = twin.experts.down_proj, moe.experts.down_proj
    assert_same(found.to_local(), expected.to_local())
    moments = its_optimizer.state[found]["exp_avg"], optimizer.state[expected]["exp_avg"]
    assert_same(*(moment.to_local() for moment in moments))
    with pytest.raises(ep.InputError, match=r"has DTensors.*save_state"):
        save_safetensors(twin, tmp_path)
