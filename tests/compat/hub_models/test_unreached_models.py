"""transformers accepts experts_implementation="ep" for models that would never call it."""

import pytest
import torch
from small_models import _COMMON, adapter, gemms, needs_transformers, random_model, tokens
from support import job
from support.pool import on_ranks

import ep

pytestmark = needs_transformers
OTHERS = {
    "llama": ({}, "has no experts"),
    "llama4_text": ({"intermediate_size_mlp": 16}, r"\(Llama4TextExperts\) do not use"),
    "jetmoe": ({"kv_channels": 16}, r"\(JetMoeParallelExperts\) do not use"),
}


@pytest.mark.parametrize("kind", OTHERS)
@on_ranks(1)
def test_a_model_that_never_calls_the_registry_raises(group, tmp_path, kind):
    from transformers import AutoConfig, AutoModelForCausalLM

    adapter()
    changes, cause = OTHERS[kind]
    config, ids = AutoConfig.for_model(kind, **_COMMON | changes), tokens("cpu", 4)
    plain = AutoModelForCausalLM.from_config(config)
    plain(ids)
    plain.save_pretrained(tmp_path)
    with pytest.raises(ep.InputError, match=cause):
        AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="ep")
    with pytest.raises(ep.InputError, match=cause):
        plain.set_experts_implementation("ep")
    with pytest.raises(ep.InputError, match=cause):
        AutoModelForCausalLM.from_config(config, experts_implementation="ep")(ids)


@on_ranks(1)
def test_experts_that_are_replaced_while_loading(group, tmp_path):
    from transformers import MixtralForCausalLM

    class OwnExperts(torch.nn.Module):
        pass

    def quantise(model, *args, **options):  # this is the last step of loading
        for layer in model.model.layers:
            layer.mlp.experts = OwnExperts()

    adapter()
    random_model("mixtral").save_pretrained(tmp_path)
    patch = job.cleanup.enter_context(pytest.MonkeyPatch.context())
    patch.setattr(MixtralForCausalLM, "set_use_kernels", quantise)
    with pytest.raises(ep.InputError, match=r"\(OwnExperts\) do not use"):
        MixtralForCausalLM.from_pretrained(tmp_path, experts_implementation="ep")


@on_ranks(1)
def test_a_dense_part_of_a_model_with_experts_runs(group):
    from transformers import AutoModel, LlavaConfig

    job.cleanup.callback(adapter().close)
    vision = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 2, "image_size": 32}
    config = LlavaConfig(vision_config=vision, text_config=random_model("mixtral").config)
    model, before = AutoModel.from_config(config, experts_implementation="ep"), gemms()
    assert model.vision_tower.config._experts_implementation == "ep"
    model.vision_tower(torch.zeros(1, 3, 32, 32))
    model.to(group.device)(tokens(group.device, 4))
    assert gemms() > before
