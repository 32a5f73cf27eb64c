"""Other libraries save all experts, or raise."""

import copy
import io

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from stored_models import HIDDEN, assert_weights, build, parallelized, small_exchange, weights_of
from support import job
from support.pool import on_ranks
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
)

import ep
from ep.nn import partial_state
from ep.nn.checkpoint import OptimizerState, load_safetensors

LACKING = r"has 2 of 4 experts, and rank 1 did not save the others.*ep\.parallelize"


@pytest.fixture
def pool(mesh_pool):
    return mesh_pool


def be_impatient():
    patch = job.cleanup.enter_context(pytest.MonkeyPatch.context())
    patch.setattr(partial_state, "_LONGEST_WAIT", 0.05)
    return patch


@on_ranks(1)
def test_experts_do_not_pass_for_tied_weights(group, tmp_path):
    saved, model = (build(small_exchange(group), seed, lora=True) for seed in (0, 1))
    safetensors.torch.save_model(saved, tmp_path / "model.safetensors")
    safetensors.torch.load_model(model, tmp_path / "model.safetensors")
    assert_weights(model, weights_of(saved))
    state = model.state_dict()
    state["1.experts.2.gate_up_proj"].zero_()  # they are still the model's memory
    assert model[1].experts.gate_up_proj.flatten(1).any(1).tolist() == [True, True, False, True]
    assert len({value.untyped_storage().data_ptr() for value in state.values()}) == len(state)


@pytest.fixture
def exchange():
    with ep.Exchange(
        ep.init("cpu"), num_experts=4, hidden=HIDDEN, top_k=2, dtype=torch.float32
    ) as exchange:
        yield exchange


def assert_same_parameters(found, expected):
    pair = (dict(model.named_parameters()) for model in (found, expected))
    torch.testing.assert_close(*pair, rtol=0, atol=0)


def test_accelerate(exchange, tmp_path):
    accelerate = pytest.importorskip("accelerate")
    accelerator = accelerate.Accelerator(cpu=True)
    try:
        model = accelerator.prepare(build(exchange, 0))
        accelerator.save_model(model, tmp_path / "model")
        accelerator.save_state(tmp_path / "state")
        model.load_state_dict(build(exchange, 1).state_dict())
        accelerator.load_state(tmp_path / "state")
    finally:
        accelerate.state.AcceleratorState._reset_state(True)
    assert_same_parameters(model, build(exchange, 0))
    load_safetensors(other := build(exchange, 1), tmp_path / "model")
    assert_same_parameters(other, model)


def test_the_hubs_mixin(exchange, tmp_path):
    hub = pytest.importorskip("huggingface_hub")

    class Model(nn.Module, hub.PyTorchModelHubMixin):
        def __init__(self, seed):
            super().__init__()
            self.body = build(exchange, seed)

    Model(0).save_pretrained(tmp_path)
    assert_same_parameters(Model.from_pretrained(tmp_path, seed=1), Model(0))


def pretrained_model(exchange):
    import transformers

    class Model(transformers.PreTrainedModel):
        config_class = transformers.PretrainedConfig

        def __init__(self, config):
            super().__init__(config)
            self.moe = ep.MoE(exchange, 8, bias=True)
            self.post_init()

        def _init_weights(self, module):
            if isinstance(module, ep.Experts):
                module.reset_parameters()

    torch.manual_seed(0)
    return Model(transformers.PretrainedConfig())


@pytest.mark.parametrize("whole", [False, True], ids=["numbered", "whole"])
def test_from_pretrained(exchange, tmp_path, whole):
    pytest.importorskip("transformers")
    saved, x = pretrained_model(exchange), torch.randn(9, HIDDEN)
    gathered = {name: value.detach() for name, value in saved.named_parameters()}
    saved.save_pretrained(tmp_path, state_dict=gathered if whole else None)
    model, report = type(saved).from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert_same_parameters(model, saved)
    assert torch.equal(model.moe(x), saved.moe(x)) and model.moe.experts.down_proj.requires_grad
    if whole:
        return
    with (
        ep.Exchange(
            exchange.group, num_experts=5, hidden=HIDDEN, top_k=2, dtype=torch.float32
        ) as larger,
        pytest.raises(ep.InputError, match=r"4\.\w+ cannot be assigned.*lack that expert"),
    ):
        type(pretrained_model(larger)).from_pretrained(tmp_path, ignore_mismatched_sizes=True)


