"""Random quantised checkpoints, made as their formats are defined, and their values in f64."""

import torch
from support.layers import make_weights

import ep
from ep.exchange.fp8 import native_dtype

HIDDEN, INTERMEDIATE, GROUP = 192, 64, 64  # FP8's last blocks are short
FORMATS = ("fp8", "int4", "mxfp4")


def fp8_entries(shape, generator, dtype):
    experts, outputs, inputs = shape
    values = (torch.randn(shape, generator=generator) * 50).clamp(-240, 240).to(dtype)
    blocks = (experts, -(-outputs // 128), -(-inputs // 128))
    scales = (0.5 + torch.rand(blocks, generator=generator)) * inputs**-0.5 / 50
    spread = scales[:, torch.arange(outputs)[:, None] // 128, torch.arange(inputs) // 128]
    return values, scales, values.double() * spread


def int4_entries(shape, generator, dtype):
    """Input i of each eight is at bit 4 i of an int32, with 8 added."""
    experts, outputs, inputs = shape
    steps = torch.randint(-8, 8, shape, generator=generator)
    words = ((steps + 8).view(experts, outputs, -1, 8) << torch.arange(0, 32, 4)).sum(-1)
    scales = 0.5 + torch.rand(experts, outputs, inputs // GROUP, generator=generator)
    scales = (scales * inputs**-0.5 / 4).to(dtype)
    return words.to(torch.int32), scales, steps * scales.double().repeat_interleave(GROUP, 2)


def mxfp4_entries(shape, generator, dtype=None):
    """A nibble is a sign, two bits of exponent and one of mantissa. The low one is first."""
    experts, outputs, inputs = shape
    nibbles = torch.randint(16, shape, generator=generator)
    exponent, mantissa = nibbles >> 1 & 3, (nibbles & 1) / 2
    sizes = torch.where(exponent == 0, mantissa, (1 + mantissa) * 2.0 ** (exponent - 1))
    powers = torch.randint(-6, -4, (experts, outputs, inputs // 32), generator=generator)
    values = sizes * (1 - 2 * (nibbles >> 3)) * 2.0 ** powers.repeat_interleave(32, 2)
    packed = nibbles[..., 0::2] + 16 * nibbles[..., 1::2]
    return packed.to(torch.uint8), (powers + 127).to(torch.uint8), values.double()


def make_checkpoint(exchange, weight_format, *, bias=False, gated=True):
    """The state dict, with whole tensors, and the plain weights that it stands for."""
    shape = (exchange.num_experts, exchange.hidden, INTERMEDIATE)
    weights = make_weights(*shape, exchange.dtype, bias=bias, gated=gated)
    state, generator = dict(weights), torch.Generator().manual_seed(0)
    make, dtype = int4_entries if weight_format == "int4" else mxfp4_entries, exchange.dtype
    if weight_format == "fp8":
        make, dtype = fp8_entries, native_dtype(exchange.group.device)
    for name in [name for name in weights if name.endswith("proj")]:
        values, scales, weights[name] = make(state.pop(name).shape, generator, dtype)
        state |= {f"{name}_{weight_format}": values, f"{name}_scale": scales}
    return state, weights


def group_of(weight_format):
    return GROUP if weight_format == "int4" else 128


def make_small(exchange, weight_format, kind=ep.Experts, **options):
    group = group_of(weight_format)
    return kind(exchange, INTERMEDIATE, weight_format=weight_format, weight_group=group, **options)


def load_small(exchange, weight_format, bias=False, **options):
    gated = options.get("activation") != "relu2"
    state, weights = make_checkpoint(exchange, weight_format, bias=bias, gated=gated)
    experts = make_small(exchange, weight_format, bias=bias, **options)
    experts.load_state_dict(state)
    return experts, weights


def stored_bytes(module):
    """Each entry's dtype and contents, which compare with ==."""
    return {
        key: (value.dtype, value.cpu().contiguous().view(torch.uint8).numpy().tobytes())
        for key, value in module.state_dict().items()
    }
