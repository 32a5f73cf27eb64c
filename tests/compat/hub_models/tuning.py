"""One short training run, which every tool must repeat on two ranks."""

import importlib.util
import os

import pytest
import torch
from small_models import EXPERTS, VOCABULARY, Checkpoint, local_part, tokens
from support import job
from support.environment import DEVICE
from support.trips import group_of_one
from torch import nn

import ep

STEPS, BATCH, MOST_NORM = 4, 8, 0.05  # a batch is 2 ranks times 2 passes of 2 sequences
# With the usual eps, Adam would hide a gradient's wrong scale.
ADAM = {"lr": 0.02, "eps": 1e-3, "weight_decay": 0.0}
DATA = [{"input_ids": ids, "labels": ids} for ids in tokens("cpu", 6, sequences=STEPS * BATCH)]
PROJECTIONS = ["experts.gate_up_proj", "experts.down_proj"]


def needs(*packages):
    missing = not os.environ.get("CI") and not all(map(importlib.util.find_spec, packages))
    return pytest.mark.skipif(missing, reason=f"needs {', '.join(packages)}")


class WithMoE(nn.Module):
    def __init__(self, group, experts=EXPERTS):
        super().__init__()
        torch.manual_seed(0)
        exchange = ep.Exchange(group, num_experts=experts, hidden=32, top_k=2, dtype=torch.float32)
        job.cleanup.callback(exchange.close)
        self.embedding, self.moe = nn.Embedding(VOCABULARY, 32), ep.MoE(exchange, 16)
        self.head = nn.Linear(32, VOCABULARY, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, input_ids, labels):
        logits = self.head(self.moe(self.embedding(input_ids)))
        return {"loss": nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())}


def with_lora(model, **options):
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(1)
    dense = [] if isinstance(model, WithMoE) else ["q_proj"]
    config = LoraConfig(
        r=2, target_modules=dense, target_parameters=PROJECTIONS, init_lora_weights=False, **options
    )
    return get_peft_model(model, config)


class Models:
    """`kind` is "ep.MoE" or a model of transformers, either with "+lora" or not. Collective."""

    def __init__(self, group, folder, kind, **changes):
        self.group, (self.kind, _, self.lora) = group, kind.partition("+")
        if self.kind != "ep.MoE":
            self.checkpoint = Checkpoint(group, folder / "start", self.kind, **changes)

    def make(self, alone=False):
        """Not yet parallel. The one for a process `alone` runs without ep where it can."""
        if self.kind != "ep.MoE":
            model = self.checkpoint.load("eager" if alone else "ep").train()
        elif alone:
            model = WithMoE(group_of_one(self.group))
        else:
            model = WithMoE(self.group)
        return (with_lora(model) if self.lora else model).to(self.group.device)


def batch_of(samples):
    return {
        name: torch.stack([sample[name] for sample in samples]).to(DEVICE) for name in samples[0]
    }


def adam(model):
    return torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], **ADAM)


def train_alone(model, steps=STEPS):
    """Gives each step's loss and norm."""
    optimizer, history = adam(model), []
    for step in range(steps):
        loss = model(**batch_of(DATA[step * BATCH : (step + 1) * BATCH]))["loss"]
        loss.backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), MOST_NORM)
        assert norm > MOST_NORM
        optimizer.step()
        optimizer.zero_grad()
        history.append((loss.item(), norm.item()))
    return history


def assert_same_training(group, model, reference):
    optimizer = adam(model)
    for step, (_, expected) in enumerate(train_alone(reference, 2)):
        samples = DATA[step * BATCH : (step + 1) * BATCH][group.rank :: group.size]
        model(**batch_of(samples))["loss"].backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), MOST_NORM)
        assert float(norm) == pytest.approx(expected, 1e-3)
        optimizer.step()
        optimizer.zero_grad()
    assert_same_weights(model, reference)


def assert_same_weights(model, reference):
    from ep.compat.dtensors import reshard

    reshard(model)
    found, expected = (dict(each.named_parameters()) for each in (model, reference))
    assert found.keys() == expected.keys()
    for name in expected:
        wanted, own = local_part(expected[name].detach(), found[name].detach())
        torch.testing.assert_close(
            own.cpu(), wanted.cpu(), rtol=0, atol=2e-5, msg=f"{name}: {{}}".format
        )


def as_under_torchrun(group):
    """The pool has made the process group, and the tools read the rest from these."""
    from accelerate.state import AcceleratorState, GradientState

    patch = job.cleanup.enter_context(pytest.MonkeyPatch.context())
    for prefix in ("", "LOCAL_"):
        patch.setenv(f"{prefix}RANK", str(group.rank))
        patch.setenv(f"{prefix}WORLD_SIZE", str(group.size))
    if group.device.type == "cuda":  # accelerate takes it for the GPU's number
        patch.setenv("LOCAL_RANK", str(group.device.index))
    patch.setenv("MASTER_ADDR", "127.0.0.1")
    patch.setenv("MASTER_PORT", "1")  # never used
    job.cleanup.callback(AcceleratorState._reset_state, reset_partial_state=True)
    job.cleanup.callback(GradientState._reset_state)
    return patch
