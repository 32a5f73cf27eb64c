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

    found = find_experts(model)
    return plugins.ForeignExperts(found, functools.partial(keep_own_experts, model, found))


plugins.finders.append(_find_transformers_experts)
