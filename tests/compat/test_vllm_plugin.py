"""The parts of the vLLM plug-in that need no vLLM. Plain objects stand for its configuration."""

import os
import subprocess
import sys
import tomllib
from importlib.metadata import EntryPoint
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from support import job
from support.environment import TIMEOUT
from support.layers import assert_near, feed_forward, make_weights
from support.pool import on_ranks

import ep
from ep.compat.vllm import config
from ep.compat.vllm.experts import Experts
from ep.gemm import Activation

ROOT = Path(__file__).parents[2]
EXPERTS, HIDDEN, INNER, TOP_K, STATIC_TOKENS = 6, 128, 128, 2, 8


def load_entry_point(switch, then):
    """As vLLM does, in a process that has only the package's other top-level folder on its path."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    value = project["project"]["entry-points"]["vllm.general_plugins"]["ep"]
    packages = map(ROOT.joinpath, project["tool"]["scikit-build"]["wheel"]["packages"])
    (package,) = (each for each in packages if each.name == EntryPoint("", value, "").module)
    script = (
        f"import pkgutil, sys; sys.path.insert(0, {str(package.parent)!r});"
        f"sys.modules['vllm'] = None; pkgutil.resolve_name({value!r})(); {then}"
    )
    environment = {name: value for name, value in os.environ.items() if name != "EP_VLLM"} | switch
    command = [sys.executable, "-c", script]
    return subprocess.run(command, capture_output=True, text=True, timeout=200, env=environment)


@pytest.mark.parametrize("switch", [{}, {"EP_VLLM": ""}, {"EP_VLLM": "0"}])
def test_the_entry_point_imports_nothing_while_it_is_off(switch):
    result = load_entry_point(switch, "print({'ep', 'torch'} & set(sys.modules))")
    assert (result.stdout, result.stderr) == ("set()\n", "")


def test_the_entry_point_raises_if_it_is_on_and_cannot_work():
    result = load_entry_point({"EP_VLLM": "1"}, "print('served without ep')")
    assert (result.stdout, result.returncode) == ("", 1)
    assert "ModuleNotFoundError: import of vllm halted" in result.stderr


def options_with(**variables):
    with mock.patch.dict(os.environ, {"EP_VLLM": "1", **variables}, clear=True):
        return config.exchange_options()


def test_settings():
    assert options_with() == options_with(EP_VLLM_REPLICAS="") == {}
    found = options_with(EP_VLLM_REPLICAS="2", EP_VLLM_TIMEOUT="1.5")
    assert found == {"replicas": 2, "timeout": 1.5}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("EP_VLLM", "off"),
        ("EP_VLLM_REPLICAS", "-1"),
        ("EP_VLLM_REPLICAS", "two"),
        ("EP_VLLM_REPLICAS", "100000"),
        ("EP_VLLM_TIMEOUT", "0"),
        ("EP_VLLM_TIMEOUT", "nan"),
        ("EP_VLLM_TIMEOUT", "1s"),
    ],
)
def test_a_bad_setting_names_its_variable(name, value):
    with pytest.raises(ep.InputError, match=f"^{name} is '?{value}"):
        options_with(**{name: value})


def engine_config(**changes):
    values = {
        "enable_dbo": False,
        "enable_elastic_ep": False,
        "enable_eplb": False,
        "enable_fault_tolerance": False,
        "checkpoint_prepare_on_startup": False,
        "ubatch_size": 0,
        "monokernel": False,
        "prefill_context_parallel_size": 1,
        "tensor_parallel_size": 1,
        "data_parallel_size": 2,
        "enable_expert_parallel": True,
        "moe_backend": "auto",
        "all2all_backend": "allgather_reducescatter",
        "_all2all_backend_auto_one_sided": False,
    }
    part = SimpleNamespace(**values | changes)
    return SimpleNamespace(parallel_config=part, kernel_config=part, model_config=part)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("enable_dbo", True),
        ("enable_elastic_ep", True),
        ("enable_eplb", True),
        ("enable_fault_tolerance", True),
        ("checkpoint_prepare_on_startup", True),
        ("ubatch_size", 2),
        ("monokernel", True),
        ("prefill_context_parallel_size", 2),
        ("enable_expert_parallel", False),
        ("moe_backend", "triton"),
        ("all2all_backend", "deepep_low_latency"),
    ],
)
def test_an_unsupported_option_names_itself(name, value):
    config.require_supported(engine_config())
    with pytest.raises(ep.InputError, match=f"^{name} is .*; with EP_VLLM=1"):
        config.require_supported(engine_config(**{name: value}))


def test_an_all2all_backend_is_refused_only_if_the_user_chose_it():
    backend = {"all2all_backend": "flashinfer_nvlink_one_sided"}
    config.require_supported(engine_config(**backend, _all2all_backend_auto_one_sided=True))
    with pytest.raises(ep.InputError, match="flashinfer_nvlink_one_sided"):
        config.require_supported(engine_config(**backend))


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("is_lora_enabled", True, "LoRA applies to mlp"),
        ("apply_router_weight_on_input", True, "mlp has apply_router_weight_on_input"),
        ("num_fused_shared_experts", 1, "mlp has fused shared experts"),
        ("ep_size", 1, "mlp is spread over 1 of 2 ranks"),
    ],
)
def test_an_unsupported_layer_names_itself(name, value, cause):
    layer = SimpleNamespace(layer_name="mlp", is_lora_enabled=False, ep_size=2)
    layer.apply_router_weight_on_input, layer.num_fused_shared_experts = False, 0
    layer.moe_config = layer.expert_map_manager = layer
    config.require_supported_layer(layer, 2)
    setattr(layer, name, value)
    with pytest.raises(ep.InputError, match=cause):
        config.require_supported_layer(layer, 2)


def test_only_plain_weights_and_fp8_in_blocks_are_taken():
    def precision(name, block=None):
        return config.precision_of(type(name, (), {"weight_block_size": block})())

    assert precision("UnquantizedFusedMoEMethod") is None
    assert precision("Fp8MoEMethod", [128, 128]) == "fp8"
    for block in (None, [1, 32]):
        with pytest.raises(ep.InputError, match="Fp8MoEMethod with weight_block_size"):
            precision("Fp8MoEMethod", block)
    with pytest.raises(ep.InputError, match="quantised by Mxfp4MoEMethod"):
        precision("Mxfp4MoEMethod", [128, 128])


def activation(name, limit=None, alpha=None, beta=None):
    constants = {"swiglu_limit": limit, "swiglu_alpha": alpha, "swiglu_beta": beta}
    moe = SimpleNamespace(activation=SimpleNamespace(value=name), **constants)
    return config.activation_of(moe)


def test_activations():
    assert activation("silu") == activation("silu", None, 1.0, 0.0) == Activation("swiglu")
    assert activation("gelu_tanh") == Activation("geglu_tanh")
    assert activation("relu2_no_mul") == Activation("relu2")
    assert activation("silu", 10.0) == Activation("clamped_swiglu", limit=10.0)
    found = activation("swigluoai_uninterleave", 5.0, 1.5, 1.0)
    assert found == Activation("clamped_glu", alpha=1.5, limit=5.0)


@pytest.mark.parametrize(
    "arguments",
    [
        ("relu2",),  # which has a gate in vLLM
        ("swiglustep", 7.0),
        ("gelu", 7.0),
        ("silu", 7.0, 1.702, 1.0),
        ("swigluoai_uninterleave", 7.0, 1.702, 0.0),
    ],
)
def test_another_activation_is_refused(arguments):
    with pytest.raises(ep.InputError, match=f"activation is '{arguments[0]}'"):
        activation(*arguments)


def make_exchange(group, dtype):
    sizes = {"num_experts": EXPERTS, "hidden": HIDDEN, "top_k": TOP_K, "max_tokens": STATIC_TOKENS}
    exchange = ep.Exchange(group, **sizes, dtype=dtype, timeout=TIMEOUT)
    job.cleanup.callback(exchange.close)
    return exchange


def make_inputs(tokens, dtype, seed=0):
    generator = torch.Generator().manual_seed(seed)
    weights, ids = torch.rand(tokens, EXPERTS, generator=generator).topk(TOP_K)
    ids[3::4] = -1  # as vLLM marks its padding
    return torch.randn(tokens, HIDDEN, generator=generator).to(dtype), ids.int(), weights


@on_ranks(2, 3)
def test_ranks_with_the_same_tokens_send_each_once(group):
    exchange, dtype = make_exchange(group, torch.float32), torch.float32
    experts = Experts(exchange, INNER, Activation("swiglu"), None)
    weights = make_weights(EXPERTS, HIDDEN, INNER, dtype, bias=True)
    own = (each[exchange.local_experts].to(group.device) for each in weights.values())
    names = "w13_weight", "w2_weight", "w13_bias", "w2_bias"
    layer, crossings = SimpleNamespace(**dict(zip(names, own, strict=True))), 0
    for tokens in (1, 7, STATIC_TOKENS * group.size, STATIC_TOKENS * group.size + 1):
        inputs, most = make_inputs(tokens, dtype), -(-tokens // group.size)
        here = tuple(each.to(group.device) for each in inputs)
        with mock.patch.object(exchange, "_options", wraps=exchange._options) as options:
            parts = job.gather(experts(layer, here, most, group.rank, group.size).cpu())
        assert options.call_args.args[2] == (most <= STATIC_TOKENS)  # whether it is static
        assert_near(sum(parts), feed_forward(weights, *inputs), dtype)
        computed = inputs[1][parts[group.rank].any(1)].tolist()
        homes = ({exchange.placement[expert] for expert in ids} for ids in computed)
        crossings += sum(len(each - {group.rank}) for each in homes)
    sent = job.gather(exchange.traffic().dispatched)  # counted by the rank that moves a row
    assert sum(sent) == sum(job.gather(crossings)), sent


@on_ranks(2)
def test_fp8_weights_give_the_bits_of_an_fp8_layer(group):
    exchange = make_exchange(group, torch.bfloat16)
    torch.manual_seed(0)
    expected = ep.Experts(exchange, INNER, precision="fp8").quantize_weights("fp8")
    layer = SimpleNamespace(
        w13_weight=expected.gate_up_proj_fp8,
        w13_weight_scale_inv=expected.gate_up_proj_scale,
        w2_weight=expected.down_proj_fp8,
        w2_weight_scale_inv=expected.down_proj_scale,
    )
    experts = Experts(exchange, INNER, Activation("swiglu"), "fp8")
    for most in (STATIC_TOKENS, 40):  # rank 1 has few in both, and must choose as rank 0 does
        inputs = make_inputs(2 if group.rank else most, torch.bfloat16, group.rank)
        inputs = tuple(each.to(group.device) for each in inputs)
        with torch.no_grad():
            assert torch.equal(experts(layer, inputs, most), expected(*inputs))
