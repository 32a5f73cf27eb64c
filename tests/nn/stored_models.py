"""Small models for the tests of checkpoints, and their state as one process would have it."""

import torch
from support import job
from support.trips import make_exchange
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.nn.utils import parametrize

import ep

EXPERTS, HIDDEN = 4, 16


def small_exchange(group, **settings):
    shape = {"num_experts": EXPERTS, "hidden": HIDDEN, "top_k": 2, "dtype": torch.float32}
    return make_exchange(group, **shape | settings)


class LoRA(nn.Module):
    def __init__(self, layer):
        super().__init__()
        own, total = layer.exchange.local_experts, layer.exchange.num_experts
        self.a = nn.Parameter(torch.randn(total, 3, layer.intermediate)[own].to(layer.down_proj))
        self.b = nn.Parameter(torch.randn(total, HIDDEN, 3)[own].to(layer.down_proj))

    def forward(self, weight):
        return weight + self.b @ self.a


def build(exchange, seed, lora=False):
    """The same model on any ranks."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(HIDDEN, HIDDEN), ep.MoE(exchange, 8))
    if lora:
        parametrize.register_parametrization(model[1].experts, "down_proj", LoRA(model[1].experts))
    return model.to(exchange.group.device)


def parallelized(model, ranks, **options):
    device = model[1].exchange.group.device
    return ep.parallelize(
        model, DeviceMesh.from_group(job.subgroups[ranks], device.type), **options
    )


def advance(model, optimizer):
    """A step whose gradients depend only on the weights, so it is the same on any ranks."""
    for parameter in model.parameters():
        parameter.grad = 0.1 - parameter.detach() * 3
    optimizer.step()


def weights_of(model):
    """All experts, from the parameters themselves. Collective."""
    layer, found = model[1].experts, {}
    for name, parameter in model.named_parameters():
        value = parameter.detach()
        found[name] = value = (value.full_tensor() if isinstance(value, DTensor) else value).cpu()
        if ".experts." in name and not getattr(layer, "is_parallel", False):
            own = dict(zip(layer.exchange.local_experts, value.clone(), strict=True))
            rows = {expert: row for part in job.gather(own) for expert, row in part.items()}
            found[name] = torch.stack([rows[expert] for expert in sorted(rows)])
    return {name: value.clone() for name, value in found.items()}


def is_same(found, expected):
    return found.keys() == expected.keys() and all(found[k].equal(expected[k]) for k in found)


def assert_weights(model, expected):
    torch.testing.assert_close(weights_of(model), expected, rtol=0, atol=0)
