"""Lets `ep.parallelize` spread the experts of other libraries' models."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn


class ForeignExperts(NamedTuple):
    """Modules that each hold all their `num_experts`, on every rank."""

    modules: list[Any]
    # Cuts them down to this rank's experts, given the mesh of one exchange. It gives the names of
    # the tensors that it has cut in each. Collective.
    spread: Callable[[Any], dict[nn.Module, list[str]]]
    quantized: Callable[[Any], list[str]]  # a module's tensors that must never be cast


# Each looks for one library's experts in a model. It must not change the model.
finders: list[Callable[[nn.Module], ForeignExperts | None]] = []
