"""Keeps a parallel model from differing from one process in silence."""

import functools
import weakref
import zlib
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from ep._base import torch_private
from ep._base.errors import InputError
from ep.nn.data_parallel import local_view
from ep.nn.parallel.meshes import Meshes
from ep.nn.parallel.sharding import Layer

_SAMPLE = 1024  # elements of an expert that tell it from the others
_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)

_replaced = WeakIdKeyDictionary()
_checked_optimizers: "weakref.WeakSet[torch.optim.Optimizer]" = weakref.WeakSet()


def note_replaced(parameters: dict[str, nn.Parameter]) -> None:
    _replaced.update({parameter: name for name, parameter in parameters.items()})


def _refuse_replaced(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if not _replaced or optimizer in _checked_optimizers:
        return
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if parameter in _replaced and parameter.requires_grad and parameter.grad is None:
                raise InputError(
                    f"the optimizer holds {_replaced[parameter]} as it was before ep.parallelize,"
                    " which has replaced it; make the optimizer after that call"
                )
    _checked_optimizers.add(optimizer)


def _unscale_by_placements(unscale: Any, op: Any, args: tuple[Any, ...], kwargs: Any) -> None:
    """Makes a `GradScaler` skip a step on all ranks.

    DTensor shares an overflow only along the placements of the first gradient. If that one is
    replicated, an overflow in one rank's experts would stay on that rank.
    """
    alike: dict[tuple[bool, ...], list[DTensor]] = {}
    for grad in args[0]:
        alike.setdefault(tuple(p.is_replicate() for p in grad.placements), []).append(grad)
    for grads in alike.values():
        unscale(op, (grads, *args[1:]), kwargs)


register_optimizer_step_pre_hook(_refuse_replaced)
torch_private.wrap_dtensor_unscale(_unscale_by_placements)


def _refuse_batch_statistics(module: nn.Module, inputs: object) -> None:
    if module.training:
        raise InputError(
            f"a {type(module).__name__} would see only this rank's part of the batch; keep it in"
            " eval() mode, or call nn.SyncBatchNorm.convert_sync_batchnorm before ep.parallelize"
        )


class Guard:
    """Checks the model in its first training call, and the gradients after each backward pass."""

    def __init__(self, model: nn.Module, layers: list[Layer], meshes: Meshes) -> None:
        self._layers, self._meshes = layers, meshes
        self._by_name = dict(model.named_parameters())
        self.has_trained = False
        # Checksums of the names that have had a gradient. A hook that held `self` would be in a
        # cycle that Python cannot collect.
        self._reached: list[int] = []
        self._pending: tuple[Tensor, torch.cuda.Event] | None = None
        model.register_forward_pre_hook(self._before_forward, prepend=True)
        if len(meshes.ranks) > 1:
            model.register_forward_hook(self._after_forward)
            for module in model.modules():
                if isinstance(module, _BATCH_NORMS):
                    module.register_forward_pre_hook(_refuse_batch_statistics)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _before_forward(self, model: nn.Module, inputs: object) -> None:
        if self.has_trained or not torch.is_grad_enabled():
            return
        trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
        for name in trained:
            if name not in self._by_name:
                raise InputError(f"{name} was added after ep.parallelize; it must be added before")
        self._refuse_repeated_experts()
        for name, parameter in trained.items() if len(self._meshes.ranks) > 1 else ():
            if not isinstance(parameter, DTensor):  # a pipeline stage has gathered it already
                parameter = self._by_name[name]
            hook = functools.partial(_note, self._reached, zlib.crc32(name.encode()))
            parameter.register_post_accumulate_grad_hook(hook)
        self.has_trained = True

    def _refuse_repeated_experts(self) -> None:
        """Equal experts are fine if all are, as when a dense model has been copied to them."""
        layers = [layer for layer in self._layers if not getattr(layer.module, "was_loaded", True)]
        own = [_checksums(next(iter(layer.tensors().values()))) for layer in layers[:1]]
        by_rank = dict(zip(self._meshes.ranks, self._meshes.host.gather(own), strict=True))
        row = [by_rank[rank][0] for rank in self._meshes.table[0].tolist() if by_rank[rank]]
        if len(row) > 1 and len(set(row[0])) > 1 and row[1] and row[1] == row[0][: len(row[1])]:
            raise InputError(
                "the ranks' experts have the same values, as after drawing them with one seed. Draw"
                " them in a function that you give to model.apply, or with reset_parameters()"
            )

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _after_forward(self, model: nn.Module, inputs: object, output: object) -> None:
        if outputs := tensors_with_gradient(output):
            # Twice, so that it comes after FSDP's own callback.
            later = torch_private.after_backward
            torch.autograd.graph.register_multi_grad_hook(
                outputs, lambda _: later(lambda: later(self._compare_gradients)), mode="any"
            )

    def _compare_gradients(self) -> None:
        """On a GPU the answer is read a step later, so that the host never waits for it."""
        device, reached = self._meshes.device, sum(self._reached)
        self._reached.clear()
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return
        bounds = torch.tensor([reached, -reached], device="cpu", pin_memory=device.type == "cuda")
        bounds = bounds.to(device, non_blocking=True)
        dist.all_reduce(bounds, dist.ReduceOp.MAX, group=self._meshes.group)
        if device.type == "cuda":
            copy, event = bounds.to("cpu", non_blocking=True), torch.cuda.Event()
            event.record(torch.cuda.current_stream(device))
            last, self._pending = self._pending, (copy, event)
            if last is None:
                return
            bounds, event = last
            event.synchronize()
        if bounds.sum():
            raise InputError(
                "the ranks have gradients for different parameters, so their means are wrong. Every"
                " rank must use the same parameters in a step, if only with a factor of 0"
            )


def _note(reached: list[int], checksum: int, parameter: Tensor) -> None:
    reached.append(checksum)


def tensors_with_gradient(output: object) -> list[Tensor]:
    return [
        t
        for t in torch_private.pytree.tree_leaves(output)
        if isinstance(t, Tensor) and t.requires_grad
    ]


@torch.no_grad()
def _checksums(tensor: Tensor) -> list[int]:
    samples = local_view(tensor, 1).flatten(1)[:, :_SAMPLE].cpu().contiguous().view(torch.uint8)
    return [zlib.crc32(sample.numpy()) for sample in samples]
