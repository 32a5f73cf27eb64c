"""Each private name of torch that ep uses still does its job, and ep uses them in one file only.

test_compiled_calls.py and test_model_calls.py fail without `keep_order_in_inductor`.
"""

import ast
import ctypes
import functools
import re
import weakref
from pathlib import Path

import pytest
import torch
from support import job
from support.environment import gpu_only
from support.pool import on_ranks
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import ep
from ep._base import torch_private

PACKAGE = Path(ep.__file__).parent


def is_private(name):
    return re.fullmatch(r"_[A-Za-z]\w*", name) is not None


def private_members():
    """Those of torch's common objects, and all that torch_private.py spells out."""
    source = ast.parse(Path(torch_private.__file__).read_text())
    spelled = [getattr(node, "attr", getattr(node, "value", None)) for node in ast.walk(source)]
    names = [*dir(torch.Tensor), *dir(nn.Module()), *(n for n in spelled if isinstance(n, str))]
    return set(filter(is_private, names))


def private_uses(source, members):
    nodes = list(ast.walk(ast.parse(source)))
    from_torch, own = set(), set()
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                path = [*filter(None, (getattr(node, "module", "") or "").split("."))]
                path += alias.name.split(".")
                if path[0] == "torch":
                    from_torch.add(alias.asname or alias.name.partition(".")[0])
                    yield from ((node.lineno, part) for part in path if is_private(part))
        elif isinstance(node, ast.FunctionDef):
            own.add(node.name)
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            own.update([node.attr] if ast.unparse(node.value) == "self" else [])
    for node in nodes:
        if isinstance(node, ast.Attribute) and is_private(node.attr):
            root = re.fullmatch(r"(\w+)[\w.]*", ast.unparse(node.value))
            if (root and root[1] in from_torch) or node.attr in members - own:
                yield node.lineno, node.attr
        elif isinstance(node, ast.Constant) and node.value in members:
            yield node.lineno, node.value


def test_no_other_file_uses_a_private_name():
    members, found = private_members(), []
    for path in PACKAGE.rglob("*.py"):
        name = str(path.relative_to(PACKAGE))
        if name != "_base/torch_private.py":
            found += (f"{name}:{n}: {use}" for n, use in private_uses(path.read_text(), members))
    assert not found, "\n".join(found)


@pytest.mark.parametrize(
    "source",
    [
        "import torch\ntorch._foo()",
        "import torch.distributed as dist\ndist.c10d._foo",
        "import torch._dynamo",
        "from torch.utils import _pytree as pytree",
        "from torch._inductor import ir",
        "x._base",
        "self._parameters",
        "getattr(model, '_orig_mod')",
    ],
)
def test_the_scan_sees(source):
    assert list(private_uses(source, private_members()))


def test_the_methods_that_the_layers_override_are_called():
    calls = []

    class Layer(nn.Module):
        def _apply(self, fn, recurse=True):
            calls.append(fn(torch.ones(1)).dtype)

        def _load_from_state_dict(self, state, prefix, metadata, strict, missing, extra, errors):
            calls.append((list(state), prefix))

    nn.Sequential(Layer()).half().load_state_dict({"0.a": 1})
    assert calls == [torch.float16, (["0.a"], "0.")]


def test_empty_on_cpu():
    made = torch_private.empty_on_cpu((2, 3), (1, 2), torch.int16)
    assert (made.shape, made.stride(), made.dtype) == ((2, 3), (1, 2), torch.int16)


@gpu_only
def test_the_current_gpu_its_stream_and_its_memory():
    index = torch_private.current_gpu()
    assert index == torch.cuda.current_device()
    assert torch_private.empty_on_gpu((2,), (1,), torch.int16).device == torch.device("cuda", index)
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert torch_private.raw_stream(index) == stream.cuda_stream


@gpu_only
def test_allocating_in_a_pool():
    pool, index = torch.cuda.MemPool(), torch.cuda.current_device()
    torch_private.begin_pool(index, pool.id)
    inside = torch.empty(8, device=index)
    torch_private.end_pool(index, pool.id)
    torch_private.release_pool(index, pool.id)
    outside = torch.empty(8, device=index)
    (segment,) = pool.snapshot()
    offsets = [each.data_ptr() - segment["address"] for each in (inside, outside)]
    assert [0 <= offset < segment["total_size"] for offset in offsets] == [True, False]


