"""Trains a small MoE language model. Losses do not depend on the number of ranks.

python launch/train.py                                           # alone
launch/torchrun.sh 4 launch/train.py --checkpoint run
launch/torchrun.sh 2 launch/train.py --checkpoint run --steps 200    # goes on from step 100
"""

import argparse
import os
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import torch.nn.functional as F
from language_model import CONTEXT, EXPERTS, HIDDEN, TOP_K, LanguageModel
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel as DDP

import ep
from ep.nn.checkpoint import OptimizerState, load_state, save_state

DTYPES = {"bf16": torch.bfloat16, "f32": torch.float32}
LEARNING_RATE, MAX_GRADIENT_NORM = 3e-3, 1.0


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description="Trains a small MoE language model.")
    add = parser.add_argument
    add("--steps", type=int, default=100, help="the step to stop at (default: 100)")
    add("--batch", type=int, default=24, help="sequences a step, on all ranks (default: 24)")
    add("--text", type=Path, help="a file to learn (default: Python's own help pages)")
    add("--device", help="cpu or cuda (default: a GPU if there is one)")
    add("--dtype", choices=DTYPES, help="to compute in (default: bf16 on a GPU, else f32)")
    add("--fsdp", action="store_true", help="shard the dense weights, instead of using DDP")
    add("--compile", action="store_true", help="compile each block")
    add("--checkpoint", type=Path, help="a folder to resume from, if it can, and to save to")
    add("--save-every", type=int, default=0, metavar="STEPS", help="(default: only at the end)")
    return parser


def start_process_group(group: ep.Group) -> None:
    """For the dense weights' gradients and for checkpoints. Tokens do not go through it."""
    if group.size == 1:
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        return
    # NCCL refuses ranks that share a GPU.
    own_gpu = int(os.environ.get("LOCAL_WORLD_SIZE", group.size)) <= torch.cuda.device_count()
    dist.init_process_group("nccl" if group.device.type == "cuda" and own_gpu else "gloo")


def parallelize(model: LanguageModel, group: ep.Group, fsdp: bool) -> nn.Module:
    """Data parallelism for everything but the experts, which differ from rank to rank."""
    experts = set(ep.expert_parameters(model))
    for parameter in experts:
        # Their gradients arrive as sums over the ranks, and all others as means.
        parameter.register_hook(lambda gradient: gradient / group.size)
    if fsdp:
        mesh = DeviceMesh.from_group(dist.group.WORLD, group.device.type)
        for module in (*model.blocks, model):
            fully_shard(module, mesh=mesh, ignored_params=experts)
        return model
    names = [name for name, parameter in model.named_parameters() if parameter in experts]
    DDP._set_params_and_buffers_to_ignore_for_model(model, names)
    return DDP(model)


def make_optimizer(model: nn.Module) -> torch.optim.Optimizer:
    """Two groups, since a batched update cannot mix FSDP's DTensors with the plain experts."""
    experts = ep.expert_parameters(model)
    dense = [p for p in model.parameters() if not any(p is expert for expert in experts)]
    return torch.optim.AdamW([{"params": dense}, {"params": experts}], LEARNING_RATE, foreach=True)


def clip_gradients(model: nn.Module, group: ep.Group) -> torch.Tensor:
    """By the norm of the whole model's gradient, of which each rank sees only a part."""
    experts = set(ep.expert_parameters(model))
    parts, squares = [], torch.zeros((), device=group.device)
    for parameter in model.parameters():
        sharded = isinstance(parameter.grad, DTensor)
        parts.append(parameter.grad.to_local() if sharded else parameter.grad)
        copies = 1 if sharded or parameter in experts else group.size
        squares += parts[-1].square().sum() / copies
    dist.all_reduce(squares)
    norm = squares.sqrt()
    factor = (MAX_GRADIENT_NORM / norm).clamp(max=1)
    for part in parts:
        part.mul_(factor)
    return norm


