"""Trains megatron-core's GPTModel as its own scripts do, with ep's experts or with Megatron's."""

import contextlib
import copy
import dataclasses
import functools
import gc
import warnings

import megatron_stand_ins
import torch
import torch.nn.functional as F
from support import job
from support.environment import ON_GPU
from support.pool import Pool

EXPERTS, VOCABULARY, LENGTH, BATCH = 8, 64, 12, 2
MODEL = {
    "num_layers": 4,  # always, since Megatron sizes its log of the routers' losses only once
    "moe_layer_freq": [0, 1, 0, 1],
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
    "expert_tensor_parallel_size": 1,
}
# With the usual epsilon, Adam would hide a gradient's size and magnify its rounding.
OPTIMIZER = {"lr": 0.02, "adam_eps": 0.1, "weight_decay": 0.01, "clip_grad": 1.0}


def own_pool():
    """Megatron's groups span the whole job, and importing it changes torch."""
    environment = {"EP_TEST_BACKEND": "cpu:gloo,cuda:nccl"} if ON_GPU else {}
    return contextlib.closing(Pool(4, environment=environment))


def start(experts=2, tensor=1, pipeline=1, virtual=None):
    """Makes Megatron's groups, of those sizes. Jobs that ask for the same sizes share them."""
    job.cleanup.enter_context(warnings.catch_warnings(action="ignore"))  # of optional packages
    job.cleanup.enter_context(torch.compiler.set_stance("force_eager"))  # compiling takes long
    megatron_stand_ins.install()
    _make_groups(experts, tensor, pipeline, virtual)


@functools.lru_cache(1)
def _make_groups(experts, tensor, pipeline, virtual):
    from megatron.core import parallel_state

    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(
        tensor, pipeline, virtual, expert_model_parallel_size=experts, expert_tensor_parallel_size=1
    )
    gc.freeze()  # Megatron collects often


def make_config(**changes):
    from megatron.core import parallel_state as state
    from megatron.core.transformer import TransformerConfig

    dtype = torch.bfloat16 if changes.get("bf16") else torch.float32
    dtype = torch.float16 if changes.get("fp16") else dtype
    sizes = {
        "tensor_model_parallel_size": state.get_tensor_model_parallel_world_size(),
        "sequence_parallel": state.get_tensor_model_parallel_world_size() > 1,
        "pipeline_model_parallel_size": state.get_pipeline_model_parallel_world_size(),
        "virtual_pipeline_model_parallel_size": (
            state.get_virtual_pipeline_model_parallel_world_size()
        ),
        "expert_model_parallel_size": state.get_expert_model_parallel_world_size(),
    }
    return TransformerConfig(
        **MODEL | sizes | {"params_dtype": dtype, "pipeline_dtype": dtype} | changes
    )


def make_chunks(ours, config):
    """This rank's pipeline stages. `ours` has the arguments of `with_ep`, or is None."""
    from megatron.core import parallel_state as state
    from megatron.core import tensor_parallel
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt import gpt_layer_specs as specs
    from megatron.core.transformer.module import Float16Module

    from ep.compat.megatron import with_ep

    torch.manual_seed(0)
    if ON_GPU:
        tensor_parallel.model_parallel_cuda_manual_seed(0, force_reset_rng=True)
    sequential = copy.copy(config)
    sequential.moe_grouped_gemm = False
    virtual, chunks = config.virtual_pipeline_model_parallel_size, []
    for stage in range(virtual) if virtual else [None]:
        spec = specs.get_gpt_decoder_block_spec(sequential, False, vp_stage=stage)
        if config.moe_grouped_gemm:
            megatron_stand_ins.use_grouped_experts(spec)
        spec = spec if ours is None else with_ep(spec, **ours)
        model = GPTModel(
            *(config, spec, VOCABULARY, LENGTH),
            pre_process=state.is_pipeline_first_stage(False, stage),
            post_process=state.is_pipeline_last_stage(False, stage),
            mtp_block_spec=(
                specs.get_gpt_mtp_block_spec(config, spec, False) if config.mtp_num_layers else None
            ),
            vp_stage=stage,
        ).cuda()
        for parameter in model.parameters():
            tensor_parallel.set_defaults_if_not_set_tensor_model_parallel_attributes(parameter)
        for layer in moe_layers(model):
            for parameter in layer.experts.parameters():  # on the CPU, all ranks drew the same
                parameter.data *= 1 + state.get_expert_model_parallel_rank() / 4
            if ours is not None:
                job.cleanup.callback(layer.exchange.close)
        chunks.append(Float16Module(config, model) if config.bf16 or config.fp16 else model)
    return chunks


