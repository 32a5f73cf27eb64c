"""Generation, compilation, the exchanges' lifetime, and errors."""

import gc
from unittest import mock

import pytest
import torch
from small_models import (
    EXPERTS,
    TOP_K,
    Checkpoint,
    adapter,
    assert_same_step,
    experts_of,
    needs_ep_registry,
    needs_transformers,
    open_exchanges,
    tokens,
)
from support import job
from support.capture import capture
from support.layers import assert_near_overall
from support.pool import on_ranks

import ep
from ep import _core
from ep.comm.channel import Channel
from ep.exchange.communicator import LEAST_REPLICA_ROWS

pytestmark = needs_transformers


def generate(model, ids, count, **options):
    mask = torch.ones_like(ids)
    return model.generate(ids, attention_mask=mask, max_new_tokens=count, **options).tolist()


@on_ranks(2)
def test_generating_one_batch(group, tmp_path):
    checkpoint = Checkpoint(group, tmp_path, "granitemoe")
    model, reference = checkpoint.load("ep", "one batch"), checkpoint.load()
    ids = tokens(group.device, 5, sequences=3)
    with torch.inference_mode():
        assert generate(model, ids, 6) == generate(reference, ids, 6)
    assert_same_step(model, reference, [ids])  # on exchanges that were made in inference mode


@needs_ep_registry
@on_ranks(2)
def test_generating_from_own_prompts_for_different_times(group, tmp_path):
    checkpoint = Checkpoint(group, tmp_path, "granitemoe")
    model, reference = checkpoint.load("ep", "own batches"), checkpoint.load()
    ids, count = tokens(group.device, 3 + 4 * group.rank, group.rank), (7, 2)[group.rank]
    assert generate(model, ids, count) == generate(reference, ids, count)


@on_ranks(2)
def test_ranks_that_should_share_a_batch_and_do_not(group, tmp_path):
    checkpoint = Checkpoint(group, tmp_path, "mixtral")
    model, device = checkpoint.load("ep", "one batch"), group.device
    with pytest.raises(ep.InputError, match=r"same batch, but they have 5, 6 tokens.*fsdp_size"):
        generate(model, tokens(device, 5 + group.rank), 2)
    with pytest.raises(ep.InputError, match="the tokens of rank 1 differ"):
        generate(model, tokens(device, 5, group.rank), 2)
    with pytest.raises(ep.InputError, match="the tokens of rank 1 differ"):
        model.train()(tokens(device, 5, group.rank))
    model.eval()
    torch.manual_seed(group.rank)
    with pytest.raises(ep.InputError, match="random seed"):
        generate(model, tokens(device, 5), 20, do_sample=True)
    ids = tokens(device, 5)
    assert generate(model, ids, 3) == generate(checkpoint.load(), ids, 3)


@on_ranks(2)
def test_the_batch_is_compared_once_a_pass(group, tmp_path):
    model = Checkpoint(group, tmp_path, "mixtral").load("ep", "one batch")
    model(ids := tokens(group.device, 5))
    with mock.patch.object(Channel, "all_gather", autospec=True, side_effect=Channel.all_gather):
        for _ in range(3):
            model(ids)
        assert len(experts_of(model)) > 1 and Channel.all_gather.call_count == 3


@on_ranks(2)
def test_a_rank_that_stops_early_is_named(group, tmp_path):
    model = Checkpoint(group, tmp_path, "mixtral").load("ep", "one batch")
    ids = tokens(group.device, 5)
    generate(model, ids, 2)
    if group.rank == 0:
        adapter().close()  # as its exit would
    else:
        with pytest.raises(ep.PeerError, match="rank 0"):
            generate(model, ids, 2)


@needs_ep_registry
@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
@on_ranks(2)
def test_replicas(group, tmp_path, kind):
    checkpoint = Checkpoint(group, tmp_path, kind)
    model, reference = checkpoint.load("ep", "own batches"), checkpoint.load()
    job.cleanup.callback(adapter().configure, replicas=0)
    adapter().configure(replicas=2)
    job.cleanup.enter_context(mock.patch.dict(LEAST_REPLICA_ROWS, {group.device.type: 1}))
    batches = [tokens(group.device, 40, rank) for rank in range(2)]
    waits = mock.patch.object(_core, "serve_replicas", wraps=_core.serve_replicas)
    with waits as served:
        assert_same_step(model, reference, batches, group.rank)
    steps = [call.args[1] for call in served.call_args_list]
    assert any(job.gather(_core.ReplicaStep.AWAIT_WEIGHTS in steps))
    with pytest.raises(ep.InputError, match="replicas need experts_implementation='ep'"):
        checkpoint.load("eager", "own batches")(batches[0])


