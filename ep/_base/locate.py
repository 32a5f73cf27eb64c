"""Finds the compiled part of ep where a clone's source folder hides the installed package."""

import pkgutil
import sys
from importlib.util import find_spec

if find_spec("ep._core") is None:
    ep = sys.modules["ep"]
    ep.__path__ = pkgutil.extend_path(ep.__path__, "ep")
    if find_spec("ep._core") is None:
        raise ImportError(
            f"{ep.__path__[0]} holds ep's source, and this Python has no build of it. In the"
            " folder above, run `pip install .`, or `make build` and then use .venv/bin/python"
        )
