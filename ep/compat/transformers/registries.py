"""Enters ep in the registries that the installed transformers has."""

import warnings
from typing import Any

try:
    import transformers
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"ep.compat.transformers needs transformers (pip install transformers accelerate): {error}",
        name=error.name,
    ) from error

try:
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
except ImportError as error:
    raise ImportError(
        f"transformers {transformers.__version__} has no registry for experts_implementation; ep"
        " needs 5.17 or later (pip install --upgrade transformers)"
    ) from error

from ep.compat.transformers.experts import NAME, experts_forward
from ep.compat.transformers.reach import refuse_unreached_models
from ep.compat.transformers.transport import Transport


def register() -> None:
    ALL_EXPERTS_FUNCTIONS.register(NAME, experts_forward)
    refuse_unreached_models()
    try:
        from transformers.distributed.expert_parallel import EPImplementationInterface
    except ImportError:
        remedy = "upgrade it to 5.27"
        if _register_style():
            remedy += f', or spread the experts with tp_plan={{"<experts module>": "{NAME}"}}'
        warnings.warn(
            f"ep: transformers {transformers.__version__} has no ep_size or ep_implementation;"
            f' {remedy}. experts_implementation="{NAME}" is registered',
            RuntimeWarning,
            stacklevel=3,
        )
    else:
        EPImplementationInterface.register(NAME, Transport)
        _register_quantized()


def _register_quantized() -> None:
    """Releases without `ep_size` load quantised experts in other ways."""
    from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS

    from ep.compat.transformers.quantizers import keep_experts_packed

    ALL_FP8_EXPERTS_FUNCTIONS.register(NAME, experts_forward)
    keep_experts_packed()


def _register_style() -> bool:
    """Older releases take the same transport as a style of tensor parallelism."""
    try:
        from torch.distributed.tensor import Shard
        from transformers.distributed.tensor_parallel import ALL_PARALLEL_STYLES, MoEParamShard
    except ImportError:
        return False

    class Style(MoEParamShard):  # type: ignore[misc]
        def should_use_local_tensors(self, module: Any) -> bool:
            return True

        def install_forward(self, module: Any, mesh: Any) -> Any:
            # Here a mesh may serve several models, and a config serves one.
            module.forward = Transport(module, mesh, mesh, model=module.config)
            return super().install_forward(module, mesh)

    ALL_PARALLEL_STYLES.register(NAME, Style(Shard(0), shards_expert_dim=True))
    return True
