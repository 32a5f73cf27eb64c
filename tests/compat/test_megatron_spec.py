"""`with_ep`: checkpoints, the experts' weights, and what it refuses."""

import pytest
import torch
import torch.nn.functional as F
from megatron_jobs import (
    EXPERTS,
    Trainer,
    assert_alike,
    make_chunks,
    make_config,
    moe_layers,
    own_pool,
    start,
)
from support import job
from support.pool import on_ranks

import ep


@pytest.fixture(scope="module")
def pool(shared_gpu):
    with own_pool() as pool:
        yield pool


def state_of(trainer, layout, is_loading=False):
    from megatron.core import parallel_state

    copies = parallel_state.get_data_parallel_group(with_context_parallel=True)
    metadata = {"distrib_optim_sharding_type": layout, "dp_cp_group": copies}
    model = trainer.chunks[0].module.sharded_state_dict(metadata=metadata)
    optimizer = trainer.optimizer.sharded_state_dict(model, is_loading, metadata=metadata)
    return {"model": model, "optimizer": optimizer}


@pytest.mark.parametrize(
    ("layout", "saver", "loader", "experts_over"),
    [
        ("dp_reshardable", None, {}, 2),
        ("dp_reshardable", {}, None, 2),
        ("fully_reshardable", {}, {}, 4),
        (None, {}, {}, 4),
    ],
    ids=["to ep", "from ep", "on more ranks", "on more ranks, not distributed"],
)
@on_ranks(4)
def test_a_saved_run_goes_on(group, tmp_path, layout, saver, loader, experts_over):
    start(2)
    from megatron.core import dist_checkpointing

    first = Trainer(group, saver, use_distributed_optimizer=layout is not None)
    first.train()
    dist_checkpointing.save(state_of(first, layout), str(tmp_path))
    expected = first.train()
    start(experts_over)
    second = Trainer(group, loader, use_distributed_optimizer=layout is not None)
    second.train(1)  # so that a stale view of the weights would show
    state = dist_checkpointing.load(state_of(second, layout, is_loading=True), str(tmp_path))
    second.chunks[0].module.load_state_dict(state["model"])
    with torch.no_grad():  # which 0.16 omits
        second.optimizer.load_state_dict(state["optimizer"])
    found = second.train()
    torch.testing.assert_close(found.losses, expected.losses, rtol=2e-5, atol=0)


@pytest.mark.parametrize("is_distributed", [False, True])
@pytest.mark.parametrize("is_grouped", [False, True])
@on_ranks(4)
def test_the_weights_are_not_copied(group, is_distributed, is_grouped):
    start()
    from ep.compat.megatron.weights import PROJECTIONS, projection

    options = {"use_distributed_optimizer": is_distributed, "moe_grouped_gemm": is_grouped}
    trainer = Trainer(group, {}, overlap_grad_reduce=True, bucket_size=2000, **options)
    experts = moe_layers(trainer.chunks[0])[0].experts
    with torch.inference_mode():  # an evaluation may come first
        stacks = [projection(experts, name).weights for name in PROJECTIONS]
    trainer.train(1)
    places = {weight.data_ptr() for stack in stacks for weight in stack}
    assert places == {parameter.data_ptr() for parameter in experts.parameters()}


@on_ranks(4)
def test_padding_between_the_experts_costs_a_copy_and_warns(group):
    start()
    options = {"use_distributed_optimizer": True, "overlap_grad_reduce": True, "bucket_size": 2000}
    options |= {"moe_ffn_hidden_size": 10}
    expected = Trainer(group, None, **options).train()
    with pytest.warns(RuntimeWarning, match="each call copies their weights"):
        assert_alike(Trainer(group, {}, **options).train(), expected, 2e-4)


@on_ranks(4)
def test_options_that_it_lacks_are_refused_by_name(group):
    start()
    cases = {
        "moe_pad_expert_input_to_capacity is True": {"moe_pad_expert_input_to_capacity": True},
        "moe_shared_expert_overlap is True": {"moe_shared_expert_overlap": True},
        "expert_tensor_parallel_size is 2": {"expert_tensor_parallel_size": 2},
        "fp8_param is True": {"fp8_param": True},
        "first_last_layers_bf16 is True": {"fp8": "e4m3", "first_last_layers_bf16": True},
        "offload_modules has 'moe_act'": {"offload_modules": ["core_attn", "moe_act"]},
        "is gelu, with gated_linear_unit=False": {
            "activation_func": F.gelu,
            "gated_linear_unit": False,
        },
    }
    for text, options in cases.items():
        config = make_config(moe_layer_freq=1)
        vars(config).update(options)  # Megatron's own checks want Transformer Engine for some
        with job.noting(text), pytest.raises(ep.InputError, match=text):
            make_chunks({}, config)


@on_ranks(4)
def test_specs_and_models_that_it_cannot_run_are_refused(group):
    start()
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec

    from ep.compat.megatron import with_ep
    from ep.compat.megatron.weights import take_over

    with pytest.raises(ep.InputError, match="spec has no MoELayer"):
        with_ep(get_gpt_layer_local_spec())
    with pytest.raises(ep.InputError, match="precision is 'fp4'"):
        with_ep(get_gpt_layer_local_spec(num_experts=EXPERTS), precision="fp4")
    with pytest.raises(ep.InputError, match="the spec's experts are Identity"):
        take_over(torch.nn.Identity())
    first, second = moe_layers(make_chunks({}, make_config())[0])
    x = torch.ones(4, 2, first.config.hidden_size, device=group.device)
    expert = first.experts.local_experts[1]
    expert.linear_fc2 = torch.nn.Sequential(expert.linear_fc2)  # as an adapter would
    with pytest.raises(ep.InputError, match="linear_fc2 has become a Sequential"):
        first(x)
    for parameter in second.parameters():
        vars(parameter)["__fsdp_param__"] = True  # as Megatron-FSDP does
    with pytest.raises(ep.InputError, match="FSDP manages the experts"):
        second(x)
