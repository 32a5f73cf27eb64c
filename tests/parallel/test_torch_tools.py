"""torch's other tools and habits, on a model that ep.parallelize has made."""

import functools
import gc
import weakref

import pytest
import torch
from support import job
from support.pool import on_ranks
from support.trips import group_of_one
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.utils.checkpoint import checkpoint
from training import (
    F32,
    HIDDEN,
    Model,
    add_lora,
    arrange,
    assert_close,
    build,
    full_state,
    gradients_of,
    loss_of,
    make_optimizer,
    mesh_of,
    normal,
    own_exchange,
    parameters_of,
    whole,
)

import ep

both_ways = pytest.mark.parametrize("shard", [False, True], ids=["replicated", "sharded"])


def gradients_alone(group, make=build, loss=loss_of):
    alone = group_of_one(group)
    model = make(alone)
    loss(model, alone, 0).backward()
    return gradients_of(model)


def assert_gradients(model, group, make=build, loss=loss_of):
    loss(model, group, 0).backward()
    assert_close(gradients_of(model), gradients_alone(group, make, loss))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("around", ["block", "moe"])
@on_ranks(2)
def test_activation_checkpointing(group, around, reentrant):
    model = build(group, lora=True)
    recompute = functools.partial(checkpoint, use_reentrant=reentrant)
    if around == "block":
        model.call = recompute
    else:
        for block in model.blocks:
            block.moe.forward = functools.partial(recompute, block.moe.forward)
    ep.parallelize(model, mesh_of(group), shard=True)
    assert_gradients(model, group, functools.partial(build, lora=True))


@pytest.mark.parametrize("lora", [False, True])
@on_ranks(2)
def test_compiled_blocks(group, lora):
    job.cleanup.callback(torch.compiler.reset)
    model = build(group, lora=lora)
    for block in model.blocks:
        block.compile(backend="aot_eager", fullgraph=True)
    assert_gradients(
        ep.parallelize(model, mesh_of(group)), group, functools.partial(build, lora=lora)
    )


@both_ways
@on_ranks(2)
def test_the_balancing_loss_in_a_backward_pass_of_its_own(group, shard):
    def only_balance(model, group, seed):
        model(torch.arange(12, device=group.device).view(4, 3).chunk(group.size)[group.rank])
        return ep.balance_loss(model)

    model = ep.parallelize(build(group), mesh_of(group), shard=shard)
    only_balance(model, group, 0).backward()
    found, expected = gradients_of(model), gradients_alone(group, loss=only_balance)
    assert_close({name: found.pop(name) for name in expected}, expected)
    assert not any(gradient.any() for gradient in found.values())


@both_ways
@pytest.mark.parametrize("fused", [False, True])
@on_ranks(2)
def test_a_grad_scaler_skips_a_step_on_all_ranks(group, shard, fused):
    model = ep.parallelize(build(group), mesh_of(group), shard=shard)
    optimizer = make_optimizer(model, fused=fused)
    scaler = torch.amp.GradScaler(group.device.type, 1024)
    before = parameters_of(model)
    scaler.scale(loss_of(model, group, 0)).backward()
    if group.rank == 1:
        model.blocks[1].moe.experts.down_proj.grad.to_local()[0, 0, 0] = torch.inf
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 512
    assert_close(parameters_of(model), before)

    optimizer.zero_grad()
    scaler.scale(loss_of(model, group, 0)).backward()
    scaler.unscale_(optimizer)
    assert_close(gradients_of(model), gradients_alone(group))


@both_ways
@on_ranks(2)
def test_an_evaluation_first_and_an_output_changed_in_place(group, shard):
    def cooled(model, group, seed):
        return loss_of(lambda tokens: model(tokens).div_(2), group, seed, routers=model)

    def make(group):
        model = build(group)
        model.forward = functools.partial(lambda run, x: run(x).view(*x.shape, -1), model.forward)
        return model

    model = ep.parallelize(make(group), mesh_of(group), shard=shard)
    parameters = list(model.parameters())
    with torch.no_grad():
        loss_of(model.eval(), group, 1)
    assert all(a is b for a, b in zip(parameters, model.train().parameters(), strict=True))
    assert_gradients(model, group, make, cooled)


