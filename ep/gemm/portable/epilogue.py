"""From a tile of sums to results, as `ep.gemm.activations` defines them. Device code.

Comparisons are written so that NaN passes through, as it does in torch.
"""

import triton
import triton.language as tl

from ep.gemm.portable.tiling import outputs_of, span


@triton.jit
def finish(
    sums: tl.tensor,  # [HEIGHT, WIDTH], of the columns that `outputs_of` gives
    tile: tl.tensor,
    width: tl.tensor,
    real_rows: tl.tensor,  # [HEIGHT, 1]
    out: tl.tensor,  # [HEIGHT, 1], the rows' starts
    kept: tl.tensor,  # the same for the preactivation, or None
    alpha: tl.tensor,
    limit: tl.tensor,
    KIND: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    BACKWARD: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = sums.shape[1]
    HALVES: tl.constexpr = KIND is not None and KIND != "relu2" and not INTERLEAVED and not BACKWARD
    dtype = out.dtype.element_ty
    sums = sums.to(dtype)
    columns, real = outputs_of(tile, width, WIDTH, HALVES)
    columns, real = columns[None, :], real_rows & real[None, :]
    if KIND is None:
        tl.store(out + columns, sums, real)
    elif BACKWARD:
        grad = sums.to(tl.float32)
        if KIND == "relu2":
            before = tl.load(kept + columns, real).to(tl.float32)
            tl.store(out + columns, (2 * _relu(before) * grad).to(dtype), real)
        elif INTERLEAVED:
            both = span(tile, 2 * WIDTH)[None, :]
            real_both = real_rows & (both < 2 * width)
            gate, up = _pairs(tl.load(kept + both, real_both), True)
            gate, up = _gated_gradient(gate, up, grad, alpha, limit, KIND)
            tl.store(out + both, tl.interleave(gate.to(dtype), up.to(dtype)), real_both)
        else:
            gate, up = tl.load(kept + columns, real), tl.load(kept + width + columns, real)
            gate, up = _gated_gradient(gate, up, grad, alpha, limit, KIND)
            tl.store(out + columns, gate.to(dtype), real)
            tl.store(out + width + columns, up.to(dtype), real)
    else:
        if kept is not None:
            tl.store(kept + columns, sums, real)
        if KIND == "relu2":
            positive = _relu(sums.to(tl.float32))
            tl.store(out + columns, (positive * positive).to(dtype), real)
        else:
            gate, up = _pairs(sums, INTERLEAVED)
            from_gate, _ = _of_gate(gate.to(tl.float32), alpha, limit, KIND)
            result = from_gate * _of_up(up.to(tl.float32), limit, KIND)
            own = span(tile, WIDTH // 2)[None, :]
            real_own = own < (width // 2 if INTERLEAVED else width)
            tl.store(out + own, result.to(dtype), real_rows & real_own)


@triton.jit
def differentiate(
    grad: tl.tensor,  # f32, of the activation's result
    columns: tl.tensor,
    width: tl.tensor,
    real: tl.tensor,
    out: tl.tensor,  # the rows' starts
    kept: tl.tensor,
    alpha: tl.tensor,
    limit: tl.tensor,
    KIND: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> tl.tensor:
    """Stores the preactivation's gradient, and gives the activation's result in f32."""
    dtype = out.dtype.element_ty
    gates = 2 * columns if INTERLEAVED else columns
    gate = tl.load(kept + gates, real, 0.0).to(tl.float32)
    if KIND == "relu2":
        result, for_gate = _relu(gate) * _relu(gate), 2 * _relu(gate) * grad
    else:
        ups = gates + (1 if INTERLEAVED else width)
        up = tl.load(kept + ups, real, 0.0).to(tl.float32)
        result = _of_gate(gate, alpha, limit, KIND)[0] * _of_up(up, limit, KIND)
        for_gate, for_up = _gated_gradient(gate, up, grad, alpha, limit, KIND)
        tl.store(out + ups, for_up.to(dtype), real)
    tl.store(out + gates, for_gate.to(dtype), real)
    return result


@triton.jit
def _pairs(values: tl.tensor, INTERLEAVED: tl.constexpr) -> tl.tensor:
    HEIGHT: tl.constexpr = values.shape[0]
    PAIRS: tl.constexpr = values.shape[1] // 2
    if INTERLEAVED:
        pairs = tl.reshape(values, (HEIGHT, PAIRS, 2))
    else:
        pairs = tl.permute(tl.reshape(values, (HEIGHT, 2, PAIRS)), (0, 2, 1))
    return tl.split(pairs)


@triton.jit
def _relu(values: tl.tensor) -> tl.tensor:
    return tl.where(values < 0, 0.0, values)


@triton.jit
def _soft_cap(values: tl.tensor, bound: tl.tensor) -> tl.tensor:
    """bound * tanh(values / bound), and its slope. Near zero the quotient would cancel."""
    x = values / bound
    square, decay = x * x, tl.exp(-2 * tl.abs(x))
    series = x * (1 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315))))
    share = tl.where(square < 1 / 16, series, tl.where(x < 0, decay - 1, 1 - decay) / (1 + decay))
    return bound * share, 1 - share * share


@triton.jit
def _of_gate(gate: tl.tensor, alpha: tl.tensor, limit: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """The gate's factor, which is the gate times a share of it, and that factor's slope."""
    if KIND == "situ":  # whose two bounds come as alpha and limit
        share = 1 / (1 + tl.exp(-gate))
        gate, own_slope = _soft_cap(gate, alpha)
        slope = share * (own_slope + gate * (1 - share))
    elif KIND == "geglu":
        share = 0.5 + 0.5 * tl.erf(gate * 0.7071067811865476)
        slope = share + gate * 0.3989422804014327 * tl.exp(-0.5 * gate * gate)
    else:
        if KIND == "swiglu":
            inner, inner_slope = gate, 1.0
        elif KIND == "clamped_glu" or KIND == "clamped_swiglu":
            within = gate <= limit
            gate = tl.where(gate > limit, limit, gate)
            inner_slope = alpha if KIND == "clamped_glu" else 1.0
            inner = inner_slope * gate
        else:
            tl.static_assert(KIND == "geglu_tanh")  # (1 + tanh(z)) / 2 is sigmoid(2z)
            inner = 1.5957691216057308 * gate * (1 + 0.044715 * gate * gate)
            inner_slope = 1.5957691216057308 * (1 + 3 * 0.044715 * gate * gate)
        share = 1 / (1 + tl.exp(-inner))
        slope = share * (1 + gate * (1 - share) * inner_slope)
        if KIND == "clamped_glu" or KIND == "clamped_swiglu":
            slope *= within.to(tl.float32)
    return gate * share, slope


@triton.jit
def _of_up(up: tl.tensor, limit: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    if KIND == "situ":
        up = _soft_cap(up, limit)[0]
    elif KIND == "clamped_glu" or KIND == "clamped_swiglu":
        up = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up))
        if KIND == "clamped_glu":
            up += 1
    return up


@triton.jit
def _gated_gradient(
    gate: tl.tensor,
    up: tl.tensor,
    grad: tl.tensor,
    alpha: tl.tensor,
    limit: tl.tensor,
    KIND: tl.constexpr,
) -> tl.tensor:
    from_gate, slope = _of_gate(gate.to(tl.float32), alpha, limit, KIND)
    up = up.to(tl.float32)
    for_up = grad * from_gate
    if KIND == "situ":
        for_up *= _soft_cap(up, limit)[1]
    elif KIND == "clamped_glu" or KIND == "clamped_swiglu":
        for_up *= (tl.abs(up) <= limit).to(tl.float32)
    return grad * _of_up(up, limit, KIND) * slope, for_up
