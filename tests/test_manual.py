"""The manual's programs, run as they are written, and its links and commands.

A Python block that starts with an import is a program. Its ranks are forked, and get the variables
and the store that torchrun would give them.
"""

import contextlib
import importlib.util
import io
import os
import re
import shlex
import socket
import sys
import time
import traceback
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support.environment import JOB_TIMEOUT

import ep
from ep.cli import main as cli
from ep.compat.__main__ import FOLDER
from ep.testing.ranks import Exit, Ranks

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
ONE_PROGRAM = (
    "api checkpoints errors gemm graphs layers masks memory rebalancing trainers training"
    " transformers"
)
PROGRAMS = {"README.md": 1, "docs/tasks.md": 5} | {f"docs/{n}.md": 1 for n in ONE_PROGRAM.split()}
TRAIN, FINE_TUNE, SERVE, DEEPEP, MACHINES = range(5)
HAS_PEFT = importlib.util.find_spec("peft") is not None
WORDS = "? Paris Rome France Italy is in of The capital . plus 0 1"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)


def programs(page):
    return [block for block in blocks(page, "python") if block.startswith(("import ", "from "))]


def execute(page, number=0, *arguments):
    """Gives the program's variables."""
    sys.argv, names = [page, *arguments], {"__name__": "__main__"}
    exec(compile(programs(page)[number], page, "exec"), names)
    return names