@both_ways
@pytest.mark.parametrize("layout", ["one exchange", "2x2"])
@on_ranks(4)
def test_starting_on_meta(group, layout, shard):
    def draw(model):
        torch.manual_seed(3)
        for block in model.blocks:
            for layer in block.moe.children():
                layer.reset_parameters()
        return {name: value for name, value in parameters_of(model).items() if ".moe." in name}

    within, mesh = arrange(group, layout)
    exchange, reference = own_exchange(within), build(group_of_one(group))
    with torch.device("meta"):
        model = Model(exchange)
    model.head.weight = nn.Parameter(model.head.weight.detach())  # `to_empty` would untie it anyway
    reference.head.weight = nn.Parameter(reference.head.weight.detach().clone())
    ep.parallelize(model, mesh, shard=shard).to_empty(device=group.device)
    assert_close(draw(model), draw(reference))

    options = StateDictOptions(full_state_dict=True)
    set_model_state_dict(model, parameters_of(reference), options=options)
    assert_gradients(model, group, lambda _: reference)


@both_ways
@pytest.mark.parametrize("experts", [4, 7])
@on_ranks(3)
def test_default_ranges_that_are_not_torchs_chunks(group, experts, shard):
    def make(group, exchange=None):
        torch.manual_seed(0)
        model = Model(exchange or own_exchange(group, num_experts=experts)).to(group.device)
        add_lora(model)
        return model.requires_grad_()

    exchange = own_exchange(group, num_experts=experts)
    model, other = (
        ep.parallelize(make(group, exchange), mesh_of(group), shard=shard),
        make(group, exchange),
    )
    assert_gradients(model, group, make)
    tokens = torch.arange(6, device=group.device)[None] + group.rank
    with torch.no_grad():
        assert_close(model(tokens), other(tokens))  # the exchange still serves its other models

    exchange.close()
    with pytest.raises(ep.InputError, match="the exchange is closed"):
        model.blocks[0].moe.exchange.check()


@both_ways
@on_ranks(2)
def test_a_dropped_model_frees_its_weights(group, shard):
    model = ep.parallelize(build(group, lora=True), mesh_of(group), shard=shard)
    loss_of(model, group, 0).backward()
    left = [weakref.ref(parameter) for parameter in model.parameters()]
    del model
    gc.collect()
    assert not any(each() is not None for each in left)


@on_ranks(4)
def test_copies_need_an_expert_on_each_rank(group):
    within, mesh = arrange(group, "2x2")
    with pytest.raises(ep.InputError, match="1 experts leave one of an exchange's 2 ranks"):
        ep.parallelize(Model(own_exchange(within, num_experts=1, top_k=1)), mesh)


