"""The entries of a plan file. Each reader raises a ValueError that says what is wrong."""

from collections.abc import Callable, Container
from typing import Any

from torch import Tensor

from ep import _core
from ep.gemm.engine import Traits, typical_rows
from ep.gemm.planning.plan_file import Record
from ep.gemm.planning.registry import Plan
from ep.gemm.problems import Gemm, GroupedGemm, dtype_name
from ep.gemm.quantized import Fp8Weights, Int4Weights

_Check = Callable[[Any], bool]


def _of_type(kind: type, choices: Container[Any] | None = None) -> _Check:
    return lambda value: type(value) is kind and (choices is None or value in choices)


_is_size, _is_count = _of_type(int, range(1 << 62)), _of_type(int, range(1, 1 << 31))
_is_kind = _of_type(str, [kind.name.lower() for kind in _core.GemmKind])
_TRAITS: dict[str, _Check] = {
    "tile": lambda value: type(value) is list and len(value) == 3 and all(map(_is_count, value)),
    "scheduler": _of_type(str),
    **dict.fromkeys(("warps", "stages", "split_k", "cluster"), _is_count),
    **dict.fromkeys(("padding", "batched"), _of_type(bool)),
}
# What every plan's key has.
_PLAN_KEY: dict[str, _Check] = {
    "kind": _is_kind,
    "dtype": _of_type(str),
    **dict.fromkeys(("experts", "alignment"), _is_count),
    **dict.fromkeys(("outputs", "inputs"), _is_size),
    "counts": _of_type(str, ("host", "device")),
    "rows": _of_type(int, [1 << power for power in range(63)]),
}
# In the order of `Fields` in csrc/bindings/lt.cpp.
_ALGORITHM_KEY: dict[str, _Check] = {
    "kind": _is_kind,
    "dtype": _of_type(str, [dtype.name.lower() for dtype in _core.DType]),
    "bias": _of_type(bool),
    "alignment": _is_count,
    **dict.fromkeys(("inputs", "outputs"), _is_size),
    **dict.fromkeys(("x_stride", "weights_stride", "y_stride", "expert_stride"), _is_size),
    "batch": _is_count,
    "split_k": lambda value: value is None or _is_count(value),
    "rows": _is_size,
}


def describe(problem: Gemm, forced: str | None, requested: Traits) -> Record:
    """A plan's key. Unlike in the cache's, strides count only by their alignment."""
    key: Record = {"kind": problem.kind, "dtype": dtype_name(problem.out.dtype)}
    key |= zip(("experts", "outputs", "inputs"), problem.shape, strict=True)
    operands = problem.matrices
    if not isinstance(problem.x, Tensor):
        key["x"] = "fp8"
    if isinstance(problem, GroupedGemm):
        weights = problem.weights
        if isinstance(weights, Int4Weights):
            key["weights"] = f"int4/{weights.group}"
        elif not isinstance(weights, Tensor):
            key["weights"] = "fp8" if isinstance(weights, Fp8Weights) else "mxfp4"
        if problem.bias is not None:
            key["bias"] = True
            operands.append(problem.bias)
        if (activation := problem.activation) is not None:
            key["activation"] = activation.kind + "/interleaved" * activation.interleaved
        if problem.preactivation is not None:
            key["preactivation"] = "read" if problem.backward else "written"
    key["alignment"] = min(map(_alignment, operands))
    key["counts"] = "device" if problem.groups.host_counts is None else "host"
    key["rows"] = typical_rows(problem)
    if forced is not None:
        key["forced"] = forced
    if given := requested.given():
        key["wishes"] = given
    return key


def _alignment(tensor: Tensor) -> int:
    bits = 16 | tensor.data_ptr()
    for stride in set(tensor.stride()) - {1}:
        bits |= stride * tensor.itemsize
    return bits & -bits


def choice_record(plan: Plan) -> Record:
    traits = {k: list(v) if isinstance(v, tuple) else v for k, v in plan.traits.given().items()}
    static = {} if plan.static is None else {"static": choice_record(plan.static)}
    return {"engine": plan.name, "traits": traits, **static}


def read_choice(record: object) -> tuple[str, Traits]:
    if not isinstance(record, dict) or not isinstance(record.get("engine"), str):
        raise ValueError("it names no engine")
    if not isinstance(traits := record.get("traits"), dict):
        raise ValueError("it has no traits")
    _require_fields(traits, _TRAITS)
    if "tile" in traits:
        traits = traits | {"tile": tuple(traits["tile"])}
    return record["engine"], Traits(**traits)


def algorithm_record(fields: tuple[Any, ...], algorithm: bytes) -> Record:
    key = dict(zip(_ALGORITHM_KEY, fields, strict=True))
    key |= {name: key[name].name.lower() for name in ("kind", "dtype")}
    return {"product": key | {"split_k": key["split_k"] or None}, "algorithm": algorithm.hex()}


def read_algorithm(record: Record) -> tuple[tuple[Any, ...], bytes]:
    key = dict(record["product"])
    _require_fields(key, _ALGORITHM_KEY)
    if missing := [name for name in _ALGORITHM_KEY if name not in key]:
        raise ValueError(f"it lacks {', '.join(missing)}")
    key["kind"], key["dtype"] = (
        _core.GemmKind[key["kind"].upper()],
        _core.DType[key["dtype"].upper()],
    )
    key["split_k"] = key["split_k"] or 0
    try:
        return tuple(key[name] for name in _ALGORITHM_KEY), bytes.fromhex(record["algorithm"])
    except (KeyError, TypeError, ValueError):
        raise ValueError("its algorithm is not in hexadecimal digits") from None


def check(table: str, record: Record) -> None:
    if table == "algorithms":
        read_algorithm(record)
        return
    _require_fields({name: record["product"].get(name) for name in _PLAN_KEY}, _PLAN_KEY)
    read_choice(record)
    if "static" in record:
        read_choice(record["static"])


def _require_fields(values: Record, checks: dict[str, _Check]) -> None:
    for name, value in values.items():
        if name not in checks:
            raise ValueError(f"{name!r} is unknown to this release")
        if not checks[name](value):
            raise ValueError(f"{name} is {value!r}")
