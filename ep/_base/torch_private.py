"""The private names of torch that ep needs. tests/test_torch_private.py fails if one moves."""

import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils import _python_dispatch, _pytree, checkpoint

_Function = TypeVar("_Function")
_Shape = tuple[int, ...]
_Allocator = Callable[[_Shape, _Shape, torch.dtype], torch.Tensor]

# What inductor's code allocates with, in half the time of `torch.empty`. They take a shape,
# strides and a type, and use the current device. No mode sees them.
empty_on_cpu: _Allocator = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]
empty_on_gpu: _Allocator = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
# A build of torch without GPUs lacks it.
current_gpu: Callable[[], int] = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)
# What `torch.cuda.use_mem_pool` calls, for a tenth of its time. They take a GPU and a pool's id.
begin_pool, end_pool, release_pool = (
    getattr(torch._C, f"_cuda_{name}", None)
    for name in ("beginAllocateCurrentThreadToPool", "endAllocateToPool", "releasePool")
)
is_deterministic: Callable[[], bool] = torch._C._get_deterministic_algorithms
is_profiling: Callable[[], bool] = torch._C._autograd._profiler_enabled
dispatch_modes: Callable[[], int] = torch._C._len_torch_dispatch_stack  # how many are active
is_transformed: Callable[[], bool] = torch._C._are_functorch_transforms_active  # by torch.func
check = torch._check  # an assertion on sizes that may be known only when compiled code runs

# cuSPARSELt or hipSPARSELt. The public tensor subclass around them pads and copies in each call.
sparse_compress, sparse_mm = torch._cslt_compress, torch._cslt_sparse_mm

pytree = _pytree
# What torch.compile and activation checkpointing put into the names of a module's tensors.
COMPILED, CHECKPOINTED = "_orig_mod", "_checkpoint_wrapped_module"
# The attribute that `fully_shard` sets on a module once it has sharded all its parameters.
FSDP_MARK = "_is_fsdp_managed_module"


def extension_file() -> str:
    """The file that has loaded all of torch's libraries."""
    return torch._C.__file__


def raw_stream(index: int) -> int:
    """A GPU's current stream. Triton's launcher uses it too: the public call costs 10 µs more."""
    return torch._C._cuda_getCurrentRawStream(index)


@functools.cache
def has_cpu_kernels(dtype: torch.dtype) -> bool:
    """Without them, torch's 16-bit GEMMs are several times slower than f32."""
    if dtype is torch.float32:
        return True
    query = "_is_mkldnn_bf16_supported" if dtype is torch.bfloat16 else "_is_mkldnn_fp16_supported"
    return torch.backends.mkldnn.is_available() and bool(getattr(torch.ops.mkldnn, query)())


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def is_in_function() -> bool:
    """Within an autograd function's forward pass, as under reentrant checkpointing.

    Unlike `no_grad`, that also turns forward-mode gradients off.
    """
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """Its `apply` without the preparations for torch.func, which visit every argument."""
    apply: Callable[..., Any] = super(torch.autograd.Function, function).apply  # type: ignore[misc]
    return apply


def after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def wanted_now(ctx: Any, is_tensor: list[bool]) -> list[bool]:
    """Which inputs this backward pass is for. `needs_input_grad` is the same for every pass."""
    edges = iter(ctx.next_functions)  # only tensors have one
    return [_will_run(next(edges)[0]) if has_edge else False for has_edge in is_tensor]


def _will_run(node: Any) -> bool:
    try:
        return node is not None and torch._C._will_engine_execute_node(node)
    except RuntimeError:  # its answer for a leaf that `torch.autograd.grad` was asked for
        return True


def assume_constant_result(function: _Function) -> _Function:
    """As that of `torch.compiler`, without its seconds of importing."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def never_compiled(function: _Function) -> _Function:
    """As `torch.compiler.disable`, but it imports dynamo only when the function is first called."""
    return torch._disable_dynamo(function)  # type: ignore[attr-defined, call-overload, no-any-return]


def mark_static_address(tensor: Tensor) -> Tensor:
    """As that of `torch._dynamo`, without its import: a compiler's graphs will not copy it."""
    vars(tensor)["_dynamo_static_input_type"] = "unguarded"
    return tensor


def base_of(tensor: Tensor) -> Tensor | None:
    """The tensor that this one is a view of."""
    return tensor._base


def version_of(tensor: Tensor) -> int:
    """It rises with each write."""
    return tensor._version


def ends_recomputation(error: Exception) -> bool:
    """Whether activation checkpointing has raised it, having recomputed enough."""
    return isinstance(error, checkpoint._StopRecomputationError)


