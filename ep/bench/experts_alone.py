"""The GEMMs of a layer's two passes, on rows that are in place and in expert layout."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ep.gemm import ffn, fp8_ffn
from ep.gemm.fp8_ffn import Recipe
from ep.gemm.problems import Groups
from ep.gemm.quantized import Fp8Rows


@dataclass
class ExpertsAlone:
    """With a `recipe`, rows and gradients are packed FP8 ones, as the exchange delivers them."""

    network: ffn.Network
    groups: Groups
    recipe: Recipe | None = None
    engine: str | None = None
    sms: int | None = None

    def forward(self, x: Tensor | Fp8Rows, out: Tensor, keep: bool = False) -> Tensor | None:
        options: Any = {"keep_preactivation": keep, "engine": self.engine, "sms": self.sms}
        if self.recipe is None:
            return ffn.feed_forward(x, self.network, self.groups, out, **options)
        if isinstance(x, Tensor):
            x = Fp8Rows.of_packed(x, out.shape[1], self.recipe.fp8)
        return fp8_ffn.feed_forward(x, self.network, self.groups, out, self.recipe, **options)

    def steps(self) -> ffn.Backward:
        how = *self.network[:3], self.groups, None, self.engine, self.sms
        if self.recipe is None:
            return ffn.Backward(*how)
        return fp8_ffn.Backward(*how, recipe=self.recipe)

    def both_passes(self, x: Tensor, grad: Tensor, out: Tensor, inner: Tensor) -> None:
        """Leaves the rows' gradient in `out`. `inner` stands for a kept activation."""
        kept, steps = self.forward(x, out, keep=True), self.steps()
        assert kept is not None
        steps.of_down(grad, inner)
        before = steps.through_down(grad, kept, None, for_down=False, for_weights=False)[0]
        steps.of_up(before, x)
        steps.through_up(before, out)
