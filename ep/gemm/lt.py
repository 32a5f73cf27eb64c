"""The engine for counts that the host knows: cuBLASLt or hipBLASLt, expert by expert."""

import functools
import itertools

import torch
from torch import Tensor

from ep import _core
from ep._base import backends
from ep._base.errors import Error, require_int
from ep.gemm.cpu import spans
from ep.gemm.engine import Traits, Unsupported
from ep.gemm.planning import machine, notes, records
from ep.gemm.planning.settings import settings
from ep.gemm.planning.store import store
from ep.gemm.problems import Gemm, GroupedGemm, WeightGradient
from ep.gemm.unfused import run_unfused

# The libraries that have been used, and for each device the store's generation that they have seen.
_in_use: dict[_core.GemmEngine, dict[torch.device, int]] = {}


class LtEngine:
    name = "lt"

    def plan(self, problem: Gemm, requested: Traits) -> Traits:
        requested.require_only(self.name, "split_k", "batched")
        if problem.groups.host_counts is None:
            raise Unsupported(self.name, "counts that stay on the device, as in static calls")
        if isinstance(problem, GroupedGemm) and not isinstance(problem.weights, Tensor):
            raise Unsupported(self.name, "quantised weights")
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
            if not machine.is_capturing(problem.out.device):
                self._run(problem, traits, launch=False)  # only the library knows if it can
        return traits

    def candidates(self, problem: Gemm) -> list[Traits]:
        """The library's algorithms are timed within `run`, for each expert's bucket."""
        return [Traits(batched=False), self.plan(problem, Traits())]

    def run(self, problem: Gemm, traits: Traits) -> None:
        self._run(problem, traits, launch=True)

    def library(self, device: torch.device) -> _core.GemmEngine:
        if device.type != "cuda":
            raise Unsupported(self.name, "tensors that are not on a GPU")
        return backends.load_gemm_engine(backends.platform_of(device))

    def _run(self, problem: Gemm, traits: Traits, launch: bool) -> None:
        if isinstance(problem, WeightGradient):
            self._multiply(problem, traits, launch)
            if launch:
                _zero_idle_experts(problem)
        elif launch or problem.activation is None:
            run_unfused(problem, functools.partial(self._multiply, traits=traits, launch=launch))
        else:
            sums = problem.out.new_empty((len(problem.out), problem.weights.shape[1]))
            plain = GroupedGemm(problem.x, problem.weights, problem.groups, sums, problem.bias)
            self._multiply(plain, traits, launch)

    def _multiply(self, problem: Gemm, traits: Traits, launch: bool) -> None:
        device = problem.out.device
        library = self.library(device)
        _share_algorithms(library, device)
        gemm, _operands = _describe(problem)  # copies among them must outlive the launch
        gemm.shape.split_k, gemm.batched = traits.split_k or 0, bool(traits.batched)
        gemm.launch = launch
        # torch's allocator gives no two streams or graphs the same block at once.
        workspace = torch.empty(_core.GEMM_WORKSPACE_BYTES, dtype=torch.uint8, device=device)
        gemm.workspace = workspace.data_ptr()
        if settings.tuning and launch and not machine.is_capturing(device):
            flush = machine.flush_buffer(device)
            gemm.tune, gemm.flush, gemm.flush_bytes = True, flush.data_ptr(), len(flush)
        try:
            outcome = library.run(gemm, backends.current_stream(device))
        except RuntimeError as error:
            raise Error(str(error)) from error

        if tuned := outcome.tuned:
            store.add(device, "algorithms", map(records.algorithm_record, tuned))
        if outcome.rejected:
            notes.note_once(f"the GEMM library rejects a loaded algorithm for {_name(gemm)}")
        if unserved := outcome.unserved:
            if traits.split_k is not None:
                raise Unsupported(self.name, f"split_k={traits.split_k} for {_name(gemm)}")
            notes.note_once(
                f"the GEMM library has no algorithm for some row counts of {_name(gemm)},"
                " so torch computes those, more slowly"
            )
            _multiply_in_torch(problem, set(unserved))


