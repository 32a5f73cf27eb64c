"""Makes a whole model data-parallel around its experts."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, TypeVar

from torch import nn

from ep._base.errors import InputError, require_bool

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

_Model = TypeVar("_Model", bound=nn.Module)
_OPTIONS = ("mp_policy", "reshard_after_forward")


def parallelize(
    model: _Model,
    mesh: "DeviceMesh | None" = None,
    *,
    shard: bool = False,
    modules: Iterable[nn.Module] | None = None,
    **options: Any,
) -> _Model:
    """Makes `model` data-parallel in place, and gives it back. Collective.

    Experts stay on their ranks. Every parameter becomes a DTensor under its old name, and every
    gradient is the mean over the ranks. Make the optimizer afterwards.

    Args:
        mesh: the ranks that train this model; by default all.
        shard: shards the dense weights as `fully_shard` does, and the experts over their copies.
        modules: those that gather their weights and average their gradients together, beside the
            model itself. The default is the blocks that hold experts.
        options: `mp_policy` and `reshard_after_forward`, for `fully_shard`.
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"model is a {type(model).__name__}; it must be a torch.nn.Module")
    for name in options:
        if name not in _OPTIONS:
            raise InputError(f"{name} is no option here; those of fully_shard that are: {_OPTIONS}")
    from ep.nn.parallel.model import parallelize  # FSDP and DTensor are slow to import

    chosen = None if modules is None else list(modules)
    parallelize(model, mesh, require_bool("shard", shard), chosen, options)
    return model
