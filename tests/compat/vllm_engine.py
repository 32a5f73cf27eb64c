"""Runs the real vLLM in a process of its own, on loopback and without its usage statistics."""

import asyncio
import collections
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

ENVIRONMENT = {
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_CPU_SIM_MULTI_NUMA": "0",  # with any value, ranks may share a NUMA node
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
}
ENGINE = {
    "enable_expert_parallel": True,
    "enable_prefix_caching": False,
    "enforce_eager": True,
    "kv_cache_memory_bytes": 1 << 27,
    "max_model_len": 512,
    "max_num_batched_tokens": 512,
    "max_num_seqs": 4,
    "skip_tokenizer_init": True,
    "worker_extension_cls": "vllm_engine.Probe",
}


class Failed(Exception):
    """Its text is vLLM's log."""


def generate(model, prompts, *, tokens=8, environment=(), before=(), **options):
    """Each prompt's greedy tokens and own log probabilities, and the first engine's `Probe`s.

    `before` has calls to make first, each a name of the engine's method and its arguments.
    """
    with tempfile.TemporaryDirectory() as folder:
        inherited = {name: value for name, value in os.environ.items() if "EP_VLLM" not in name}
        own = {"PYTHONPATH": os.pathsep.join(sys.path)}
        result, log = Path(folder, "result"), Path(folder, "log")
        task = json.dumps([prompts, tokens, before, {**ENGINE, "model": str(model), **options}])
        with log.open("w") as output:
            process = psutil.Popen(
                [sys.executable, __file__, task, result],
                env={**inherited, **ENVIRONMENT, **own, **dict(environment)},
                stdout=output,
                stderr=subprocess.STDOUT,
            )
            try:
                process.wait(550)
            finally:
                if process.is_running():
                    for each in (*process.children(recursive=True), process):
                        each.kill()
        if not result.exists():
            raise Failed(log.read_text())
        return json.loads(result.read_text())


class Probe:
    """vLLM mixes it into each worker."""

    def watch(self):
        """Counts what the experts' passes do from now on."""
        from ep.balance.replicas import Replicas
        from ep.exchange.layer import Layer

        seen, transfer, rows_of = collections.Counter(), Layer.transfer, Replicas._rows_of_replicas

        def counted_transfer(layer, direction, tables, rows, *rest):
            seen[f"{direction.name} of {rows.element_size()}-byte values beside a GEMM"] += 1
            return transfer(layer, direction, tables, rows, *rest)

        def counted_rows(*arguments, **options):
            found = rows_of(*arguments, **options)
            seen["rows on replicas"] += sum(found[1].counts())
            return found

        self.seen, Layer.transfer, Replicas._rows_of_replicas = seen, counted_transfer, counted_rows

    def stall(self, rank, call, seconds):
        """That rank is late for the combine of its nth pass from now."""
        from ep.gemm import ffn

        own, numbers = ffn.feed_forward, itertools.count(1)

        def late(*arguments, **options):
            time.sleep(seconds * (self.rank == rank and next(numbers) == call))
            return own(*arguments, **options)

        ffn.feed_forward = late

    def defer(self):
        """Gives each step's output as a GPU's runner does, for the executor to wait for."""
        from vllm.v1.outputs import AsyncModelRunnerOutput

        class Deferred(AsyncModelRunnerOutput):
            def __init__(self, output):
                self.output = output

            def get_output(self):
                return self.output

            def get_kv_connector_output(self):
                return None

        own = self.sample_tokens
        self.sample_tokens = lambda grammar: Deferred(own(grammar))

    def probe(self):
        from vllm import envs
        from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

        layers = [each for each in self.get_model().modules() if isinstance(each, RoutedExperts)]
        served = [
            each.quant_method.experts for each in layers if hasattr(each.quant_method, "experts")
        ]
        exchanges = {each.exchange for each in served}
        return {
            "imported_ep": "ep" in sys.modules,
            "keys_graphs_by_switch": "EP_VLLM" in envs.compile_factors(),
            "seen": getattr(self, "seen", {}),
            "scratch": [each._communicator.scratch_bytes for each in exchanges],
            "layers": len(layers),
            "layers_on_ep": len(served),
            "loaded": len(layers[0].w13_weight),
            "dtype": str(layers[0].w13_weight.dtype),
            "exchanges": [
                {"experts": e.local_experts, "replicas": e.replicas, "sent": e.traffic().dispatched}
                for e in exchanges
                if not e._communicator.is_asleep
            ],
        }


async def _serve(prompts, tokens, before, options):
    from vllm import AsyncEngineArgs, SamplingParams
    from vllm.v1.engine.async_llm import AsyncLLM

    engine = AsyncLLM.from_engine_args(AsyncEngineArgs(**options))
    greedy = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, prompt_logprobs=0)

    async def answer(number):
        prompt, rank = prompts[number], number % options.get("data_parallel_size", 1)
        request = {"prompt_token_ids": prompt}, greedy, str(number)
        *_, last = [each async for each in engine.generate(*request, data_parallel_rank=rank)]
        scores = zip(prompt[1:], last.prompt_logprobs[1:], strict=True)
        return list(last.outputs[0].token_ids), [found[token].logprob for token, found in scores]

    try:
        earlier = [await getattr(engine, name)(*arguments) for name, *arguments in before]
        # The first is alone, so that a data-parallel peer is idle.
        answers = [await answer(0), *await asyncio.gather(*map(answer, range(1, len(prompts))))]
        return {
            "tokens": [generated for generated, _ in answers],
            "logprobs": [score for _, scores in answers for score in scores],
            "before": earlier,
            "workers": await engine.collective_rpc("probe"),
        }
    finally:
        engine.shutdown()


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps(asyncio.run(_serve(*json.loads(sys.argv[1])))))
