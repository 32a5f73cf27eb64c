"""Adapters for programs that were written for other interfaces."""

import functools
import sys

from torch import nn

from ep.nn.parallel import plugins


def _find_transformers_experts(model: nn.Module) -> plugins.ForeignExperts | None:
    library = sys.modules.get("transformers.modeling_utils")
    if not library or not any(isinstance(m, library.PreTrainedModel) for m in model.modules()):
        return None
    from ep.compat.transformers.parallel import find_experts, keep_own_experts
    from ep.compat.transformers.weights import quantized_names

    found = find_experts(model)
    spread = functools.partial(keep_own_experts, model, found)
    return plugins.ForeignExperts(found, spread, quantized_names)


plugins.finders.append(_find_transformers_experts)
