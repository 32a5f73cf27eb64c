"""Small random models in the real vLLM, with the plug-in and without it."""

import functools
import json
from importlib.util import find_spec

import pytest
import torch
import vllm_engine
from safetensors.torch import load_file, save_file
from vllm_engine import generate

from ep.gemm.quantized import Fp8Weights

pytestmark = pytest.mark.skipif(find_spec("vllm") is None, reason="vLLM is not installed")

ON = {"EP_VLLM": "1", "EP_VLLM_TIMEOUT": "120"}
WATCH, PROBE, DEFER = (("collective_rpc", name) for name in ("watch", "probe", "defer"))
VOCABULARY, LAYERS = 256, 2
# One is too long for a static call, on two ranks too. Odd lengths split unevenly.
PROMPTS = [[(7 * i * i + n) % VOCABULARY for i in range(n)] for n in (5, 301, 2, 33)]
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.1,
    "tie_word_embeddings": False,
}
MODELS = {
    "granitemoe": {"num_local_experts": 7},
    # Grouped sigmoid routing, a scale on the result, and a shared expert.
    "glm4_moe": {
        "n_routed_experts": 8,
        "n_shared_experts": 1,
        "n_group": 2,
        "topk_group": 1,
        "routed_scaling_factor": 2.5,
        "first_k_dense_replace": 0,
        "moe_intermediate_size": 128,
        "head_dim": 32,
    },
    "qwen3_moe": {"num_experts": 8, "moe_intermediate_size": 256, "head_dim": 32},
    "gpt_oss": {"num_local_experts": 4, "head_dim": 32},
    "llama": {},
}


@pytest.fixture(scope="module", autouse=True)
def shared_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_CACHE_ROOT", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def save(kind):
        from transformers import AutoConfig, AutoModelForCausalLM

        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(
            AutoConfig.for_model(kind, **SIZES, **MODELS[kind])
        )
        model.save_pretrained(folder := tmp_path_factory.mktemp(kind))
        return folder

    return save


@pytest.fixture(scope="module")
def own(saved):
    """What vLLM gives by itself, on one rank: its CPU kernel crashes under expert parallelism."""
    return functools.cache(lambda kind: generate(saved(kind), PROMPTS, dtype="float32"))


def assert_same(found, expected):
    assert found["tokens"] == expected["tokens"]
    assert found["logprobs"] == pytest.approx(expected["logprobs"], abs=2e-4)
    assert {worker["layers_on_ep"] for worker in found["workers"]} == {LAYERS}


def exchanges(result):
    """Each worker's only one."""
    return [only for (only,) in (worker["exchanges"] for worker in result["workers"])]


def test_vllm_does_not_even_import_ep_unless_it_is_turned_on(own):
    (worker,) = own("granitemoe")["workers"]
    assert (worker["layers"], worker["layers_on_ep"], worker["imported_ep"]) == (LAYERS, 0, False)


def test_one_rank(saved, own):
    found = generate(saved("granitemoe"), PROMPTS, environment=ON, dtype="float32")
    assert_same(found, own("granitemoe"))


@pytest.mark.parametrize(
    ("kind", "strategy", "placement"),
    [
        ("granitemoe", "linear", [[0, 1, 2, 3], [4, 5, 6]]),
        ("glm4_moe", "round_robin", [[0, 2, 4, 6], [1, 3, 5, 7]]),
    ],
)
def test_tensor_parallel_ranks_load_their_experts_and_send_their_part(
    saved, own, kind, strategy, placement
):
    options = {"tensor_parallel_size": 2, "expert_placement_strategy": strategy, "dtype": "float32"}
    found = generate(saved(kind), PROMPTS, environment=ON, **options)
    assert_same(found, own(kind))
    assert [each["experts"] for each in exchanges(found)] == placement
    assert [worker["loaded"] for worker in found["workers"]] == list(map(len, placement))
    assert all(each["sent"] > 0 for each in exchanges(found))


