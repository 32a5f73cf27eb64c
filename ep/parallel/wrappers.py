"""Stops DDP, and the tools that apply it, from wrapping a model that is data-parallel already."""

import weakref

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from ep.errors import InputError

_PREPARED = "_is_accelerate_prepared"
_parallel: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()


def refuse_wrappers(model: nn.Module) -> None:
    _parallel.add(model)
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


def _refuse_ddp(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """DDP takes its module before it changes any weight."""
    if (
        isinstance(parent, DistributedDataParallel)
        and child is not None
        and any(module in _parallel for module in child.modules())
    ):
        raise InputError(
            "after ep.parallelize the model is data-parallel already, so do not wrap it in DDP."
            " With Lightning, use"
            " ModelParallelStrategy(data_parallel_size=ranks, tensor_parallel_size=1)"
        )


register_module_module_registration_hook(_refuse_ddp)
