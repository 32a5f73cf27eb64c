"""The flags that several commands have."""

import argparse
import os
from pathlib import Path

from ep.cli.models import MODELS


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


def add_rank_arguments(parser: argparse.ArgumentParser, ranks_default: str) -> None:
    parser.add_argument(
        "--ranks",
        type=whole_number,
        help=f"ranks to start, unless under a launcher (default: {ranks_default})",
    )
    add_device_arguments(parser)


def add_device_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device", choices=("cpu", "cuda"), help="default: cuda (also for AMD) if there is a GPU"
    )
    parser.add_argument("--json", type=output_file, metavar="FILE", help="also write the results")


def add_workload_arguments(parser: argparse.ArgumentParser, model: str, tokens: str) -> None:
    parser.add_argument(
        "--model",
        choices=MODELS,
        metavar="NAME",
        help=f"the layer's shape: {', '.join(MODELS)} (default: {model})",
    )
    parser.add_argument("--tokens", type=whole_number, help=f"per rank (default: {tokens})")
    parser.add_argument("--dtype", choices=("bfloat16", "float16", "float32"), default="bfloat16")
    parser.add_argument(
        "--routing",
        metavar="FILE",
        help="an .npz file with topk_idx and topk_weights, or 'uniform' (default: the recorded"
        " routing for granite-1b, else uniform)",
    )
