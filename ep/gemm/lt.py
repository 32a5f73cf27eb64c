"""The engine for counts that the host knows: cuBLASLt or hipBLASLt, expert by expert."""

import itertools

import torch

from ep import _core
from ep._base import backends
from ep._base.errors import Error, require_int
from ep.gemm import cpu, unfused
from ep.gemm.engine import Traits, Unsupported
from ep.gemm.planning import machine, records, settings, store
from ep.gemm.problems import Gemm, GroupedGemm, dtype_name, is_quantized

# The libraries that have been used, and for each device the store's generation that they have seen.
_in_use: dict[_core.GemmEngine, dict[torch.device, int]] = {}


class LtEngine:
    name = "lt"

    def plan(self, problem: Gemm, requested: Traits) -> Traits:
        requested.require_only(self.name, "split_k", "batched")
        if problem.groups.host_counts is None:
            raise Unsupported(self.name, "counts that stay on the device, as in static calls")
        if is_quantized(problem):
            raise Unsupported(self.name, "quantised weights or rows")
        if problem.out.dtype not in backends.NATIVE_DTYPES:
            raise Unsupported(self.name, str(problem.out.dtype))
        library = self.library(problem.out.device)
        has_bias = isinstance(problem, GroupedGemm) and problem.bias is not None
        can_batch = library.batches_biases or not has_bias
        if requested.batched and not can_batch:
            raise Unsupported(self.name, "batched=True with a bias on hipBLASLt")
        batched = can_batch if requested.batched is None else requested.batched
        traits = Traits(split_k=requested.split_k, batched=batched)
        if requested.split_k is not None:
            require_int("split_k", requested.split_k, 1, 2**31 - 1)
            if not library.splits_sums:
                raise Unsupported(self.name, f"split_k={requested.split_k} on hipBLASLt")
            if not machine.is_capturing(problem.out.device):  # only the library knows if it can
                self._multiply(unfused.without_activation(problem), traits, launch=False)
        return traits

    def candidates(self, problem: Gemm) -> list[Traits]:
        """The library's algorithms are timed within `run`, for each expert's bucket."""
        return [Traits(batched=False), self.plan(problem, Traits())]

    def run(self, problem: Gemm, traits: Traits) -> None:
        unfused.run(problem, lambda plain: self._multiply(plain, traits, launch=True))
        cpu.zero_idle_experts(problem)

    def library(self, device: torch.device) -> _core.GemmEngine:
        if device.type != "cuda":
            raise Unsupported(self.name, "tensors that are not on a GPU")
        return backends.load_gemm_engine(backends.platform_of(device))

    def _multiply(self, problem: Gemm, traits: Traits, launch: bool) -> None:
        device = problem.out.device
        library = self.library(device)
        seen, generation = _in_use.setdefault(library, {}), store.generation
        if seen.get(device) != generation:
            for record in store.algorithms(device):
                library.adopt(device.index or 0, *records.read_algorithm(record))
            seen[device] = generation
        tunes = settings.is_tuning() and launch and not machine.is_capturing(device)
        flush = machine.flush_buffer(device) if tunes else None
        options = traits.split_k or 0, bool(traits.batched), launch, flush
        try:
            unserved, tuned, rejected = library.run(
                problem, *options, backends.current_stream(device)
            )
        except RuntimeError as error:
            if isinstance(error, torch.OutOfMemoryError):  # for the workspace
                raise
            raise Error(str(error)) from error

        if tuned:
            store.add(device, "algorithms", itertools.starmap(records.algorithm_record, tuned))
        if rejected:
            settings.warn_once(f"the GEMM library rejects a loaded algorithm for {_name(problem)}")
        if unserved:
            if traits.split_k is not None:
                raise Unsupported(self.name, f"split_k={traits.split_k} for {_name(problem)}")
            settings.warn_once(
                f"the GEMM library has no algorithm for some row counts of {_name(problem)},"
                " so torch computes those, more slowly"
            )
            # In a wider type, where torch's switches for TF32 and 16-bit sums change nothing.
            wide = torch.float64 if problem.out.dtype is torch.float32 else torch.float32
            for operands in cpu.operands_by_expert(problem, set(unserved)):
                cpu.multiply_in(wide, *operands)


def statistics() -> list[int]:
    found = [library.statistics() for library in list(_in_use)]
    return [sum(each[field] for each in found) for field in range(5)]


def clear() -> None:
    for library in list(_in_use):
        library.clear()


def _name(problem: Gemm) -> str:
    _, outputs, inputs = problem.shape
    kind = f"{dtype_name(problem.out.dtype)} {problem.kind.replace('_', ' ')}"
    return f"{kind} GEMMs of {inputs} inputs and {outputs} outputs"
