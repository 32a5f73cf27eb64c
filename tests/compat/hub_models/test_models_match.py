"""Models of transformers give their eager experts' logits and gradients on ep."""

import contextlib

import pytest
import torch
from small_models import (
    EXPERTS,
    MODELS,
    Checkpoint,
    assert_same_step,
    experts_of,
    gemms,
    local_part,
    needs_ep_registry,
    needs_transformers,
    open_exchanges,
    pool_of,
    step,
    tokens,
)
from support import job
from support.layers import assert_near_overall
from support.pool import on_ranks
from tuning import WithMoE, assert_same_training, group_of_one, with_lora

import ep

pytestmark = needs_transformers
each_model = pytest.mark.parametrize("kind", MODELS)
each_layout = pytest.mark.parametrize(
    "layout", ["one batch", pytest.param("own batches", marks=needs_ep_registry)]
)


def batches_of(group, layout, lengths=(7, 12)):
    """All batches, and the number of this rank's."""
    if layout == "own batches":
        return [tokens(group.device, length, length) for length in lengths], group.rank
    return [tokens(group.device, lengths[0])], 0


@each_model
@each_layout
@on_ranks(2)
def test_spread_experts(group, tmp_path, kind, layout):
    checkpoint = Checkpoint(group, tmp_path, kind)
    reference = checkpoint.load()
    for experts in ("ep", "eager"):
        with job.noting(experts):
            model, before = checkpoint.load(experts, layout), gemms()
            assert_same_step(model, reference, *batches_of(group, layout))
            assert (gemms() > before) == (experts == "ep")
            assert experts_of(model)[0].down_proj.to_local().shape[0] == EXPERTS // 2
            assert any(
                layer.communicator.endpoint.traffic().dispatched for layer in open_exchanges()
            )


@each_model
@on_ranks(2)
def test_the_gemms_alone(group, tmp_path, kind):
    checkpoint = Checkpoint(group, tmp_path, kind)
    model, reference = checkpoint.load("ep"), checkpoint.load()
    for length in (5, 40):  # static, and not
        before = gemms()
        assert_same_step(model, reference, [tokens(group.device, length, group.rank)])
        assert gemms() > before
    assert len(open_exchanges()) == 1


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
@pytest.mark.parametrize(
    "transport",
    ["all_reduce", pytest.param("all_to_all", marks=needs_ep_registry)],
)
@on_ranks(2)
def test_the_gemms_behind_transformers_own_transport(group, tmp_path, kind, transport):
    checkpoint = Checkpoint(group, tmp_path, kind)
    model, reference = checkpoint.load("ep", "one batch", transport), checkpoint.load()
    for length in (5, 40):
        before = gemms()
        assert_same_step(model, reference, [tokens(group.device, length)])
        assert gemms() > before


@needs_ep_registry
@on_ranks(2)
def test_with_tensor_parallel_attention(group, tmp_path):
    checkpoint = Checkpoint(group, tmp_path, "mixtral")
    model = checkpoint.load("ep", "tensor parallel")
    assert_same_step(model, checkpoint.load(), [tokens(group.device, 9)])


