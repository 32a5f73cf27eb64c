"""From tiles of quantised weights to the rows' dtype. Device code."""

import triton
import triton.language as tl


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
def dequantize_int4(words: tl.tensor, scales: tl.tensor, PAIRED: tl.constexpr) -> tl.tensor:
    """From int32 [WIDTH, DEPTH / 8] and a scale for each of their groups to [WIDTH, DEPTH]."""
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
