"""Stops DDP, accelerate and PEFT from wrapping a model that is data-parallel already."""

import weakref

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from ep._base.errors import InputError

_PREPARED = "_is_accelerate_prepared"
_parallel: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()


def refuse_wrappers(model: nn.Module) -> None:
    _parallel.update(module for module in model.modules() if list(module.parameters(False)))
    vars(model)[_PREPARED] = _Refusal()


def admit_accelerate(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(vars(module).get(_PREPARED), _Refusal):
            del vars(module)[_PREPARED]


class _Refusal:
    """accelerate tests this flag first. Whatever else it did, it would save one rank's shards."""

    def __bool__(self) -> bool:
        raise InputError(
            "after ep.parallelize, accelerate would wrap the model in DDP and save only one rank's"
            " experts. Use ep.compat.accelerate.Accelerator in place of accelerate's class, and"
            " ep.compat.transformers.Trainer in place of transformers'"
        )


def _refuse_wrapper(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """DDP and PEFT's layers take their module before they change anything."""
    is_ddp = isinstance(parent, DistributedDataParallel)
    if child is None or not (is_ddp or name == "base_layer"):
        return
    if not any(module in _parallel for module in child.modules()):
        return
    if not is_ddp:
        raise InputError(
            "adapters that come after ep.parallelize would not be averaged; add the adapters, and"
            " then call ep.parallelize(model)"
        )
    raise InputError(
        "after ep.parallelize the model is data-parallel already, so do not wrap it in DDP. With"
        " Lightning, use ModelParallelStrategy(data_parallel_size=ranks, tensor_parallel_size=1)"
    )


register_module_module_registration_hook(_refuse_wrapper)
