"""launch/generate.py, as real processes, on a small random model."""

import re
import sys

import numpy as np
import torch
from small_models import VOCABULARY, needs_transformers, random_model
from support.environment import DEVICE, ON_GPU
from test_launchers import LAUNCH, no_outer_launcher, run  # noqa: F401

pytestmark = needs_transformers
PROMPTS, NEW_TOKENS = ("w5 w9 w33", "w7 w8 w70 w41 w12"), 6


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


def test_two_ranks_write_what_the_plain_model_does_and_record_its_routing(tmp_path):
    model, tokenizer = save_model(tmp_path / "model")
    texts, routed = [], []
    last = model.model.layers[-1].block_sparse_moe.experts
    last.register_forward_pre_hook(lambda _, inputs: routed.append(inputs[1:]))
    for prompt in PROMPTS:
        ids = tokenizer(f"w1 {prompt} w2", return_tensors="pt").input_ids
        out = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=NEW_TOKENS)
        texts.append(tokenizer.decode(out[0, ids.shape[1] :]))

    file, hidden = tmp_path / "my routing", [{} if ON_GPU else {"CUDA_VISIBLE_DEVICES": ""}]
    options = ["--model", tmp_path / "model", "--tokens", str(NEW_TOKENS), "--dtype", "f32"]
    program = [LAUNCH / "generate.py", *PROMPTS, *options, "--record", file]
    output = run([LAUNCH / "torchrun.sh", "2", *program], hidden)
    assert re.findall(r"^w\d+(?: w\d+)*$", output, re.MULTILINE) == texts, output

    ids, weights = map(torch.cat, zip(*routed, strict=True))
    with np.load(file) as recorded:
        assert recorded["layers"].tolist() == [0, 1]
        np.testing.assert_array_equal(recorded["topk_idx"][-1], ids)
        np.testing.assert_allclose(recorded["topk_weights"][-1], weights, atol=1e-4)
    options = ["--ranks", "1", "--tokens", "8", "--device", DEVICE, "--routing", file]
    run([sys.executable, "-m", "ep", "run", *options])
