"""Every cast of `ep.gemm.casts`, on operands with outliers, zeros and ragged edges."""

import torch
from cases import groups_of

from ep.gemm import casts
from ep.gemm.problems import spans
from ep.gemm.quantized import Fp8Columns

COUNTS, SURPLUS, WIDTH = (0, 130, 1, 0, 128, 77), 140, 200


def awkward(*shape, dtype, seed=0):
    """Rows from 1e-12 to 1e4, some outliers, and a block of zeros."""
    random = torch.Generator().manual_seed(seed)
    values = torch.randn(shape, generator=random)
    values *= 10.0 ** torch.randint(-12, 2, (*shape[:-1], 1), generator=random)
    values *= 1 + 999 * (torch.rand(shape, generator=random) < 0.002)
    values[..., :128, 128:] = 0
    return values.to(dtype)


def all_casts(device, fp8, dtype):
    real, groups = sum(COUNTS), groups_of(COUNTS, device)
    x = awkward(real + SURPLUS, WIDTH, dtype=dtype).to(device)
    x[real:] = torch.nan
    rows = casts.to_rows(x, groups, fp8)
    made = {"rows": rows.values[:real], "their scales": rows.scales[:real]}
    made["dequantised"] = casts.dequantize_rows(rows, groups, dtype)[:real]
    for name, source in {"columns": x, "columns of FP8": rows}.items():
        columns = casts.to_columns(source, groups, fp8)
        for expert, own in spans(COUNTS):
            blocks = Fp8Columns.blocks_of(expert, own)
            made[f"{name} {expert}"] = columns.values[blocks]
            made[f"scales of {name} {expert}"] = columns.scales[blocks]
    weights = awkward(2, 136, WIDTH, dtype=dtype, seed=1).to(device)
    for name, view in {"weights": weights, "transposed": weights.mT}.items():
        own = casts.to_weights(view, fp8)
        casts.cast_weights(view * 2, own, only_if=torch.tensor(name == "weights", device=device))
        made |= {name: own.values, f"scales of {name}": own.scales}
    return made


def assert_same_casts(found, expected):
    for name, values in expected.items():
        assert torch.equal(found[name].cpu().float(), values.float()), name