def test_what_watches_a_call():
    def state():
        names = "is_profiling", "dispatch_modes", "is_transformed", "is_deterministic"
        return [name for name in names if getattr(torch_private, name)()]

    assert state() == []
    with torch.profiler.profile():
        assert state() == ["is_profiling"]
    with FlopCounterMode(display=False):
        assert state() == ["dispatch_modes"] and not torch_private.is_checkpointing_selectively()
    assert torch.func.grad(lambda x: x * (state() == ["is_transformed"]))(torch.ones(())) == 1
    torch.set_deterministic_debug_mode("warn")
    try:
        assert state() == ["is_deterministic"]
    finally:
        torch.set_deterministic_debug_mode("default")


def test_checkpointing_shows():
    seen, x = [], torch.ones(2, requires_grad=True)

    def step(x):
        seen.append(torch_private.is_checkpointing_selectively())
        try:
            return x.sin()
        except Exception as error:
            seen.append(torch_private.ends_recomputation(error))
            raise

    contexts = functools.partial(create_selective_checkpoint_contexts, [])
    checkpoint(step, x, use_reentrant=False, context_fn=contexts).sum().backward()
    assert seen == [True] * 3 and not torch_private.ends_recomputation(RuntimeError())


def test_bare_apply():
    class Triple(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: 3 * x)
        backward = staticmethod(lambda ctx, grad: 5 * grad)

    y = torch_private.bare_apply(Triple)(x := torch.ones((), requires_grad=True))
    assert y == 3 and torch.autograd.grad(y, x) == (5,)


def test_check_and_version():
    with pytest.raises(RuntimeError):
        torch_private.check(False)
    x = torch.ones(1)
    before = torch_private.version_of(x)
    assert torch_private.version_of(x.add_(1)) > before


def test_extension_file():
    assert ctypes.CDLL(torch_private.extension_file()).initModule  # it is in libtorch_python


def test_has_cpu_kernels():
    assert torch_private.has_cpu_kernels(torch.float32)
    for dtype in (torch.bfloat16, torch.float16):
        assert torch_private.has_cpu_kernels(dtype) in (False, True)  # a moved name would raise


def test_the_sparse_library():
    for function in (torch_private.sparse_compress, torch_private.sparse_mm):
        with pytest.raises(NotImplementedError, match="'CPU' backend"):  # the arguments fit
            function(
                *[torch.ones(16, 16)] * (1 if function is torch_private.sparse_compress else 3)
            )


def test_pytree():
    tree, pytree = {"a": (1, [2.0])}, torch_private.pytree
    assert pytree.tree_leaves(tree) == [1, 2.0] and pytree.tree_any(lambda x: x == 2, tree)
    assert pytree.tree_map_only(lambda x: x == 1, str, tree) == {"a": ("1", [2.0])}


def test_the_wrappers_names():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    model = torch.compile(checkpoint_wrapper(nn.Linear(1, 1, bias=False)), backend="eager")
    ((name, _),) = model.named_parameters()
    assert name == f"{torch_private.COMPILED}.{torch_private.CHECKPOINTED}.weight"


def test_where_autograd_is():
    seen = []

    def note(x):
        seen.append((torch_private.is_in_function(), torch_private.is_in_backward()))
        if torch_private.is_in_backward():
            torch_private.after_backward(lambda: seen.append("after"))
        return x * 2

    x = torch.ones(1, requires_grad=True)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            note(x)
    checkpoint(note, x, use_reentrant=True).backward()
    assert seen == [(False, False), (False, False), (True, False), (False, True), "after"]


def test_wanted_now():
    seen = []

    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, a, number, b):
            return a * b

        @staticmethod
        def backward(ctx, grad):
            seen.append(torch_private.wanted_now(ctx, [True, False, True]))
            return grad, None, grad

    a, b = (torch.ones(1, requires_grad=True) for _ in "ab")
    out = Product.apply(a, 0, b)
    torch.autograd.grad(out, a, retain_graph=True)
    out.backward(inputs=[b], retain_graph=True)
    out.backward()
    assert seen == [[True, False, False], [False, False, True], [True, False, True]]