@on_ranks(2)
def test_a_full_state_dict_needs_parallelize(group):
    model, options = build(small_exchange(group), 0), StateDictOptions(full_state_dict=True)
    expected, optimizer = weights_of(model), torch.optim.SGD(model.parameters())
    with pytest.raises(ep.InputError, match=r"holds 2 of 4; call ep\.parallelize"):
        get_model_state_dict(model, options=options)
    with pytest.raises(ep.InputError, match=r"holds 2 of 4; call ep\.parallelize"):
        get_state_dict(model, optimizer, options=options)
    found = get_model_state_dict(parallelized(model, 2), options=options)
    if group.rank == 0:
        torch.save(found, file := io.BytesIO())
        file.seek(0)
        torch.testing.assert_close(torch.load(file, "cpu"), expected)


@pytest.mark.parametrize("parallel", [False, True], ids=["plain", "parallelized"])
@on_ranks(2)
def test_saving_on_one_rank_alone_raises(group, parallel, tmp_path):
    saved, model = (build(small_exchange(group), seed) for seed in (0, 1))
    states = [saved.state_dict, lambda: copy.deepcopy(saved.state_dict())]
    if parallel:
        saved, model = (parallelized(each, 2) for each in (saved, model))
    else:
        states.append(lambda: {k: v.cpu().clone() for k, v in saved.state_dict().items()})
        states.append(OptimizerState(saved, torch.optim.Adam(saved.parameters(), 0)).state_dict)
    patch, path = be_impatient(), tmp_path / str(group.rank)
    if group.rank == 0:
        for state in states:
            with pytest.raises(ep.InputError, match=LACKING):
                torch.save({"state_dict": state()}, path)
        # safetensors itself refuses DTensors, and turns our error into a ValueError.
        with pytest.raises((ValueError, RuntimeError), match=None if parallel else LACKING):
            safetensors.torch.save_model(saved, path)
    patch.undo()
    job.barrier()

    with pytest.raises(ep.InputError, match=r"would also write .*one"):
        torch.save(saved.state_dict(), tmp_path / "one")
    job.barrier()
    torch.save(saved.state_dict(), path)  # a file for each rank
    job.barrier()
    with pytest.raises(RuntimeError, match="another rank's shard" if parallel else "Missing key"):
        model.load_state_dict(torch.load(tmp_path / str(1 - group.rank)))
    model.load_state_dict(torch.load(path))
    assert_weights(model, weights_of(saved))


@on_ranks(3)
def test_a_rank_without_experts_need_not_save(group, tmp_path):
    model = build(small_exchange(group, placement=[2, 0, 2, 0]), 0)
    if group.rank != 1:
        torch.save(model.state_dict(), tmp_path / str(group.rank))
        assert type(torch.load(tmp_path / str(group.rank)).popitem()[1]) is torch.Tensor
    job.barrier()


@pytest.mark.parametrize("parallel", [False, True], ids=["plain", "parallelized"])
@on_ranks(2)
def test_torchs_checkpoint_in_the_background(group, parallel, tmp_path):
    saved, model = (build(small_exchange(group), seed) for seed in (0, 1))
    if parallel:
        saved, model = (parallelized(each, 2) for each in (saved, model))
    place = {"checkpoint_id": tmp_path, "process_group": job.subgroups[2]}
    dcp.async_save({"model": saved}, **place).result()
    dcp.load({"model": model}, **place)
    assert_weights(model, weights_of(saved))
