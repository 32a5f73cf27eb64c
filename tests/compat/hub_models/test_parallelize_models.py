"""`ep.parallelize` on models of transformers, and adapters on their experts."""

import pytest
import torch
from small_models import (
    EXPERTS,
    MODELS,
    Checkpoint,
    adapter,
    assert_same_step,
    experts_of,
    needs_ep_registry,
    open_exchanges,
    tokens,
)
from support import job
from support.pool import on_ranks
from torch import nn
from torch.nn.utils.parametrize import register_parametrization
from tuning import (
    DATA,
    Models,
    assert_same_training,
    assert_same_weights,
    batch_of,
    needs,
    with_lora,
)

import ep

pytestmark = needs("transformers", "peft")


def assert_same_steps(group, model, reference):
    batches = [tokens(group.device, length, length) for length in (7, 12)]
    assert_same_step(model, reference, batches, group.rank)


@pytest.mark.parametrize("kind", MODELS)
@on_ranks(2)
def test_each_kind_of_model(group, tmp_path, kind):
    checkpoint = Checkpoint(group, tmp_path, kind)
    for experts, shard in (("ep", False), ("eager", True)):
        with job.noting(experts):
            model = ep.parallelize(checkpoint.load(experts), shard=shard)
            assert_same_steps(group, model, checkpoint.load())
            assert experts_of(model)[0].down_proj.to_local().shape[0] == EXPERTS // 2
            assert any(
                layer.communicator.endpoint.traffic().dispatched for layer in open_exchanges()
            )


class LowRank(nn.Module):
    """Only `b` differs by expert."""

    def __init__(self, weights, rank):
        super().__init__()
        self.a = nn.Parameter(torch.randn(rank, weights.shape[2]).to(weights) / 8)
        self.b = nn.Parameter(torch.randn(*weights.shape[:2], rank).to(weights) / 8)

    def forward(self, weights):
        return weights + self.b @ self.a


def parametrized(model, rank=2):
    torch.manual_seed(1)
    for layer in experts_of(model):
        register_parametrization(layer, "down_proj", LowRank(layer.down_proj, rank))
    return model


@on_ranks(2)
def test_an_odd_number_of_experts_with_parametrizations(group, tmp_path):
    checkpoint = Checkpoint(group, tmp_path, "gpt_oss", num_local_experts=7)
    model = ep.parallelize(parametrized(checkpoint.load("ep")))
    assert_same_steps(group, model, parametrized(checkpoint.load()))
    adapted = experts_of(model)[0].parametrizations.down_proj[0]
    assert len(adapted.b.to_local()) == (4, 3)[group.rank]


@pytest.mark.parametrize("kind", ["gpt_oss+lora", "qwen3_moe+lora", "ep.MoE+lora"])
@on_ranks(2)
def test_peft_trains_and_saves_ordinary_adapters(group, tmp_path, kind):
    models = Models(group, tmp_path, kind)
    model, reference = models.make(), models.make(alone=True)
    if kind == "qwen3_moe+lora":
        model.gradient_checkpointing_enable()
    ep.parallelize(model, shard=kind == "gpt_oss+lora")
    assert_same_training(group, model, reference)
    model.save_pretrained(tmp_path / "adapter", is_main_process=group.rank == 0)
    job.barrier()

    loaded = models.make(alone=True)
    loaded.load_adapter(tmp_path / "adapter", "default")
    assert_same_weights(loaded, reference)
    batch = batch_of(DATA[:2])
    with model.disable_adapter(), reference.disable_adapter():
        torch.testing.assert_close(model(**batch)["loss"], reference(**batch)["loss"])
    with pytest.raises(ep.InputError, match="cannot be merged after"):
        model.merge_adapter()


@on_ranks(2)
def test_two_adapters_on_all_linear_layers_routers_included(group, tmp_path):
    from peft import LoraConfig, get_peft_model

    def adapted(model):
        torch.manual_seed(1)
        options = {"target_modules": "all-linear", "init_lora_weights": False}
        model = get_peft_model(model, LoraConfig(r=2, task_type="CAUSAL_LM", **options))
        model.add_adapter("second", LoraConfig(r=3, task_type="CAUSAL_LM", **options))
        model.base_model.set_adapter(["default", "second"])
        return model

    checkpoint = Checkpoint(group, tmp_path, "mixtral")
    model, reference = ep.parallelize(adapted(checkpoint.load("ep"))), adapted(checkpoint.load())
    names = " ".join(name for name, each in model.named_parameters() if each.requires_grad)
    assert "gate.lora_A.second" in names
    assert "experts.lora_A.second" in names
    assert_same_training(group, model, reference)


@on_ranks(2)
def test_f32_adapters_on_bf16_experts(group, tmp_path):
    """With a token at every expert, rounding cannot change the routing."""
    checkpoint = Checkpoint(group, tmp_path, "mixtral", num_experts_per_tok=EXPERTS)
    model = ep.parallelize(with_lora(checkpoint.load("ep", dtype=torch.bfloat16)))
    reference = with_lora(checkpoint.load())
    model(**batch_of(DATA[group.rank : 4 : 2])).loss.backward()
    reference(**batch_of(DATA[:4])).loss.backward()
    for name, expected in reference.named_parameters():
        if expected.requires_grad:
            found = model.get_parameter(name).grad.to_local()
            assert found.dtype is torch.float32
            assert (found - expected.grad).norm() < 0.2 * expected.grad.norm(), name