def is_checkpointing_selectively() -> bool:
    """In eager code."""
    modes = checkpoint._CachingTorchDispatchMode, checkpoint._CachedTorchDispatchMode
    return not torch.compiler.is_compiling() and any(
        isinstance(mode, modes) for mode in _python_dispatch._get_current_dispatch_mode_stack()
    )


_ordered_ops: set[Any] = set()


def keep_order_in_inductor(op: Any) -> None:
    """Makes each call of such an op follow the last one. It imports inductor, which is slow.

    Inductor orders ops by their data alone, and drops the edges that run through an idle rank's
    empty tensors. That rank would then pair its calls wrongly with its peers'.
    """
    if op in _ordered_ops:
        return
    from torch._inductor import ir, lowering
    from torch._inductor.virtualized import V

    _ordered_ops.add(op)
    lowering.make_fallback(op, lowering.constrain_to_fake_tensors, warn=False)
    fallback = lowering.lowerings[op]

    @functools.wraps(fallback)
    def lower(*args: Any, **kwargs: Any) -> Any:
        result = fallback(*args, **kwargs)
        calls = (
            node
            for node in reversed(V.graph.operations)
            if isinstance(node, ir.FallbackKernel) and node.op_overload in _ordered_ops
        )
        own, previous = next(calls), next(calls, None)
        if previous is not None:
            V.graph.additional_buffer_deps[own.get_operation_name()].add(previous.get_name())
        return result

    lowering.lowerings[op] = lower


def parameter_table(module: nn.Module) -> dict[str, Any]:
    """The module's own. Unlike `setattr`, it takes any tensor, and no hook sees that."""
    return module._parameters


def tensor_table(module: nn.Module, name: str) -> dict[str, Any]:
    """The table that holds this parameter or buffer of the module's own."""
    return module._parameters if name in module._parameters else module._buffers


def is_persistent(module: nn.Module, name: str) -> bool:
    return name not in module._non_persistent_buffers_set


def running_ddp() -> DistributedDataParallel | None:
    """The one whose forward pass is under way."""
    return DistributedDataParallel._active_ddp_module


def averaged_parameters(ddp: DistributedDataParallel) -> set[Tensor]:
    return set(ddp._module_parameters)


def is_in_flat_parameter(tensor: Tensor) -> bool:
    """Whether `FullyShardedDataParallel` has made this view."""
    return hasattr(tensor._base, "_is_flat_param")


def has_unreduced_gradients(module: Any) -> bool:
    """Whether FSDP holds some for this module's own unit, as under `no_sync`."""
    if not hasattr(module, "_get_fsdp_state"):
        return False
    state = module._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]  # torch 2.11
    return any(
        group._partial_reduce_output is not None
        or each.unsharded_accumulated_grad is not None
        or getattr(getattr(each, "_unsharded_param", None), "grad", None) is not None
        for group in filter(None, groups)
        for each in group.fsdp_params
    )


def shard_offsets(dtensor: Any) -> tuple[int, ...]:
    """Where this rank's shard starts."""
    (chunk,) = dtensor.__create_chunk_list__()
    return tuple(chunk.offsets)


def hold_groups_weakly(mesh: Any) -> None:
    mesh._pg_registry = weakref.WeakValueDictionary(mesh._pg_registry)


def wrap_dtensor_unscale(wrapper: Callable[..., None]) -> None:
    """A `GradScaler` then unscales DTensors by `wrapper(torchs_handler, op, args, kwargs)`."""
    from torch.distributed.tensor import DTensor

    op = torch.ops.aten._amp_foreach_non_finite_check_and_unscale_.default
    handlers: Any = DTensor._op_dispatcher._custom_op_handlers
    own = handlers[op]
    handlers[op] = lambda *arguments: wrapper(own, *arguments)


def callers_arguments(module: str, *functions: str) -> dict[str, Any]:
    """The arguments of the call on this stack that is of one of those functions, if there is one.

    What saves or loads a module's state gives the module no other sign of that.
    """
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name in functions and frame.f_globals.get("__name__") == module:
            return dict(frame.f_locals)
        frame = frame.f_back
    return {}


def file_of_torch_save() -> Any:
    return callers_arguments("torch.serialization", "save").get("f")


def is_gathering_state_dict() -> bool:
    """Whether torch is asking for a state dict with `full_state_dict=True`."""
    module = "torch.distributed.checkpoint.state_dict"
    options = callers_arguments(module, "get_model_state_dict", "get_state_dict").get("options")
    return options is not None and bool(options.full_state_dict)
