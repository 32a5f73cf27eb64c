"""megatron-core's GPTModel with ep's experts, beside the same model with its own."""

import contextlib
import functools
import warnings
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from support import job
from support.environment import ON_GPU
from support.pool import Pool, on_ranks

import ep

EXPERTS, VOCABULARY, LENGTH = 8, 64, 12
ALL_TO_ALL = torch.distributed.all_to_all_single


@pytest.fixture(scope="module")
def pool(shared_gpu):
    """Of its own, since Megatron's groups span the whole job."""
    environment = {"EP_TEST_BACKEND": "cpu:gloo,cuda:nccl"} if ON_GPU else {}
    with contextlib.closing(Pool(4, environment=environment)) as pool:
        yield pool


def start(experts_over):
    """Without a GPU, what Megatron puts on the current one goes to the CPU."""
    job.cleanup.enter_context(warnings.catch_warnings(action="ignore"))  # of optional packages
    job.cleanup.enter_context(torch.compiler.set_stance("force_eager"))  # compiling takes long
    from megatron.core import parallel_state, tensor_parallel
    from megatron.core.transformer.moe import moe_utils

    vars(moe_utils).setdefault("te_general_gemm", None)  # which 0.16 omits without its engine
    parallel_state.initialize_model_parallel(
        expert_model_parallel_size=experts_over, expert_tensor_parallel_size=1
    )
    job.cleanup.callback(parallel_state.destroy_model_parallel)
    if ON_GPU:
        return tensor_parallel.model_parallel_cuda_manual_seed(0)

    def all_to_all(out, rows, output_split_sizes, input_split_sizes, group, **options):
        sizes = (
            each if each is None else each.tolist()
            for each in (output_split_sizes, input_split_sizes)
        )
        return ALL_TO_ALL(out, rows, *sizes, group=group, **options)

    stand_ins = {
        "torch.distributed.all_to_all_single": all_to_all,
        "torch.cuda.current_device": lambda: "cpu",
        "torch.cuda.current_stream": mock.MagicMock(),
        "torch.cuda.Stream": mock.MagicMock(),
        "torch.cuda.stream": lambda _: contextlib.nullcontext(),
        "torch.cuda.synchronize": lambda *_: None,
        "torch.Tensor.cuda": lambda tensor, *_, **__: tensor,
    }
    for name, value in stand_ins.items():
        job.cleanup.enter_context(mock.patch(name, value))
    tracker = type(tensor_parallel.get_cuda_rng_tracker())
    job.cleanup.enter_context(
        mock.patch.object(tracker, "fork", lambda *_: contextlib.nullcontext())
    )


def make_model(ours, **changes):
    """`ours` has the arguments of `with_ep`, or is None for Megatron's experts."""
    from megatron.core import parallel_state
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
    from megatron.core.transformer import TransformerConfig

    from ep.compat.megatron import with_ep

    settings = {
        "num_layers": 3,
        "moe_layer_freq": [1, 0, 1],
        "hidden_size": 32,
        "ffn_hidden_size": 48,
        "num_attention_heads": 2,
        "num_moe_experts": EXPERTS,
        "moe_ffn_hidden_size": 16,
        "moe_router_topk": 3,
        "moe_aux_loss_coeff": 0.01,
        "moe_grouped_gemm": False,
        "moe_token_dispatcher_type": "alltoall",
        "gated_linear_unit": True,
        "activation_func": F.silu,
        "add_bias_linear": False,
        "hidden_dropout": 0,
        "attention_dropout": 0,
        "init_method_std": 0.2,
        "transformer_impl": "local",
        "use_cpu_initialization": not ON_GPU,
        "tensor_model_parallel_size": parallel_state.get_tensor_model_parallel_world_size(),
        "expert_model_parallel_size": parallel_state.get_expert_model_parallel_world_size(),
        "expert_tensor_parallel_size": 1,
    }
    config = TransformerConfig(**settings | changes)
    spec = get_gpt_decoder_block_spec(config, use_transformer_engine=False)
    torch.manual_seed(0)
    if ON_GPU:
        from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed

        model_parallel_cuda_manual_seed(0, force_reset_rng=True)
    model = GPTModel(config, spec if ours is None else with_ep(spec, **ours), VOCABULARY, LENGTH)
    for experts in experts_of(model):  # on the CPU, all ranks have drawn the same numbers
        for parameter in experts.parameters():
            parameter.data *= 1 + parallel_state.get_expert_model_parallel_rank() / 2
    if ours is not None:
        job.cleanup.callback(experts_of(model)[0].exchange.close)
    return model.cuda() if ON_GPU else model


def experts_of(model):
    return [layer.mlp.experts for layer in model.decoder.layers if hasattr(layer.mlp, "experts")]


def loss_of(group, model, step):
    random = torch.Generator().manual_seed(step % 2 * group.size + group.rank)
    ids = torch.randint(VOCABULARY, (2, LENGTH + 1), generator=random).to(group.device)
    places = torch.arange(LENGTH, device=group.device).expand(2, -1)
    mask = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool, device=group.device).triu(1)
    return model(ids[:, :-1], places, mask, labels=ids[:, 1:]).mean()


