"""The plug-in's settings, and what ep makes of vLLM's configuration."""

import os
from typing import Any

from ep._base.errors import InputError, require_int, require_timeout
from ep.exchange.settings import MAX_REPLICAS
from ep.gemm.activations import Activation
from ep.gemm.quantized import FP8_BLOCK

VARIABLES = ("EP_VLLM", "EP_VLLM_REPLICAS", "EP_VLLM_TIMEOUT")

# They schedule or move vLLM's own experts, or release memory that an exchange's peers still use.
_UNSUPPORTED = {
    "parallel_config": (
        "enable_dbo",
        "enable_elastic_ep",
        "enable_eplb",
        "enable_fault_tolerance",
        "ubatch_size",
    ),
    "kernel_config": ("monokernel",),
    "model_config": ("checkpoint_prepare_on_startup",),
}
_KINDS = {"silu": "swiglu", "gelu": "geglu", "gelu_tanh": "geglu_tanh", "relu2_no_mul": "relu2"}


def exchange_options() -> dict[str, Any]:
    """Those that the environment asks for."""
    if (switch := os.environ.get("EP_VLLM")) != "1":
        raise InputError(f"EP_VLLM is {switch!r}; it must be 0 or 1")
    options: dict[str, Any] = {}
    if text := os.environ.get("EP_VLLM_REPLICAS"):
        count = int(text) if text.isdecimal() else text
        options["replicas"] = require_int("EP_VLLM_REPLICAS", count, 0, MAX_REPLICAS)
    if text := os.environ.get("EP_VLLM_TIMEOUT"):
        try:
            options["timeout"] = require_timeout(float(text))
        except ValueError:
            raise InputError(
                f"EP_VLLM_TIMEOUT is {text!r}; it must be a positive number of seconds"
            ) from None
    return options


def refusal(fact: str, demand: str) -> InputError:
    return InputError(f"{fact}; with EP_VLLM=1 {demand}")


def require_supported(config: Any) -> None:
    """Of a `VllmConfig`."""
    for part, names in _UNSUPPORTED.items():
        for name in names:
            if value := getattr(getattr(config, part), name):
                raise refusal(f"{name} is {value!r}", "it must be off")
    parallel = config.parallel_config
    if (size := parallel.prefill_context_parallel_size) > 1:
        raise refusal(f"prefill_context_parallel_size is {size}", "it must be 1")
    ranks = parallel.tensor_parallel_size * parallel.data_parallel_size
    if ranks > 1 and not parallel.enable_expert_parallel:
        raise refusal(f"enable_expert_parallel is off on {ranks} ranks", "it must be on")
    if (backend := config.kernel_config.moe_backend) != "auto":
        raise refusal(f"moe_backend is {backend!r}", "it must be 'auto'")
    backend = parallel.all2all_backend  # vLLM has put its own choice in place of "auto"
    if backend != "allgather_reducescatter" and not parallel._all2all_backend_auto_one_sided:
        raise refusal(f"all2all_backend is {backend!r}", "it must be 'auto'")


def require_supported_layer(layer: Any, ranks: int) -> None:
    """Of a `RoutedExperts`, in an expert-parallel group of so many ranks."""
    moe, name = layer.moe_config, layer.layer_name
    if moe.is_lora_enabled:
        raise refusal(f"LoRA applies to {name}", "lora_target_modules must leave the experts out")
    if layer.apply_router_weight_on_input:
        raise refusal(f"{name} has apply_router_weight_on_input", "it must weight the outputs")
    if layer.expert_map_manager.num_fused_shared_experts:
        raise refusal(f"{name} has fused shared experts", "their fusion must be off")
    if moe.ep_size != ranks:
        raise refusal(f"{name} is spread over {moe.ep_size} of {ranks} ranks", "it must use all")


def precision_of(method: Any) -> str | None:
    """For the weights that one of vLLM's quantisation methods loads."""
    name = type(method).__name__  # a subclass may store them otherwise
    if name == "UnquantizedFusedMoEMethod":
        return None
    if name == "Fp8MoEMethod":
        if method.weight_block_size == [FP8_BLOCK, FP8_BLOCK]:
            return "fp8"
        name += f" with weight_block_size={method.weight_block_size}"
    raise refusal(
        f"the experts are quantised by {name}",
        f"they must be plain, or 'fp8' in blocks of {FP8_BLOCK} x {FP8_BLOCK}",
    )


def activation_of(moe: Any) -> Activation:
    """Of a `FusedMoEConfig`."""
    name, limit = moe.activation.value, moe.swiglu_limit
    alpha, beta = moe.swiglu_alpha or 1.0, moe.swiglu_beta or 0.0
    if (alpha, beta) == (1, 0):
        if name in _KINDS and limit is None:
            return Activation(_KINDS[name])
        if name == "silu":
            return Activation("clamped_swiglu", limit=limit)
    if name == "swigluoai_uninterleave" and beta == 1 and limit is not None:
        return Activation("clamped_glu", alpha=alpha, limit=limit)
    raise refusal(
        f"activation is {name!r}, with swiglu_limit={limit}, swiglu_alpha={moe.swiglu_alpha} and"
        f" swiglu_beta={moe.swiglu_beta}",
        "it must be SwiGLU, clamped or not, GeGLU or squared ReLU",
    )
