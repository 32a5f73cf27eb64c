"""Generates text with a model of transformers whose experts are spread over the ranks.

launch/torchrun.sh 4 launch/generate.py "Why is the sky blue?" --record routing.npz
ep run --routing routing.npz
"""

import argparse
import os
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.distributed import DistributedConfig
from transformers.utils.logging import disable_progress_bar

import ep
import ep.compat.transformers  # registers "ep"

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
PROMPT = "In two sentences, what is a mixture of experts?"
DTYPES = {"bf16": torch.bfloat16, "f32": torch.float32}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Generates text, with greedy decoding.")
    add = parser.add_argument
    add("prompts", nargs="*", default=[PROMPT], metavar="PROMPT", help="answered one by one")
    add("--model", default=MODEL, help=f"a name on the hub, or a folder (default: {MODEL})")
    add("--tokens", type=int, default=64, help="the most to generate for a prompt (default: 64)")
    add("--dtype", choices=DTYPES, help="of the weights (default: bf16 on a GPU, else f32)")
    add("--record", type=Path, metavar="FILE", help="save the routing, for ep run --routing")
    arguments = parser.parse_args()
    if arguments.tokens < 1:
        parser.error(f"--tokens is {arguments.tokens}; it must be 1 or more")
    if not all(prompt.strip() for prompt in arguments.prompts):
        parser.error("a prompt is empty")
    if (file := arguments.record) and (file.is_dir() or not file.parent.is_dir()):
        parser.error(f"--record is {str(file)!r}; it must be a file in a folder that exists")
    return arguments


def find_experts(model: nn.Module) -> dict[str, nn.Module]:
    found = {name: module for name, module in model.named_modules() if hasattr(module, "has_gate")}
    if not found:
        sys.exit(f"{type(model).__name__} has no experts that transformers lets ep run")
    return found


def spread_experts(name: str, ranks: int) -> DistributedConfig:
    """Every rank has the whole batch and all other weights."""
    if hasattr(DistributedConfig, "ep_implementation"):
        return DistributedConfig(tp_size=ranks, tp_plan={}, ep_size=ranks, ep_implementation="ep")
    # Older releases need the modules' names.
    with torch.device("meta"):
        outline = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name))
    rules = [
        ".".join("*" if part.isdecimal() else part for part in module.split("."))
        for module in find_experts(outline)
    ]
    return DistributedConfig(tp_size=ranks, tp_plan=dict.fromkeys(rules, "ep"))


class Recording:
    """The ids and weights that each layer's router gives its experts."""

    def __init__(self, model: nn.Module) -> None:
        self.calls: dict[nn.Module, list[Any]] = {}
        for module in find_experts(model).values():
            module.register_forward_pre_hook(self.note)

    def note(self, module: nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
        _, ids, weights = inputs
        self.calls.setdefault(module, []).append((ids.int(), weights.float()))

    def save(self, path: Path) -> None:
        layers = [map(torch.cat, zip(*calls, strict=True)) for calls in self.calls.values()]
        ids, weights = (torch.stack(parts).cpu().numpy() for parts in zip(*layers, strict=True))
        with path.open("wb") as file:  # given a name, numpy might add a suffix
            np.savez(file, topk_idx=ids, topk_weights=weights, layers=np.arange(len(ids)))
        print(f"{path}: {ids.shape[1]} tokens in {len(ids)} layers", file=sys.stderr)


def answer(model: Any, tokenizer: Any, prompt: str, tokens: int) -> str:
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )
    else:
        inputs = tokenizer(prompt, return_tensors="pt")
    ids = inputs["input_ids"].to(model.device)
    mask = torch.ones_like(ids)
    out = model.generate(ids, attention_mask=mask, max_new_tokens=tokens, do_sample=False)
    new = out[0, ids.shape[1] :]
    return tokenizer.decode(new, skip_special_tokens=True, clean_up_tokenization_spaces=False)


def main() -> None:
    arguments = parse_arguments()
    group = ep.init()
    if group.rank > 0:
        disable_progress_bar()
    placement: dict[str, Any] = {"device_map": group.device}
    if group.size > 1:
        # transformers would start it only under torchrun, and only with a GPU for each rank.
        ep.init_process_group(group)
        os.environ["LOCAL_RANK"] = str(group.device.index or 0)  # its choice of a GPU
        placement = {"distributed_config": spread_experts(arguments.model, group.size)}
    dtype = DTYPES[arguments.dtype or ("bf16" if group.device.type == "cuda" else "f32")]
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    # On a GPU transformers would download kernels, which fails without a network.
    model = AutoModelForCausalLM.from_pretrained(
        arguments.model, dtype=dtype, experts_implementation="ep", use_kernels=False, **placement
    )
    find_experts(model)
    recording = Recording(model) if arguments.record and group.rank == 0 else None

    for prompt in arguments.prompts:
        text = answer(model, tokenizer, prompt, arguments.tokens)
        if group.rank == 0:
            print(text, flush=True)
    if recording is not None:
        recording.save(arguments.record)
    if group.size > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
