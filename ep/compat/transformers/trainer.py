"""transformers' `Trainer`, for a model that is distributed already."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate.utils.other import clean_state_dict_for_safetensors
from torch import nn
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME

from ep._base.errors import InputError
from ep.compat import dtensors
from ep.compat.accelerate import Accelerator
from ep.nn.adapters import is_spread, replaced


class Trainer(transformers.Trainer):  # type: ignore[misc]
    """Trains, saves and resumes a model from `ep.parallelize` or with a `distributed_config`.

    Its checkpoints hold whole tensors, as those of one process do.
    """

    def __init__(self, model: Any = None, args: Any = None, *more: Any, **options: Any) -> None:
        # transformers refuses to save the optimizer of such a model, which this class does itself.
        hide = _is_sharded_while_loading(model) and args is not None and not args.save_only_model
        if hide:
            args.save_only_model = True
        try:
            super().__init__(model, args, *more, **options)
        finally:
            if hide:
                args.save_only_model = False

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        self.accelerator.__class__ = Accelerator  # there is no argument for its class

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        if not dtensors.is_distributed(model):
            super()._move_model_to_device(model, device)

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        dtensors.reshard(self.model)
        return super().create_optimizer(*args, **kwargs)

    @property
    def _has_dtensors(self) -> bool:
        """transformers saves those that it has sharded itself."""
        return not self.is_fsdp_enabled and dtensors.is_distributed(self.model)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        model = self.model
        with contextlib.ExitStack() as changes:
            if _internal_call and isinstance(model, transformers.PreTrainedModel):
                # Resuming does not undo the renaming that published checkpoints have.
                save = functools.partial(model.save_pretrained, save_original_format=False)
                changes.enter_context(replaced(model, "save_pretrained", save))
            if self._has_dtensors and not _is_sharded_while_loading(model):
                state = _gather_for_saving(model, self.args.should_save)
                changes.enter_context(replaced(self, "_save", self._saving(state)))
            super().save_model(output_dir, _internal_call)
        self.accelerator.wait_for_everyone()

    def _saving(self, state: dict[str, Any]) -> Any:
        save = self._save
        return lambda folder: save(folder, state_dict=state) if self.args.should_save else None

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        with contextlib.ExitStack() as changes:
            if self._has_dtensors:
                state = dtensors.gather(self.optimizer.state_dict(), self.args.should_save)
                changes.enter_context(replaced(self.optimizer, "state_dict", lambda: state))
            super()._save_optimizer_and_scheduler(output_dir)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None or not self._has_dtensors:
            super()._load_optimizer_and_scheduler(checkpoint)
        elif (file := Path(checkpoint, OPTIMIZER_NAME)).exists():  # not with save_only_model
            # transformers would put all ranks' state on each GPU.
            state = torch.load(file, "cpu", weights_only=True, mmap=True)
            dtensors.shard_optimizer_state(self.optimizer, state)
            self.optimizer.load_state_dict(state)
            schedule = torch.load(Path(checkpoint, SCHEDULER_NAME), weights_only=True)
            self.lr_scheduler.load_state_dict(schedule)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        with self._loading():
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_best_model(self) -> None:
        with self._loading():
            super()._load_best_model()

    @contextlib.contextmanager
    def _loading(self) -> Iterator[None]:
        with dtensors.loading_whole(self.model) if self._has_dtensors else contextlib.nullcontext():
            yield

    def _issue_warnings_after_load(self, load_result: Any) -> None:
        """transformers would only warn, and train on with the weights of step 0."""
        missing, unexpected = load_result.missing_keys, load_result.unexpected_keys
        if missing and unexpected:
            raise InputError(
                f"the checkpoint lacks {missing[0]} and has {unexpected[0]}, so it cannot be"
                " resumed; it must be one that this class wrote for the same model"
            )
        if missing or unexpected:
            super()._issue_warnings_after_load(load_result)


def _is_sharded_while_loading(model: Any) -> bool:
    return getattr(model, "_device_mesh", None) is not None


def _gather_for_saving(model: nn.Module, keep: bool) -> Any:
    if not hasattr(model, "save_pretrained"):
        return clean_state_dict_for_safetensors(dtensors.gather_model(model, keep))
    dtensors.reshard(model)
    state = model.state_dict(keep_vars=True)
    if hasattr(model, "peft_config"):  # PEFT saves no frozen experts, which are most of a model
        frozen = {
            id(parameter)
            for name, module in model.named_modules()
            if is_spread(module) and "modules_to_save" not in name
            for parameter in module.parameters()
            if not parameter.requires_grad
        }
        state = {name: value for name, value in state.items() if id(value) not in frozen}
    return dtensors.gather(state, keep)