def test_assume_constant_result():
    ours = torch_private.assume_constant_result(lambda: 0)
    assert vars(ours).items() <= vars(torch.compiler.assume_constant_result(lambda: 0)).items()


def test_base_of():
    x = torch.ones(2)
    assert torch_private.base_of(x[1:]) is x and torch_private.base_of(x) is None


def test_a_modules_tables():
    module, plain = nn.BatchNorm1d(2), torch.ones(2)
    module.register_buffer("scratch", plain, persistent=False)
    torch_private.parameter_table(module)["weight"] = plain
    for name in ("bias", "running_mean"):
        torch_private.tensor_table(module, name)[name] = plain
    assert module.weight is module.bias is module.running_mean is plain
    assert torch_private.is_persistent(module, "running_mean")
    assert not torch_private.is_persistent(module, "scratch")


@on_ranks(1)
def test_ddp(group):
    model, seen = nn.Linear(1, 1, device=group.device), []
    model.register_forward_hook(lambda *_: seen.append(torch_private.running_ddp()))
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["bias"])
    ddp = DistributedDataParallel(model, process_group=job.subgroups[1])
    ddp(torch.ones(1, device=group.device))
    assert seen == [ddp] and torch_private.running_ddp() is None
    assert torch_private.averaged_parameters(ddp) == {model.weight}


@on_ranks(2)
def test_fsdp(group):
    from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

    first, second = (nn.Linear(2, 6, device=group.device) for _ in range(2))
    assert not torch_private.is_in_flat_parameter(first.weight[0])
    FullyShardedDataParallel(first, job.subgroups[2], device_id=group.device)
    assert torch_private.is_in_flat_parameter(first.weight)
    fully_shard(second, mesh=DeviceMesh.from_group(job.subgroups[2], group.device.type))
    assert vars(second)[torch_private.FSDP_MARK] is True
    assert torch_private.shard_offsets(second.weight) == (3 * group.rank, 0)


@on_ranks(1)
def test_a_mesh_lets_go_of_its_groups(group):
    comm = torch.distributed.new_group([0], use_local_synchronization=True)
    mesh, left = DeviceMesh.from_group(comm, "cpu"), weakref.ref(comm)
    torch_private.hold_groups_weakly(mesh)
    assert mesh.get_group() is comm
    torch.distributed.destroy_process_group(comm)
    del comm
    assert left() is None


@on_ranks(1)
def test_wrap_dtensor_unscale(group):
    from torch.distributed.tensor import DTensor

    handlers, seen = DTensor._op_dispatcher._custom_op_handlers, []
    job.cleanup.callback(handlers.update, dict(handlers))
    torch_private.wrap_dtensor_unscale(lambda own, *call: (seen.append(call[1][0]), own(*call))[1])
    mesh = DeviceMesh.from_group(job.subgroups[1], "cpu")
    weight, scaler = nn.Parameter(DTensor.from_local(torch.ones(1), mesh)), torch.GradScaler("cpu")
    scaler.scale(weight.to_local().sum()).backward()
    scaler.unscale_(torch.optim.SGD([weight]))
    assert seen[0][0] is weight.grad and weight.grad.to_local() == 1


def test_what_torch_is_saving(tmp_path):
    from torch.distributed.checkpoint import state_dict

    class Asking:
        def __reduce__(self):
            return str, (str(torch_private.file_of_torch_save()),)

    torch.save(Asking(), path := tmp_path / "file")
    assert torch.load(path, weights_only=False) == str(path)
    assert torch_private.file_of_torch_save() is None

    model, seen = nn.Linear(1, 1), []
    model.register_state_dict_post_hook(
        lambda *_: seen.append(torch_private.is_gathering_state_dict())
    )
    for full in (False, True):
        options = state_dict.StateDictOptions(full_state_dict=full)
        state_dict.get_model_state_dict(model, options=options)
        state_dict.get_state_dict(model, [], options=options)
        assert set(seen) == {full}
        seen.clear()


def test_mark_static_address():
    torch._dynamo.mark_static_address(theirs := torch.zeros(1), guard=False)
    assert vars(torch_private.mark_static_address(torch.zeros(1))) == vars(theirs)
