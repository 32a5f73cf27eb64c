"""The entry point that vLLM calls in each of its processes.

It is installed beside `ep`, since importing that adds hooks to torch and sets a libfabric variable.
"""

import os


def register() -> None:
    if os.environ.get("EP_VLLM", "") not in ("", "0"):
        from ep.compat.vllm import layers

        layers.register()
