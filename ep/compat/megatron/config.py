"""What ep makes of a `TransformerConfig`. Releases differ in their options."""

from typing import Any

import torch
import torch.nn.functional as F

from ep._base.errors import InputError
from ep.gemm.activations import Activation

# They schedule Megatron's own dispatcher and experts, or change what those compute.
_UNSUPPORTED = (
    "activation_func_tanh_clamp_scale",
    "batch_invariant_mode",
    "delay_wgrad_compute",
    "fp4",
    "fp8_param",
    "moe_apply_probs_on_input",
    "moe_expert_rank_capacity_factor",
    "moe_megakernel_backend",
    "moe_mlp_glu_interleave_size",
    "moe_pad_expert_input_to_capacity",
    "moe_paged_stash",
    "moe_shared_expert_overlap",
    "moe_shortcut_connection",
    "moe_single_grouped_bias",
    "moe_single_grouped_weight",
    "moe_training_matches_inference",
    "moe_virtual_expert_load_balance",
    "overlap_dispatch_backward_with_experts_wgrad",
    "overlap_moe_expert_parallel_comm",
    "quant_recipe",
    "use_kitchen",
)
_OFFLOADS = {"expert_fc1", "fused_group_mlp", "moe_act"}
_ALLOWED = {
    "cuda_graph_impl": ("none",),
    "expert_gtp_weight_remat_size": (1,),
    "expert_tensor_parallel_size": (1,),
    "moe_token_dispatcher_type": ("alltoall", "allgather"),
    "transformer_impl": ("transformer_engine", "local"),
}


def require_supported(config: Any) -> None:
    for name in _UNSUPPORTED:
        if value := getattr(config, name, None):
            raise InputError(f"{name} is {value!r}; with ep's experts it must be off")
    for name, allowed in _ALLOWED.items():
        if (value := getattr(config, name, allowed[0])) not in allowed:
            raise InputError(f"{name} is {value!r}; with ep's experts it must be {allowed[0]!r}")
    if offloads := _OFFLOADS.intersection(config.offload_modules or ()):
        raise InputError(f"offload_modules has {min(offloads)!r}; ep's experts offload nothing")
    if config.fp8 and config.first_last_layers_bf16:
        raise InputError("first_last_layers_bf16 is True; ep's experts have one precision")
    activation_of(config)  # to refuse it before the ranks make an exchange


def row_dtype(config: Any) -> torch.dtype:
    return torch.bfloat16 if config.bf16 else torch.float16 if config.fp16 else config.params_dtype


def activation_of(config: Any) -> Activation:
    function, limit = config.activation_func, config.activation_func_clamp_value
    name = getattr(function, "__name__", repr(function))  # Megatron compiles its own two
    if not config.gated_linear_unit:
        if name == "squared_relu":
            return Activation("relu2")
    elif config.glu_linear_offset == 1 and name == "quick_gelu" and limit is not None:
        return Activation("clamped_glu", limit=limit)
    elif config.glu_linear_offset == 0 and function is F.silu:
        return Activation("swiglu") if limit is None else Activation("clamped_swiglu", limit=limit)
    elif config.glu_linear_offset == 0 and function is F.gelu and limit is None:
        return Activation("geglu")
    raise InputError(
        f"activation_func is {name}, with gated_linear_unit={config.gated_linear_unit},"
        f" glu_linear_offset={config.glu_linear_offset} and activation_func_clamp_value={limit};"
        " ep's experts take SwiGLU, clamped SwiGLU, GeGLU, gpt-oss's quick GeGLU and squared ReLU"
    )
