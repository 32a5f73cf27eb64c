"""The steps of `ep.parallelize`."""

import contextlib
import functools
import sys
import zlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, register_fsdp_forward_method
from torch.distributed.tensor import DTensor

from ep._base.errors import InputError, name_ranks
from ep.balance.placement import chunk_placement
from ep.comm.group import init
from ep.comm.process_group import init_process_group
from ep.exchange.exchange import Exchange
from ep.nn import auxiliary
from ep.nn.experts import Experts
from ep.nn.loading import shard_whole_tensors
from ep.nn.parallel import experts, guards, plugins
from ep.nn.parallel.meshes import Meshes
from ep.nn.parallel.placement import move_to_chunks
from ep.nn.parallel.sharding import Layer, Sharder, commonest_dtype
from ep.nn.parallel.wrappers import refuse_wrappers
from ep.nn.precision import DefaultDtype

_PHASE = "ep.parallelize"


def parallelize(
    model: nn.Module,
    mesh: DeviceMesh | None,
    shard: bool,
    modules: list[nn.Module] | None,
    options: dict[str, Any],
) -> None:
    if mesh is not None and not isinstance(mesh, DeviceMesh):
        raise InputError(f"mesh is a {type(mesh).__name__}; it must be a DeviceMesh")
    exchanges = list(dict.fromkeys(m.exchange for m in model.modules() if isinstance(m, Experts)))
    meshes = Meshes(mesh, _join(model, mesh, exchanges))
    rows = experts.exchange_ranks(exchanges)
    with meshes.host.all_or_none(_PHASE):
        foreign = [found for find in plugins.finders if (found := find(model))]
        _require_plain(model, modules)
        experts.refuse_own_experts(model)
        layers = experts.find_layers(model)
        if any(row != rows[0] for row in rows):
            raise InputError(f"the model's exchanges have the ranks {rows}; all must have the same")
    _require_same_model(model, layers, meshes)
    meshes.arrange(rows[0] if rows else _last_dimension(mesh, meshes))
    counts = {module: module.num_experts for found in foreign for module in found.modules}
    _require_experts_everywhere({*counts.values(), *(each.num_experts for each in layers)}, meshes)

    before = dict(model.named_parameters())
    move_to_chunks(model)
    _match_precision(model)
    for found in foreign:
        for module, names in found.spread(meshes.experts).items():
            layers.append(Layer(module, names, counts[module], found.quantized(module)))
    for layer in layers:
        if isinstance(layer.module, Experts):
            layer.module.is_parallel = True
    hybrid = mesh is not None and mesh.ndim > 1
    sharder = Sharder(model, meshes, shard=shard, hybrid=hybrid, options=options)
    sharder.apply(layers, modules)
    for layer in layers:
        experts.use_local_tensors(layer, meshes.expert_ranks)
    _join_routers(model, meshes)
    model.no_sync = functools.partial(_no_sync, model)  # type: ignore[assignment]
    if callable(getattr(model, "generate", None)):  # PEFT's goes round the model's forward
        register_fsdp_forward_method(model, "generate")
    model.register_load_state_dict_pre_hook(shard_whole_tensors)
    refuse_wrappers(model)
    _unshard_for_pipelines(model, sharder.units, guards.Guard(model, layers, meshes))
    guards.note_replaced(before)


def _join(model: nn.Module, mesh: DeviceMesh | None, exchanges: list[Exchange]) -> torch.device:
    """Gives this rank's device, once there is a process group."""
    if exchanges:
        group = exchanges[0].group
        mpi = sys.modules.get("mpi4py.MPI")
        if mpi and not dist.is_initialized() and mpi.COMM_WORLD.Get_size() > group.size:
            raise InputError(
                f"the exchange has {group.size} of the job's {mpi.COMM_WORLD.Get_size()} ranks;"
                " call ep.init_process_group first, with the group of all that train this model"
            )
        init_process_group(group)
        return group.device
    if mesh is not None and mesh.device_type == "cuda":
        return torch.device("cuda", torch.cuda.current_device())
    device = experts.device_of(model) if mesh is None else torch.device("cpu")
    if not dist.is_initialized():
        init_process_group(init(device))
    return device


