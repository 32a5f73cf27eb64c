"""Trains a small MoE language model. Losses do not depend on the number of ranks.

python launch/train.py                                           # alone
launch/torchrun.sh 4 launch/train.py --checkpoint run
launch/torchrun.sh 2 launch/train.py --checkpoint run --steps 200    # goes on from step 100
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import torch.nn.functional as F
from language_model import CONTEXT, EXPERTS, HIDDEN, TOP_K, LanguageModel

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
    add("--precision", choices=("fp8",), help="of the experts' GEMMs (default: --dtype)")
    add("--fsdp", action="store_true", help="shard the dense weights")
    add("--compile", action="store_true", help="compile each block")
    add("--checkpoint", type=Path, help="a folder to resume from, if it can, and to save to")
    add("--save-every", type=int, default=0, metavar="STEPS", help="(default: only at the end)")
    return parser


def rebalance(routers: list[ep.Router]) -> torch.Tensor:
    """Steers tokens to the idler experts. Gives the busiest one's load over the mean."""
    loads = torch.stack([router.load for router in routers])
    for router in routers:
        router.update_selection_bias(router.load)
        router.load.zero_()
    dist.all_reduce(loads)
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
    model = LanguageModel(exchange, options.precision).to(group.device)
    if options.compile:
        for block in model.blocks:
            block.compile()
    model = ep.parallelize(model, shard=options.fsdp)
    routers = [block.moe.router for block in model.blocks]
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE)

    state = {"model": model, "optimizer": OptimizerState(model, optimizer), "step": 0}
    if options.checkpoint:
        load_state(state, options.checkpoint, missing_ok=True)

    while state["step"] < options.steps:
        state["step"] += 1
        sequences = own_sequences(text, state["step"], options.batch, group)
        with torch.autocast(group.device.type, torch.bfloat16, exchange.dtype is torch.bfloat16):
            logits = model(sequences[:, :-1])
        loss = F.cross_entropy(logits.flatten(0, 1).float(), sequences[:, 1:].flatten())
        (loss + ep.balance_loss(model)).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_GRADIENT_NORM)
        optimizer.step()
        optimizer.zero_grad()
        busiest = rebalance(routers)

        loss = loss.detach() / group.size
        dist.all_reduce(loss)
        balance = sum(router.balance_loss for router in routers) / len(routers)
        line = (
            f"step {state['step']:4}  loss {loss:.5f}  gradient norm {norm.item():.5f}"
            f"  balancing loss {balance:.5f}  busiest expert {busiest:.2f}x"
        )
        if group.rank == 0:
            print(line, flush=True)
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
    with make_exchange(group, options, timeout=600) as exchange:
        train(exchange, text, options)


if __name__ == "__main__":
    main()
