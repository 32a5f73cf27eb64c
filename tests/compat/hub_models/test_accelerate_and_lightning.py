"""accelerate and Lightning on two ranks give the results of one process."""

import pytest
import torch
from safetensors.torch import load_file
from support import job
from support.environment import ON_GPU
from support.pool import on_ranks
from torch.utils.data import DataLoader
from tuning import (
    BATCH,
    DATA,
    MOST_NORM,
    STEPS,
    Models,
    adam,
    as_under_torchrun,
    assert_same_weights,
    batch_of,
    needs,
    train_alone,
)

import ep

pytestmark = needs("transformers", "accelerate", "peft", "lightning")
needs_own_devices = pytest.mark.skipif(ON_GPU, reason="Lightning takes a GPU for each rank")
each_model = pytest.mark.parametrize(
    ("kind", "shard"), [("ep.MoE", False), ("ep.MoE", True), ("granitemoe+lora", False)]
)


def accelerated_steps(accelerator, model, optimizer, samples):
    norms = []
    for batch in accelerator.prepare(DataLoader(samples, 2)):
        with accelerator.accumulate(model):
            accelerator.backward(model(**batch)["loss"])
            if accelerator.sync_gradients:
                norms.append(accelerator.clip_grad_norm_(model.parameters(), MOST_NORM).item())
            optimizer.step()
            optimizer.zero_grad()
    return norms


@each_model
@on_ranks(2)
def test_accelerate(group, tmp_path, kind, shard):
    from ep.compat.accelerate import Accelerator

    as_under_torchrun(group)
    models = Models(group, tmp_path, kind)
    reference = models.make(alone=True)
    norms = [norm for _, norm in train_alone(reference)]

    def start(shard):
        accelerator = Accelerator(cpu=not ON_GPU, gradient_accumulation_steps=2)
        model = ep.parallelize(models.make(), shard=shard)
        return accelerator, *accelerator.prepare(model, adam(model))

    first = start(shard)
    assert accelerated_steps(*first, DATA[: 2 * BATCH]) == pytest.approx(norms[:2], 1e-3)
    first[0].save_state(tmp_path / "state", safe_serialization=not shard)
    accelerator, model, optimizer = start(not shard)
    accelerator.load_state(tmp_path / "state")
    accelerated_steps(accelerator, model, optimizer, DATA[2 * BATCH :])
    assert_same_weights(model, reference)

    accelerator.save_model(model, tmp_path / "final")
    job.barrier()
    saved = load_file(tmp_path / "final" / "model.safetensors")
    for name, expected in reference.named_parameters():
        torch.testing.assert_close(saved[name], expected.detach().cpu(), rtol=0, atol=2e-5)


@on_ranks(2)
def test_accelerate_still_applies_its_mixed_precision(group, tmp_path):
    from ep.compat.accelerate import Accelerator

    as_under_torchrun(group)
    accelerator = Accelerator(cpu=not ON_GPU, mixed_precision="bf16")
    model, seen = ep.parallelize(Models(group, tmp_path, "mixtral").make()), []
    model.lm_head.register_forward_hook(lambda module, inputs, out: seen.append(out.dtype))
    accelerator.backward(accelerator.prepare(model)(**batch_of(DATA[:2])).loss)
    assert seen == [torch.bfloat16]
    assert all(parameter.grad is not None for parameter in model.parameters())


@on_ranks(2)
def test_accelerates_own_class_raises(group, tmp_path):
    from accelerate import Accelerator

    as_under_torchrun(group)
    models = Models(group, tmp_path, "ep.MoE")
    with pytest.raises(ep.InputError, match=r"ep\.compat\.accelerate\.Accelerator"):
        Accelerator(cpu=not ON_GPU).prepare(ep.parallelize(models.make()))
    with pytest.raises(ep.InputError, match=r"ep\.parallelize"):
        Accelerator(cpu=not ON_GPU).prepare(models.make())(**batch_of(DATA[:2]))


@on_ranks(2)
def test_accelerates_own_sharding_raises(group, tmp_path):
    from accelerate import DistributedType

    from ep.compat.accelerate import Accelerator

    patch, accelerator = as_under_torchrun(group), Accelerator(cpu=not ON_GPU)
    patch.setattr(accelerator.state, "distributed_type", DistributedType.FSDP)  # only for GPUs
    with pytest.raises(ep.InputError, match=r"set up for FSDP.*shard=True"):
        accelerator.prepare(ep.parallelize(Models(group, tmp_path, "ep.MoE").make()))


def lightning_module(make):
    import lightning

    class Module(lightning.LightningModule):
        model = property(lambda self: self._modules.get("inner"))

        def configure_model(self):
            if self.model is None:
                self.inner = make()

        def training_step(self, batch):
            return self.model(**batch)["loss"]

        def validation_step(self, batch):
            self.log("loss", self.model(**batch)["loss"], sync_dist=True)

        def configure_optimizers(self):
            return adam(self.model)

    return Module()


def lightning_trainer(group, strategy, steps=STEPS):
    import lightning
    from lightning.fabric.plugins.environments import TorchElasticEnvironment

    return lightning.Trainer(
        accelerator="cpu",
        devices=group.size,
        strategy=strategy,
        plugins=[TorchElasticEnvironment()],
        max_steps=steps,
        accumulate_grad_batches=2,
        gradient_clip_val=MOST_NORM,
        use_distributed_sampler=False,  # it would shuffle
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )


def loader(group, samples):
    return DataLoader(samples[group.rank :: group.size], 2)


@needs_own_devices
@each_model
@on_ranks(2)
def test_lightning(group, tmp_path, kind, shard):
    from lightning.pytorch.strategies import ModelParallelStrategy

    as_under_torchrun(group)
    models = Models(group, tmp_path, kind)
    reference, checkpoint = models.make(alone=True), None
    train_alone(reference)
    for steps in (2, STEPS):
        module = lightning_module(lambda: ep.parallelize(models.make(), shard=shard))
        strategy = ModelParallelStrategy(group.size, 1, save_distributed_checkpoint=not shard)
        trainer = lightning_trainer(group, strategy, steps)
        samples = DATA[(steps - 2) * BATCH : steps * BATCH]
        trainer.fit(module, *[loader(group, samples)] * 2, ckpt_path=checkpoint)
        trainer.save_checkpoint(checkpoint := tmp_path / f"after {steps}")
    assert_same_weights(module.model, reference)
    (result,) = trainer.validate(module, loader(group, DATA[:BATCH]), verbose=False)
    expected = reference(**batch_of(DATA[:BATCH]))["loss"].item()
    assert result["loss"] == pytest.approx(expected, 1e-4)


@needs_own_devices
@pytest.mark.parametrize("parallel", [False, True])
@on_ranks(2)
def test_lightnings_ddp_raises(group, tmp_path, parallel):
    as_under_torchrun(group)
    make = Models(group, tmp_path, "ep.MoE").make
    module = lightning_module(lambda: ep.parallelize(make()) if parallel else make())
    with pytest.raises(ep.InputError, match=r"ep\.parallelize"):
        lightning_trainer(group, "ddp").fit(module, loader(group, DATA))
