"""Parses the command line and turns errors into messages."""

import argparse
import sys
from collections.abc import Sequence

import ep
from ep.cli.commands import bench, doctor, gemm, run, scale
from ep.testing.launch import EXIT_ERROR, EXIT_INTERRUPTED, print_error

_COMMANDS = {"run": run, "bench": bench, "scale": scale, "gemm": gemm, "doctor": doctor}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="ep", description=ep.__doc__)
    parser.add_argument("--version", action="version", version=f"ep {ep.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(start=module.start)
    options = parser.parse_args(argv)
    options.argv = list(sys.argv[1:] if argv is None else argv)
    try:
        return int(options.start(options))
    except ep.Error as error:
        print_error(error)
        return EXIT_ERROR
    except KeyboardInterrupt:
        print("ep: interrupted", file=sys.stderr)
        return EXIT_INTERRUPTED
