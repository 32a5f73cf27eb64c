"""The experts as torch alone runs them: its `grouped_mm`, and the activation in eager torch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ep.testing.layers import ACTIVATIONS, Weights
from ep.testing.workload import Workload

ALIGNMENT = 16  # bytes


def obstacle(workload: Workload, device: torch.device, *, captured: bool = False) -> str | None:
    sizes = (workload.model.hidden, workload.model.intermediate)
    if any(size * workload.dtype.itemsize % ALIGNMENT for size in sizes):
        return f"torch's grouped_mm needs rows of a multiple of {ALIGNMENT} bytes"
    if captured:
        major = 0 if torch.version.hip else torch.cuda.get_device_capability(device)[0]
        if major not in (9, 10) or workload.dtype != torch.bfloat16:
            return "torch's grouped_mm can be captured only in bfloat16, on sm_90 and sm_100"
    return None


def feed_forward(x: Tensor, offsets: Tensor, weights: Weights, activation: str) -> Tensor:
    """`weights` has the stacked parameters of `ep.Experts`."""
    ends, experts = offsets[1:], None
    if "down_proj_bias" in weights:
        rows = torch.arange(len(x), dtype=torch.int32, device=x.device)
        experts = torch.searchsorted(ends, rows, right=True)

    def project(rows: Tensor, name: str) -> Tensor:
        result = F.grouped_mm(rows, weights[name].mT, offs=ends)
        if experts is None:
            return result
        # The bias's gradient is a long sum, which only a GPU's embedding makes in f32 by itself.
        bias = weights[f"{name}_bias"]
        return result + F.embedding(experts, bias.float() if bias.is_cpu else bias).to(x.dtype)

    halves = project(x, "gate_up_proj").chunk(2, dim=-1)
    return project(ACTIVATIONS[activation](*halves), "down_proj")
