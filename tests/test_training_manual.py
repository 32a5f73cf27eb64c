"""The programs of docs/training.md, in real processes that start with ep.init() alone.

Run as a program, this file is one of the ranks.
"""

import re
import sys
from pathlib import Path

import torch
from test_launchers import LAUNCH, no_outer_launcher, run  # noqa: F401
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.nn.utils import parametrize

import ep

MANUAL = Path(__file__).parents[1] / "docs" / "training.md"


def test_the_first_program_and_the_adapters(tmp_path):
    run([LAUNCH / "torchrun.sh", "2", __file__, tmp_path / "state.pt"])
    state = torch.load(tmp_path / "state.pt")
    assert state["moe.router.weight"].dtype is torch.float32
    adapters = state["moe.experts.parametrizations.down_proj.0.b"]
    assert adapters.shape == (4, 64, 8) and adapters.flatten(1).any(1).all()


class Model(nn.Module):
    def __init__(self, exchange):
        super().__init__()
        self.mix = nn.Linear(exchange.hidden, exchange.hidden)
        self.moe = ep.MoE(exchange, 48, router=ep.Router(exchange, balance_coefficient=0.01))

    def forward(self, x):
        return self.moe(self.mix(x)).float().square().mean()


def program(mark):
    blocks = re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)
    return next(block for block in blocks if mark in block)


if __name__ == "__main__":
    names = {"ep": ep, "torch": torch, "nn": nn, "parametrize": parametrize, "Model": Model}
    names["loader"] = (torch.randn(32, 64, device=names["group"].device) for _ in range(2))
    first = program("ep.init()").replace("64, hidden=2048, top_k=8", "4, hidden=64, top_k=2")
    exec(first, names)

    group, model = names["group"], Model(names["exchange"]).to(names["group"].device).float()
    names["model"] = model
    exec(program("class LoRA"), names)
    optimizer = torch.optim.AdamW(model.parameters())
    with torch.autocast(group.device.type, torch.bfloat16):
        model(torch.randn(32, 64, device=group.device)).backward()
    optimizer.step()
    options = StateDictOptions(full_state_dict=True, cpu_offload=True)
    whole = get_model_state_dict(model, options=options)
    if group.rank == 0:
        torch.save(whole, sys.argv[1])