@on_ranks(2)
def test_a_rank_that_never_comes_is_named(group, tmp_path):
    model = Checkpoint(group, tmp_path, "mixtral").load("ep", "one batch")
    adapter().configure(timeout=0.2)
    if group.rank == 1:
        with pytest.raises(ep.PeerError, match="rank 0"):
            model(tokens(group.device, 5))
    job.barrier()


@pytest.mark.parametrize("experts", ["ep", "eager"])
@on_ranks(2)
def test_a_failure_in_one_ranks_experts_reaches_all(group, tmp_path, experts):
    checkpoint = Checkpoint(group, tmp_path, "mixtral", hidden_act="mish")
    model, ids = checkpoint.load(experts, "one batch"), tokens(group.device, 5)

    def fail(*_):
        if group.rank == 1:
            raise RuntimeError("no luck")

    hook = experts_of(model)[1].act_fn.register_forward_hook(fail)
    with pytest.raises(ep.Error, match="no luck"):
        model(ids)
    hook.remove()
    assert_same_step(model, checkpoint.load(), [ids])


@needs_ep_registry
@on_ranks(2)
def test_layers_share_one_exchange_that_goes_with_the_model(group, tmp_path):
    checkpoint = Checkpoint(group, tmp_path, "mixtral", num_hidden_layers=3)
    model = checkpoint.load("ep", "own batches")
    with torch.no_grad():
        model(tokens(group.device, 5))
    (layer,) = open_exchanges()
    assert (layer.settings.num_experts, layer.settings.top_k) == (EXPERTS, TOP_K)
    del model, layer
    assert not open_exchanges()


@on_ranks(2)
def test_closing_and_going_on(group, tmp_path):
    checkpoint = Checkpoint(group, tmp_path, "mixtral", num_hidden_layers=3)
    model, ids = checkpoint.load("ep", "one batch"), tokens(group.device, 5)
    first = generate(model, ids, 2)
    assert len(open_exchanges()) == 2  # for the tokens, and to join the shares
    adapter().close()
    assert not open_exchanges()
    assert generate(model, ids, 2) == first
    model.set_experts_implementation("eager")
    assert generate(model, ids, 2) == first

    # The ranks need not collect an old model at the same time.
    if group.rank == 0:
        del model
        gc.collect()
    assert generate(checkpoint.load("ep", "one batch"), ids, 2) == first


def compile_model(model, backend):
    job.cleanup.callback(torch.compiler.reset)
    job.cleanup.enter_context(torch._inductor.config.patch(compile_threads=1))
    job.cleanup.enter_context(torch._dynamo.config.patch(recompile_limit=3))
    model.compile(fullgraph=True, backend=backend)


@on_ranks(2)
def test_a_model_that_is_compiled_before_its_first_call(group, tmp_path):
    checkpoint = Checkpoint(group, tmp_path, "mixtral")
    model = checkpoint.load("ep", "one batch")
    compile_model(model, "aot_eager")
    assert_same_step(model, checkpoint.load(), [tokens(group.device, 5)])


@pytest.mark.parametrize(
    ("experts", "layout"), [("ep", None), ("ep", "one batch"), ("batched_mm", "one batch")]
)
@on_ranks(2)
def test_three_graphs_serve_all_lengths(group, tmp_path, experts, layout):
    """One for the first length, one for static calls, and one for the rest."""
    checkpoint = Checkpoint(group, tmp_path, "gpt_oss", num_hidden_layers=1)
    model, reference = checkpoint.load(experts, layout), checkpoint.load()
    compile_model(experts_of(model)[0], "aot_eager")
    for length in (5, 9, 12, 41, 50):
        with job.noting(length):
            assert_same_step(model, reference, [tokens(group.device, length)])


@on_ranks(2)
def test_inductor_keeps_the_order_on_a_rank_with_no_share(group, tmp_path):
    checkpoint = Checkpoint(group, tmp_path, "mixtral", num_hidden_layers=1)
    model = checkpoint.load("ep", "one batch")
    compile_model(experts_of(model)[0], "inductor")
    assert_same_step(model, checkpoint.load(), [tokens(group.device, 1)])


@pytest.mark.parametrize("layout", [None, "one batch"])
@on_ranks(2)
def test_experts_in_a_graph(group, tmp_path, layout):
    checkpoint, device = Checkpoint(group, tmp_path, "gpt_oss"), group.device
    experts, reference = (
        experts_of(model)[0] for model in (checkpoint.load("ep", layout), checkpoint.load())
    )
    x, scores = torch.zeros(5, 64, device=device), torch.zeros(5, EXPERTS, device=device)

    @torch.no_grad()
    def run(module):
        weights, ids = scores.topk(TOP_K)
        return module(x, ids, weights)

    replay = capture(lambda: run(experts))
    for seed in range(3):
        torch.manual_seed(seed)
        x.normal_(), scores.uniform_()
        assert_near_overall(replay(), run(reference), torch.float32, "the result")
