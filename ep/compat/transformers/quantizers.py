"""Makes `from_pretrained` leave 4-bit experts packed for ep's GEMMs, under their published names.

transformers would dequantise them, or hand them to other kernels. It still does the reading, the
sharding and the saving.
"""

import collections
import functools
import re
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import modeling_utils
from transformers.core_model_loading import WeightConverter
from transformers.quantizers import HfQuantizer, auto
from transformers.quantizers.quantizer_compressed_tensors import CompressedTensorsHfQuantizer
from transformers.quantizers.quantizer_mxfp4 import Mxfp4HfQuantizer

from ep._base.errors import InputError
from ep.compat.transformers.experts import NAME
from ep.compat.transformers.reach import registry_experts
from ep.compat.transformers.weights import PACKED, projection_names
from ep.gemm.quantized import INT4_GROUPS, MXFP4_GROUP
from ep.nn.checkpoint.tensor_files import TensorFile
from ep.nn.expert_view import LOADED

_OF_AN_EXPERT = re.compile(r"(.*\.experts\.)\d+\.(\w+)\.(weight\w*)")
# By the suffix of a projection's name: the shape of one expert's tensor, and its type.
_Parts = dict[str, tuple[tuple[int, ...], torch.dtype]]


def _pack(module: Any, parts_of: Callable[[str, int, int], _Parts]) -> None:
    """Replaces the module's weights, which are still on meta."""
    for name in projection_names(module):
        plain = getattr(module, name)
        experts, outputs, inputs = (plain.mT if module.is_transposed else plain).shape
        delattr(module, name)
        for suffix, (shape, dtype) in parts_of(name, outputs, inputs).items():
            empty = torch.empty(experts, *shape, dtype=dtype, device="meta")
            module.register_parameter(name + suffix, nn.Parameter(empty, requires_grad=False))
    setattr(module, PACKED, True)
    setattr(module, LOADED, True)  # the model would initialise the weights that are gone


class _KeepsPacked(HfQuantizer):  # type: ignore[misc]
    def update_parallel_plan(self, model: Any, plan: dict[str, str]) -> None:
        """Rules for the weights that are gone would get a warning."""
        super().update_parallel_plan(model, plan)
        if any(hasattr(module, PACKED) for module in model.modules()):
            for rule in [rule for rule in plan if re.search(r"\.experts\.\w+_proj$", rule)]:
                del plan[rule]

    def _process_model_after_weight_loading(self, model: Any, **options: Any) -> None:
        """transformers only warns of what is missing."""
        for path, module in model.named_modules():
            for name, parameter in module.named_parameters() if hasattr(module, PACKED) else ():
                if not getattr(parameter, LOADED, False):
                    raise InputError(f"Missing key: the checkpoint lacks {path}.{name}")


class _Mxfp4(_KeepsPacked, Mxfp4HfQuantizer):  # type: ignore[misc]
    """gpt-oss, which has no other quantised weights."""

    def validate_environment(self, *args: Any, **options: Any) -> None:
        """It needs none of transformers' kernels."""

    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> None:
        def parts_of(name: str, outputs: int, inputs: int) -> _Parts:
            groups = outputs, inputs // MXFP4_GROUP
            blocks = *groups, MXFP4_GROUP // 2
            return {"_blocks": (blocks, torch.uint8), "_scales": (groups, torch.uint8)}

        for module in registry_experts(model):
            _pack(module, parts_of)

    def get_weight_conversions(self) -> list[Any]:
        return []

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_compileable(self) -> bool:
        return True


