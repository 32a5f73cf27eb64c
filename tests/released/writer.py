"""Wrote `files/`, on commit 8c28e87. Never write them again: every release must open them.

torchrun --nproc-per-node 4 writer.py FOLDER
"""

import sys
import zlib
from pathlib import Path

import numpy
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import ep
from ep.nn.checkpoint import OptimizerState, save_safetensors, save_state

SHAPE = {"num_experts": 5, "hidden": 16, "top_k": 2, "dtype": torch.float32}
SMALL_SHAPE = {"num_experts": 2, "hidden": 32, "top_k": 2, "dtype": torch.bfloat16}
VALUES = {"step": 2, "notes": {"best": (0.5, None), "names": ["a", "b"]}}
ROUTING_IDS = numpy.arange(2 * 3 * 8).reshape(2, 3, 8) % 31 - 1
ROUTING_WEIGHTS = (numpy.arange(2 * 3 * 8).reshape(2, 3, 8) / 64).astype("float32")


def pattern(name, shape, dtype):
    """Values that every type holds exactly, and that need no random generator."""
    count = torch.Size(shape).numel()
    steps = (torch.arange(count) * 7919 + zlib.crc32(name.encode())) % 65521
    if dtype is torch.int32:
        return (steps * 32749).to(dtype).view(shape)
    return ((steps % 15 + 1) / 16).to(dtype).view(shape)


def whole_weights(model):
    """By name, with all experts in each expert tensor."""
    total = model[1].exchange.num_experts
    return {
        name: pattern(name, (total, *p.shape[1:]) if ".experts." in name else p.shape, p.dtype)
        for name, p in model.named_parameters()
    }


def make_model(exchange, intermediate=4, **options):
    dense = nn.Linear(exchange.hidden, exchange.hidden, device=exchange.group.device)
    return nn.Sequential(dense, ep.MoE(exchange, intermediate, bias=True, **options))


def make_small_model(exchange, weight_format):
    group = 32 if weight_format == "int4" else 128
    return make_model(exchange, 32, weight_format=weight_format, weight_group=group)


def filled(model):
    model.load_state_dict(whole_weights(model))
    return model


def two_groups(model):
    experts = ep.expert_parameters(model)
    dense = [p for p in model.parameters() if not any(p is expert for expert in experts)]
    return torch.optim.AdamW([{"params": dense}, {"params": experts}], 0.01, betas=(0.8, 0.9))


def advance(model, optimizer, steps=1):
    """The gradients depend only on the weights, so they are the same on any ranks."""
    for _ in range(steps):
        for parameter in model.parameters():
            parameter.grad = 1 - parameter.detach() * 3
        optimizer.step()


def trained(model):
    optimizer = two_groups(model)
    advance(model, optimizer, VALUES["step"])
    return {"model": model, "optimizer": OptimizerState(model, optimizer), **VALUES}


def main(folder):
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("copies", "experts"))
    pair = mesh["experts"].get_group()
    group = ep.Group(pair, "cpu")
    with ep.Exchange(group, **SHAPE) as exchange, ep.Exchange(group, **SMALL_SHAPE) as small:
        model = filled(make_model(exchange))
        fully_shard(model[1].experts, mesh=mesh["copies"])
        fully_shard(model, mesh=init_device_mesh("cpu", (4,)))
        save_state(trained(model), folder / "state-copies")
        if dist.get_rank() < 2:
            save_safetensors(filled(make_model(exchange)), folder / "safetensors")
            state = trained(filled(make_model(exchange)))
            save_state(state, folder / "state", process_group=pair)
            model = filled(make_model(exchange))
            fully_shard(
                model, mesh=mesh["experts"], ignored_params=set(ep.expert_parameters(model))
            )
            save_state(trained(model), folder / "state-fsdp", process_group=pair)
            for name in ("fp8", "int4"):
                model = filled(make_small_model(small, name))
                save_safetensors(model, folder / f"safetensors-{name}")
                save_state({"model": model}, folder / f"state-{name}", process_group=pair)
        dist.barrier()
    if dist.get_rank() == 0:
        numpy.savez(folder / "routing.npz", topk_idx=ROUTING_IDS, topk_weights=ROUTING_WEIGHTS)
        numpy.save(folder / "routing.npy", ROUTING_IDS[0])
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
