"""The programs of the first release's manual still run, here at smaller sizes.

Only an upgrade step of CHANGELOG.md may change them, and each such line says so.
"""

import functools
import inspect
import shlex

import pytest
import torch
import torch.distributed as dist
from support import job
from support.pool import on_ranks
from support.trips import make_exchange
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import ep
from ep.cli import main as cli
from ep.nn.checkpoint import (
    OptimizerState,
    load_safetensors,
    load_state,
    save_safetensors,
    save_state,
)

SHAPE = {"num_experts": 8, "hidden": 128, "top_k": 2, "dtype": torch.float32}
LAYER = (
    "activation='swiglu' bias=False quantize=None weight_format=None weight_group=128 engine=None"
    " device=None dtype=None"
)
CALL = "static=None max_tokens=None capacity=None"
# Each one's positional parameters in order, and then its keywords.
SIGNATURES = {
    ep.init: "device=None *",
    ep.Group: "comm device=None *",
    ep.Group.shrink: "self timeout=60.0 *",
    ep.Exchange: "group * num_experts hidden top_k dtype=torch.bfloat16 max_tokens=None"
    " placement=None num_sms=None exact=False timeout=600.0 max_arena_bytes=None"
    " scratch_allowance=67108864",
    ep.Exchange.dispatch: "self x topk_idx topk_weights=None * layout='expert' align=1 static=False"
    " max_tokens=None capacity=None quantize=None scales=None async_op=False",
    ep.Exchange.combine: "self y route * weights bias=None out=None async_op=False",
    ep.Exchange.redispatch: "self x route * quantize=None scales=None async_op=False",
    ep.Exchange.combine_weights: "self w route * async_op=False",
    ep.Exchange.empty: "self route *",
    ep.Exchange.check: "self wait=True *",
    ep.Exchange.traffic: "self over='all' *",
    ep.Exchange.memory_needed: "group * num_experts hidden top_k max_tokens dtype exact",
    ep.FP8: "block=128 pow2=False scale_layout='row' *",
    ep.Experts: f"exchange intermediate * {LAYER}",
    ep.Experts.forward: f"self x topk_idx topk_weights * {CALL} shared=None",
    ep.MoE: f"exchange intermediate * router=None shared=None {LAYER}",
    ep.MoE.forward: f"self x mask=None * {CALL}",
    ep.Router: "exchange * score='softmax' normalize=True scale=1.0 groups=1 top_groups=None"
    " group_score='top2' selection_bias=False balance_coefficient=0.0 balance_over='batch'"
    " device=None dtype=None",
    ep.Router.forward: "self x mask=None *",
    ep.Router.update_selection_bias: "self load rate=0.001 *",
    ep.gemm.Activation: "kind interleaved=False alpha=1.702 limit=7.0 *",
    ep.gemm.CodeObject: "source device=None *",
    ep.gemm.CodeObjectEngine: "kernel * grid block=256 shared_bytes=0 dtypes layouts bias=True"
    " alignment=1",
    ep.gemm.register_engine: "name engine *",
    save_state: "state folder * process_group=None",
    load_state: "state folder * missing_ok=False",
    save_safetensors: "model folder *",
    load_safetensors: "model path *",
}
STATISTICS = (
    "plans hits misses tuned loaded timings lt_plans lt_hits lt_timings lt_queries lt_empty_queries"
)
COMMANDS = """
run --ranks 8 --device cpu --json out.json --model qwen3-30b --tokens 8 --dtype float16
run --routing routing.npz
doctor --self-test --json report.json
bench --only rank expert exact fp8 backward host overlap ffn layer training deepep torch
bench --hidden 2560 --experts 2560 --sms 4 --static --routing uniform --plot bench.png
bench --ranks 1 --only ffn --model granite-1b --local-experts 4 --rows 64 --no-static
scale --ranks 8 --nodes 1 2 4 --plot scaling.png --json scaling.json --only weak --static
scale --model deepseek-v3 --max-nodes 4 --node-speed 200 --network-speed 400Gb/s
scale --node-size 4 --memory-speed 3350 --tokens 8 --hidden 64 --experts 8 --sms 1
gemm --m 1024 --n 4096 --k 7168 --experts 32 --counts ragged --engine lt triton wgmma
gemm --m 32 --dtype int4 --group-size 32 --epilogue swiglu --engine triton --stages 4
gemm --m 4096 --n 4096 --k 4096 --sparse --engine lt
gemm --model deepseek-v3 --ranks 8 --tokens 8 128 4096 --tune --plans plans.json --only training
gemm --verify --engine grouped --kernel k.cubin simple_gemm --grid 1 --block 32 --shared-bytes 0
gemm --layout weight-gradient --lda 8 --ldb 8 --ldc 8 --init monotonic --counts 0,1,0,17
gemm --tile 16x16x16 --warps 4 --scheduler tiles --padding --split-k 2 --cluster 2 --batched
gemm --dtype fp8 --row-dtype bf16 --static --no-verify --warmup 1 --repeats 1 --no-graph
"""