def statistics() -> list[int]:
    found = [library.statistics() for library in list(_in_use)]
    names = ("plans", "hits", "queries", "misses", "timings")
    return [sum(getattr(each, name) for each in found) for name in names]


def clear() -> None:
    for library in list(_in_use):
        library.clear()


def _share_algorithms(library: _core.GemmEngine, device: torch.device) -> None:
    seen, generation = _in_use.setdefault(library, {}), store.generation
    if seen.get(device) != generation:
        for record in store.algorithms(device):
            library.adopt(records.read_algorithm(record, device.index or 0))
        seen[device] = generation


def _describe(problem: Gemm) -> tuple[_core.ExpertGemm, tuple[Tensor, ...]]:
    gemm = _core.ExpertGemm()
    shape = gemm.shape
    if isinstance(problem, WeightGradient):
        shape.product = _core.Product.WEIGHT_GRADIENT
        x, weights, y = _apart(problem.x), problem.out, _apart(problem.grad)
    else:
        assert isinstance(problem.x, Tensor) and isinstance(problem.weights, Tensor)
        x, weights, y = _apart(problem.x), problem.weights, problem.out
        if problem.transposed:
            shape.product, weights = _core.Product.TRANSPOSED, weights.mT
        weights = _apart(weights)
        if problem.bias is not None:
            gemm.bias = problem.bias.data_ptr()
    shape.device, shape.dtype = y.device.index or 0, backends.NATIVE_DTYPES[y.dtype]
    shape.inputs, shape.outputs, shape.expert_stride = x.shape[1], y.shape[1], weights.stride(0)
    shape.x_stride, shape.weights_stride, shape.y_stride = map(_leading_stride, (x, weights, y))
    gemm.x, gemm.weights, gemm.y = x.data_ptr(), weights.data_ptr(), y.data_ptr()
    assert problem.groups.host_counts is not None
    gemm.counts = problem.groups.host_counts
    return gemm, (x, weights, y)


def _apart(matrix: Tensor) -> Tensor:
    """The library takes no rows that overlap, as those of an expanded tensor do."""
    return matrix if matrix.stride(-2) >= matrix.shape[-1] else matrix.contiguous()


def _leading_stride(matrix: Tensor) -> int:
    return max(matrix.stride(-2), matrix.shape[-1])  # a single row may claim any


def _name(gemm: _core.ExpertGemm) -> str:
    shape = gemm.shape
    kind = shape.product.name.lower().replace("_", " ")
    return (
        f"{shape.dtype.name.lower()} {kind} GEMMs of {shape.inputs} inputs and"
        f" {shape.outputs} outputs"
    )


def _zero_idle_experts(problem: WeightGradient) -> None:
    first = 0
    for is_busy, run in itertools.groupby(problem.groups.host_counts or (), key=bool):
        end = first + len(list(run))
        if not is_busy:
            problem.out[first:end].zero_()
        first = end


def _multiply_in_torch(problem: Gemm, experts: set[int]) -> None:
    """In a wider type, where torch's switches for TF32 and 16-bit sums change nothing."""
    wide = torch.float64 if problem.out.dtype is torch.float32 else torch.float32
    with torch.autocast(problem.out.device.type, enabled=False):
        for expert, rows in spans(problem.groups.host_counts):
            if expert not in experts:
                continue
            assert isinstance(problem.x, Tensor)
            x = problem.x[rows].to(wide)
            if isinstance(problem, WeightGradient):
                problem.out[expert] = problem.grad[rows].to(wide).T @ x
            else:
                assert isinstance(problem.weights, Tensor)
                sums = x @ problem.weights[expert].to(wide).T
                problem.out[rows] = sums if problem.bias is None else sums + problem.bias[expert]