def moe_layers(model):
    return [module for module in model.modules() if hasattr(module, "token_dispatcher")]


@dataclasses.dataclass
class History:
    losses: torch.Tensor  # each step's mean over the ranks
    norms: torch.Tensor  # of each step's whole gradient, as the optimizer gives them
    gradients: dict  # this rank's, of the first step
    updates: dict  # what all steps have added to its parameters


class Trainer:
    """`changes` are options of the model's, DDP's or the optimizer's config, or of several."""

    def __init__(self, group, ours, **changes):
        from megatron.core import distributed, optimizer
        from megatron.core.transformer import TransformerConfig

        def options_of(config):
            names = {field.name for field in dataclasses.fields(config)}
            unknown.difference_update(names)
            return {name: value for name, value in changes.items() if name in names}

        unknown = set(changes)
        self.device = group.device
        self.config = config = make_config(**options_of(TransformerConfig))
        ddp = distributed.DistributedDataParallelConfig
        self.ddp = ddp(**{"grad_reduce_in_fp32": True} | options_of(ddp))
        self.chunks = [
            distributed.DistributedDataParallel(config, self.ddp, chunk)
            for chunk in make_chunks(ours, config)
        ]
        options = OPTIMIZER | options_of(optimizer.OptimizerConfig)
        assert not unknown
        self.optimizer = optimizer.get_megatron_optimizer(
            optimizer.OptimizerConfig(params_dtype=config.params_dtype, **options), self.chunks
        )
        config.finalize_model_grads_func = distributed.finalize_model_grads
        config.grad_scale_func = self.optimizer.scale_loss
        if self.ddp.overlap_grad_reduce:
            no_sync = [chunk.no_sync for chunk in self.chunks]
            config.no_sync_func = no_sync if len(no_sync) > 1 else no_sync[0]

    def train(self, steps=2):
        before, gradients, history = self.parameters(), None, []
        for _ in range(steps):
            loss = self.find_gradients()
            gradients = gradients or self._by_name(lambda parameter: parameter.main_grad)
            has_stepped, norm, _ = self.optimizer.step()
            assert has_stepped
            history.append((loss, float(norm)))
        updates = {name: value - before[name] for name, value in self.parameters().items()}
        return History(*torch.tensor(history).T, gradients, updates)

    def find_gradients(self):
        from megatron.core.pipeline_parallel import get_forward_backward_func

        for chunk in self.chunks:
            chunk.zero_grad_buffer()
        self.optimizer.zero_grad()
        losses = get_forward_backward_func()(
            forward_step_func=self._forward,
            data_iterator=[self._batches() for _ in self.chunks],
            model=self.chunks,
            num_microbatches=2,
            seq_length=LENGTH,
            micro_batch_size=BATCH,
        )
        return torch.tensor([each for some in job.gather(losses) for each in some]).mean().item()

    def parameters(self):
        if self.ddp.overlap_param_gather:  # or else only the next forward pass would gather them
            for chunk in self.chunks:
                chunk.start_param_sync(force_sync=True)
        return self._by_name(lambda parameter: parameter)

    def _batches(self):
        from megatron.core import parallel_state

        random = torch.Generator().manual_seed(parallel_state.get_data_parallel_rank())
        while True:
            yield torch.randint(VOCABULARY, (BATCH, LENGTH + 1), generator=random).to(self.device)

    def _forward(self, batches, model):
        def mean(losses):
            return losses.mean(), losses.mean().item()

        ids = next(batches)
        places = torch.arange(LENGTH, device=self.device).repeat(BATCH, 1)
        mask = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool, device=self.device).triu(1)
        return model(ids[:, :-1], places, mask, labels=ids[:, 1:]), mean

    def _by_name(self, read):
        parameters = torch.nn.ModuleList(self.chunks).named_parameters()
        return {name: read(each).detach().to(torch.float32, copy=True) for name, each in parameters}


def assert_alike(found, expected, tolerance):
    """Each tensor's error is measured against its norm."""
    assert expected.losses[-1] < expected.losses[0] - 0.02
    for part in ("losses", "norms"):
        ours, own = getattr(found, part), getattr(expected, part)
        torch.testing.assert_close(ours, own, rtol=tolerance, atol=0)
    for part in ("gradients", "updates"):
        assert_same_tensors(getattr(found, part), getattr(expected, part), tolerance)


def assert_same_tensors(found, expected, tolerance):
    assert found.keys() == expected.keys()
    for name, own in expected.items():
        error, size = (found[name] - own).norm().item(), own.norm().item()
        assert error <= tolerance * size + 1e-7, f"{name} is off by {error:.2g} of {size:.2g}"
