"""megatron-core's GPTModel learns with ep's experts as it does with its own."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from megatron_jobs import Trainer, assert_alike, assert_same_tensors, moe_layers, own_pool, start
from support import job
from support.pool import on_ranks

from ep.balance.replicas import Replicas
from ep.exchange.layer import Layer

EXACT = 2e-4
DISTRIBUTED = {"use_distributed_optimizer": True}
OVERLAPPED = {"overlap_grad_reduce": True, "bucket_size": 2000}
GATHERED = DISTRIBUTED | OVERLAPPED | {"overlap_param_gather": True}
SHARED = {"moe_shared_expert_intermediate_size": 24}
SELECTIVE = {"recompute_granularity": "selective"}
CASES = {
    "plain": {},
    "shared expert": SHARED | {"moe_shared_expert_gate": True},
    "dropped tokens": {"moe_expert_capacity_factor": 0.7},
    "DeepSeek's router": {
        "moe_router_score_function": "sigmoid",
        "moe_router_enable_expert_bias": True,
        "moe_router_load_balancing_type": "seq_aux_loss",
        "moe_router_num_groups": 4,
        "moe_router_group_topk": 2,
        "moe_router_dtype": "fp64",
    },
    "multi-token prediction": {"num_layers": 3, "moe_layer_freq": [0, 0, 1], "mtp_num_layers": 1},
    "grouped experts and SGD": {"moe_grouped_gemm": True, "optimizer": "sgd"},
    "grouped and distributed": {"moe_grouped_gemm": True} | GATHERED,
    "fused accumulation": OVERLAPPED | {"gradient_accumulation_fusion": True},
    "distributed optimizer": GATHERED | {"add_bias_linear": True},
    "recomputed layers": {
        "recompute_granularity": "full",
        "recompute_method": "uniform",
        "recompute_num_layers": 1,
    },
    "recomputed MoE": SELECTIVE | SHARED | {"recompute_modules": ["moe", "layernorm"]},
}


@pytest.fixture(scope="module")
def pool(shared_gpu):
    with own_pool() as pool:
        yield pool


def compare(group, **changes):
    expected, found = (Trainer(group, ours, **changes).train() for ours in (None, {}))
    assert_alike(found, expected, EXACT)


@pytest.mark.parametrize("case", CASES)
@on_ranks(4)
def test_options(group, case):
    start()
    compare(group, **CASES[case])


@pytest.mark.parametrize("name", ["gpt-oss", "clamped", "geglu", "relu2"])
@on_ranks(4)
def test_activations(group, name):
    start()
    from megatron.core.activations import squared_relu
    from megatron.core.fusions.fused_bias_geglu import quick_gelu

    gpt_oss = {"activation_func": quick_gelu, "glu_linear_offset": 1.0, "add_bias_linear": True}
    activations = {
        "gpt-oss": gpt_oss | {"activation_func_clamp_value": 0.5},
        "clamped": {"activation_func_clamp_value": 0.5},
        "geglu": {"activation_func": F.gelu},
        "relu2": {"activation_func": squared_relu, "gated_linear_unit": False},
    }
    compare(group, **activations[name])


@pytest.mark.parametrize(
    ("ours", "changes", "tolerance"),
    [
        ({}, {"bf16": True} | GATHERED, 0.05),
        ({}, {"fp16": True, "loss_scale": 128.0}, 0.01),
        ({"precision": "fp8"}, {"bf16": True} | GATHERED, 0.2),
    ],
    ids=["bf16", "fp16", "fp8"],
)
@on_ranks(4)
def test_low_precision(group, ours, changes, tolerance):
    """Rounding tips tokens to other experts, except in the first layer of the first step."""
    start()
    # The tolerances are for these weights, and a GPU's generator would draw others.
    changes = {"moe_layer_freq": [1, 0, 0, 0], "use_cpu_initialization": True} | changes
    expected, found = (Trainer(group, each, **changes).train() for each in (None, ours))
    assert_same_tensors(found.gradients, expected.gradients, tolerance)
    torch.testing.assert_close(found.losses, expected.losses, rtol=tolerance / 20, atol=0)
    if ours:
        with pytest.raises(AssertionError, match="is off by"):
            assert_same_tensors(found.gradients, expected.gradients, 0.05)


@pytest.mark.parametrize(("precision", "value_bytes"), [(None, 2), ("fp8", 1)])
@on_ranks(4)
def test_rows_travel_beside_the_gemms_of_both_passes(group, precision, value_bytes):
    start()
    trainer = Trainer(group, {"precision": precision}, bf16=True, moe_layer_freq=[1, 0, 0, 0])
    (layer,) = moe_layers(trainer.chunks[0])
    layer.exchange._communicator.has_links = True  # as if each rank had a GPU
    with mock.patch.object(Layer, "transfer", autospec=True, side_effect=Layer.transfer) as made:
        trainer.find_gradients()
    moved = [(call.args[1].name, call.args[3].itemsize) for call in made.call_args_list]
    each_way = 2 * 2  # microbatches and passes
    assert moved.count(("DISPATCH", value_bytes)) == moved.count(("COMBINE", 2)) == each_way


@pytest.mark.parametrize("changes", [{}, GATHERED], ids=["plain", "distributed"])
@on_ranks(4)
def test_replicas(group, changes):
    start()
    changes = {"moe_router_topk": 2, "moe_aux_loss_coeff": 0.0} | changes
    trainer = Trainer(group, {"replicas": 2}, **changes)
    (exchange,) = {layer.exchange for layer in moe_layers(trainer.chunks[0])}
    exchange._communicator.least_replica_rows = 1
    groups_of, rows = Replicas._rows_of_replicas, []

    def counted(*arguments, **options):
        found = groups_of(*arguments, **options)
        rows.extend(found[1].counts())
        return found

    with mock.patch.object(Replicas, "_rows_of_replicas", counted):
        found = trainer.train()
    assert any(job.gather(sum(rows)))
    assert_alike(found, Trainer(group, None, **changes).train(), EXACT)


@pytest.mark.parametrize(
    ("sizes", "changes"),
    [
        ({"experts": 1}, DISTRIBUTED),
        ({"experts": 4}, {}),
        ({"experts": 2, "tensor": 2}, DISTRIBUTED | OVERLAPPED),
        ({"experts": 4, "tensor": 2}, {}),
        ({"experts": 2, "pipeline": 2}, DISTRIBUTED | OVERLAPPED),
        ({"experts": 2, "tensor": 2, "pipeline": 2, "virtual": 2}, {}),
    ],
    ids=["EP 1", "EP 4", "EP 2, TP 2", "EP 4, TP 2", "EP 2, PP 2", "EP 2, TP 2, interleaved PP 2"],
)
@on_ranks(4)
def test_parallel_layouts(group, sizes, changes):
    start(**sizes)
    compare(group, **SHARED | changes)
