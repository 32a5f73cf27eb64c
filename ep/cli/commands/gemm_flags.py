"""The flags of `ep gemm`, which of them go together, and the GEMMs that they describe."""

import argparse
import dataclasses
import functools
import os
from pathlib import Path

import torch

from ep import _core
from ep._base.errors import InputError, require_int
from ep.bench.gemm.model import Layer
from ep.bench.gemm.single import Single
from ep.cli.options import add_common, whole_number
from ep.gemm.activations import KINDS
from ep.gemm.code_object_engine import LAYOUTS
from ep.gemm.engine import Traits
from ep.gemm.quantized import INT4_GROUPS
from ep.nn.formats import FORMATS
from ep.testing.models import MODELS
from ep.testing.operands import INITS, Types, ragged_counts

SIZE = 1024
TOKENS = (128, 4096)
_FLOATS = {"bf16": "bfloat16", "f16": "float16", "f32": "float32"}
_EPILOGUE = ("bias", *KINDS, "interleaved", "preactivation", "backward")
_TRAITS = tuple(field.name for field in dataclasses.fields(Traits))
_OF_A_GEMM = ("m", "n", "k", "experts", "counts", "layout", "lda", "ldb", "ldc", "epilogue")
OF_A_KERNEL = ("grid", "block", "shared_bytes")
_count = functools.partial(whole_number, low=0)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("one GEMM").add_argument
    add("--m", type=whole_number, help=f"an expert's rows, on average (default: {SIZE})")
    add("--n", type=whole_number, help=f"the weights' outputs (default: {SIZE})")
    add("--k", type=whole_number, help=f"the weights' inputs (default: {SIZE})")
    add("--experts", type=whole_number, help="default: 1")
    add("--counts", type=_counts, help="equal (the default), ragged, or rows such as 0,1,0,17")
    add("--layout", choices=LAYOUTS, help="default: forward")
    add("--lda", type=whole_number, help="the leading stride of the rows")
    add("--ldb", type=whole_number, help="that of the weights, or of the rows' gradient")
    add("--ldc", type=whole_number, help="that of the result")
    add("--epilogue", nargs="+", choices=_EPILOGUE, metavar="PART", help=", ".join(_EPILOGUE))
    add("--init", choices=INITS, help="default: uniform")
    add("--sparse", action="store_true", help="prune to 2:4, and run the vendor's sparse library")

    add = parser.add_argument_group("a model's GEMMs").add_argument
    add("--model", choices=MODELS, metavar="NAME", help=", ".join(MODELS))
    tokens = " ".join(map(str, TOKENS))
    add("--tokens", type=whole_number, nargs="+", help=f"per rank (default: {tokens})")
    add("--only", choices=("inference", "training"), help="default: both")
    add("--precision", choices=("fp8",), help="as for ep.Experts")

    add = parser.add_argument_group("types").add_argument
    floats = tuple(_FLOATS.values())
    add("--dtype", type=_long_name, choices=(*floats, *FORMATS), default="bfloat16")
    add("--row-dtype", type=_long_name, choices=(*floats, "fp8"), help="with quantised weights")
    add("--group-size", type=int, choices=INT4_GROUPS, help="of int4's scales (default: 128)")

    add = parser.add_argument_group("engines").add_argument
    add(
        "--engine",
        nargs="+",
        action="extend",
        metavar="NAME",
        help="cpu, lt, triton, wgmma or grouped (default: the plan cache's choice)",
    )
    add("--kernel", nargs=2, metavar=("FILE", "SYMBOL"), help="a code object, as an engine")
    add("--grid", type=whole_number, help="its blocks (default: one for each SM)")
    add("--block", type=whole_number, help="its threads a block (default: 256)")
    add("--shared-bytes", type=_count, help="its dynamic shared memory")
    add(
        "--static",
        action=argparse.BooleanOptionalAction,
        help="the counts are on the device alone (default: no; with --model, both ways)",
    )
    add("--tune", action="store_true", help="time all candidates, and keep the fastest")
    add("--plans", metavar="FILE", help="the plan file (default: EP_GEMM_PLANS)")

    add = parser.add_argument_group("traits (default: the engine's choice)").add_argument
    add("--tile", type=_tile, metavar="MxNxK")
    add("--warps", type=whole_number)
    add("--stages", type=whole_number, help="the pipeline's depth")
    add("--scheduler", choices=("tiles", "persistent", "dynamic"))
    add("--padding", action=argparse.BooleanOptionalAction, help="tiles may hang over the edges")
    add("--split-k", type=whole_number, help="parts of each sum")
    add("--cluster", type=whole_number, help="blocks that share their loads")
    add("--batched", action=argparse.BooleanOptionalAction, help="one call for equal counts")

    add = parser.add_argument_group("measuring").add_argument
    switch = functools.partial(add, action=argparse.BooleanOptionalAction, default=True)
    switch("--verify", help="against f64 (default: yes)")
    add("--warmup", type=_count, default=2, help="calls before the timing (default: 2)")
    add("--repeats", type=whole_number, help="calls in a sample (default: 10, or fewer slow ones)")
    switch("--graph", help="on a GPU, leave the host's time out (default: yes)")
    add_common(parser, "1; with --model, the layer's ranks, one for each GPU")