def on_two_dimensions(group, folder):
    checkpoint = Checkpoint(group, folder, "mixtral")
    batches = [tokens(group.device, length, length) for length in (7, 2)]
    for ep_size in (4, 2):
        with job.noting(f"ep_size={ep_size}"):
            model = checkpoint.load("ep", {"tp_size": 2, "fsdp_size": 2, "ep_size": ep_size})
            assert_same_step(model, checkpoint.load(), batches, group.rank // 2)


def with_lora_on_four_ranks(group, folder):
    for experts in (10, 6):  # ep.parallelize moves them, and of 6 the last rank gets none
        model, reference = (
            WithMoE(each, experts).to(group.device) for each in (group, group_of_one(group))
        )
        assert_same_training(group, ep.parallelize(with_lora(model)), with_lora(reference))

    checkpoint = Checkpoint(group, folder, "mixtral")
    mesh = torch.distributed.init_device_mesh(group.device.type, (2, 2))
    batches = [tokens(group.device, 3 + rank, rank) for rank in range(4)]
    for shard in (False, True):
        with job.noting(f"ep.parallelize with two copies of each expert, {shard=}"):
            model, reference = (with_lora(checkpoint.load(name)) for name in ("ep", "eager"))
            for each in (model, reference):
                each.requires_grad_()
            ep.parallelize(model, mesh, shard=shard)
            assert_same_step(model, reference, batches, group.rank)


@needs_ep_registry
def test_with_tensor_and_data_parallelism(shared_gpu, tmp_path):
    with contextlib.closing(pool_of(4)) as pool:
        pool.run(4, on_two_dimensions, tmp_path)
        pool.run(4, with_lora_on_four_ranks, tmp_path)  # here, since the pool is slow to start


@each_layout
@pytest.mark.parametrize("experts", ["ep", "grouped_mm"])
@on_ranks(2)
def test_a_rank_with_no_rows(group, tmp_path, layout, experts):
    checkpoint = Checkpoint(group, tmp_path, "gpt_oss")
    model, reference = checkpoint.load(experts, layout), checkpoint.load()

    def to_first_experts(module, inputs):
        return inputs[0], inputs[1] % (EXPERTS // 2), inputs[2]

    for module in (*experts_of(model), *experts_of(reference)):
        module.register_forward_pre_hook(to_first_experts)
    # Of a single token, one rank's share is empty too.
    assert_same_step(model, reference, *batches_of(group, layout, (1, 3)))


@each_layout
@pytest.mark.parametrize("reentrant", [False, True])
@on_ranks(2)
def test_gradient_checkpointing(group, tmp_path, layout, reentrant):
    checkpoint = Checkpoint(group, tmp_path, "qwen3_moe")
    model, counts = checkpoint.load("ep", layout).train(), []
    for _ in range(2):
        before = gemms()
        assert_same_step(model, checkpoint.load(), *batches_of(group, layout))
        counts.append(gemms() - before)
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert counts[1] > counts[0]


@pytest.mark.parametrize("experts", ["ep", "eager"])
@on_ranks(2)
def test_autocast_and_bf16_weights(group, tmp_path, experts):
    """With a token at every expert, rounding cannot change the routing."""
    checkpoint = Checkpoint(group, tmp_path, "mixtral", num_experts_per_tok=EXPERTS)
    reference, ids = checkpoint.load(), tokens(group.device, 9)
    expected, loss = step(reference, ids)
    loss.backward()
    for dtype in (torch.float32, torch.bfloat16):
        model = checkpoint.load(experts, "one batch", dtype=dtype)
        with torch.autocast(group.device.type, torch.bfloat16, enabled=dtype is torch.float32):
            logits, loss = step(model, ids)
        loss.backward()
        wanted, found = local_part(*(experts_of(m)[0].down_proj.grad for m in (reference, model)))
        assert found.dtype is dtype
        for value, exact in ((logits, expected), (found, wanted)):
            assert (value - exact).norm() < 0.1 * exact.norm()
        if experts == "ep":
            token_layers = (layer for layer in open_exchanges() if layer.settings.top_k == EXPERTS)
            assert {layer.settings.dtype for layer in token_layers} == {torch.bfloat16}


@each_layout
@on_ranks(2)
def test_a_trained_model_is_saved_whole(group, tmp_path, layout):
    checkpoint = Checkpoint(group, tmp_path / "before", "gpt_oss")
    model, reference = checkpoint.load("ep", layout), checkpoint.load()
    assert_same_step(model, reference, *batches_of(group, layout))
    for module in (model, reference):
        torch.optim.SGD(module.parameters(), lr=0.1, foreach=False).step()
    checkpoint.folder = tmp_path / "after"
    model.save_pretrained(checkpoint.folder)
    job.barrier()
    saved = type(reference).from_pretrained(checkpoint.folder)
    assert saved.config._experts_implementation != "ep"  # so it loads where ep is missing
    for name, expected in reference.state_dict().items():
        assert_near_overall(saved.state_dict()[name], expected, torch.float32, name)
