"""Every cast of `ep.gemm.casts`, on operands with outliers, zeros and ragged edges."""

import itertools

import torch
from cases import expected_columns, groups_of

from ep.exchange.fp8 import weights_dtype
from ep.gemm import casts
from ep.gemm.problems import spans
from ep.gemm.quantized import Fp8Columns, Fp8Rows, Fp8Weights

COUNTS, SURPLUS = (0, 130, 1, 0, 128, 77), 140
WIDTHS = (272, 200, 131)  # rows that are aligned in all types, in some, and in none


def awkward(*shape, dtype, seed=0):
    """Rows from 1e-12 to 1e4, some outliers, and a block of zeros."""
    random = torch.Generator().manual_seed(seed)
    values = torch.randn(shape, generator=random)
    values *= 10.0 ** torch.randint(-12, 2, (*shape[:-1], 1), generator=random)
    values *= 1 + 999 * (torch.rand(shape, generator=random) < 0.002)
    values[..., :128, 128:] = 0
    return values.to(dtype)


def assert_same(found, expected, part=slice(None)):
    for name in ("values", "scales"):
        pair = (getattr(each, name)[part].cpu().float() for each in (found, expected))
        assert torch.equal(*pair), name


def check_casts(group, dtype, width):
    """They have the bits that `ep.gemm.quantized` gives on the CPU."""
    device, fp8 = group.device, weights_dtype(group.device)
    real, groups = slice(sum(COUNTS)), groups_of(COUNTS, device)
    x = awkward(real.stop + SURPLUS, width, dtype=dtype)
    x[real.stop :] = torch.nan
    rows, expected = casts.to_rows(x.to(device), groups, fp8), Fp8Rows.quantize(x, fp8)
    assert_same(rows, expected, real)
    plain = casts.dequantize_rows(rows, groups, dtype)
    assert torch.equal(plain[real].cpu(), expected[real].dequantize(dtype))
    for source, wide in ((x.to(device), x.float()), (rows, expected.dequantize(torch.float32))):
        found, columns = casts.to_columns(source, groups, fp8), expected_columns(wide, COUNTS, fp8)
        for blocks in itertools.starmap(Fp8Columns.blocks_of, spans(COUNTS)):
            assert_same(found, columns, blocks)
    weights = awkward(2, 144, width, dtype=dtype, seed=1).to(device)
    for view in (weights, weights.mT, weights[:, 1:, ::2]):
        sample = casts.empty_sample(view)
        found = casts.to_weights(view, fp8, sample)
        for factor in (1, -0.5):
            casts.recast_weights(view.mul_(factor), found, sample)
            assert_same(found, Fp8Weights.quantize(view.cpu(), fp8))
        found.scales.zero_()
        casts.recast_weights(view, found, sample)
        assert not found.scales.any(), "unchanged weights were cast again"