def require_consistent(options: argparse.Namespace) -> None:
    """No flag is ignored in silence."""

    def refuse(names: tuple[str, ...], reason: str) -> None:
        for name in names:
            value = getattr(options, name)
            if value is not None and (name != "sparse" or value):
                raise InputError(f"--{name.replace('_', '-')} {reason}")

    path = plan_file(options)
    if options.model:
        refuse((*_OF_A_GEMM, "init", "sparse", *_TRAITS), "is for one GEMM, not for --model")
        if options.tune and path is None:
            raise InputError("--model with --tune needs a file: give --plans, or set EP_GEMM_PLANS")
    else:
        refuse(("tokens", "only", "precision"), "needs --model")
    if options.tune and options.sparse and not (options.engine or options.kernel):
        raise InputError("--tune with --sparse needs --engine; the sparse library is not tuned")
    if not options.kernel:
        refuse(OF_A_KERNEL, "needs --kernel")
    if options.dtype != "int4":
        refuse(("group_size",), "needs --dtype int4")
    if options.dtype not in FORMATS and options.row_dtype != options.dtype:
        refuse(
            ("row_dtype",), "needs --dtype fp8, int4 or mxfp4; other weights have the rows' type"
        )
    if options.plans is not None:
        if not os.path.basename(options.plans) or os.path.isdir(path or ""):
            raise InputError(f"--plans is {options.plans!r}; it must name a file")
        if not options.tune and not os.path.isfile(path or ""):
            raise InputError(f"--plans is {options.plans!r}, which is no file; --tune makes one")
    if path and options.json and os.path.realpath(path) == os.path.realpath(options.json):
        raise InputError(f"--json is {str(options.json)!r}, the plan file; it must be another")


def plan_file(options: argparse.Namespace) -> Path | None:
    name = os.environ.get("EP_GEMM_PLANS") if options.plans is None else options.plans
    return Path(os.path.expanduser(name)) if name else None


def traits(options: argparse.Namespace) -> Traits:
    return Traits(**{name: getattr(options, name) for name in _TRAITS})


def single(options: argparse.Namespace) -> Single:
    counts = options.counts
    if not isinstance(counts, list):
        experts = require_int("--experts", options.experts or 1, 1, 1 << 20)
        m = require_int("--m", options.m or SIZE, 1, 2**31 - 1)
        counts = ragged_counts(experts, experts * m) if counts == "ragged" else [m] * experts
    elif options.m is not None or options.experts not in (None, len(counts)):
        raise InputError("--counts lists each expert's rows, so leave out --m and --experts")
    return Single(
        types=_types(options),
        counts=counts,
        n=options.n or SIZE,
        k=options.k or SIZE,
        layout=options.layout or "forward",
        epilogue=tuple(dict.fromkeys(options.epilogue or ())),
        strides=(options.lda, options.ldb, options.ldc),
        init=options.init or "uniform",
        static=bool(options.static),
        sparse=options.sparse,
    )


def layer(options: argparse.Namespace, ranks: int) -> Layer:
    if (types := _types(options)).weights and options.only == "training":
        raise InputError(f"no engine supports training with {types.weights} weights")
    if options.precision and (types.weights not in (None, "fp8") or types.fp8_rows):
        raise InputError("--precision casts plain rows, and plain or fp8 weights; give no others")
    only = "inference" if types.weights else options.only
    return Layer(
        name=options.model,
        model=MODELS[options.model],
        types=types,
        ranks=require_int("--ranks", ranks, 1, _core.MAX_RANKS),
        tokens=tuple(dict.fromkeys(options.tokens or TOKENS)),
        training=(False, True) if only is None else (only == "training",),
        static=(False, True) if options.static is None else (options.static,),
        precision=options.precision,
    )


def _types(options: argparse.Namespace) -> Types:
    if options.dtype not in FORMATS:
        return Types(getattr(torch, options.dtype))
    if (fp8_rows := options.row_dtype == "fp8") and options.dtype != "fp8":
        raise InputError(f"no engine supports fp8 rows with {options.dtype} weights")
    dtype = getattr(torch, "bfloat16" if fp8_rows else options.row_dtype or "bfloat16")
    return Types(dtype, options.dtype, options.group_size or 128, fp8_rows)


def _long_name(text: str) -> str:
    return _FLOATS.get(text, text)


def _counts(text: str) -> str | list[int]:
    if text in ("equal", "ragged"):
        return text
    parts = [part.strip() for part in text.split(",")]
    if not all(part.isdecimal() for part in parts) or not any(map(int, parts)):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not equal, ragged, or whole numbers such as 0,1,0,17 that are not all 0"
        )
    return list(map(int, parts))


def _tile(text: str) -> tuple[int, ...]:
    sizes = text.lower().split("x")
    if len(sizes) != 3:
        raise argparse.ArgumentTypeError(f"{text!r} is not three sizes, such as 128x256x64")
    return tuple(map(whole_number, sizes))