def rebalance(routers: list[ep.Router]) -> torch.Tensor:
    """Steers tokens to the idler experts. Gives the busiest one's load over the mean."""
    loads = torch.stack([router.load for router in routers])
    dist.all_reduce(loads)
    for router, load in zip(routers, loads, strict=True):
        router.update_selection_bias(load)
        router.load.zero_()
    return loads.max() / loads.float().mean()


def own_sequences(text: torch.Tensor, step: int, batch: int, group: ep.Group) -> torch.Tensor:
    """This rank's part of a batch that depends only on the step."""
    generator = torch.Generator().manual_seed(step)
    starts = torch.randint(len(text) - CONTEXT, (batch, 1), generator=generator)
    own = starts.chunk(group.size)[group.rank]
    return text[own + torch.arange(CONTEXT + 1)].to(group.device, torch.int64)


def train(exchange: ep.Exchange, text: torch.Tensor, options: argparse.Namespace) -> None:
    group = exchange.group
    torch.manual_seed(0)  # one seed on all ranks gives the same model for any number of them
    model = LanguageModel(exchange).to(group.device)
    if options.compile:
        for block in model.blocks:
            block.compile()
    parallel_model = parallelize(model, group, options.fsdp)
    routers = [block.moe.router for block in model.blocks]
    optimizer = make_optimizer(model)

    state = {"model": model, "optimizer": OptimizerState(model, optimizer), "step": 0}
    if options.checkpoint:
        load_state(state, options.checkpoint, missing_ok=True)

    while state["step"] < options.steps:
        state["step"] += 1
        sequences = own_sequences(text, state["step"], options.batch, group)
        with torch.autocast(group.device.type, torch.bfloat16, exchange.dtype is torch.bfloat16):
            logits = parallel_model(sequences[:, :-1])
        loss = F.cross_entropy(logits.flatten(0, 1).float(), sequences[:, 1:].flatten())
        loss.backward()  # the routers add their balancing losses' gradients
        norm = clip_gradients(model, group)
        optimizer.step()
        optimizer.zero_grad()
        busiest = rebalance(routers)

        balance = sum(router.balance_loss for router in routers) / len(routers)
        means = torch.stack([loss.detach(), balance]) / group.size
        dist.all_reduce(means)
        if group.rank == 0:
            print(
                f"step {state['step']:4}  loss {means[0]:.5f}  gradient norm {norm:.5f}"
                f"  balancing loss {means[1]:.5f}  busiest expert {busiest:.2f}x",
                flush=True,
            )
        is_due = options.save_every and state["step"] % options.save_every == 0
        if is_due or state["step"] == options.steps:
            exchange.check()  # compiled calls report their errors here
            if options.checkpoint:
                save_state(state, options.checkpoint)


def read_text(options: argparse.Namespace) -> torch.Tensor:
    data = options.text.read_bytes() if options.text else "".join(topics.values()).encode()
    if len(data) <= CONTEXT:
        raise SystemExit(f"--text has {len(data)} bytes; it must have more than {CONTEXT}")
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def join_ranks(options: argparse.Namespace) -> ep.Group:
    group = ep.init(options.device)
    if options.batch < 1 or options.batch % group.size:
        raise SystemExit(f"--batch is {options.batch}; it must be a multiple of {group.size} ranks")
    return group


def make_exchange(group: ep.Group, options: argparse.Namespace, timeout: float) -> ep.Exchange:
    return ep.Exchange(
        group,
        num_experts=EXPERTS,
        hidden=HIDDEN,
        top_k=TOP_K,
        dtype=DTYPES[options.dtype or ("bf16" if group.device.type == "cuda" else "f32")],
        max_tokens=options.batch // group.size * CONTEXT,
        timeout=timeout,
    )


def main() -> None:
    options = make_parser().parse_args()
    text = read_text(options)
    group = join_ranks(options)
    start_process_group(group)
    with make_exchange(group, options, timeout=600) as exchange:
        train(exchange, text, options)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
