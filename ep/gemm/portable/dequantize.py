"""From quantised weights to the rows' dtype: a tile within a GEMM, or all of them in a pass."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ep.gemm.portable.tiling import span
from ep.gemm.quantized import FP8_BLOCK, Fp8Weights, Quantized

_WIDTH = 32  # outputs of the pass's tile


def dequantize_all(weights: Quantized, out: Tensor) -> None:
    experts, outputs, inputs = out.shape
    group = 0 if isinstance(weights, Fp8Weights) else weights.group
    values = weights.values.view(torch.int32) if group else weights.values
    with torch.cuda.device_of(out):
        _dequantize_all[-(-inputs // FP8_BLOCK), -(-outputs // _WIDTH), experts](
            values, weights.scales, out, outputs, inputs, group, _WIDTH, FP8_BLOCK
        )


@triton.jit
def _dequantize_all(
    values: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    GROUP: tl.constexpr,  # of 4-bit weights, or 0
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    dtype: tl.constexpr = out.dtype.element_ty
    step, expert = tl.program_id(0), tl.program_id(2).to(tl.int64)
    own, terms = span(tl.program_id(1), WIDTH)[:, None], span(step, DEPTH)[None, :]
    lines, real = expert * outputs + own, (own < outputs) & (terms < inputs)
    if GROUP:
        words, groups = span(step, DEPTH // 8)[None, :], span(step, DEPTH // GROUP)[None, :]
        packed = tl.load(
            values + lines * (inputs // 8) + words, (own < outputs) & (words < inputs // 8)
        )
        has_group = (own < outputs) & (groups < inputs // GROUP)
        factors = tl.load(scales + lines * (inputs // GROUP) + groups, has_group)
        result = dequantize_nibbles(packed, factors, dtype, False)
    else:
        blocks = (expert * tl.cdiv(outputs, DEPTH) + own // DEPTH) * tl.cdiv(inputs, DEPTH) + step
        exact = dequantize_fp8(tl.load(values + lines * inputs + terms, real, 0.0), tl.float32)
        result = (exact * tl.load(scales + blocks, own < outputs)).to(dtype)
    tl.store(out + lines * inputs + terms, result, real)


@triton.jit
def dequantize_fp8(values: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    halves = values.to(tl.float16)
    if dtype == tl.bfloat16:
        # Exact, and unlike a conversion from f16 it runs at the full rate.
        bits = halves.to(tl.float32).to(tl.uint32, bitcast=True) >> 16
        result = bits.to(tl.uint16).to(dtype, bitcast=True)
    else:
        result = halves.to(dtype)
    return result


@triton.jit
def dequantize_nibbles(
    words: tl.tensor, scales: tl.tensor, dtype: tl.constexpr, NVIDIA: tl.constexpr
) -> tl.tensor:
    """From int32 [WIDTH, DEPTH / 8] and a scale for each of their groups to [WIDTH, DEPTH]."""
    if scales.dtype == tl.uint8:
        result = _dequantize_mxfp4(words, scales).to(dtype)
    else:
        result = _dequantize_int4(words, scales, NVIDIA and dtype != tl.float32)
    return result


@triton.jit
def _dequantize_mxfp4(words: tl.tensor, scales: tl.tensor) -> tl.tensor:
    WIDTH: tl.constexpr = words.shape[0]
    DEPTH: tl.constexpr = 8 * words.shape[1]
    GROUPS: tl.constexpr = scales.shape[1]
    nibbles = words[:, :, None] >> 4 * tl.arange(0, 8)[None, None, :]
    # In these bits of an f16, a value is 2 ** 14 too small.
    halves = ((nibbles & 7) << 9 | (nibbles & 8) << 12).to(tl.int16).to(tl.float16, bitcast=True)
    values = tl.reshape(halves.to(tl.float32) * 16384.0, (WIDTH, GROUPS, DEPTH // GROUPS))
    powers = (scales.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    return tl.reshape(values * powers[:, :, None], (WIDTH, DEPTH))


@triton.jit
def _dequantize_int4(words: tl.tensor, scales: tl.tensor, PAIRED: tl.constexpr) -> tl.tensor:
    WIDTH: tl.constexpr = words.shape[0]
    DEPTH: tl.constexpr = 8 * words.shape[1]
    GROUPS: tl.constexpr = scales.shape[1]
    dtype = scales.dtype
    if PAIRED:
        # In the lowest bits of BASE, a nibble adds to it. So two weights take one subtraction.
        BASE: tl.constexpr = 128 if dtype == tl.bfloat16 else 1024
        BITS: tl.constexpr = 0x43004300 if dtype == tl.bfloat16 else 0x64006400
        pairs = spread_byte(words[:, :, None], tl.arange(0, 4)[None, None, :], BITS)
        both = tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)).to(dtype, bitcast=True)
        steps = both - (BASE + 8)
    else:
        steps = ((words[:, :, None] >> 4 * tl.arange(0, 8)[None, None, :] & 15) - 8).to(tl.float32)
    weights = tl.reshape(steps, (WIDTH, GROUPS, DEPTH // GROUPS)) * scales[:, :, None]
    return tl.reshape(weights.to(dtype), (WIDTH, DEPTH))


@triton.jit
def spread_byte(words: tl.tensor, place: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """`(words >> 8 * place & 0xFF) * 0x1001 & 0x000F000F | BITS`, in three instructions."""
    return tl.inline_asm_elementwise(
        """{
        .reg .b32 byte;
        prmt.b32 byte, $1, 0, $2;
        mul.lo.u32 byte, byte, 0x1001;
        lop3.b32 $0, byte, 0x000F000F, $3, 0xEA;
        }""",
        "=r,r,r,r",
        [words, 0x4440 + place, tl.full((1, 1, 1), BITS, tl.int32)],
        dtype=tl.int32,
        is_pure=True,
        pack=1,
    )