@on_ranks(2)
def test_peft_on_ep_layers_merges_each_ranks_own_experts(group, tmp_path):
    models, batch = Models(group, tmp_path, "ep.MoE+lora"), batch_of(DATA[:2])
    model, reference = models.make(), models.make(alone=True)
    whole = reference.moe.experts.get_base_layer().down_proj.detach().clone()
    left, right, scale = reference.moe.experts.get_delta_factors("default")
    assert reference.moe.experts.parameter_name == "down_proj"
    expected = reference(**batch)["loss"]
    torch.testing.assert_close(model(**batch)["loss"], expected)
    merged = model.merge_and_unload()
    torch.testing.assert_close(merged(**batch)["loss"], expected)
    own = merged.moe.exchange.local_experts
    torch.testing.assert_close(merged.moe.experts.down_proj, (whole + scale * left @ right)[own])


@pytest.mark.parametrize("kind", ["granitemoe", "granitemoe+lora"])
@on_ranks(2)
def test_generating_for_different_times_between_steps(group, tmp_path, kind):
    models = Models(group, tmp_path, kind)
    model, reference = ep.parallelize(models.make(), shard=True), models.make(alone=True)
    ids, count = tokens(group.device, 3 + group.rank, group.rank), (5, 2)[group.rank]
    found, expected = (
        each.generate(input_ids=ids, attention_mask=torch.ones_like(ids), max_new_tokens=count)
        for each in (model, reference)
    )
    assert torch.equal(found, expected)
    assert_same_training(group, model, reference)


@on_ranks(2)
def test_save_pretrained(group, tmp_path):
    models = Models(group, tmp_path, "mixtral", tie_word_embeddings=True)
    model, reference = ep.parallelize(models.make(), shard=True), models.make(alone=True)
    assert_same_training(group, model, reference)
    model.save_pretrained(tmp_path / "after")
    assert_same_weights(type(reference).from_pretrained(tmp_path / "after"), reference)

    if group.rank == 0:
        with pytest.raises(ep.PeerError, match=r"rank 1.*every rank must call"):
            model.save_pretrained(tmp_path / "alone")
    else:
        experts_of(model)[0].forward.group._channel.close()  # as its exit would
    job.barrier()


@needs_ep_registry
@pytest.mark.parametrize("layout", ["own batches", "one batch"])
@on_ranks(2)
def test_clipping_a_model_with_ep_size(group, tmp_path, layout):
    checkpoint = Checkpoint(group, tmp_path, "mixtral")
    model, reference = checkpoint.load("ep", layout), checkpoint.load()
    for norm_type in (2.0, float("inf")):
        if layout == "own batches":
            assert_same_steps(group, model, reference)
        else:
            assert_same_step(model, reference, [tokens(group.device, 7)])
        expected = nn.utils.clip_grad_norm_(reference.parameters(), 0.01, norm_type)
        found = adapter().clip_grad_norm_(model.parameters(), 0.01, norm_type)
        assert expected > 0.01
        torch.testing.assert_close(found, expected)
        for each in (model, reference):
            torch.optim.SGD(each.parameters(), lr=10, foreach=False).step()
        assert_same_weights(model, reference)


@on_ranks(2)
def test_what_cannot_be_spread_is_named(group, tmp_path):
    from transformers import AutoModel, SwitchTransformersConfig

    checkpoint = Checkpoint(group, tmp_path, "mixtral")
    model = parametrized(checkpoint.load("ep"), rank=EXPERTS)  # so `a` seems to differ by expert
    with pytest.raises(ep.InputError, match="parametrization of down_proj gives another result"):
        ep.parallelize(model)
    assert all(len(layer.gate_up_proj) == EXPERTS for layer in experts_of(model))

    model = ep.parallelize(checkpoint.load("ep"))
    with pytest.raises(ep.InputError, match=r"add the adapters, and then call ep\.parallelize"):
        with_lora(model)
    with pytest.raises(ep.InputError, match="already"):
        ep.parallelize(model)

    sharded = checkpoint.load("ep", "one batch")
    with pytest.raises(ep.InputError, match="without a distributed_config"):
        ep.parallelize(sharded)
    with pytest.raises(ep.InputError, match=r"add the adapters, and then call ep\.parallelize"):
        with_lora(sharded)

    small = {"d_model": 8, "d_ff": 8, "vocab_size": 8, "num_layers": 2, "num_decoder_layers": 2}
    config = SwitchTransformersConfig(num_sparse_encoder_layers=1, **small)
    with pytest.raises(ep.InputError, match=r"\(SwitchTransformersExperts\) do not use"):
        ep.parallelize(AutoModel.from_config(config))

    one = Checkpoint(group, tmp_path / "1", "mixtral", num_local_experts=1, num_experts_per_tok=1)
    with pytest.raises(ep.InputError, match="fill only 1 of 2 ranks"):
        ep.parallelize(one.load("ep"))
