"""Applies FSDP, and leaves every parameter a DTensor on one mesh.

torch's clipping and batched optimizers need that one mesh. FSDP needs a mesh for each way of
sharing a parameter, so its DTensors are described anew afterwards, with the same local tensors.
FSDP adopts them, as it does after `load_state_dict(assign=True)`.
"""

import collections
import dataclasses
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from ep._base.errors import InputError
from ep._base.torch_private import base_of, pytree, tensor_table
from ep.nn.data_parallel import owner_of
from ep.nn.parallel.meshes import Meshes

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


@dataclasses.dataclass
class Layer:
    """A module of experts. `names` are those of its tensors that have an entry for each."""

    module: nn.Module
    names: list[str]
    num_experts: int
    quantized: list[str] = dataclasses.field(default_factory=list)

    def tensors(self) -> dict[str, Tensor]:
        found = dict((*self.module.named_parameters(), *self.module.named_buffers()))
        return {name: found[name] for name in self.names}


class Sharder:
    def __init__(
        self, model: nn.Module, meshes: Meshes, *, shard: bool, hybrid: bool, options: Any
    ) -> None:
        self._model, self._meshes, self._shard, self._hybrid = model, meshes, shard, hybrid
        # Otherwise the model keeps plain copies in place of its parameters after an evaluation.
        self._options = {"reshard_after_forward": True} | options
        self._done: set[Tensor] = set()
        self.units: list[nn.Module] = []

    def apply(self, layers: list[Layer], modules: list[nn.Module] | None) -> None:
        model = self._model
        self._done = {tensor for layer in layers for tensor in layer.tensors().values()}
        self._broadcast([t for t in (*model.parameters(), *model.buffers()) if t not in self._done])
        if modules is None:
            modules = [*_blocks(model, {layer.module for layer in layers})]
            modules = [module for module in modules if not _is_tied(module, model)]
        units = {*modules, *self._of_other_dtypes(), model}
        by_module = {layer.module: layer for layer in layers}
        if self._meshes.copies > 1:  # FSDP does not look into a module that it has sharded
            units |= {
                child
                for module in by_module
                for child in module.children()
                if any(p not in self._done for p in child.parameters())
            }
        for module in _children_first(model):
            if module in by_module:
                self._place_experts(by_module[module])
            if module in units and module not in self.units:
                self._place_dense(module)

    def _of_other_dtypes(self) -> Iterator[nn.Module]:
        """FSDP takes one dtype at a time, and a 16-bit model may have f32 routers or norms."""
        trained = {p for p in self._model.parameters() if p.requires_grad and p not in self._done}
        usual = commonest_dtype(trained)
        for module in self._model.modules():
            dtypes = {p.dtype for p in module.parameters(recurse=False) if p in trained}
            if dtypes and usual not in dtypes:
                yield module

    def _broadcast(self, tensors: Iterable[Tensor], group: dist.ProcessGroup | None = None) -> None:
        """All copies start as the first rank's, as under DDP."""
        group = group or self._meshes.group
        for tensor in tensors:
            if group.size() > 1 and tensor.numel() and not tensor.is_meta:
                own = tensor.detach().to(self._meshes.device).contiguous()
                dist.broadcast(own.reshape(-1).view(torch.uint8), group=group, group_src=0)
                tensor.detach().copy_(own)

    def _place_dense(self, module: nn.Module) -> None:
        meshes = self._meshes
        parameters = [p for p in module.parameters() if p not in self._done]
        if not self._shard:
            made = self._fully_shard(module, meshes.replicating(meshes.group))
            for parameter in made:
                self._describe(parameter, [Replicate()] * meshes.model.ndim, parameter.shape)
        elif self._shards_over_all(parameters):
            choose = functools.partial(_even_shard, ranks=len(meshes.ranks), first=0)
            made = self._fully_shard(
                module, meshes.sharding(meshes.group), shard_placement_fn=choose
            )
            for parameter in made:
                self._describe(parameter, parameter.placements * 2, parameter.shape)
        else:
            self._fully_shard(module, meshes.model)

    def _shards_over_all(self, parameters: list[nn.Parameter]) -> bool:
        """Shards of shards are FSDP's shards only if they are even, and in the ranks' order."""
        meshes = self._meshes
        return (
            meshes.copies > 1
            and not self._hybrid
            and meshes.table.flatten().tolist() == meshes.ranks
            and all(_even_shard(p, len(meshes.ranks), first=0) for p in parameters)
        )

    def _place_experts(self, layer: Layer) -> None:
        meshes, tensors = self._meshes, layer.tensors()
        self._broadcast(tensors.values(), meshes.copies_group)
        # Mixed precision would cast quantised weights.
        managed = {
            name: tensor
            for name, tensor in tensors.items()
            if meshes.copies > 1
            and isinstance(tensor, nn.Parameter)
            and name not in layer.quantized
        }
        if managed:
            self._place_copies(layer, managed)
        placements = [*[Replicate()] * (meshes.model.ndim - 1), Shard(0)]
        for name, tensor in tensors.items():
            if name not in managed and not isinstance(tensor, DTensor):
                shape = (layer.num_experts, *tensor.shape[1:])
                self._replace(tensor, self._distribute(tensor.detach(), placements, shape))

    def _place_copies(self, layer: Layer, parameters: dict[str, nn.Parameter]) -> None:
        meshes, options = self._meshes, {}
        mesh = meshes.replicating(meshes.copies_group)
        if self._shard:
            mesh = meshes.sharding(meshes.copies_group)
            choose = functools.partial(_even_shard, ranks=meshes.copies, first=1)
            options["shard_placement_fn"] = choose
            for name, parameter in parameters.items():
                if choose(parameter) is None:
                    raise InputError(
                        f"{name} has shape {list(parameter.shape[1:])} for each expert; to be"
                        f" sharded over its {meshes.copies} copies, they must divide one size"
                    )
        if policy := self._options.get("mp_policy"):  # the routing weights stay f32
            options["mp_policy"] = dataclasses.replace(policy, cast_forward_inputs=False)
        for parameter in parameters.values():
            parameter.data = parameter.data.contiguous()  # FSDP takes no transposed views
        self._done -= set(parameters.values())
        for parameter in self._fully_shard(layer.module, mesh, **options):
            over_copies = parameter.placements[0]
            shape = (layer.num_experts, *parameter.shape[1:])
            self._describe(parameter, [over_copies, Shard(0)], shape)

    def _fully_shard(self, module: nn.Module, mesh: DeviceMesh, **options: Any) -> list[Any]:
        """Gives the parameters that FSDP has made."""
        ignored: Any = self._done
        fully_shard(module, mesh=mesh, ignored_params=ignored, **self._options | options)
        module.register_forward_hook(_copy_views, prepend=True)
        made = [p for p in module.parameters() if p not in self._done]
        self._done.update(made)
        self.units.append(module)
        return made

    def _distribute(self, local: Tensor, placements: Any, shape: Iterable[int]) -> DTensor:
        size = torch.Size(shape)
        like = torch.empty(size, device="meta")
        if not local.is_contiguous():
            if local.dim() == 3 and local.mT.is_contiguous():
                like = like.mT.contiguous().mT
            else:
                local = local.contiguous()
        return DTensor.from_local(
            local, self._meshes.model, placements, shape=size, stride=like.stride()
        )

    def _describe(self, parameter: Any, placements: list[Placement], shape: Iterable[int]) -> None:
        with torch.no_grad():
            local = parameter.to_local().detach()
        described = self._distribute(local, placements, shape)
        torch.utils.swap_tensors(parameter, nn.Parameter(described, parameter.requires_grad))

    def _replace(self, old: Tensor, new: Tensor) -> None:
        if isinstance(old, nn.Parameter):
            new = nn.Parameter(new, old.requires_grad)
        self._done.add(new)
        model = self._model
        named = model.named_parameters if isinstance(old, nn.Parameter) else model.named_buffers
        for name in [name for name, value in named(remove_duplicate=False) if value is old]:
            owner, leaf = owner_of(model, name)
            tensor_table(owner, leaf)[leaf] = new


