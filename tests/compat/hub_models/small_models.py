"""Small random models of transformers, loaded with and without ep."""

import functools
import gc
import importlib.metadata
import os
import warnings

import pytest
import torch
from support import job
from support.environment import DEVICE, ON_GPU, TIMEOUT
from support.layers import assert_near_overall
from support.pool import Pool

import ep
from ep.exchange import layer

try:
    _FILES = importlib.metadata.distribution("transformers")  # importing it takes seconds
except importlib.metadata.PackageNotFoundError:
    if os.environ.get("CI"):
        raise
    _FILES = None
HAS_EP_REGISTRY = bool(
    _FILES and _FILES.locate_file("transformers/distributed/expert_parallel.py").exists()
)
needs_transformers = pytest.mark.skipif(not _FILES, reason="needs transformers")
needs_ep_registry = pytest.mark.skipif(not HAS_EP_REGISTRY, reason="needs ep_implementation")

VOCABULARY, EXPERTS, TOP_K = 96, 8, 3
_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "num_experts_per_tok": TOP_K,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
MODELS = {
    "mixtral": {"num_local_experts": EXPERTS},
    "qwen3_moe": {"num_experts": EXPERTS, "moe_intermediate_size": 24, "head_dim": 16},
    "deepseek_v3": {
        "n_routed_experts": EXPERTS,
        "moe_intermediate_size": 24,
        "first_k_dense_replace": 0,
        "n_group": 4,
        "topk_group": 2,
        "q_lora_rank": 16,
        "kv_lora_rank": 16,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 8,
        "v_head_dim": 16,
    },
    "granitemoe": {"num_local_experts": EXPERTS},
    "gpt_oss": {"num_local_experts": EXPERTS, "head_dim": 16, "sliding_window": 4},
}


# transformers makes a mesh for each model, and the threads of its gloo groups never end.
_kept_mesh = functools.cache(torch.distributed.init_device_mesh)


def pool_of(ranks):
    # transformers takes a GPU if it sees one, and would download kernels for it.
    on_gpu = {"USE_HUB_KERNELS": "NO", "EP_TEST_BACKEND": "cpu:gloo,cuda:nccl"}
    return Pool(ranks, DEVICE, on_gpu if ON_GPU else {"CUDA_VISIBLE_DEVICES": ""})


def adapter():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "ep: transformers .* has no ep_size")
        import ep.compat.transformers as compat
    return compat


def random_model(kind, **changes):
    """Its weights are large enough for the experts to matter, and for gpt-oss to clamp."""
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **_COMMON | MODELS[kind] | changes)
    model = AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        if "norm" not in name:
            torch.nn.init.normal_(parameter, std=0.5 if "gate_up_proj" in name else 0.1)
    return model


class Checkpoint:
    """Collective, on all ranks of the pool."""

    def __init__(self, group, folder, kind, **changes):
        from transformers.utils import logging

        logging.disable_progress_bar()
        patch = job.cleanup.enter_context(pytest.MonkeyPatch.context())
        patch.setattr(torch.distributed, "init_device_mesh", _kept_mesh)
        patch.setenv("LOCAL_RANK", str(group.device.index or 0))  # transformers' choice of a GPU
        adapter().configure(timeout=TIMEOUT, max_tokens=16)
        job.cleanup.callback(adapter().close)
        self.group, self.folder, self.kind = group, folder, kind
        random_model(kind, **changes).save_pretrained(folder)
        job.barrier()

    def load(self, experts="eager", layout=None, transport="ep", **options):
        """`layout` is a name from `distribution`, or the sizes of a `DistributedConfig`."""
        from transformers import AutoModelForCausalLM
        from transformers.distributed import DistributedConfig

        if layout is not None:
            options["distributed_config"] = DistributedConfig(**self._spread(layout, transport))
        model = AutoModelForCausalLM.from_pretrained(
            self.folder, experts_implementation=experts, attn_implementation="eager", **options
        )
        return model if layout else model.to(self.group.device)

    def _spread(self, layout, transport):
        ranks = self.group.size
        if not HAS_EP_REGISTRY:
            assert layout == "one batch"
            if transport == "all_reduce":
                return {"tp_size": ranks, "enable_expert_parallel": True}
            block = "block_sparse_moe" if self.kind == "granitemoe" else "mlp"
            return {"tp_size": ranks, "tp_plan": {f"model.layers.*.{block}.experts": transport}}
        named = {
            "one batch": {"tp_size": ranks, "tp_plan": {}},
            "tensor parallel": {"tp_size": ranks},
            "own batches": {"fsdp_size": ranks},
        }
        sizes = named[layout] if isinstance(layout, str) else layout
        return {"ep_size": ranks, "ep_implementation": transport} | sizes


def tokens(device, length, seed=0, sequences=1):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(2, VOCABULARY, (sequences, length), generator=generator).to(device)


def experts_of(model):
    return [module for module in model.modules() if hasattr(module, "has_gate")]


def local_part(whole, like):
    """What this rank has of `whole`, were it sharded as `like`. It does not communicate."""
    from torch.distributed.tensor import DTensor, distribute_tensor

    if not isinstance(like, DTensor):
        return whole, like
    shard = distribute_tensor(whole, like.device_mesh, like.placements, src_data_rank=None)
    return shard.to_local(), like.to_local()


def step(model, ids):
    logits = model(ids, use_cache=False).logits
    loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), ids.flatten())
    return logits, loss


def assert_same_step(model, reference, batches, own=0):
    """Logits on this rank's batch, and gradients of the mean loss over all batches."""
    for module in (model, reference):
        module.zero_grad()
    logits, loss = step(model, batches[own])
    loss.backward()
    for number, ids in enumerate(batches):
        expected, loss = step(reference, ids)
        (loss / len(batches)).backward()
        if number == own:
            assert_near_overall(logits, expected.detach(), torch.float32, "the logits")
    parameters = dict(model.named_parameters())
    assert parameters.keys() == dict(reference.named_parameters()).keys()
    for name, expected in reference.named_parameters():
        found = parameters[name]
        assert found.grad is not None, name
        wanted, own_part = local_part(expected.grad, found.grad)
        bound = 1e-4 * float(expected.grad.abs().max())
        torch.testing.assert_close(
            own_part, wanted, rtol=0, atol=bound, msg=lambda text, name=name: f"{name}: {text}"
        )


def open_exchanges():
    gc.collect()
    return [each for each in layer._by_name.values() if not each.communicator.is_closed]


def gemms():
    """How many of ep's GEMMs have run."""
    statistics = ep.gemm.statistics()
    return statistics.hits + statistics.misses