@pytest.mark.parametrize("function", SIGNATURES, ids=lambda function: function.__qualname__)
def test_the_signatures_hold(function):
    positional, keywords = (part.split() for part in SIGNATURES[function].split("*"))
    signature = inspect.signature(function)
    given = dict(each.partition("=")[::2] for each in positional + keywords)
    names = list(given)
    bound = signature.bind(*names[: len(positional)], **{n: n for n in names[len(positional) :]})
    assert bound.arguments == {name: name for name in names}
    defaults = {name: repr(signature.parameters[name].default) for name in names if given[name]}
    assert defaults == {name: default for name, default in given.items() if default}


def test_the_commands_take_their_flags(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for command in cli._COMMANDS.values():
        monkeypatch.setattr(command, "start", lambda options: 0)
    for line in COMMANDS.strip().splitlines():
        assert cli.main(shlex.split(line)) == 0, line


def inputs(group):
    torch.manual_seed(group.rank)
    topk_weights, topk_idx = torch.rand(8, 8).topk(2)
    return (each.to(group.device) for each in (torch.randn(8, 128), topk_idx, topk_weights))


@on_ranks(2)
def test_the_exchange(group):
    exchange = make_exchange(group, **SHAPE, max_tokens=128)
    x, topk_idx, topk_weights = inputs(group)
    expected = x * topk_weights.sum(1, keepdim=True)

    eager = exchange.dispatch(x, topk_idx, topk_weights)
    pending = exchange.dispatch(x, topk_idx, topk_weights, async_op=True)
    static = exchange.dispatch(x, topk_idx, topk_weights, static=True, max_tokens=8)
    for batch in (eager, pending.wait(), static):
        y = exchange.empty(batch.route).copy_(batch.x)
        out = exchange.combine(y, batch.route, weights=batch.weights)
        torch.testing.assert_close(out, expected)
        assert batch.counts.tolist() == batch.offsets.diff().tolist()
    assert eager.topk_idx is None and len(eager.source()[0]) == len(eager.x)
    assert torch.equal(exchange.redispatch(x, eager.route).x, eager.x)
    assert torch.equal(exchange.combine_weights(eager.weights, eager.route), topk_weights)

    fp8 = exchange.dispatch(x, topk_idx, layout="rank", quantize="fp8")
    assert fp8.scales.shape == (fp8.rank_counts.sum(), 1)
    plain = exchange.dispatch(x, topk_idx, layout="rank")
    torch.testing.assert_close(fp8.dequantize(), plain.x, rtol=0.07, atol=0.01)
    exchange.check()
    assert exchange.traffic().dispatched > 0 and exchange.traffic().combined > 0


@on_ranks(2)
def test_the_layers(group, tmp_path):
    exchange = make_exchange(group, **SHAPE)
    torch.manual_seed(0)
    router = ep.Router(exchange, selection_bias=True, balance_coefficient=0.01)
    router.loss_scale = 1  # an upgrade step
    moe = ep.MoE(exchange, intermediate=128, router=router, shared=128)
    x, topk_idx, topk_weights = inputs(group)

    ep.gemm.clear()
    job.cleanup.callback(ep.gemm.clear)
    out = moe(x)
    out.sum().backward()
    gradient, moe.experts.down_proj.grad = moe.experts.down_proj.grad, None
    assert router.balance_loss > 0

    policy = functools.partial(create_selective_checkpoint_contexts, list(ep.COMMUNICATION_OPS))
    checkpoint(moe, x, use_reentrant=False, context_fn=policy).sum().backward()
    assert torch.equal(moe.experts.down_proj.grad, gradient)

    dist.all_reduce(router.load, group=job.subgroups[2])
    signs = (router.load.float().mean() - router.load).sign()
    router.update_selection_bias(router.load)
    router.load.zero_()
    torch.testing.assert_close(router.selection_bias, 0.001 * signs)

    with ep.gemm.tuning():
        moe(x).sum().backward()
    saved = ep.gemm.save_plans(tmp_path / f"{group.rank}.json")
    assert ep.gemm.load_plans(tmp_path / f"{group.rank}.json") == saved > 0
    assert set(STATISTICS.split()) <= set(vars(ep.gemm.statistics()))

    moe.experts.quantize_weights("int4", group=64)
    experts = ep.Experts(exchange, 128, weight_format="int4", weight_group=64)
    experts.load_state_dict(moe.experts.state_dict())
    assert torch.equal(experts(x, topk_idx, topk_weights), moe.experts(x, topk_idx, topk_weights))


class Model(nn.Module):
    def __init__(self, exchange):
        super().__init__()
        self.blocks = nn.ModuleList(ep.MoE(exchange, 16, shared=16) for _ in range(2))

    def forward(self, x):
        for block in self.blocks:
            x = x + block(x)
        return x.square().mean()


@pytest.mark.parametrize("fsdp", [False, True])
@on_ranks(2)
def test_training_without_parallelize(group, fsdp, tmp_path):
    exchange, pair = make_exchange(group, **SHAPE), job.subgroups[2]

    def build():
        torch.manual_seed(0)
        with torch.device("meta"):
            model = Model(exchange)
        model.to_empty(device=group.device)
        for module in model.modules():
            getattr(module, "reset_parameters", lambda: None)()
        return model

    model, plain = build(), build()
    experts = set(ep.expert_parameters(model))
    if fsdp:
        parallel_model, mesh = model, DeviceMesh.from_group(pair, group.device.type)
        for module in (*model.blocks, model):
            fully_shard(module, mesh=mesh, ignored_params=experts)
    else:
        names = [name for name, parameter in model.named_parameters() if parameter in experts]
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, names)
        parallel_model = DistributedDataParallel(model, process_group=pair)
    for parameter in experts:
        if parameter.requires_grad:
            parameter.register_hook(lambda gradient: gradient / group.size)

    x, *_ = inputs(group)
    parallel_model(x).backward()
    plain(x).backward()
    found, summed = (each.blocks[0].experts.down_proj.grad for each in (model, plain))
    torch.testing.assert_close(found, summed / group.size)

    dense = [parameter for parameter in model.parameters() if parameter not in experts]
    optimizer = torch.optim.AdamW([{"params": dense}, {"params": ep.expert_parameters(model)}])
    optimizer.step()
    loss = model(x).detach()
    state = {"model": model, "optimizer": OptimizerState(model, optimizer), "step": 1}
    save_state(state, tmp_path / "state", process_group=pair)
    optimizer.step()
    load_state(state, tmp_path / "state")
    set_model_state_dict(model, get_model_state_dict(model))
    assert model(x) == loss != plain(x)

    if not fsdp:
        save_safetensors(model, tmp_path / "weights")
        dist.barrier(pair)
        load_safetensors(plain, tmp_path / "weights")
        assert plain(x) == loss


@on_ranks(2)
def test_shrinking(group):
    assert group.shrink().old_ranks == (0, 1)
