"""Tells the exchanges of a worker's steps and of its sleep, for which vLLM has no hooks."""

import os
from collections.abc import Callable
from typing import Any

from vllm.v1.outputs import AsyncModelRunnerOutput
from vllm.v1.worker.worker_base import WorkerWrapperBase

from ep.exchange.exchange import Exchange


def attach(exchanges: Callable[[], list[Exchange]]) -> None:
    """Every executor calls its workers through the wrapper that this adds to."""
    # A failure on another rank, as in an earlier pipeline stage, may reach this one only as NaN.
    os.environ.setdefault("VLLM_RAISE_ON_LOGIT_NANS", "1")
    own_execute_model = WorkerWrapperBase.execute_model

    def execute_model(self: Any, *arguments: Any, **options: Any) -> Any:
        return _checked(lambda: own_execute_model(self, *arguments, **options), exchanges())

    def sample_tokens(self: Any, *arguments: Any, **options: Any) -> Any:
        return _checked(lambda: self.worker.sample_tokens(*arguments, **options), exchanges())

    def sleep(self: Any, level: int = 1) -> None:
        for exchange in exchanges():
            exchange.sleep()
        self.worker.sleep(level)

    def wake_up(self: Any, tags: list[str] | None = None) -> None:
        self.worker.wake_up(tags)
        if tags is None or "kv_cache" in tags:  # a trainer wakes the weights first, to fill them
            for exchange in exchanges():
                exchange.wake()

    for method in (execute_model, sample_tokens, sleep, wake_up):
        setattr(WorkerWrapperBase, method.__name__, method)


def _checked(step: Callable[[], Any], exchanges: list[Exchange]) -> Any:
    """A static call cannot raise when it fails, so its step does before the tokens leave."""
    is_complete = True
    try:
        output = step()
        is_deferred = isinstance(output, AsyncModelRunnerOutput)
        is_complete = not is_deferred and output is not None
        return _CheckedOutput(output, exchanges) if is_deferred else output
    finally:  # after an error too, of which this names the cause
        for exchange in exchanges if is_complete else ():
            exchange.check(wait=False)


class _CheckedOutput(AsyncModelRunnerOutput):  # type: ignore[misc]
    """Of a step that the device may still be running."""

    def __init__(self, output: Any, exchanges: list[Exchange]) -> None:
        self._output, self._exchanges = output, exchanges

    def get_output(self) -> Any:
        return _checked(self._output.get_output, self._exchanges)

    def get_kv_connector_output(self) -> Any:
        return self._output.get_kv_connector_output()