def _require_plain(model: nn.Module, modules: list[nn.Module] | None) -> None:
    for name, module in model.named_modules():
        if isinstance(module, FSDPModule | nn.parallel.DistributedDataParallel):
            raise InputError(
                f"{name or 'the model'} is a {type(module).__name__}, which is parallel already;"
                " call ep.parallelize once, in place of DDP and fully_shard"
            )
    for name, parameter in model.named_parameters():
        if isinstance(parameter, DTensor):
            raise InputError(f"{name} is a DTensor already; it must be a plain parameter")
    if not set(modules or ()) <= set(model.modules()):
        raise InputError("modules has an entry that is no module of the model")


def _require_same_model(model: nn.Module, layers: list[Layer], meshes: Meshes) -> None:
    by_expert = {tensor for layer in layers for tensor in layer.tensors().values()}
    outline = [
        (name, t.shape[1:] if t in by_expert else t.shape, t.dtype, t.requires_grad, t.is_meta)
        for name, t in (*model.named_parameters(), *model.named_buffers())
    ]
    sums = meshes.host.gather(zlib.crc32(repr(outline).encode()))
    if others := [rank for rank, own in zip(meshes.ranks, sums, strict=True) if own != sums[0]]:
        raise InputError(
            f"the model of {name_ranks(others)} differs from that of rank {meshes.ranks[0]} in a"
            " tensor's name, shape, dtype or requires_grad, or in being on meta"
        )


def _require_experts_everywhere(counts: set[int], meshes: Meshes) -> None:
    """FSDP takes no empty parameters."""
    ranks = meshes.expert_ranks
    for count in sorted(counts) if meshes.copies > 1 else ():
        if chunk_placement(count, ranks)[-1] < ranks - 1:
            raise InputError(
                f"{count} experts leave one of an exchange's {ranks} ranks without any; with"
                " several exchanges side by side, each rank needs one"
            )


def _last_dimension(mesh: DeviceMesh | None, meshes: Meshes) -> list[int]:
    if mesh is None:
        return meshes.ranks
    return dist.get_process_group_ranks(mesh.get_group(mesh.ndim - 1))


def _match_precision(model: nn.Module) -> None:
    """Layers that were given no dtype take that of the model's other parameters."""
    layers = [m for m in model.modules() if isinstance(m, DefaultDtype) and m.has_default_dtype]
    theirs = {p for layer in layers for p in layer.parameters()}
    if dtype := commonest_dtype(p for p in model.parameters() if p not in theirs):
        for layer in layers:
            layer.promote(dtype)


def _join_routers(model: nn.Module, meshes: Meshes) -> None:
    routers = auxiliary.states_of(model)
    for _, state in routers:
        state.process_group = meshes.group

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def lead_through_output(module: nn.Module, inputs: object, output: object) -> None:
        """FSDP's backward pass starts at the output, even if only `balance_loss` has a gradient."""
        waiting = next((state for _, state in routers if state.is_waiting()), None)
        if waiting is not None and (outputs := guards.tensors_with_gradient(output)):
            waiting.graphs.append(_Through.apply(*outputs))

    if routers:
        model.register_forward_hook(lead_through_output)


class _Through(torch.autograd.Function):
    """A number that makes autograd visit its inputs, and gives them no gradient."""

    @staticmethod
    def forward(ctx: Any, *outputs: Tensor) -> Tensor:
        return outputs[0].new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, ...]:
        return (None,) * len(ctx.needs_input_grad)


def _unshard_for_pipelines(model: Any, units: list[Any], guard: guards.Guard) -> None:
    """Before each backward pass, a pipeline stage asks FSDP to keep the parameters whole.

    A zero-bubble schedule then looks for `parameters()` in the graph. It would not find shards
    there, and would drop their gradients.
    """
    original = model.set_reshard_after_backward

    def set_reshard_after_backward(reshard_after_backward: bool, *, recurse: bool = True) -> None:
        original(reshard_after_backward, recurse=recurse)
        if guard.has_trained and recurse and not reshard_after_backward:
            for unit in units:
                unit.unshard()

    model.set_reshard_after_backward = set_reshard_after_backward


@contextlib.contextmanager
def _no_sync(model: Any) -> Iterator[None]:
    """As DDP's: gradients accumulate on each rank, until a backward pass outside of this."""
    model.set_requires_gradient_sync(False)
    try:
        yield
    finally:
        model.set_requires_gradient_sync(True)
