"""accelerate, for a model that is data-parallel already."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import accelerate
import torch
from accelerate.utils import MODEL_NAME, SAFE_MODEL_NAME
from safetensors.torch import load_file
from torch import nn

from ep._base.errors import InputError
from ep.compat import dtensors
from ep.nn.parallel.wrappers import admit_accelerate

__all__ = ["Accelerator"]

_SHARDING = ("FSDP", "DEEPSPEED", "MEGATRON_LM")


class Accelerator(accelerate.Accelerator):  # type: ignore[misc]
    """Leaves a model from `ep.parallelize` unwrapped, and saves it and its optimizer whole.

    The files are those of one process. Every rank calls the methods that save or load.
    """

    def prepare(self, *args: Any, **kwargs: Any) -> Any:
        new = (each for each in args if isinstance(each, nn.Module) and each not in self._models)
        if self.distributed_type in _SHARDING and any(map(dtensors.is_distributed, new)):
            raise InputError(
                "the model is distributed already, and accelerate is set up for"
                f" {self.distributed_type.value}; turn that off, and shard with"
                " ep.parallelize(model, shard=True)"
            )
        return super().prepare(*args, **kwargs)

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> Any:
        if dtensors.is_distributed(model):
            self._require_all_ranks()
            admit_accelerate(model)
            device_placement, evaluation_mode = False, True  # only autocast and compilation
        return super().prepare_model(model, device_placement, evaluation_mode)

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> Any:
        """Empty on the ranks that write no files."""
        if not dtensors.is_distributed(model) or self.distributed_type in _SHARDING:
            return super().get_state_dict(model, unwrap)
        return dtensors.gather_model(self.unwrap_model(model) if unwrap else model, self._writes)

    def save_state(self, *args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as hooks:
            for optimizer in self._own_optimizers():
                hooks.enter_context(
                    optimizer.register_state_dict_post_hook(
                        lambda _, state: dtensors.gather(state, self._writes)
                    )
                )
            folder = super().save_state(*args, **kwargs)
        self.wait_for_everyone()
        return folder

    def load_state(
        self, input_dir: str | None = None, load_kwargs: Any = None, **options: Any
    ) -> None:
        if not self._has_distributed_model():
            super().load_state(input_dir, load_kwargs, **options)
            return

        def load_models(models: list[nn.Module], folder: str) -> None:
            for number, model in enumerate(models):
                with dtensors.loading_whole(model):
                    model.load_state_dict(_read(folder, number), **options)
            models.clear()

        options.pop("map_location", None)  # a device may have no room for the whole state
        with contextlib.ExitStack() as hooks:
            hooks.enter_context(self.register_load_state_pre_hook(load_models))
            for optimizer in self._own_optimizers():
                hook = optimizer.register_load_state_dict_pre_hook(dtensors.shard_optimizer_state)
                hooks.enter_context(hook)
            super().load_state(input_dir, load_kwargs, map_location="cpu")

    @property
    def _writes(self) -> bool:
        each_node = self.project_configuration.save_on_each_node
        return bool(self.is_local_main_process if each_node else self.is_main_process)

    def _has_distributed_model(self) -> bool:
        """accelerate saves those that it has sharded itself."""
        sharding = self.distributed_type in _SHARDING
        return not sharding and any(map(dtensors.is_distributed, self._models))

    def _own_optimizers(self) -> Iterator[torch.optim.Optimizer]:
        if self._has_distributed_model():
            yield from (wrapper.optimizer for wrapper in self._optimizers)

    def _require_all_ranks(self) -> None:
        if (ranks := torch.distributed.get_world_size()) != self.num_processes:
            raise InputError(
                f"the job has {ranks} ranks, but accelerate sees {self.num_processes} and would"
                " give all the same batches. Start it with torchrun or accelerate launch; on CPUs,"
                " give Accelerator cpu=True, or TrainingArguments use_cpu=True"
            )


def _read(folder: str, number: int) -> Any:
    ending = f"_{number}" if number else ""
    file = Path(folder, f"{SAFE_MODEL_NAME}{ending}.safetensors")
    if file.exists():
        return load_file(file)
    return torch.load(Path(folder, f"{MODEL_NAME}{ending}.bin"), "cpu", weights_only=True)
