"""Toy experts for the replays of clients that need GPUs and kernels of their own."""

import torch
from drop_in import (
    Inputs,
    assert_close,
    expert,
    moe,
)
from support.capture import capture

from ep.exchange.fp8 import dequantize

MOST = 16


def widened(rows):
    return dequantize(*rows, 128, torch.float32) if isinstance(rows, tuple) else rows


def wait_if_any(event):
    if event.event is not None:
        event.current_stream_wait()


def check_layer(found, inputs):
    assert found.dtype is torch.bfloat16
    assert_close(found, moe(inputs.x, inputs.ids, inputs.weights), 0.05)


def check_in_graph(step, held):
    replay = capture(step)
    for seed in (1, 2):
        held.load(Inputs(held.group, seed))
        check_layer(replay(), held)


def masked_experts(inputs, rows, counts):
    rows, device = widened(rows), counts.device
    y = expert(rows, inputs.first_expert + torch.arange(inputs.local, device=device)[:, None])
    valid = torch.arange(rows.shape[1], device=device) < counts[:, None]
    return torch.where(valid[..., None], y, torch.nan).bfloat16()


def grouped_experts(inputs, rows, weights, ends):
    rows = widened(rows)
    numbers = torch.arange(len(rows), dtype=torch.int32, device=ends.device)
    numbers = inputs.first_expert + torch.searchsorted(ends, numbers, right=True)
    return (expert(rows, numbers) * weights[:, None]).bfloat16()
