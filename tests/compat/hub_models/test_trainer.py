"""transformers' Trainer on two ranks gives the results of one process."""

import pytest
import torch
from small_models import adapter, needs_ep_registry
from support.environment import ON_GPU
from support.pool import on_ranks
from tuning import (
    ADAM,
    BATCH,
    DATA,
    MOST_NORM,
    STEPS,
    Models,
    as_under_torchrun,
    assert_same_weights,
    batch_of,
    needs,
    train_alone,
)

import ep

pytestmark = needs("transformers", "accelerate", "peft")


def make_trainer(model, folder, kind=None, **changes):
    from transformers import PrinterCallback, TrainingArguments

    options = {
        "use_cpu": not ON_GPU,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "max_steps": STEPS,
        "max_grad_norm": MOST_NORM,
        "learning_rate": ADAM["lr"],
        "adam_epsilon": ADAM["eps"],
        "lr_scheduler_type": "constant",
        "train_sampling_strategy": "sequential",
        "logging_steps": 1,
        "save_steps": 2,
        "per_device_eval_batch_size": 2,
        "prediction_loss_only": True,
        "label_names": ["labels"],
        "remove_unused_columns": False,
        "disable_tqdm": True,
    }
    arguments = TrainingArguments(str(folder), **options | changes)
    trainer = (kind or adapter().Trainer)(
        model, arguments, train_dataset=DATA, eval_dataset=DATA[:BATCH]
    )
    trainer.remove_callback(PrinterCallback)
    return trainer


def assert_same_run(trainer, reference, history):
    logs = [(log["loss"], log["grad_norm"]) for log in trainer.state.log_history if "loss" in log]
    torch.testing.assert_close(torch.tensor(logs), torch.tensor(history), rtol=1e-3, atol=0)
    assert_same_weights(trainer.model, reference)
    assert_same_evaluation(trainer, reference)


def assert_same_evaluation(trainer, reference):
    expected = reference(**batch_of(DATA[:BATCH]))["loss"].item()
    assert trainer.evaluate()["eval_loss"] == pytest.approx(expected, 1e-4)


@pytest.mark.parametrize(
    ("kind", "way"),
    [
        ("mixtral", "parallelize"),
        ("mixtral", "shard"),
        ("granitemoe+lora", "parallelize"),
        ("mixtral+lora", "shard"),
        ("ep.MoE", "shard"),
        ("ep.MoE+lora", "parallelize"),
        pytest.param("mixtral", "own batches", marks=needs_ep_registry),
    ],
)
@on_ranks(2)
def test_training_evaluating_and_resuming(group, tmp_path, kind, way):
    as_under_torchrun(group)
    models = Models(group, tmp_path, kind, tie_word_embeddings=way != "own batches")

    def start():
        if way == "own batches":
            return make_trainer(models.checkpoint.load("ep", way), tmp_path / "run")
        return make_trainer(ep.parallelize(models.make(), shard=way == "shard"), tmp_path / "run")

    trainer, reference = start(), models.make(alone=True)
    assert_same_evaluation(trainer, reference)
    history = train_alone(reference)
    trainer.train()
    assert_same_run(trainer, reference, history)

    resumed = start()
    resumed.train(str(tmp_path / "run" / "checkpoint-2"))
    assert_same_run(resumed, reference, history)

    if models.kind != "ep.MoE":
        resumed.save_model(str(tmp_path / "final"))
        if models.lora:
            from peft import PeftModel

            saved = PeftModel.from_pretrained(models.checkpoint.load(), tmp_path / "final")
        else:
            saved = type(reference).from_pretrained(tmp_path / "final")
        assert_same_weights(saved, reference)


@pytest.mark.parametrize("kind", ["mixtral", "mixtral+lora"])
@on_ranks(2)
def test_a_run_goes_on_in_one_process(group, tmp_path, kind):
    from transformers import Trainer

    patch = as_under_torchrun(group)
    models = Models(group, tmp_path, kind)
    combined = type("Combined", (adapter().Trainer, type("Other", (Trainer,), {})), {})
    make_trainer(ep.parallelize(models.make()), tmp_path / "run", combined, max_steps=2).train()
    reference = models.make(alone=True)
    history = train_alone(reference)

    for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"):
        patch.delenv(name)
    alone = {"per_device_train_batch_size": BATCH // 2, "save_strategy": "no"}
    trainer = make_trainer(models.make(alone=True), tmp_path / "alone", Trainer, **alone)
    assert trainer.args.world_size == 1
    trainer.train(str(tmp_path / "run" / "checkpoint-2"))
    assert_same_run(trainer, reference, history)


@on_ranks(2)
def test_the_best_model_comes_back_from_several_files(group, tmp_path):
    as_under_torchrun(group)
    models = Models(group, tmp_path, "mixtral")
    model, reference = ep.parallelize(models.make(), shard=True), models.make(alone=True)
    save = model.save_pretrained
    model.save_pretrained = lambda *args, **options: save(*args, max_shard_size="200KB", **options)
    best = {"metric_for_best_model": "step", "greater_is_better": False, "eval_steps": 2}
    trainer = make_trainer(
        model, tmp_path / "run", eval_strategy="steps", load_best_model_at_end=True, **best
    )
    trainer.evaluate = lambda **_: {"eval_step": trainer.state.global_step}
    trainer.train()
    assert len(list((tmp_path / "run" / "checkpoint-2").glob("*.safetensors"))) > 1
    train_alone(reference, 2)
    assert_same_weights(model, reference)


@pytest.mark.parametrize("layout", [None, pytest.param("own batches", marks=needs_ep_registry)])
@on_ranks(2)
def test_transformers_own_trainer_without_parallelize(group, tmp_path, layout):
    from transformers import Trainer

    as_under_torchrun(group)
    models = Models(group, tmp_path, "mixtral")
    model, reference = models.checkpoint.load("ep", layout), models.make(alone=True)
    trainer = make_trainer(model, tmp_path / "run", Trainer, save_only_model=True)
    trainer.train()
    assert_same_run(trainer, reference, train_alone(reference))

    # It saves Mixtral under other names than it loads, and would go on with the old experts.
    resumed = make_trainer(ep.parallelize(models.make()), tmp_path / "again")
    with pytest.raises(ep.InputError, match=r"checkpoint lacks .*mlp.* and has .*block_sparse_moe"):
        resumed.train(str(tmp_path / "run" / "checkpoint-2"))


@on_ranks(2)
def test_what_would_go_wrong_raises_before_a_step(group, tmp_path):
    from transformers import Trainer

    as_under_torchrun(group)
    for kind in ("mixtral+lora", "ep.MoE"):
        model = ep.parallelize(Models(group, tmp_path, kind).make())
        with pytest.raises(ep.InputError, match=r"ep\.compat\.transformers\.Trainer"):
            make_trainer(model, tmp_path, Trainer).train()
    with pytest.raises(ep.InputError, match=r"ep\.parallelize"):
        make_trainer(Models(group, tmp_path, "ep.MoE").make(), tmp_path).train()
    if not ON_GPU:
        with pytest.raises(ep.InputError, match=r"2 ranks, but accelerate sees 1.*use_cpu=True"):
            make_trainer(model, tmp_path, use_cpu=False).train()