def commonest_dtype(parameters: Iterable[Tensor]) -> torch.dtype | None:
    """By tensors and then by name, which all ranks count alike."""
    counts = collections.Counter(p.dtype for p in parameters if p.is_floating_point())
    return max(sorted(counts, key=str), key=counts.__getitem__, default=None)


def _even_shard(parameter: Tensor, ranks: int, first: int) -> Shard | None:
    dims = range(first, parameter.dim())
    return next((Shard(dim) for dim in dims if parameter.shape[dim] % ranks == 0), None)


def _children_first(module: nn.Module) -> list[nn.Module]:
    nested = (each for child in module.children() for each in _children_first(child))
    return list(dict.fromkeys([*nested, module]))


def _blocks(module: nn.Module, layers: set[nn.Module]) -> Iterator[nn.Module]:
    """The entries of the outermost lists that hold experts, and their siblings of the same type."""
    holders = [
        child
        for child in module.children()
        if child not in layers and not layers.isdisjoint(child.modules())
    ]
    kinds = {type(child) for child in holders if not isinstance(child, _CONTAINERS[:2])}
    if isinstance(module, _CONTAINERS):
        yield from (child for child in module.children() if type(child) in kinds)
        holders = [child for child in holders if type(child) not in kinds]
    for child in holders:
        yield from _blocks(child, layers)


def _is_tied(block: nn.Module, model: nn.Module) -> bool:
    inside, parameters = set(block.modules()), set(block.parameters())
    return any(
        not parameters.isdisjoint(module.parameters(recurse=False))
        or (block not in module.children() and not inside.isdisjoint(module.children()))
        for module in model.modules()
        if module not in inside
    )


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _copy_views(module: nn.Module, inputs: object, output: object) -> object:
    """FSDP hangs its backward pass on the outputs, and a view loses it when changed in place."""

    def is_view(value: object) -> bool:
        return isinstance(value, Tensor) and value.requires_grad and base_of(value) is not None

    if pytree.tree_any(is_view, output):
        return pytree.tree_map_only(is_view, torch.clone, output)
    return None