def train(group, model, steps=4):
    """With Megatron's DDP. Gives each step's loss, and the norm of this rank's gradients."""
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig

    wrapped = DistributedDataParallel(model.config, DistributedDataParallelConfig(), model)
    history = []
    for step in range(steps):
        wrapped.zero_grad_buffer()
        (loss := loss_of(group, wrapped, step)).backward()
        wrapped.finish_grad_sync()
        norm = torch.nn.utils.get_total_norm(each.main_grad for each in model.parameters())
        for parameter in model.parameters():
            parameter.data -= 0.02 * parameter.main_grad
        history.append((loss.item(), norm.item()))
    return torch.tensor(history)


def variants():
    from megatron.core.activations import squared_relu
    from megatron.core.fusions.fused_bias_geglu import quick_gelu

    gpt_oss = {"activation_func": quick_gelu, "glu_linear_offset": 1.0, "add_bias_linear": True}
    return {
        "plain": {},
        "shared expert": {"moe_shared_expert_intermediate_size": 24},
        "dropped tokens": {"moe_expert_capacity_factor": 0.7},
        "gpt-oss": gpt_oss | {"activation_func_clamp_value": 0.5},
        "clamped": {"activation_func_clamp_value": 0.5},
        "geglu": {"activation_func": F.gelu},
        "relu2": {"activation_func": squared_relu, "gated_linear_unit": False},
    }


@pytest.mark.parametrize(
    ("variant", "experts_over"),
    [
        *(("plain", ranks) for ranks in (1, 2, 4)),
        *((name, 2) for name in ("shared expert", "dropped tokens", "gpt-oss", "clamped")),
        *((name, 4) for name in ("geglu", "relu2")),
    ],
)
@on_ranks(4)
def test_the_losses_of_its_own_layer(group, variant, experts_over):
    start(experts_over)
    expected, found = (train(group, make_model(ours, **variants()[variant])) for ours in (None, {}))
    assert expected[2, 0] < expected[0, 0] - 0.05
    torch.testing.assert_close(found, expected, rtol=2e-4, atol=0)


@on_ranks(4)
def test_fp8_and_replicas(group):
    start(4)
    skewed = functools.partial(make_model, moe_router_topk=2, moe_aux_loss_coeff=0.0)
    expected = train(group, skewed(None))
    model = skewed({"replicas": 1})
    assert {experts.exchange for experts in experts_of(model)} == {experts_of(model)[0].exchange}
    assert experts_of(model)[0].exchange.replicas == 1
    torch.testing.assert_close(train(group, model), expected, rtol=2e-4, atol=0)
    found = train(group, skewed({"precision": "fp8"}))
    assert not torch.allclose(found, expected, rtol=2e-4, atol=0)
    # In so small a batch, one token that tips to another expert shows.
    losses = (sum(job.gather(each[:, 0])) for each in (found, expected))
    torch.testing.assert_close(*losses, rtol=0.02, atol=0)


@pytest.mark.parametrize(("saver", "loader"), [(None, {}), ({}, None)], ids=["to ep", "from ep"])
@on_ranks(4)
def test_checkpoints_pass_between_both_on_another_rank_count(group, tmp_path, saver, loader):
    from megatron.core import dist_checkpointing, parallel_state

    start(4)
    model = make_model(saver, add_bias_linear=True)
    train(group, model, 2)
    expected = loss_of(group, model, 0)
    dist_checkpointing.save(model.sharded_state_dict(), str(tmp_path))
    parallel_state.destroy_model_parallel()
    start(2)
    model = make_model(loader, add_bias_linear=True)
    assert abs(loss_of(group, model, 0) - expected) > 0.01
    model.load_state_dict(dist_checkpointing.load(model.sharded_state_dict(), str(tmp_path)))
    torch.testing.assert_close(loss_of(group, model, 0), expected)


@on_ranks(4)
def test_what_it_lacks_is_refused_by_name(group):
    start(2)
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec

    from ep.compat.megatron import with_ep

    lacks = {
        "moe_pad_expert_input_to_capacity": {"moe_expert_capacity_factor": 1.0},
        "moe_shared_expert_overlap": {"moe_shared_expert_intermediate_size": 8},
    }
    for name, more in lacks.items():
        with pytest.raises(ep.InputError, match=f"{name} is True"):
            make_model({}, **{name: True}, **more)
    with pytest.raises(
        ep.InputError, match="activation_func is gelu, with gated_linear_unit=False"
    ):
        make_model({}, activation_func=F.gelu, gated_linear_unit=False)
    with pytest.raises(ep.InputError, match="spec has no MoELayer"):
        with_ep(get_gpt_layer_local_spec())
    with pytest.raises(ep.InputError, match="precision is 'fp4'"):
        with_ep(get_gpt_layer_local_spec(num_experts=EXPERTS), precision="fp4")
