"""The experts, with parameters that Megatron's DDP, optimizers and checkpoints take as theirs."""

import contextlib
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.dist_checkpointing import ShardedTensor
from megatron.core.transformer.utils import make_sharded_object_for_checkpoint
from torch import Tensor, nn

from ep._base.errors import InputError
from ep.balance import replicas
from ep.compat.megatron.config import activation_of
from ep.exchange.exchange import Exchange
from ep.moe.operands import Precision, Projection, in_fp8
from ep.nn.activations import up_projection
from ep.nn.experts import run_experts
from ep.nn.formats import require_precision


class GroupedLinear(nn.Module):
    """Calling it gives its parameters, once Megatron's hooks have gathered them."""

    def __init__(self, config: Any, shape: tuple[int, int, int], device: torch.device) -> None:
        super().__init__()
        options: Any = {"dtype": config.params_dtype, "device": device}
        self.weight = nn.Parameter(torch.empty(shape, **options))
        has_bias = config.add_bias_linear
        self.bias = nn.Parameter(torch.zeros(shape[:2], **options)) if has_bias else None
        sizes = "expert_model_parallel_size", "tensor_model_parallel_size", "gtp_weight_remat_size"
        is_spread = any(getattr(config, size, 1) > 1 for size in sizes)
        for parameter in self.parameters():
            vars(parameter)["allreduce"] = not is_spread  # or else over the experts' copies alone
            # Otherwise only one of the attention's ranks would count it in the gradient's norm.
            tensor_parallel.set_tensor_model_parallel_attributes(parameter, True, 1, 1)

    def forward(self) -> Projection:
        return Projection(self.weight, None, self.bias)

    def get_extra_state(self) -> None:
        """Megatron's own experts look for one in a checkpoint."""

    def set_extra_state(self, state: object) -> None:
        """ep keeps no history of FP8 scales."""


class Experts(nn.Module):
    """It takes a rank's own tokens, and does the dispatch and the combine itself."""

    def __init__(self, config: Any, exchange: Exchange, copies: Any, precision: str | None) -> None:
        super().__init__()
        require_precision(precision, exchange, None)
        self.exchange, self.precision, self.activation = exchange, precision, activation_of(config)
        self._copies = copies  # the process group of the ranks that hold the same experts
        experts, hidden, inner = (
            len(exchange.local_experts),
            exchange.hidden,
            config.moe_ffn_hidden_size,
        )
        _, outputs = up_projection(self.activation, inner)
        device = torch.device("cpu") if config.use_cpu_initialization else exchange.group.device
        self.linear_fc1 = GroupedLinear(config, (experts, outputs, hidden), device)
        self.linear_fc2 = GroupedLinear(config, (experts, hidden, inner), device)
        replicas.reserve(exchange._experts_layer, outputs, inner)
        if config.perform_initialization:
            self._initialize(config)

    @torch.no_grad()
    def _initialize(self, config: Any) -> None:
        """With the random numbers that `SequentialMLP` would draw."""
        on_cpu, forked = config.use_cpu_initialization, contextlib.nullcontext()
        if not on_cpu:
            name = tensor_parallel.get_expert_parallel_rng_tracker_name()
            forked = tensor_parallel.get_cuda_rng_tracker().fork(name)
        methods = config.init_method, config.output_layer_init_method
        with forked:
            for weights in zip(self.linear_fc1.weight, self.linear_fc2.weight, strict=True):
                for weight, initialize in zip(weights, methods, strict=True):
                    initialize(drawn := weight.float() if on_cpu else weight)
                    weight.copy_(drawn)

    def forward(self, x: Tensor, topk_idx: Tensor, topk_weights: Tensor) -> tuple[Tensor, None]:
        """The result, and no bias to add. Collective."""
        options = self.exchange._options("expert", 1, False, None, None, None, None, True)
        precision = in_fp8(self, static=False) if self.precision else Precision()
        layer = self.linear_fc1(), self.linear_fc2(), self.activation, None, options, precision
        return run_experts(self.exchange, (x, topk_idx, topk_weights, None), *layer), None

    def sharded_state_dict(
        self,
        prefix: str = "",
        sharded_offsets: tuple[tuple[int, int, int], ...] = (),
        metadata: dict[str, Any] | None = None,
    ) -> dict[str, Any]:
        """Under the keys of Megatron's own experts, so either loads the other's checkpoints."""
        if metadata and metadata.get("singleton_local_shards"):
            raise InputError("singleton_local_shards is set; with ep's experts it must be off")
        group, axis = self.exchange.group, len(sharded_offsets)
        replica, experts = (0, 0, self._copies.rank()), self.exchange.num_experts
        extra = {
            f"{prefix}{name}._extra_state": [
                make_sharded_object_for_checkpoint(
                    None,
                    f"{prefix}experts.{name}._extra_state",
                    (*sharded_offsets, (axis, expert, experts)),
                    replica,
                )
                for expert in self.exchange.local_experts
            ]
            for name, _ in self.named_children()
        }
        return extra | {
            prefix + name: ShardedTensor.from_rank_offsets(
                f"{prefix}experts.{name}",
                parameter,
                *sharded_offsets,
                (axis, group.rank, group.size),
                replica_id=replica,
                prepend_axis_num=axis,
            )
            for name, parameter in self.named_parameters()
        }
