"""A whole training step through transformers, with ep's experts beside its own and Liger's."""

import contextlib
import gc
import importlib.util
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

import ep
from ep.bench.bench import Bench, Report
from ep.testing import machine, timing
from ep.testing.layers import relative_error

BLOCKS = 4
_SEQUENCE = 4096
_VOCABULARY = 1024  # a real one would outweigh so few blocks
_HEAD, _QUERIES_A_KEY = 128, 8


def measure_training_step(bench: Bench) -> None:
    workload, name = bench.workload, "the training step"
    obstacle = None
    if bench.group.size > 1:
        obstacle = "the other experts run on one rank only; add --ranks 1"
    elif workload.model.activation != "swiglu" or workload.model.bias:
        obstacle = "its blocks are Qwen3's, which have SwiGLU and no biases"
    elif importlib.util.find_spec("transformers") is None:
        obstacle = "transformers is not installed"
    needed = BLOCKS * (4 * workload.weight_bytes + 2 * workload.layer_bytes(1))
    if bench.skip(name, obstacle or machine.shortage(bench.group, needed)):
        return
    contenders = ["grouped_mm", "ep"]
    if bench.device.type == "cuda" and importlib.util.find_spec("liger_kernel"):
        contenders.append("liger")
    else:
        bench.skip("Liger's experts", "they need a GPU and the package liger-kernel")
    found = [_measure(bench, contender) for contender in contenders]
    bench.report["training_step"] = {
        "contenders": [row for row, _ in found],
        "error": max(relative_error(result, found[0][1].float()) for _, result in found),
        "tolerance": 2 * workload.tolerance,  # both sides are rounded
    }


def _measure(bench: Bench, contender: str) -> tuple[Report, Tensor]:
    """Also gives the first block's result before any step, whose routing all contenders share."""
    bench.step(f"a training step with the experts of {contender}")
    gc.collect()  # the last model may hold cycles
    length, on_gpu = min(bench.workload.tokens, _SEQUENCE), bench.device.type == "cuda"
    with _model(bench, contender) as model, torch.enable_grad():
        ids = torch.randint(_VOCABULARY, (bench.workload.tokens // length, length)).to(bench.device)
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

        def step(_: int) -> None:
            model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

        results: list[Tensor] = []
        with model.model.layers[0].mlp.register_forward_hook(
            lambda _, __, result: results.append(result.detach().flatten(0, 1).cpu())
        ):
            step(0)
        if on_gpu:
            torch.cuda.reset_peak_memory_stats()
        row = {
            "experts": contender,
            "tokens_per_second": ids.numel() / timing.time_calls(bench.device, step),
        }
        return row | {"peak_bytes": _peak_bytes() if on_gpu else None}, results[0]


def _peak_bytes() -> int:
    """torch does not know of an exchange's scratch."""
    from ep.compat.transformers.exchanges import ALONE

    exchanges = (each for each in vars(ALONE).values() if isinstance(each, ep.Exchange))
    return torch.cuda.max_memory_allocated() + sum(map(machine.scratch_bytes, exchanges))


@contextlib.contextmanager
def _model(bench: Bench, contender: str) -> Iterator[Any]:
    from transformers import AutoModelForCausalLM, Qwen3MoeConfig

    from ep.compat import transformers

    shape = bench.workload.model
    heads = max(2 * shape.hidden // _HEAD // _QUERIES_A_KEY, 1)
    config = Qwen3MoeConfig(
        vocab_size=_VOCABULARY,
        hidden_size=shape.hidden,
        moe_intermediate_size=shape.intermediate,
        num_experts=shape.experts,
        num_experts_per_tok=shape.top_k,
        norm_topk_prob=True,
        num_hidden_layers=BLOCKS,
        num_attention_heads=heads * _QUERIES_A_KEY,
        num_key_value_heads=heads,
        head_dim=_HEAD,
    )
    torch.manual_seed(0)
    with bench.device:
        model = AutoModelForCausalLM.from_config(
            config,
            dtype=bench.workload.dtype,
            experts_implementation="ep" if contender == "ep" else "grouped_mm",
        )
    if contender == "liger":
        forward = importlib.import_module("liger_kernel.transformers.swiglu").LigerExperts.forward
        for block in model.model.layers:
            block.mlp.experts.forward = types.MethodType(forward, block.mlp.experts)
    try:
        yield model
    finally:
        transformers.close()
