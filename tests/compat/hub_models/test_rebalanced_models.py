"""`ep.rebalance` on models of transformers."""

import pytest
import torch
from small_models import Checkpoint, adapter, experts_of, needs_ep_registry, tokens
from support import job
from support.layers import assert_near_overall, has_moved
from support.pool import on_ranks
from test_trainer import assert_same_run, make_trainer
from tuning import Models, as_under_torchrun, needs, train_alone

import ep

pytestmark = needs("transformers", "peft", "accelerate")


@needs_ep_registry
@pytest.mark.parametrize("experts", ["ep", "eager"])
@pytest.mark.parametrize("layout", ["one batch", "own batches", "parallelize"])
@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
@on_ranks(2)
@torch.no_grad()
def test_the_logits_and_the_saved_model_stay(group, tmp_path, kind, layout, experts):
    checkpoint, ids = Checkpoint(group, tmp_path / "start", kind), tokens(group.device, 9)
    model = checkpoint.load(experts, None if layout == "parallelize" else layout)
    model = ep.parallelize(model) if layout == "parallelize" else model
    reference = checkpoint.load()
    model(ids)
    ep.rebalance(model)
    assert has_moved(model)
    assert_near_overall(model(ids).logits, reference(ids).logits, torch.float32)
    model.save_pretrained(tmp_path / "saved")
    job.barrier()
    checkpoint.folder = tmp_path / "saved"
    torch.testing.assert_close(
        checkpoint.load().state_dict(), reference.state_dict(), rtol=0, atol=0
    )


@needs_ep_registry
@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
@on_ranks(2)
@torch.no_grad()
def test_lasting_copies(group, tmp_path, kind):
    checkpoint = Checkpoint(group, tmp_path, kind, num_experts_per_tok=1)
    model, ids = checkpoint.load("ep", "one batch"), tokens(group.device, 1).expand(1, 8)
    job.cleanup.callback(adapter().configure, replicas=0)
    adapter().configure(replicas=1)
    model(ids)
    assert sorted(experts_of(model)[0]._placement.rank_load.tolist()) == [0, 8]
    ep.rebalance(model)
    assert_near_overall(model(ids).logits, checkpoint.load()(ids).logits, torch.float32)
    assert experts_of(model)[0]._placement.rank_load.tolist() == [4, 4]


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss+lora", "ep.MoE+lora"])
@on_ranks(2)
def test_a_trainer_that_rebalances_saves_and_resumes(group, tmp_path, kind):
    from transformers import TrainerCallback

    as_under_torchrun(group)
    models, moves = Models(group, tmp_path, kind), []
    history = train_alone(reference := models.make(alone=True))

    class Rebalance(TrainerCallback):
        def on_step_end(self, args, state, control, model, optimizer, **_):
            ep.rebalance(model, optimizer)
            moves.append(has_moved(model))

    for start in (None, str(tmp_path / "run" / "checkpoint-2")):
        trainer = make_trainer(ep.parallelize(models.make()), tmp_path / "run")
        trainer.add_callback(Rebalance())
        trainer.train(resume_from_checkpoint=start)
        trainer.model.state_dict()  # after which the parameters' rows are in order
        assert_same_run(trainer, reference, history)
    assert any(moves)