@on_ranks(4)
def test_what_is_sharded(group):
    def own_share(model):
        block = model.blocks[0]
        chosen = block.mix.weight, block.moe.experts.down_proj
        return [p.numel() // p.to_local().numel() for p in chosen]

    for layout, shard, expected in (
        ("one exchange", False, [1, 4]),
        ("one exchange", True, [4, 4]),
        ("2x2", False, [1, 2]),
        ("2x2", True, [2, 4]),
        ("copies", True, [4, 4]),
    ):
        within, mesh = arrange(group, layout)
        model = build(within)
        names = [name for name, _ in model.named_parameters()]
        assert ep.parallelize(model, mesh, shard=shard) is model
        assert [name for name, _ in model.named_parameters()] == names
        assert own_share(model) == expected, layout


@on_ranks(4)
def test_all_copies_start_as_the_first_ranks(group):
    within, mesh = arrange(group, "2x2")
    model = ep.parallelize(build(within, seed=group.rank), mesh)
    own = {name: p.to_local().detach().cpu() for name, p in model.named_parameters()}
    for rank, other in enumerate(job.gather(own)):
        for name, value in other.items():
            is_copy = ".experts." not in name or rank % 2 == group.rank % 2
            assert torch.equal(value, own[name]) == is_copy, name


class Gain(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor([1.5]))

    def forward(self, gate_up):
        gate, up = gate_up.chunk(2, 1)
        return (gate * self.gain).sigmoid() * up


@both_ways
@pytest.mark.parametrize("layout", ["one exchange", "2x2"])
@on_ranks(4)
def test_an_activation_with_parameters_and_ranks_without_experts(group, layout, shard):
    def make(group):
        torch.manual_seed(0)
        exchange = own_exchange(group, num_experts=3, top_k=1)
        return Model(exchange, activation=Gain()).to(group.device)

    within, mesh = arrange(group, layout)
    assert_gradients(ep.parallelize(make(within), mesh, shard=shard), group, make)


@pytest.mark.parametrize("layout", ["one exchange", "2x2"])
@on_ranks(4)
def test_mixed_precision(group, layout):
    within, mesh = arrange(group, layout)
    torch.manual_seed(0)
    model = Model(own_exchange(within, dtype=torch.bfloat16)).to(group.device)
    model.load_state_dict(build(group_of_one(group)).state_dict())
    policy = MixedPrecisionPolicy(torch.bfloat16, F32)
    ep.parallelize(model, mesh, shard=True, mp_policy=policy, modules=model.blocks)
    assert {p.dtype for p in model.parameters()} == {F32}  # the model's, and not the exchange's
    loss = loss_of(model, group, 0)
    loss.backward()
    found, expected = gradients_of(model), gradients_alone(group)
    assert {gradient.dtype for gradient in found.values()} == {F32}
    for name in ("embedding.weight", "blocks.0.moe.experts.down_proj"):
        assert (found[name] - expected[name]).norm() < 0.3 * expected[name].norm()


@on_ranks(2)
def test_a_16_bit_model_with_an_f32_router(group):
    exchange = own_exchange(group, dtype=torch.bfloat16)
    moe = ep.MoE(exchange, 16, router=ep.Router(exchange, dtype=F32))
    model = nn.Sequential(nn.Linear(HIDDEN, HIDDEN, device=group.device, dtype=torch.bfloat16), moe)
    ep.parallelize(model, mesh_of(group))
    model(normal(5, HIDDEN, seed=group.rank).to(group.device, torch.bfloat16)).sum().backward()
    dtypes = {name: p.grad.dtype for name, p in model.named_parameters()}
    assert dtypes.pop("1.router.weight") is F32 and set(dtypes.values()) == {torch.bfloat16}


@pytest.mark.parametrize("layout", ["one exchange", "2x2"])
@on_ranks(4)
def test_quantised_and_transposed_experts(group, layout):
    def make(group):
        model = build(group)
        first, second = (block.moe.experts for block in model.blocks)
        first.gate_up_proj = nn.Parameter(first.gate_up_proj.detach().mT.contiguous().mT)
        second.quantize_weights("fp8")
        return model

    within, mesh = arrange(group, layout)
    model, reference = ep.parallelize(make(within), mesh, shard=True), make(group_of_one(group))
    tokens = torch.arange(6, device=group.device)[None]
    with torch.no_grad():
        assert_close(model(tokens), reference(tokens))
    name = "blocks.0.moe.experts.gate_up_proj"
    assert_close(whole(model.get_parameter(name)), whole(reference.get_parameter(name)))


def draw_normal(module):
    for parameter in module.parameters(recurse=False):
        nn.init.normal_(parameter)


@pytest.mark.parametrize("when", ["alone", "before", "after"])
@on_ranks(2, 3)
def test_apply_draws_other_experts_on_each_rank(group, when):
    model = build(group)
    if when == "after":
        ep.parallelize(model, mesh_of(group))
    model.apply(draw_normal)
    if when == "before":
        ep.parallelize(model, mesh_of(group))
    own = [block.moe.experts.down_proj for block in model.blocks]
    own = [(p if when == "alone" else p.to_local())[:, 0, 0].tolist() for p in own]
    values = [value for ranks in job.gather(own) for layer in ranks for value in layer]
    assert len(set(values)) == len(values) == 16
    assert len(set(job.gather(float(whole(model.head.bias)[0])))) == 1


@on_ranks(2)
def test_experts_that_were_drawn_alike_are_refused(group):
    model = build(group)
    for module in model.modules():
        draw_normal(module)
    with pytest.raises(ep.InputError, match=r"experts have the same values.*model\.apply"):
        loss_of(ep.parallelize(model, mesh_of(group)), group, 0)

    model = build(group)  # copies of one dense layer are meant to be alike
    for parameter in ep.expert_parameters(model):
        parameter.detach().copy_(normal(*parameter.shape[1:], seed=0) / 8)
    assert loss_of(ep.parallelize(model, mesh_of(group)), group, 0).isfinite()


@on_ranks(2)
def test_what_would_differ_from_one_process_is_refused(group):
    def refused(text):
        return pytest.raises(ep.InputError, match=text)

    mesh = mesh_of(group)
    with refused("a placement that a DTensor cannot describe"):
        ep.parallelize(Model(own_exchange(group, placement=[0, 1] * 4)), mesh)
    with refused("the model of rank 1 differs"):
        ep.parallelize(build(group).requires_grad_(group.rank == 0), mesh)
    with refused("offload_policy is no option here"):
        ep.parallelize(build(group), mesh, offload_policy=None)
    for shape in ((2, HIDDEN), (4, 4)):
        model = build(group)
        model.blocks[0].moe.experts.adapter = nn.Linear(*shape[::-1], bias=False)
        with refused(r"experts.adapter.weight has shape .* \[4, rows, columns\]"):
            ep.parallelize(model, mesh)

    model = build(group)
    model.blocks[1].moe = nn.Linear(HIDDEN, HIDDEN)
    model.blocks[1].moe.exchange = model.blocks[0].moe.exchange
    with refused("blocks.1.moe holds an exchange and weights, but no ep.Experts"):
        ep.parallelize(model, mesh)

    model = build(group)
    early = make_optimizer(model)
    ep.parallelize(model, mesh)
    with refused("parallel already"):
        ep.parallelize(model, mesh)
    loss_of(model, group, 0).backward()
    with refused("make the optimizer after that call"):
        early.step()

    model = ep.parallelize(build(group), mesh)
    model.blocks[0].extra = nn.Linear(2, 2)
    with refused("blocks.0.extra.weight was added after ep.parallelize"):
        loss_of(model, group, 0)

    model = nn.Sequential(nn.BatchNorm1d(HIDDEN), ep.MoE(own_exchange(group), 8)).to(group.device)
    x = normal(5, HIDDEN, seed=0).to(group.device)
    ep.parallelize(model, mesh).eval()(x)
    with refused("BatchNorm1d would see only this rank's part"):
        model.train()(x)


class Heads(nn.Module):
    def __init__(self, exchange):
        super().__init__()
        self.moe = ep.MoE(exchange, 8)
        self.heads = nn.ModuleList(nn.Linear(HIDDEN, 2) for _ in range(2))

    def forward(self, x, head):
        return self.heads[head](self.moe(x))


@on_ranks(2)
def test_ranks_that_use_different_parameters_are_refused(group):
    model = ep.parallelize(Heads(own_exchange(group)).to(group.device), mesh_of(group))
    x = normal(5, HIDDEN, seed=0).to(group.device)
    model(x, 0).sum().backward()
    assert model.heads[1].weight.grad is None
    with pytest.raises(ep.InputError, match="gradients for different parameters"):
        for _ in range(2):  # a GPU answers a step later
            model(x, group.rank).sum().backward()


@on_ranks(2)
def test_a_full_state_has_all_experts_and_adapters(group):
    def make(group):
        model = build(group)
        add_lora(model)
        return model

    state = full_state(ep.parallelize(make(group), mesh_of(group)))
    expected = parameters_of(make(group_of_one(group)))
    assert_close({name: state[name] for name in expected}, expected)