def on_ranks(size, body, folder, **environment):
    """Each rank's `body(rank)`, in `folder`."""
    server = socket.create_server(("127.0.0.1", 0))  # torch's own would listen on every interface
    host, port = server.getsockname()
    store = dist.TCPStore(
        host, port, is_master=True, wait_for_workers=False, master_listen_fd=server.detach()
    )
    environment |= {
        "WORLD_SIZE": str(size),
        "LOCAL_WORLD_SIZE": str(size),
        "MASTER_ADDR": host,
        "MASTER_PORT": str(store.port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "GLOO_SOCKET_IFNAME": "lo",
        "CUDA_VISIBLE_DEVICES": "",
        "HF_HUB_OFFLINE": "1",
    }
    results, deadline = {}, time.monotonic() + JOB_TIMEOUT
    with Ranks(size, _main, body, folder, environment=environment, grace=1) as ranks:
        while received := ranks.receive(deadline):
            rank, message = received
            if isinstance(message, Exit):
                assert message.code == 0, f"rank {rank} {message}"
            else:
                failure, results[rank] = message
                assert failure is None, f"on rank {rank}: {failure}"
        assert all(process.exitcode == 0 for process in ranks.processes), "the ranks did not end"
    return [results.get(rank) for rank in range(size)]


def _main(rank, body, folder):
    os.environ.update(RANK=str(rank.number), LOCAL_RANK=str(rank.number))
    os.chdir(folder)
    torch.set_num_threads(1)
    try:
        rank.send((None, body(rank.number)))
    except Exception:
        rank.send((traceback.format_exc(), None))


def whole_parameters(model):
    return {name: each.detach().full_tensor() for name, each in model.named_parameters()}


def test_every_program_has_a_test():
    counts = {str(page.relative_to(ROOT)): len(programs(page)) for page in PAGES}
    assert {page: count for page, count in counts.items() if count} == PROGRAMS


def train(rank):
    return execute("docs/tasks.md", TRAIN)["model"](torch.arange(99)).detach()


def test_training_learns_to_count_as_one_process_does(tmp_path):
    (alone,), both = on_ranks(1, train, tmp_path), on_ranks(2, train, tmp_path)
    assert (alone.argmax(1) == torch.arange(1, 100)).float().mean() > 0.9
    for logits in both:
        torch.testing.assert_close(logits, alone, rtol=0, atol=0.02)


def drop_in(rank):
    sys.path.insert(0, str(FOLDER))
    names = execute("docs/tasks.md", DEEPEP)
    assert names["deep_ep"].__version__.endswith("+ep")
    expected = names["x"] * names["topk_weights"].sum(1, keepdim=True)
    torch.testing.assert_close(names["out"].float(), expected, rtol=0.02, atol=0)
    return sum(names["counts"])


def test_a_deepep_program_runs_on_the_drop_in(tmp_path):
    assert sum(on_ranks(2, drop_in, tmp_path)) == 2 * 128 * 2


def machines(rank):
    names = execute("docs/tasks.md", MACHINES)
    return names["sent"], int((names["topk_idx"] // 8 != rank).any(1).sum())


def test_a_token_crosses_to_the_other_node_once(tmp_path):
    for sent, leaving in on_ranks(2, machines, tmp_path, EP_RANKS_PER_NODE="1"):
        assert sent == leaving > 0


def save_small_model():
    """Gives a loader of the plain model."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

    vocabulary = {word: number for number, word in enumerate(WORDS.split())}
    words = Tokenizer(models.WordLevel(vocabulary, "?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    sizes = {"vocab_size": len(vocabulary), "hidden_size": 32, "intermediate_size": 16}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = AutoConfig.for_model("granitemoe", **sizes, initializer_range=0.3, eos_token_id=None)
    torch.manual_seed(0)
    if dist.get_rank() == 0:
        PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained("model")
    AutoModelForCausalLM.from_config(config).save_pretrained("model")
    dist.barrier()
    return lambda folder="model": AutoModelForCausalLM.from_pretrained(
        folder, experts_implementation="eager"
    )


def published_model(rank):
    """All in one job, since importing transformers takes longer than the programs do."""
    from peft import PeftModel

    ep.init_process_group(ep.init())
    plain = save_small_model()

    names = execute("docs/transformers.md", 0, "model")
    torch.testing.assert_close(names["logits"], plain()(**names["inputs"]).logits)

    names = execute("docs/tasks.md", SERVE, "model")
    expected = plain().generate(**names["inputs"], max_new_tokens=8, do_sample=False)
    assert names["answer"].tolist() == expected.tolist()

    names = execute("docs/tasks.md", FINE_TUNE, "model")
    dist.barrier()
    batch = {"input_ids": names["ids"], "labels": names["ids"]}
    saved = PeftModel.from_pretrained(plain(), "adapter")(**batch).loss
    torch.testing.assert_close(saved, names["model"].eval()(**batch).loss)
    assert saved < plain()(**batch).loss

    names = execute("docs/trainers.md", 0, "model")
    dist.barrier()
    batch = {"input_ids": names["ids"][None], "labels": names["ids"][None]}
    assert plain("final")(**batch).loss < plain()(**batch).loss
    return expected.tolist()


@pytest.mark.skipif(not (HAS_PEFT or os.environ.get("CI")), reason="needs transformers and peft")
def test_a_published_model_is_served_and_fine_tuned(tmp_path):
    first, second = on_ranks(2, published_model, tmp_path)
    assert first != second


def layers(rank):
    names = execute("README.md")
    assert names["out"].shape == names["x"].shape and names["out"].any(1).all()

    names = execute("docs/api.md")
    factors = (names["topk_weights"] * (names["topk_idx"] + 1)).sum(1, keepdim=True)
    torch.testing.assert_close(names["out"], names["x"] * factors)
    torch.testing.assert_close(names["x"].grad, factors.expand(-1, 64))

    names = execute("docs/layers.md")
    assert names["out"].any() and torch.equal(names["out"], names["again"])

    names = execute("docs/graphs.md")
    assert names["out"].any() and torch.equal(names["out"], names["moe"](names["x"]))

    execute("docs/gemm.md")
    return ep.gemm.statistics().loaded


def test_the_programs_of_the_layers_and_the_exchange(tmp_path):
    assert all(loaded > 0 for loaded in on_ranks(2, layers, tmp_path))


def rebalancing(rank):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        execute("docs/rebalancing.md")
    return printed.getvalue()


def test_the_load_evens_out(tmp_path):
    assert on_ranks(2, rebalancing, tmp_path) == ["[256, 0]\n[128, 128]\n"] * 2


def mixed_precision(rank):
    names = execute("docs/training.md")
    weights = whole_parameters(names["model"])["1.moe.experts.down_proj"]
    assert weights.dtype is torch.float32 and weights.shape == (8, 64, 128)
    assert names["model"][0].mix.weight.to_local().shape == (32, 64)

    model = names["model"] = torch.nn.Sequential(names["Block"](names["exchange"])).float()
    exec(next(b for b in blocks("docs/training.md", "python") if b.startswith("class LoRA")), names)
    optimizer = torch.optim.AdamW(model.parameters())
    with torch.autocast("cpu", torch.bfloat16):
        model(torch.randn(256, 64)).square().mean().backward()
    optimizer.step()
    return whole_parameters(model)["0.moe.experts.parametrizations.down_proj.0.b"]


def test_mixed_precision_and_the_adapters(tmp_path):
    for adapters in on_ranks(2, mixed_precision, tmp_path):
        assert adapters.shape == (8, 64, 8) and adapters.flatten(1).any(1).all()


def resume(rank):
    names = execute("docs/checkpoints.md")
    return names["state"]["step"], {int(s["step"]) for s in names["optimizer"].state.values()}


def test_a_run_resumes_on_another_rank_count(tmp_path):
    assert on_ranks(2, resume, tmp_path) == [(3, {3})] * 2
    assert on_ranks(1, resume, tmp_path) == [(6, {6})]


def survive(rank):
    if rank == 0:  # ends in its first call of the layer
        torch.nn.modules.module.register_module_forward_pre_hook(lambda *_: os._exit(0))
    names = execute("docs/errors.md")
    return names["group"].old_ranks, bool(names["out"].isfinite().all())


def test_the_survivor_goes_on(tmp_path):
    assert on_ranks(2, survive, tmp_path) == [None, ((1,), True)]


def replace_a_rank(rank):
    """Rank 1 leaves after its third call, and comes back as a new process would."""
    outputs = []

    def after_call(module, _, out):
        if not isinstance(module, ep.MoE):
            return
        outputs.append(out)
        exchange = module.experts.exchange
        if rank == 1 and len(outputs) == 3:
            exchange.close()
        if not exchange.active.all():
            time.sleep(0.2 * (rank == 0))  # so that the steps last until it is back

    torch.nn.modules.module.register_module_forward_hook(after_call)
    warnings.simplefilter("ignore", RuntimeWarning)
    if rank == 1:
        with pytest.raises(ep.InputError, match="closed"):
            execute("docs/masks.md")
    names = execute("docs/masks.md", 0, *["1"] * rank)
    wrong = [out for out in outputs if not torch.allclose(out, outputs[0], rtol=0.05, atol=1e-3)]
    assert len(wrong) <= 1  # the call in flight
    return bool(names["exchange"].active.all())


def test_a_rank_is_replaced(tmp_path):
    assert on_ranks(2, replace_a_rank, tmp_path) == [True, False]  # rank 0 ends first


def test_the_memory_page_shows_what_its_program_prints():
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(programs("docs/memory.md")[0], {})
    assert f"```\n{printed.getvalue()}```" in (ROOT / "docs/memory.md").read_text()


def anchors(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)
    headings = re.findall(r"^#+ (.*)", prose, re.M)
    return {re.sub(r"[^\w\- ]", "", each.lower()).replace(" ", "-") for each in headings}


def test_every_link_leads_to_a_file_and_a_heading():
    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert not broken


def test_every_command_parses(monkeypatch):
    for command in cli._COMMANDS.values():
        monkeypatch.setattr(command, "start", lambda options: 0)
    script = "\n".join(block for page in PAGES for block in blocks(page, "sh"))
    lines = re.findall(r"(?:^| )ep ((?:run|bench|scale|gemm|doctor)\b[^#\n]*)", script, re.M)
    assert len(lines) > 20
    for line in lines:
        assert cli.main(shlex.split(line)) == 0, line
