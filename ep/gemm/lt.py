"""The GPU's engine for counts that the host knows: cuBLASLt or hipBLASLt, expert by expert."""

import warnings

import torch

from ep import _core, backends
from ep.errors import Error
from ep.gemm.looped import LoopedEngine


class LtEngine(LoopedEngine):
    """The bias gradient is no product, and stays with torch."""

    def linear(
        self, x: torch.Tensor, weights: torch.Tensor, bias: torch.Tensor | None, out: torch.Tensor
    ) -> None:
        if weights.numel() == 0:  # the library rejects an empty matrix
            super().linear(x, weights, bias, out)
        else:
            self._run(_core.Product.FORWARD, x, weights, out, bias)

    def input_gradient(self, grad: torch.Tensor, weights: torch.Tensor, out: torch.Tensor) -> None:
        if weights.numel() == 0:
            super().input_gradient(grad, weights, out)
        else:
            self._run(_core.Product.INPUT_GRADIENT, out, weights, grad)

    def weight_gradient(self, grad: torch.Tensor, x: torch.Tensor, out: torch.Tensor) -> None:
        self._clear_empty(out)
        self._run(_core.Product.WEIGHT_GRADIENT, x, out, grad)

    def _run(
        self,
        product: _core.Product,
        x: torch.Tensor,
        weights: torch.Tensor,
        y: torch.Tensor,
        bias: torch.Tensor | None = None,
    ) -> None:
        gemm = _core.ExpertGemm()
        gemm.product = product
        gemm.device = x.device.index
        gemm.dtype = backends.NATIVE_DTYPES[x.dtype]
        gemm.outputs, gemm.inputs = weights.shape[1:]
        gemm.x = x.data_ptr()
        gemm.weights = weights.data_ptr()
        gemm.y = y.data_ptr()
        gemm.bias = 0 if bias is None else bias.data_ptr()
        gemm.counts = self._counts
        engine = backends.load_gemm_engine(backends.platform_of(x.device))
        try:
            misses = engine.run(gemm, backends.current_stream(x.device))
        except RuntimeError as error:
            raise Error(str(error)) from error
        if misses:
            warnings.warn(
                f"ep: the GEMM library offers no algorithm for some row counts of {x.dtype} weights"
                f" {list(weights.shape[1:])}, so it will choose on every call, which is slower",
                RuntimeWarning,
                stacklevel=2,
            )
