"""Fine-tunes a model of transformers with LoRA on its experts, which are spread over the ranks.

launch/torchrun.sh 2 launch/finetune.py --output adapter
"""

import argparse
import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils.logging import disable_progress_bar

import ep
import ep.compat.transformers  # registers "ep"

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
DTYPES = {"bf16": torch.bfloat16, "f32": torch.float32}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Fine-tunes a model's experts with LoRA.")
    add = parser.add_argument
    add("--model", default=MODEL, help=f"a name on the hub, or a folder (default: {MODEL})")
    add("--text", type=Path, metavar="FILE", help="to train on (default: Python's help pages)")
    add("--steps", type=int, default=8, help="(default: 8)")
    add("--batch", type=int, default=4, help="sequences in a step, on all ranks (default: 4)")
    add("--length", type=int, default=64, help="tokens in a sequence (default: 64)")
    add("--lr", type=float, default=1e-3, help="the learning rate (default: 0.001)")
    add("--dtype", choices=DTYPES, help="of the weights (default: bf16 on a GPU, else f32)")
    add("--output", type=Path, metavar="FOLDER", help="save the adapters there")
    arguments = parser.parse_args()
    for name, least in (("steps", 1), ("batch", 1), ("length", 2)):
        if (value := getattr(arguments, name)) < least:
            parser.error(f"--{name} is {value}; it must be {least} or more")
    if arguments.text and not arguments.text.is_file():
        parser.error(f"--text is {str(arguments.text)!r}; it must be a file")
    if arguments.output and arguments.output.is_file():
        parser.error(f"--output is {str(arguments.output)!r}; it must be a folder")
    return arguments


def read_batches(arguments: argparse.Namespace) -> torch.Tensor:
    """Token ids [steps, batch, length]."""
    text = arguments.text.read_text("utf-8") if arguments.text else "\n".join(topics.values())
    ids = AutoTokenizer.from_pretrained(arguments.model)(text, verbose=False).input_ids
    needed = arguments.steps * arguments.batch * arguments.length
    if len(ids) < needed:
        sys.exit(f"the text has {len(ids)} tokens, and these steps need {needed}")
    return torch.tensor(ids[:needed]).view(arguments.steps, arguments.batch, arguments.length)


def main() -> None:
    arguments = parse_arguments()
    group = ep.init()
    if arguments.batch % group.size:
        sys.exit(f"--batch is {arguments.batch}; it must be a multiple of the {group.size} ranks")
    ep.init_process_group(group)
    disable_progress_bar()
    batches = read_batches(arguments)

    dtype = DTYPES[arguments.dtype or ("bf16" if group.device.type == "cuda" else "f32")]
    # On a GPU transformers would download kernels, which fails without a network.
    model = AutoModelForCausalLM.from_pretrained(
        arguments.model, dtype=dtype, experts_implementation="ep", use_kernels=False
    )
    torch.manual_seed(0)
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    model = get_peft_model(model, LoraConfig(r=8, target_modules=[], target_parameters=targets))
    model = ep.parallelize(model.to(group.device)).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=arguments.lr)

    for step, batch in enumerate(batches, 1):
        ids = batch.chunk(group.size)[group.rank].to(group.device)
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(total := loss.detach())
        if group.rank == 0:
            print(f"step {step}: loss {total.item() / group.size:.6f}", flush=True)

    if arguments.output:
        model.save_pretrained(arguments.output, is_main_process=group.rank == 0)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