class _CompressedTensors(_KeepsPacked, CompressedTensorsHfQuantizer):  # type: ignore[misc]
    """Beside packed experts, other quantised layers are dequantised as they are read."""

    has_dense = False

    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> None:
        paths = [Path(path) for path in options.get("checkpoint_files") or ()]
        files = [TensorFile(path) for path in paths if path.suffix == ".safetensors"]
        modules, found = registry_experts(model), _down_projections(files)
        group = _group_of(found, modules) if modules else None
        if group is None:
            if modules and "weight_scale" in found:
                warnings.warn(
                    "ep: these experts are loaded dequantised. They stay small only if all layers"
                    " have MXFP4, or symmetric int4 in groups of 32, 64 or 128 without reordering",
                    RuntimeWarning,
                    stacklevel=2,
                )
            super()._process_model_before_weight_loading(model, **options)
            return
        keys = {key for file in files for key in file.names}
        _require_all_experts(keys, len(modules[0].down_proj))
        self.use_fp8_kernel = False
        self.has_dense = any(
            key.endswith(".weight_scale") and not _OF_AN_EXPERT.fullmatch(key) for key in keys
        )
        values, scales = found["weight_packed"][0], found["weight_scale"][0]

        def parts_of(name: str, outputs: int, inputs: int) -> _Parts:
            scales_dtype = model.dtype if scales.is_floating_point() else scales.dtype
            sizes = 4 if name == "gate_up_proj" else 2  # of two matrices, or of one
            return {
                "_packed": ((outputs, inputs // (2 * values.itemsize)), values.dtype),
                "_scale": ((outputs, inputs // group), scales_dtype),
            } | ({"_shape": ((sizes,), torch.int64)} if "weight_shape" in found else {})

        for module in modules:
            _pack(module, parts_of)

    def get_weight_conversions(self) -> Any:
        if not self.has_dense:
            return super().get_weight_conversions()
        dequantize = self.get_load_operations()["dequantize"](self)
        return [WeightConverter(self.serialized_names["weight"], "weight", [dequantize])]

    def is_serializable(self) -> bool:
        """The config would call layers quantised that no longer are."""
        return not self.has_dense


def _down_projections(files: list[TensorFile]) -> dict[str, list[torch.Tensor]]:
    """Views of each layer's first expert, by the last part of their keys."""
    found = collections.defaultdict(list)
    for file in files:
        for match in filter(None, map(_OF_AN_EXPERT.fullmatch, file.names)):
            if match[0].startswith((f"{match[1]}0.down_proj.", f"{match[1]}0.w2.")):
                found[match[3]].append(file.read(match[0]))
    return dict(found)


def _require_all_experts(keys: set[str], experts: int) -> None:
    """transformers would close a gap with the next expert."""
    kinds = {match.groups() for match in map(_OF_AN_EXPERT.fullmatch, keys) if match}
    for head, linear, field in sorted(kinds):
        for key in (f"{head}{expert}.{linear}.{field}" for expert in range(experts)):
            if key not in keys:
                raise InputError(f"Missing key: the checkpoint lacks {key}")


def _group_of(found: dict[str, list[torch.Tensor]], modules: list[Any]) -> int | None:
    """None unless ep's GEMMs take all these experts as they are."""
    if found.keys() - {"weight_shape"} != {"weight_packed", "weight_scale"}:
        return None
    forms = ({(each.shape, each.dtype) for each in tensors} for tensors in found.values())
    if any(len(form) > 1 for form in forms) or any(m.is_transposed for m in modules):
        return None
    values, scales = found["weight_packed"][0], found["weight_scale"][0]
    inputs: int = modules[0].down_proj.shape[2]
    if 2 * values.itemsize * values.shape[1] != inputs or inputs % scales.shape[1]:
        return None
    group = inputs // scales.shape[1]
    if values.dtype is torch.int32:
        return group if group in INT4_GROUPS else None
    return group if (group, scales.dtype) == (MXFP4_GROUP, torch.uint8) else None


@functools.cache
def keep_experts_packed() -> None:
    """transformers shows a quantiser no config before it has decided to dequantise."""
    choose, table = modeling_utils.get_hf_quantizer, auto.AUTO_QUANTIZER_MAPPING
    ours = {"mxfp4": _Mxfp4, "compressed-tensors": _CompressedTensors}

    @functools.wraps(choose)
    def get_hf_quantizer(config: Any, asked: Any, *args: Any, **options: Any) -> Any:
        parts = config, config.get_text_config(decoder=True)
        stored = any(getattr(part, "quantization_config", None) for part in parts)
        wishes = asked if asked is None or isinstance(asked, dict) else vars(asked)
        usual = {method: table[method] for method in ours}
        if (
            stored
            and config._experts_implementation == NAME
            and not (wishes or {}).get("dequantize")
        ):
            table.update(ours)
        try:
            return choose(config, asked, *args, **options)
        finally:
            table.update(usual)

    modeling_utils.get_hf_quantizer = get_hf_quantizer
