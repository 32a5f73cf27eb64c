"""The flags that several commands have, and what follows from them."""

import argparse
import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import ep
from ep.bench.bench import Report, Step
from ep.cli import output
from ep.testing.launch import EXIT_WRONG
from ep.testing.models import MODELS
from ep.testing.routing import GRANITE_PROSE, read_routing
from ep.testing.workload import Workload


def whole_number(text: str, low: int = 1) -> int:
    if not text.isdecimal() or int(text) < low:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least {low}")
    return int(text)


def output_file(text: str) -> Path:
    """Checked at the start, so that a long run is not lost to a mistyped folder."""
    path = Path(os.path.expanduser(text))
    if path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"{text!r} is not a file in a folder that exists")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"{text!r} cannot be written")
    return path


def add_common(parser: argparse.ArgumentParser, ranks_default: str | None) -> None:
    add = parser.add_argument
    if ranks_default:
        text = f"ranks to start, unless under a launcher (default: {ranks_default})"
        add("--ranks", type=whole_number, help=text)
    add("--device", choices=("cpu", "cuda"), help="default: cuda (also for AMD) if there is a GPU")
    add("--json", type=output_file, metavar="FILE", help="also write the results")


def add_workload(parser: argparse.ArgumentParser, model: str, tokens: str) -> None:
    add, shapes = parser.add_argument, f"the layer's shape: {', '.join(MODELS)}"
    add("--model", choices=MODELS, metavar="NAME", help=f"{shapes} (default: {model})")
    add("--tokens", type=whole_number, help=f"per rank (default: {tokens})")
    add("--dtype", choices=("bfloat16", "float16", "float32"), default="bfloat16")
    text = "an .npz file with topk_idx and topk_weights, or 'uniform'"
    add("--routing", metavar="FILE", help=f"{text} (default: for granite-1b, a recording)")


def add_benchmark(parser: argparse.ArgumentParser, tokens: str) -> None:
    add_workload(parser, "deepseek-v3 on a GPU, else qwen3-30b", tokens)
    for size in ("--hidden", "--experts"):
        parser.add_argument(size, type=whole_number, help="in place of the model's")
    parser.add_argument("--sms", type=whole_number, help="SMs (on the CPU, threads) a rank")
    add_plot(parser)


def add_plot(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--plot", type=output_file, metavar="FILE", help="also draw a chart")


def add_replicas(parser: argparse.ArgumentParser, use: str) -> None:
    count, text = functools.partial(whole_number, low=0), "copies of busy experts on each rank"
    parser.add_argument("--replicas", type=count, default=0, metavar="N", help=f"{text}, {use}")


def device_of(options: argparse.Namespace) -> str:
    # Counting, unlike is_available(), leaves the driver alone until MPS has been started.
    return str(options.device or ("cuda" if torch.cuda.device_count() else "cpu"))


def default_ranks(device: str, on_one_device: int) -> int:
    gpus = torch.cuda.device_count() if device == "cuda" else 0
    return gpus if gpus > 1 else on_one_device


def workload_of(options: argparse.Namespace, name: str, tokens: int) -> Workload:
    name, max_nodes = options.model or name, getattr(options, "max_nodes", None)
    sizes = {size: getattr(options, size, None) for size in ("hidden", "experts")}
    model = MODELS[name]._replace(**{size: value for size, value in sizes.items() if value})
    if model.experts < model.top_k:
        raise ep.InputError(f"--experts is {model.experts}; {name} needs {model.top_k} or more")
    source = options.routing or (GRANITE_PROSE if name == "granite-1b" and not max_nodes else None)
    recording = None
    if source and source != "uniform":
        if max_nodes:
            raise ep.InputError(
                f"--routing is {source!r}, a recording that --max-nodes cannot change; leave one"
                " of them out"
            )
        recording = (path := Path(os.path.expanduser(source))), read_routing(path, model)
    dtype = getattr(torch, options.dtype)
    return Workload(model, options.tokens or tokens, dtype, name, recording, max_nodes)


def job(
    options: argparse.Namespace,
    measure: Callable[[ep.Group, Step], Report],
    show: Callable[[Report], None],
    plot: Callable[[Report, Path], None] | None = None,
) -> Callable[[ep.Group], int]:
    """What each rank does. Rank 0 shows the report, and writes the files."""
    return functools.partial(_job, options, measure, show, plot)


def _job(options: argparse.Namespace, measure: Any, show: Any, plot: Any, group: ep.Group) -> int:
    with output.progress(group) as step:
        report = measure(group, step)
    if group.rank == 0:
        show(report)
        output.write_json(options.json, report)
        if plot and options.plot:
            plot(report, options.plot)
    return EXIT_WRONG if report["right"] is False else 0
