"""For what Megatron takes from Apex and Transformer Engine, and on the CPU from CUDA.

They last as long as the rank does.
"""

import contextlib
import functools
import sys
import types
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from support.environment import ON_GPU


@functools.cache
def install():
    _stand_in_for_extensions()
    if not ON_GPU:
        _stand_in_for_cuda()


class FusedAdam(torch.optim.Optimizer):
    """It counts steps by group. With torch's Adam, Megatron's distributed optimizer cannot load."""

    def __init__(self, params, **options):
        super().__init__(params, options)

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            step = group["step"] = group.get("step", 0) + 1
            first, second = group["betas"]
            for each in (each for each in group["params"] if each.grad is not None):
                state = self.state[each]
                mean = state.setdefault("exp_avg", torch.zeros_like(each))
                square = state.setdefault("exp_avg_sq", torch.zeros_like(each))
                mean.lerp_(each.grad, 1 - first)
                square.lerp_(each.grad**2, 1 - second)
                size = (square / (1 - second**step)).sqrt() + group["eps"]
                change = mean / (1 - first**step) / size + group["weight_decay"] * each
                each -= group["lr"] * change


class GroupedLinear(torch.nn.Module):
    """With the parameters of Transformer Engine's, and no biases."""

    def __init__(self, experts, inputs, outputs, *, config, init_method, **_):
        super().__init__()
        for number in range(experts):
            weight = init_method(torch.empty(outputs, inputs)).to(config.params_dtype)
            self.register_parameter(f"weight{number}", parameter := torch.nn.Parameter(weight))
            parameter.allreduce = False

    def forward(self, x, counts, **_):
        parts = zip(x.split(list(counts)), self.parameters(), strict=True)
        return torch.cat([F.linear(rows, weight) for rows, weight in parts]), None


def use_grouped_experts(block):
    """Megatron's own TEGroupedMLP, over the layer above."""
    from megatron.core.transformer.mlp import MLPSubmodules
    from megatron.core.transformer.moe.experts import TEGroupedMLP

    linears = MLPSubmodules(linear_fc1=GroupedLinear, linear_fc2=GroupedLinear)

    class Experts:
        def __new__(cls, experts, config, **options):
            return TEGroupedMLP(experts, config, linears, **options)

    for mlp in (layer.submodules.mlp for layer in block.layer_specs):
        parts = mlp.keywords["submodules"] if isinstance(mlp, functools.partial) else mlp.submodules
        if hasattr(parts, "experts"):
            parts.experts = Experts


def _stand_in_for_extensions():
    sys.modules["apex.optimizers"] = types.SimpleNamespace(
        FusedAdam=FusedAdam, FusedSGD=torch.optim.SGD
    )
    from megatron.core.tensor_parallel import layers, random
    from megatron.core.transformer import multi_token_prediction, torch_norm
    from megatron.core.transformer.moe import moe_utils

    make_norm = torch_norm.WrappedTorchNorm.__new__

    def sequence_parallel_norm(cls, config, *arguments, **options):
        with mock.patch.object(config, "sequence_parallel", False):
            norm = make_norm(cls, config, *arguments, **options)
        for parameter in norm.parameters():
            parameter.sequence_parallel = config.sequence_parallel
        return norm

    def accumulate(x, grad, main_grad):
        main_grad += grad.to(main_grad.dtype).T @ x.to(main_grad.dtype)

    torch_norm.WrappedTorchNorm.__new__ = sequence_parallel_norm
    layers._grad_accum_fusion_available = True
    layers.fused_weight_gradient_mlp_cuda = types.SimpleNamespace(
        wgrad_gemm_accum_fp32=accumulate, wgrad_gemm_accum_fp16=accumulate
    )
    vars(moe_utils).setdefault("te_general_gemm", None)
    multi_token_prediction.is_inference_column_parallel_linear = lambda _: False
    random.CheckpointWithoutOutput.fp8 = property(lambda _: False, lambda *_: None)


def _stand_in_for_cuda():
    from megatron.core.tensor_parallel import random

    type_of, all_to_all = torch.Tensor.type, dist.all_to_all_single

    def on_cpu(make):
        def made(*arguments, **options):
            options |= {"device": "cpu"} if options.get("device") == "cuda" else {}
            return make(*arguments, **options)

        return made

    def type_on_gpu(tensor, *arguments):
        found = type_of(tensor, *arguments)
        return found if arguments else found.replace("torch.", "torch.cuda.")

    def with_lists(out, rows, output_split_sizes=None, input_split_sizes=None, **options):
        sizes = output_split_sizes, input_split_sizes
        return all_to_all(out, rows, *(s if s is None else s.tolist() for s in sizes), **options)

    stand_ins = {
        **{f"torch.{n}": on_cpu(getattr(torch, n)) for n in ("tensor", "zeros", "ones", "empty")},
        "torch.distributed.all_to_all_single": with_lists,
        "torch.cuda.current_device": lambda: "cpu",
        "torch.cuda.current_stream": mock.MagicMock(),
        "torch.cuda.Stream": mock.MagicMock(),
        "torch.cuda.stream": lambda _: contextlib.nullcontext(),
        "torch.cuda.is_current_stream_capturing": lambda: False,
        "torch.cuda.synchronize": lambda *_: None,
        "torch.Tensor.cuda": lambda tensor, *_, **__: tensor,
        "torch.Tensor.type": type_on_gpu,
    }
    for name, value in stand_ins.items():
        mock.patch(name, value).start()
    random._get_cuda_rng_state = random._set_cuda_rng_state = lambda *_, **__: None
    random.CudaRNGStatesTracker.fork = lambda *_: contextlib.nullcontext()
    random.get_cuda_rng_tracker()
