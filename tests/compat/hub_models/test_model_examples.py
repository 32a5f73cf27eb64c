"""launch/generate.py and finetune.py, as real processes, on a small random model."""

import re
import sys

import numpy as np
import pytest
import torch
from small_models import VOCABULARY, needs_transformers, random_model, tokens
from support.environment import DEVICE, ON_GPU
from test_launchers import LAUNCH, needs_mpi, no_outer_launcher, run, slurm  # noqa: F401
from tuning import PROJECTIONS, needs

pytestmark = needs_transformers
PROMPTS, NEW_TOKENS = ("w5 w9 w33", "w7 w8 w70 w41 w12"), 6
HIDDEN = {} if ON_GPU else {"CUDA_VISIBLE_DEVICES": ""}


def save_model(folder):
    """With the experts and top-k of `ep run`'s default model, and a word for each token."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(VOCABULARY)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words)
    tokenizer.chat_template = "w1 {{ messages[0].content }} w2"
    model = random_model("granitemoe", num_local_experts=32, num_experts_per_tok=8).eval()
    model.set_experts_implementation("eager")
    for part in (tokenizer, model):
        part.save_pretrained(folder)
    return model, tokenizer


@pytest.mark.parametrize(
    "launcher", ["torchrun.sh 2", pytest.param("mpirun.sh 2", marks=needs_mpi), "slurm.sh 1 2"]
)
def test_two_ranks_write_what_the_plain_model_does_and_record_its_routing(
    tmp_path,
    slurm,  # noqa: F811
    launcher,
):
    model, tokenizer = save_model(tmp_path / "model")
    texts, routed = [], []
    last = model.model.layers[-1].block_sparse_moe.experts
    last.register_forward_pre_hook(lambda _, inputs: routed.append(inputs[1:]))
    for prompt in PROMPTS:
        ids = tokenizer(f"w1 {prompt} w2", return_tensors="pt").input_ids
        out = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=NEW_TOKENS)
        texts.append(tokenizer.decode(out[0, ids.shape[1] :]))

    file = tmp_path / "my routing"
    options = ["--model", tmp_path / "model", "--tokens", str(NEW_TOKENS), "--dtype", "f32"]
    program = [LAUNCH / "generate.py", *PROMPTS, *options, "--record", file]
    script, *counts = launcher.split()
    variables = HIDDEN | (slurm if script == "slurm.sh" else {})
    output = run([LAUNCH / script, *counts, *program], [variables])
    assert re.findall(r"^w\d+(?: w\d+)*$", output, re.MULTILINE) == texts, output

    ids, weights = map(torch.cat, zip(*routed, strict=True))
    with np.load(file) as recorded:
        assert recorded["layers"].tolist() == [0, 1]
        np.testing.assert_array_equal(recorded["topk_idx"][-1], ids)
        np.testing.assert_allclose(recorded["topk_weights"][-1], weights, atol=1e-4)
    if script == "torchrun.sh":
        options = ["--ranks", "1", "--tokens", "8", "--device", DEVICE, "--routing", file]
        run([sys.executable, "-m", "ep", "run", *options])


@pytest.mark.parametrize("ranks", [pytest.param(2, marks=needs("peft"))])
def test_fine_tuning_gives_the_losses_and_adapters_of_plain_transformers(tmp_path, ranks):
    from peft import LoraConfig, PeftModel, get_peft_model

    model, _ = save_model(tmp_path / "model")
    ids = tokens("cpu", 8, sequences=3 * 4)
    (tmp_path / "text").write_text(" ".join(f"w{number}" for number in ids.flatten().tolist()))
    torch.manual_seed(0)
    tuned = get_peft_model(model, LoraConfig(r=8, target_modules=[], target_parameters=PROJECTIONS))
    optimizer, losses = torch.optim.AdamW(tuned.train().parameters(), lr=0.01), []
    for batch in ids.split(4):
        loss = tuned(input_ids=batch, labels=batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(tuned.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())

    files = {"--model": "model", "--text": "text", "--output": "adapter"}
    options = [part for option, name in files.items() for part in (option, tmp_path / name)]
    options += ["--steps", "3", "--batch", "4", "--length", "8", "--lr", "0.01"]
    output = run([LAUNCH / "torchrun.sh", str(ranks), LAUNCH / "finetune.py", *options], [HIDDEN])
    found = re.findall(r"^step \d+: loss (\S+)$", output, re.MULTILINE)
    assert list(map(float, found)) == pytest.approx(losses, abs=2e-5), output
    base = type(model).from_pretrained(tmp_path / "model")
    saved = PeftModel.from_pretrained(base, tmp_path / "adapter")
    torch.testing.assert_close(saved(ids).logits, tuned(ids).logits, rtol=0, atol=1e-3)
