"""The routed experts of some open models."""

from typing import NamedTuple


class Model(NamedTuple):
    hidden: int
    intermediate: int
    experts: int
    top_k: int
    activation: str = "swiglu"  # one of those with a gate
    bias: bool = False

    @property
    def weights_per_expert(self) -> int:
        return 3 * self.hidden * self.intermediate


MODELS = {
    "granite-1b": Model(1024, 512, 32, 8),
    "olmoe": Model(2048, 1024, 64, 8),
    "qwen3-30b": Model(2048, 768, 128, 8),
    "qwen3-next": Model(2048, 512, 512, 10),
    "gpt-oss-120b": Model(2880, 2880, 128, 4, "clamped_glu", bias=True),
    "mixtral-8x7b": Model(4096, 14336, 8, 2),
    "qwen3-235b": Model(4096, 1536, 128, 8),
    "glm-4.5": Model(5120, 1536, 160, 8),
    "deepseek-v3": Model(7168, 2048, 256, 8),
    "kimi-k2": Model(7168, 2048, 384, 8),
}
