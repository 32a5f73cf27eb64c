"""The entries of a plan file. Each reader raises a ValueError that says what is wrong."""

from collections.abc import Callable, Mapping

from ep import _core
from ep.gemm.engine import Traits
from ep.gemm.planning.cache import Entry, Plan
from ep.gemm.planning.plan_file import Record

_KINDS = [kind.name.lower() for kind in _core.Product]
_DTYPES = [dtype.name.lower() for dtype in _core.DType]

Check = Callable[[object], bool]


def _is_size(value: object) -> bool:
    return type(value) is int and 0 <= value < 1 << 62


def _is_count(value: object) -> bool:
    return type(value) is int and 0 < value < 1 << 31


def _is_flag(value: object) -> bool:
    return isinstance(value, bool)


_TRAITS: dict[str, Check] = {
    "tile": lambda value: (
        isinstance(value, list) and len(value) == 3 and all(map(_is_count, value))
    ),
    "warps": _is_count,
    "stages": _is_count,
    "scheduler": lambda value: isinstance(value, str),
    "padding": _is_flag,
    "split_k": _is_count,
    "cluster": _is_count,
    "batched": _is_flag,
}
# What every plan's GEMM has.
_PLAN_KEY: dict[str, Check] = {
    "kind": lambda value: value in _KINDS,
    "dtype": lambda value: isinstance(value, str),
    "experts": _is_count,
    "outputs": _is_size,
    "inputs": _is_size,
    "alignment": _is_count,
    "counts": lambda value: value in ("host", "device"),
    "rows": lambda value: type(value) is int and value > 0 and value.bit_count() == 1,
}
_LT_KEY: dict[str, Check] = {
    "kind": lambda value: value in _KINDS,
    "dtype": lambda value: value in _DTYPES,
    "bias": _is_flag,
    "alignment": _is_count,
    "inputs": _is_size,
    "outputs": _is_size,
    "x_stride": _is_size,
    "weights_stride": _is_size,
    "y_stride": _is_size,
    "expert_stride": _is_size,
    "batch": _is_count,
    "split_k": lambda value: value is None or _is_count(value),
    "rows": _is_size,
}


def plan_record(problem: Record, entry: Entry) -> Record:
    record = {"product": problem, **_choice_record(entry.plan)}
    if entry.static_plan is not None:
        record["static"] = _choice_record(entry.static_plan)
    return record


def _choice_record(plan: Plan) -> Record:
    traits = plan.traits.given()
    if plan.traits.tile is not None:
        traits["tile"] = list(plan.traits.tile)
    return {"engine": plan.name, "traits": traits}


def read_choice(record: object) -> tuple[str, Traits]:
    if not isinstance(record, dict) or not isinstance(record.get("engine"), str):
        raise ValueError("it names no engine")
    if not isinstance(traits := record.get("traits"), dict):
        raise ValueError("it has no traits")
    _require_fields(traits, _TRAITS)
    if "tile" in traits:
        traits = traits | {"tile": tuple(traits["tile"])}
    return record["engine"], Traits(**traits)


def algorithm_record(algorithm: _core.TunedAlgorithm) -> Record:
    key = algorithm.key
    named = {
        "kind": key.product.name.lower(),
        "dtype": key.dtype.name.lower(),
        "split_k": key.split_k or None,
    }
    problem = {name: named[name] if name in named else getattr(key, name) for name in _LT_KEY}
    return {"product": problem, "algorithm": bytes(algorithm.bytes).hex()}


def read_algorithm(record: Record, device: int = 0) -> _core.TunedAlgorithm:
    problem = dict(record["product"])
    _require_fields(problem, _LT_KEY)
    if missing := [name for name in _LT_KEY if name not in problem]:
        raise ValueError(f"it lacks {', '.join(missing)}")
    algorithm = _core.TunedAlgorithm()
    try:
        algorithm.bytes = list(bytes.fromhex(record["algorithm"]))
    except (KeyError, TypeError, ValueError):
        raise ValueError("its algorithm is not in hexadecimal digits") from None
    key = algorithm.key
    key.device, key.split_k = device, problem.pop("split_k") or 0
    key.product = _core.Product[problem.pop("kind").upper()]
    key.dtype = _core.DType[problem.pop("dtype").upper()]
    for name, value in problem.items():
        setattr(key, name, value)
    return algorithm


def check(table: str, record: Record) -> None:
    if table == "algorithms":
        read_algorithm(record)
        return
    _require_fields({name: record["product"].get(name) for name in _PLAN_KEY}, _PLAN_KEY)
    read_choice(record)
    if "static" in record:
        read_choice(record["static"])


def _require_fields(values: Record, checks: Mapping[str, Check]) -> None:
    for name, value in values.items():
        if name not in checks:
            raise ValueError(f"{name!r} is unknown to this release")
        if not checks[name](value):
            raise ValueError(f"{name} is {value!r}")
