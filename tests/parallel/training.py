"""A model of dense layers and ep.MoE, and a plain torch program that trains it on any ranks."""

import contextlib
import functools

import torch
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from support import job
from support.trips import make_exchange
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.nn.utils import parametrize

import ep

F32 = torch.float32
VOCABULARY, HIDDEN, INTERMEDIATE, EXPERTS, RANK = 23, 32, 48, 8, 2
SEQUENCES, LENGTH = 12, 6  # a batch that 2, 3 and 4 ranks divide
MAX_NORM = 0.05


def normal(*shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


class LoRA(nn.Module):
    def __init__(self, weight, own):
        super().__init__()
        _, outputs, inputs = weight.shape
        self.a = nn.Parameter(normal(EXPERTS, RANK, inputs, seed=outputs)[own].to(weight) / 4)
        self.b = nn.Parameter(weight.new_zeros(len(own), outputs, RANK))

    def forward(self, weight):
        return weight + self.b @ self.a


def add_lora(model):
    for layer in [module for module in model.modules() if isinstance(module, ep.Experts)]:
        layer.requires_grad_(False)
        for name in ("gate_up_proj", "down_proj"):
            adapter = LoRA(getattr(layer, name), layer.exchange.local_experts)
            parametrize.register_parametrization(layer, name, adapter)


class Block(nn.Module):
    def __init__(self, exchange, balance_over="batch", **options):
        super().__init__()
        self.mix = nn.Linear(HIDDEN, HIDDEN)
        router = ep.Router(
            exchange, balance_coefficient=0.3, z_loss_coefficient=0.01, balance_over=balance_over
        )
        self.moe = ep.MoE(exchange, INTERMEDIATE, router=router, shared=8, bias=True, **options)

    def forward(self, x):
        return x + self.moe(self.mix(x).tanh())


class Model(nn.Module):
    def __init__(self, exchange, **options):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, HIDDEN)
        self.blocks = nn.ModuleList(
            Block(exchange, over, **options) for over in ("batch", "sequence")
        )
        self.head = nn.Linear(HIDDEN, VOCABULARY)
        self.head.weight = self.embedding.weight
        self.call = lambda block, x: block(x)

    def forward(self, tokens):
        x = self.embedding(tokens)
        for block in self.blocks:
            x = self.call(block, x)
        return self.head(x) / 4


def own_exchange(group, **settings):
    shape = {"num_experts": EXPERTS, "hidden": HIDDEN, "top_k": 2, "dtype": F32, "max_tokens": 72}
    return make_exchange(group, **shape | settings)


def build(group, *, lora=False, seed=0, **options):
    torch.manual_seed(seed)
    model = Model(own_exchange(group), **options).to(group.device)
    if lora:
        add_lora(model)
    return model


def mesh_of(group):
    return DeviceMesh.from_group(job.subgroups[group.size], group.device.type)


@functools.cache
def square_mesh(device_type):
    return init_device_mesh(device_type, (2, 2), mesh_dim_names=("copies", "experts"))


def arrange(group, layout):
    """The group of an exchange, and the mesh. With copies, the pool must have four ranks."""
    if layout == "one exchange":
        return group, mesh_of(group)
    mesh = square_mesh(group.device.type)
    within = ep.Group(
        mesh["copies" if layout == "strided copies" else "experts"].get_group(), group.device
    )
    return within, mesh if layout == "2x2" else None


def loss_of(model, group, seed, routers=None):
    batch = torch.randint(
        VOCABULARY, (SEQUENCES, LENGTH + 1), generator=torch.Generator().manual_seed(seed)
    )
    own = batch.chunk(group.size)[group.rank].to(group.device)
    logits = model(own[:, :-1])
    loss = F.cross_entropy(logits.flatten(0, 1), own[:, 1:].flatten())
    return loss + ep.balance_loss(routers or model)


def whole(tensor):
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach().cpu()


def mean_over_ranks(value):
    values = job.gather(float(value))
    return sum(values) / len(values)


def train(model, optimizer, group, steps):
    """Each step's loss and gradient norm. It accumulates two batches."""
    log = []
    for step in steps:
        total = 0
        for part in range(2):
            with (
                getattr(model, "no_sync", contextlib.nullcontext)()
                if step % 2 > part
                else (contextlib.nullcontext())
            ):
                loss = loss_of(model, group, 2 * step + part) / 2
                loss.backward()
            total += loss.item()
        norm = nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM, foreach=step % 2 == 0)
        optimizer.step()
        optimizer.zero_grad()
        log.append([mean_over_ranks(total), norm.item()])
    return torch.tensor(log)


def make_optimizer(model, **options):
    # With a large epsilon a step follows its gradient's size, so a wrong factor shows.
    return torch.optim.AdamW(model.parameters(), lr=0.05, eps=1e-3, **options)


def parameters_of(model):
    return {name: whole(parameter) for name, parameter in model.named_parameters()}


def gradients_of(model):
    named = model.named_parameters()
    return {name: whole(p.grad) for name, p in named if p.grad is not None}


def full_state(model):
    state = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    return {name: value.cpu() for name, value in state.items()}


def save(model, optimizer, group, folder):
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.save(state, checkpoint_id=folder, process_group=job.subgroups[group.size])


def resume(model, optimizer, group, folder):
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.load(state, checkpoint_id=folder, process_group=job.subgroups[group.size])
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=2e-5)