@pytest.mark.parametrize("tensor_parallel", [1, 2])  # with 2, vLLM splits the tokens itself
def test_data_parallel_ranks_with_replicas(saved, own, tensor_parallel):
    options = {"data_parallel_size": 2, "tensor_parallel_size": tensor_parallel, "dtype": "float32"}
    environment = {**ON, "EP_VLLM_REPLICAS": "1"}
    found = generate(saved("glm4_moe"), PROMPTS, environment=environment, **options)
    assert_same(found, own("glm4_moe"))
    for each in exchanges(found):
        assert (len(each["experts"]), each["replicas"]) == (4 // tensor_parallel, 1)
        assert each["sent"] > 0


def test_rows_travel_beside_the_gemms_and_replicas_take_some(saved, own):
    environment, options = (
        ON | {"EP_VLLM_REPLICAS": "1"},
        {"before": [WATCH, DEFER], "dtype": "float32"},
    )
    found = generate(
        saved("granitemoe"), PROMPTS, environment=environment, tensor_parallel_size=2, **options
    )
    assert_same(found, own("granitemoe"))
    seen = [worker["seen"] for worker in found["workers"]]
    for direction in ("DISPATCH", "COMBINE"):
        assert all(each[f"{direction} of 4-byte values beside a GEMM"] >= LAYERS for each in seen)
    assert sum(each["rows on replicas"] for each in seen) > 0


@pytest.mark.parametrize("split", ["tensor_parallel_size", "data_parallel_size"])
def test_the_exchange_sleeps_with_vllm_and_wakes_with_its_cache(saved, own, split):
    calls = [("sleep",), PROBE, ("wake_up", ["weights"]), PROBE, ("wake_up", ["kv_cache"])]
    options = {split: 2, "before": calls, "dtype": "float32"}
    found = generate(saved("granitemoe"), PROMPTS, environment=ON, **options)
    assert_same(found, own("granitemoe"))
    assert {(*worker["scratch"],) for probes in found["before"][1::2] for worker in probes} == {
        (0,)
    }
    assert all(worker["scratch"] > [0] for worker in found["workers"])


@pytest.mark.parametrize(
    ("late", "variables", "cause"),
    [(1, {"VLLM_RAISE_ON_LOGIT_NANS": "0"}, "PeerError: .*rank 1"), (0, {}, "NaNs detected")],
    ids=["its own", "its peer's"],
)
def test_a_timeout_in_a_steps_last_call_gives_no_token(saved, late, variables, cause):
    """Rank 0 gives the tokens. No later call raises, as in a graph's replay."""
    before = [("collective_rpc", "stall", None, [late, LAYERS, 30]), DEFER]
    options = {"tokens": 1, "before": before, "tensor_parallel_size": 2, "dtype": "float32"}
    environment = {**ON, "EP_VLLM_TIMEOUT": "20", **variables}
    with pytest.raises(vllm_engine.Failed, match=cause):
        generate(saved("granitemoe"), PROMPTS[:1], environment=environment, **options)


def test_a_compiled_model(saved, own):
    options = {"enforce_eager": False, "dtype": "float32", "tensor_parallel_size": 2}
    found = generate(saved("granitemoe"), PROMPTS, environment=ON, **options)
    assert_same(found, own("granitemoe"))
    assert all(each["sent"] > 0 for each in exchanges(found))
    assert all(worker["keys_graphs_by_switch"] for worker in found["workers"])


def spread(scales):
    return scales.repeat_interleave(128, 0).repeat_interleave(128, 1)


def in_fp8(source, folder, block):
    """A checkpoint whose experts are FP8, and a plain one with the same values."""
    torch.manual_seed(0)
    config = json.loads((source / "config.json").read_text())
    plain, quantized = (load_file(source / "model.safetensors") for _ in range(2))
    for name in [name for name in plain if ".experts." in name]:
        # Scales that differ, so that another block's would show.
        weights = plain[name] * spread(2 * torch.rand([n // 128 for n in plain[name].shape]))
        blocks = Fp8Weights.quantize(weights, torch.float8_e4m3fn)
        quantized |= {name: blocks.values, f"{name}_scale_inv": blocks.scales}
        plain[name] = blocks.values.float() * spread(blocks.scales)
    method = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": block,
        "ignored_layers": [name.removesuffix(".weight") for name in plain if "experts" not in name],
    }
    kinds = {"fp8": (quantized, {"quantization_config": method}), "plain": (plain, {})}
    for name, (tensors, extra) in kinds.items():
        (folder / name).mkdir()
        save_file(tensors, folder / name / "model.safetensors")
        (folder / name / "config.json").write_text(json.dumps(config | extra))
    return folder / "fp8", folder / "plain"


def test_an_fp8_checkpoint_stays_fp8(saved, tmp_path):
    quantized, plain = in_fp8(saved("qwen3_moe"), tmp_path, [128, 128])
    expected = generate(plain, PROMPTS, dtype="bfloat16")
    options = {"before": [WATCH], "dtype": "bfloat16", "tensor_parallel_size": 2}
    found = generate(quantized, PROMPTS, environment=ON, **options)
    for worker in found["workers"]:
        assert worker["seen"]["DISPATCH of 1-byte values beside a GEMM"] >= LAYERS
        assert (worker["layers_on_ep"], worker["dtype"]) == (LAYERS, "torch.float8_e4m3fn")
    errors = (torch.tensor(found["logprobs"]) - torch.tensor(expected["logprobs"])).abs()
    assert errors.median() < 0.05  # FP8 rows cost a few percent, and change a few routes


@pytest.mark.parametrize(
    ("kind", "options", "cause"),
    [
        ("granitemoe", {"enable_lora": True}, "LoRA applies to model.layers.0"),
        ("gpt_oss", {}, "the model's MoE layers use GptOssRoutedExperts"),
        ("llama", {"enable_expert_parallel": False}, "the model has none of vLLM's RoutedExperts"),
    ],
)
def test_refusals(saved, kind, options, cause):
    with pytest.raises(vllm_engine.Failed, match=f"InputError: {cause}"):
        generate(saved(kind), PROMPTS, environment=ON, dtype="bfloat16", **options)


def test_fp8_with_one_scale_for_a_tensor_is_refused(saved, tmp_path):
    quantized, _ = in_fp8(saved("qwen3_moe"), tmp_path, None)
    with pytest.raises(vllm_engine.Failed, match=r"InputError: .* with weight_block_size=None"):
        generate(quantized, PROMPTS, environment=ON, dtype="bfloat16")
