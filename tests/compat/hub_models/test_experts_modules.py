"""The kinds of experts module that transformers' registry allows."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from small_models import adapter, needs_ep_registry, needs_transformers
from support import job
from support.layers import assert_near_overall
from support.pool import on_ranks
from torch import nn

import ep
from ep.gemm import Activation, plans

pytestmark = needs_transformers
EXPERTS, HIDDEN, INNER = 4, 32, 16


def make_experts(device, activation="silu", methods=None, **flags):
    from transformers.activations import ACT2FN
    from transformers.integrations.moe import use_experts_implementation

    job.cleanup.callback(adapter().close)
    torch.manual_seed(0)

    class Experts(nn.Module):
        def __init__(self, config):
            super().__init__()
            self.num_experts, self.act_fn = EXPERTS, ACT2FN[activation]
            self.scale = nn.Parameter(torch.rand(EXPERTS, HIDDEN))
            up = ("gate_up_proj", 2 * INNER) if flags.get("has_gate", True) else ("up_proj", INNER)
            for name, *shape in ((*up, HIDDEN), ("down_proj", HIDDEN, INNER)):
                stored = shape[::-1] if flags.get("is_transposed") else shape
                setattr(self, name, nn.Parameter(torch.randn(EXPERTS, *stored) / 4))
                setattr(self, f"{name}_bias", nn.Parameter(torch.randn(EXPERTS, shape[0])))

    kind = use_experts_implementation(type("Experts", (Experts,), methods or {}), **flags)
    return kind(SimpleNamespace(_experts_implementation="ep")).to(device)


def inputs(device, count):
    x = torch.randn(count, HIDDEN, device=device, requires_grad=True)
    weights = torch.rand(count, 2, device=device, requires_grad=True)
    return x, torch.randint(EXPERTS, (count, 2), device=device), weights


def assert_matches_batched_mm(module, device):
    for count in (6, 200):  # static, and not
        x, ids, weights = inputs(device, count)
        results = []
        for name in ("ep", "batched_mm"):
            module.config._experts_implementation = name
            out, leaves = module(x, ids, weights), [x, weights, *module.parameters()]
            gradients = torch.autograd.grad(out.square().sum(), leaves, materialize_grads=True)
            results.append((out.detach(), *gradients))
        for found, expected in zip(*results, strict=True):
            assert_near_overall(found, expected, torch.float32)


@pytest.mark.parametrize(
    ("activation", "has_gate", "fused"),
    [
        ("silu", True, "swiglu"),
        ("swish", True, "swiglu"),
        ("gelu", True, "geglu"),
        ("gelu_new", True, "geglu_tanh"),
        ("gelu_pytorch_tanh", True, "geglu_tanh"),
        ("relu2", False, "relu2"),
        ("relu2", True, None),
        ("silu", False, None),
        ("prelu", True, None),
    ],
)
@on_ranks(1)
def test_activations(group, activation, has_gate, fused):
    module = make_experts(group.device, activation, has_gate=has_gate)
    from ep.compat.transformers.experts import activation_of

    chosen = activation_of(module)
    assert (chosen.kind if isinstance(chosen, Activation) else None) == fused
    assert_matches_batched_mm(module, group.device)


@on_ranks(1)
def test_a_gate_of_the_models_own_is_not_taken_for_its_act_fn(group):
    def gate(self, values):
        return self.act_fn(values[:, 1::2]).clamp(max=0.5) * values[:, ::2]

    flags = {"is_transposed": True, "has_bias": True}
    module = make_experts(group.device, methods={"_apply_gate": gate}, **flags)
    assert_matches_batched_mm(module, group.device)


@needs_ep_registry
@on_ranks(1)
def test_a_norm_after_each_expert(group):
    def norm(self, rows, ids):
        return rows / rows.norm(dim=1, keepdim=True) * self.scale[ids]

    methods = {"_apply_post_expert_norm": norm}
    module = make_experts(group.device, methods=methods, has_post_expert_norm=True)
    assert_matches_batched_mm(module, group.device)


@pytest.mark.parametrize("transposed", [False, True])
@on_ranks(1)
def test_the_gemms_read_the_models_own_weights(group, transposed):
    module, read = make_experts(group.device, is_transposed=transposed), []

    def run(product, engine, original=plans.run):
        read.append(product.weights.data_ptr())
        original(product, engine)

    job.cleanup.enter_context(pytest.MonkeyPatch.context()).setattr(plans, "run", run)
    module(*inputs(group.device, 5))
    assert read == [module.gate_up_proj.data_ptr(), module.down_proj.data_ptr()]


@on_ranks(1)
def test_skipped_slots_and_no_tokens(group):
    module = make_experts(group.device, has_bias=True)
    x, ids, weights = inputs(group.device, 4)
    out = module(x, ids.index_fill(1, ids.new_ones(1), EXPERTS), weights)
    assert torch.equal(out, module(x, ids[:, :1], weights[:, :1]))
    assert not torch.autograd.grad(out.sum(), weights)[0][:, 1].any()
    assert module(*inputs(group.device, 0)).shape == (0, HIDDEN)


@on_ranks(1)
def test_a_process_alone_goes_on_after_an_interrupt(group):
    module, given = make_experts(group.device), inputs(group.device, 4)
    expected = module(*given)
    from ep.compat.transformers.exchanges import ALONE

    with pytest.raises(KeyboardInterrupt), ALONE.get(EXPERTS, 2, given[0])._communicator:
        raise KeyboardInterrupt
    assert torch.equal(module(*given), expected)


@on_ranks(1)
def test_a_failed_static_call_leaves_nothing_behind(group):
    module = make_experts(group.device, "mish")
    hook = module.act_fn.register_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(ep.Error, match="ZeroDivisionError"):
        module(*inputs(group.device, 4))
    hook.remove()
    assert_matches_batched_mm(module, group.device)


@on_ranks(1)
def test_what_cannot_run_is_named(group):
    module, given = make_experts(group.device), inputs(group.device, 200)
    module.gate_up_proj = nn.Parameter(module.gate_up_proj[:, :-1])
    with pytest.raises(ep.InputError, match=r"gate_up_proj has shape \[4, 31, 32\]"):
        module(*given)
    module.down_proj = nn.Parameter(module.down_proj.to(torch.float8_e4m3fn))
    with pytest.raises(ep.InputError, match="Experts has quantised weights"):
        module(*given)
    with pytest.raises(ep.InputError, match="timeout is -1"):
        adapter().configure(timeout=-1)
    with pytest.raises(ep.InputError, match="max_tokens is 'many'"):
        adapter().configure(max_tokens="many")
    with pytest.raises(ep.InputError, match="scratch_allowance is -1"):
        adapter().configure(scratch_allowance=-1)


@on_ranks(1)
def test_a_release_without_ep_implementation_is_named(group):
    adapter()
    from ep.compat.transformers.registries import register

    patch = job.cleanup.enter_context(pytest.MonkeyPatch.context())
    patch.setitem(sys.modules, "transformers.distributed.expert_parallel", None)
    with pytest.warns(RuntimeWarning, match="has no ep_size or ep_implementation; upgrade it"):
        register()


def test_a_release_without_either_registry_is_named(tmp_path):
    (tmp_path / "transformers.py").write_text('__version__ = "4.57.1"')
    program = f"import sys; sys.path.insert(0, {str(tmp_path)!r}); import ep.compat.transformers"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "ImportError: transformers 4.57.1 has no registry for experts_impl" in done.stderr
